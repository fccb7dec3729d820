//! Builds: their queue, their logs, and what clients upload for them.

mod settings;

pub use self::settings::BuildSettings;
