//! Bytes at rest: layers, snapshots, their repository, the store that serves them to VMMs, and the guest's kernel and base image.
//!
//! Everything here blocks. Call it from a thread that may.

mod error;
pub mod files;
pub mod guest;
pub mod layer;
pub mod oci;
pub mod overlaybd;
pub mod parallel;
pub mod peers;
#[cfg(test)]
mod released;
pub mod repository;
pub mod snapshot;
pub mod store;

pub use error::{Context, Error};

/// The major and minor version of the host's kernel.
pub fn kernel_series() -> (u32, u32) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
