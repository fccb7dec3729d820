//! A figure beside the bound that it should keep.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Aim {
    /// What is bounded, and in which unit.
    pub(crate) name: String,
    pub(crate) measured: f64,
    pub(crate) bound: f64,
    pub(crate) met: bool,
    /// What `measured` was worked out from.
    #[serde(default)]
    pub(crate) beside: Option<Beside>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Beside {
    pub(crate) figure: f64,
    pub(crate) baseline: f64,
    pub(crate) unit: String,
}

impl Aim {
    pub(crate) fn new(name: String, measured: f64, bound: f64, met: bool) -> Self {
        Self { name, measured, bound, met, beside: None }
    }

    pub(crate) fn beside(self, [figure, baseline]: [f64; 2], unit: &str) -> Self {
        Self { beside: Some(Beside { figure, baseline, unit: unit.into() }), ..self }
    }

    pub(crate) fn under(name: &str, measured: f64, bound: f64, unit: &str) -> Self {
        Self::new(format!("{name}, under {bound}{unit}"), measured, bound, measured < bound)
    }

    pub(crate) fn none(name: &str, count: usize) -> Self {
        Self::new(format!("{name}, none"), count as f64, 0.0, count == 0)
    }

    /// Bounds the ratio of a figure to its baseline.
    pub(crate) fn at_most(name: &str, pair: [f64; 2], unit: &str, bound: f64) -> Self {
        let (name, ratio) = (format!("{name}, at most {bound} times the baseline"), pair[0] / pair[1]);
        Self::new(name, ratio, bound, ratio <= bound).beside(pair, unit)
    }

    pub(crate) fn at_least(name: &str, pair: [f64; 2], unit: &str, bound: f64) -> Self {
        let (name, ratio) = (format!("{name}, at least {bound} times the baseline"), pair[0] / pair[1]);
        Self::new(name, ratio, bound, ratio >= bound).beside(pair, unit)
    }

    /// For a time that should be a small part of its baseline.
    pub(crate) fn faster(name: &str, pair: [f64; 2], unit: &str, bound: f64) -> Self {
        let (name, gain) = (format!("{name}, at least {bound} times as fast as the baseline"), pair[1] / pair[0]);
        Self::new(name, gain, bound, gain >= bound).beside(pair, unit)
    }

    pub(crate) fn at_most_ms_more(name: &str, figure: f64, baseline: f64, bound: f64) -> Self {
        let (name, added) = (format!("{name}, at most {bound} ms more than the baseline"), figure - baseline);
        Self::new(name, added, bound, added <= bound).beside([figure, baseline], "ms")
    }
}

impl fmt::Display for Aim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<9}{}: {:.2}", if self.met { "met" } else { "NOT met" }, self.name, self.measured)
    }
}
