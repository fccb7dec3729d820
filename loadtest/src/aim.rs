//! A figure beside the bound that it should keep.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Aim {
    /// What is bounded, and in which unit.
    pub(crate) name: String,
    pub(crate) measured: f64,
    pub(crate) bound: f64,
    pub(crate) met: bool,
}

impl Aim {
    pub(crate) fn under_ms(name: &str, measured: f64, bound: f64) -> Self {
        Self { name: format!("{name}, under {bound} ms"), measured, bound, met: measured < bound }
    }

    pub(crate) fn under_mib(name: &str, measured: f64, bound: f64) -> Self {
        Self { name: format!("{name}, under {bound} MiB"), measured, bound, met: measured < bound }
    }

    pub(crate) fn under_percent(name: &str, measured: f64, bound: f64) -> Self {
        Self { name: format!("{name}, under {bound}%"), measured, bound, met: measured < bound }
    }

    pub(crate) fn at_least_percent(name: &str, measured: f64, bound: f64) -> Self {
        Self { name: format!("{name}, at least {bound}%"), measured, bound, met: measured >= bound }
    }

    pub(crate) fn none(name: &str, count: usize) -> Self {
        Self { name: format!("{name}, none"), measured: count as f64, bound: 0.0, met: count == 0 }
    }

    pub(crate) fn above_times(name: &str, measured: f64, bound: f64, of: &str) -> Self {
        Self { name: format!("{name}, above {bound} times {of}"), measured, bound, met: measured > bound }
    }

    pub(crate) fn at_least_times(name: &str, measured: f64, bound: f64, of: &str) -> Self {
        Self { name: format!("{name}, at least {bound} times {of}"), measured, bound, met: measured >= bound }
    }

    pub(crate) fn at_most_times(name: &str, measured: f64, bound: f64, of: &str) -> Self {
        Self { name: format!("{name}, at most {bound} times {of}"), measured, bound, met: measured <= bound }
    }
}

impl fmt::Display for Aim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<9}{}: {:.2}", if self.met { "met" } else { "NOT met" }, self.name, self.measured)
    }
}
