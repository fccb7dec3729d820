//! The front door, on Pingora: one port for the API and for guest traffic. It keeps no durable state.
//!
//! Each request is routed on its own, since clients share connections between sandboxes. API calls go to the pool
//! manager. Guest traffic is checked here, loses its credentials, and goes through a tunnel to the sandbox's runner.

mod access;
mod failure;
mod frames;
mod proxy;
mod rate;
mod routes;
mod server;
mod settings;
mod target;
#[cfg(test)]
mod tests;
mod tunnel;

pub use server::serve;
pub use settings::Settings;
