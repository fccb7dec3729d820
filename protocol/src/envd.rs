//! The API of envd, as E2B clients speak it.
