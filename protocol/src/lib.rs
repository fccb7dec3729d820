//! Ids, wire types and error kinds that cross a process boundary. Nothing here does I/O.
//!
//! | Module | Spoken between |
//! |---|---|
//! | [`api`] | clients and the pool manager |
//! | [`envd`] | clients and envd, through the edge |
//! | [`node`] | the pool manager and runners |
//! | [`route`] | the edge, and the pool manager and runners |
//! | [`guest`] | a runner and envd |
//! | [`function`] | all the roles, about functions |
//! | [`builder`] | a runner and the envd of a build |

pub mod api;
pub mod builder;
#[cfg(feature = "cipher")]
mod cipher;
pub mod envd;
mod error;
pub mod function;
pub mod guest;
mod id;
pub mod image;
pub mod network;
pub mod node;
pub mod route;
mod secret;
mod telemetry;

#[cfg(feature = "cipher")]
pub use cipher::Cipher;
pub use error::{Error, ErrorKind};
pub use id::{ClusterId, InvalidId, LayerId, NodeId, SandboxId, SnapshotId, VmId, random_bytes};
pub use secret::Secret;
pub use telemetry::{LogEntry, LogLevel, Metric};
