//! Where committed snapshots are kept.

mod settings;

pub use self::settings::{Backend, RepositorySettings};
