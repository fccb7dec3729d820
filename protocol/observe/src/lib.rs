//! The logs, metrics and traces that every role gives. They cost next to nothing until [`start`] and [`Scraper::install`].
//!
//! A request's id is the id of its trace, so one search finds it in the logs of every role and among the traces.

mod export;
mod log;
pub mod names;
mod request;
mod scrape;
mod settings;

pub use self::{
    log::{LogFormat, Traces, start},
    request::{REQUEST_ID_HEADER, about_sandbox, call, carried, enter, finish, observed, phase},
    scrape::{Role, Scraper, Scrapes},
    settings::Settings,
};
