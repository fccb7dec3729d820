//! How many warm VMs to keep. Nothing here does I/O or reads a clock, so the pool manager and simulations share it.

mod budget;
mod demand;

pub use budget::{Want, share};
pub use demand::{Demand, MAX_DEMAND, Refill};
