//! A client of a Hotbed node: its API through [`Client`], and the inside of a sandbox through [`Envd`].
//!
//! Whatever comes from a sandbox is treated as hostile: replies have a size limit, and redirects are not followed.

mod api;
mod capture;
mod cluster;
mod envd;
mod error;
mod events;
mod functions;
mod http;
mod process;
mod templates;
mod tenants;

pub use self::{
    api::{Client, Created, Filter},
    capture::Captured,
    envd::{Download, Envd},
    error::Error,
    functions::Invoke,
    process::{Events, Process, exit_code},
};
