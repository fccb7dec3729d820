//! What a benchmark has found, in the forms that all of them share.

use std::fmt::Display;

use serde::Serialize;

use crate::{aim::Aim, stats::Summary};

/// A benchmark's own report. It is shown as its table, and then its aims.
pub(crate) trait Findings: Serialize + Display {
    fn aims(&self) -> &[Aim];

    fn plots(&self) -> Vec<Plot> {
        Vec::new()
    }
}

/// Latencies that are to be seen together.
pub(crate) struct Plot {
    pub(crate) title: String,
    /// The name of one that is a baseline ends in `(baseline)`.
    pub(crate) series: Vec<(String, Summary)>,
}

impl Plot {
    pub(crate) fn new<N: ToString>(title: impl ToString, rows: impl IntoIterator<Item = (N, Option<Summary>)>) -> Self {
        let series = rows.into_iter().filter_map(|(name, times)| Some((name.to_string(), times?)));
        Self { title: title.to_string(), series: series.collect() }
    }
}

pub(crate) struct Outcome {
    pub(crate) json: serde_json::Value,
    pub(crate) table: String,
    pub(crate) aims: Vec<Aim>,
    pub(crate) plots: Vec<Plot>,
}

impl Outcome {
    pub(crate) fn of(report: &impl Findings) -> anyhow::Result<Self> {
        let verdicts: String = report.aims().iter().map(|aim| format!("\n{aim}")).collect();
        let table = format!("{}\n{verdicts}", report.to_string().trim_end());
        Ok(Self { json: serde_json::to_value(report)?, table, aims: report.aims().into(), plots: report.plots() })
    }
}
