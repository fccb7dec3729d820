//! One node's VMs: the VMM drivers, network slots, warm pools, captures, and the sandboxes that run or are paused there.

mod admission;
mod api;
mod base;
mod baseline;
mod branch;
mod build;
mod cache;
mod confine;
mod envd;
mod error;
mod function;
pub mod host;
mod library;
mod lines;
mod net;
mod node;
mod pool;
mod pressure;
mod process;
mod recovery;
mod report;
mod runner;
mod sandbox;
mod settings;
mod store;
mod tunnel;
mod vm;
mod vmm;
mod working_set;

pub use base::prepare_assets;
pub use confine::{CgroupChoice, LimitSettings};
pub use error::Error;
pub use net::NetworkSettings;
pub use pressure::MemorySettings;
pub use runner::{OnStop, Runner, Setup};
pub use settings::{ExportChoice, GuestSettings, Settings, VmmChoice};
