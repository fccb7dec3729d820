//! The public API, as E2B clients speak it.
