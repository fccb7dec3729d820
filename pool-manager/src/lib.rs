//! The public API, the catalog and placement.

mod settings;

pub use settings::Settings;

/// The file in the data directory that holds the owner's copy of the first API key.
pub const API_KEY_FILE: &str = "api-key";
