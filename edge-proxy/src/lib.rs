//! The front door: one port for the API and for guest traffic. Pingora's sessions speak HTTP to both sides.
//!
//! Each request is routed on its own, since clients share connections between sandboxes. API calls go to the pool
//! manager. Guest traffic is checked here, loses its credentials, and goes over a connection that the sandbox's runner
//! opens.

mod access;
mod client;
mod connection;
mod console;
mod directory;
mod exchange;
mod express;
mod failure;
mod frames;
mod handover;
mod headers;
mod measure;
mod outlet;
mod pool;
mod proxy;
mod rate;
mod routes;
mod server;
mod settings;
mod sigv4;
mod socket;
mod target;
#[cfg(test)]
mod tests;
mod tls;
mod tunnel;
mod upstream;
mod wire;

pub use handover::Handover;
pub use server::{Door, serve, serve_with};
pub use settings::Settings;
pub use tls::{Tls, TlsError};
