//! The limits that the host puts on each VM.

mod settings;

pub use settings::LimitSettings;
