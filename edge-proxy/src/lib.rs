//! The front door: routing and tokens, on Pingora.

mod settings;

pub use settings::Settings;
