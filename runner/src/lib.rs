//! One node's VMs: the VMM drivers, network slots, warm pools, and the sandboxes that run there.

mod api;
mod base;
mod baseline;
mod envd;
mod error;
pub mod host;
mod net;
mod node;
mod pool;
mod process;
mod report;
mod runner;
mod sandbox;
mod settings;
mod store;
mod tunnel;
mod vm;
mod vmm;

pub use base::prepare_assets;
pub use error::Error;
pub use runner::{Runner, Setup};
pub use settings::{ExportChoice, GuestSettings, Settings, VmmChoice};
