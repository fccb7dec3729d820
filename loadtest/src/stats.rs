//! Percentiles of measured times.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::outcome::Plot;

/// Those that are kept for plots.
pub(crate) const PERCENTILES: [usize; 15] = [0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99, 100];

/// Exact percentiles, by nearest rank: each is one of the samples, and below 100 samples p99 is the largest.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) count: usize,
    pub(crate) p50_ms: f64,
    pub(crate) p99_ms: f64,
    pub(crate) max_ms: f64,
    /// At each of [`PERCENTILES`].
    #[serde(default)]
    pub(crate) percentiles_ms: [f64; PERCENTILES.len()],
}

impl Summary {
    /// `None` without samples.
    pub(crate) fn of(samples: impl IntoIterator<Item = Duration>) -> Option<Self> {
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort_unstable();
        let count = Some(samples.len()).filter(|&count| count > 0)?;
        let at = |percent: usize| samples[(count * percent).div_ceil(100).saturating_sub(1)].as_micros() as f64 / 1e3;
        Some(Self { count, p50_ms: at(50), p99_ms: at(99), max_ms: at(100), percentiles_ms: PERCENTILES.map(at) })
    }
}

/// The lower one of an even number, as for p50. Zero without samples.
pub(crate) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len().saturating_sub(1) / 2).copied().unwrap_or_default()
}

/// The line above some [`row`]s.
pub(crate) fn heading(title: &str) -> String {
    format!("{title:<38}{:>6}{:>10}{:>10}{:>10}", "count", "p50 ms", "p99 ms", "max ms")
}

pub(crate) fn row(name: &str, times: Option<Summary>) -> String {
    match times {
        Some(Summary { count, p50_ms, p99_ms, max_ms, .. }) => {
            format!("  {name:<36}{count:>6}{p50_ms:>10.2}{p99_ms:>10.2}{max_ms:>10.2}")
        }
        None => format!("  {name:<36}{:>6}", 0),
    }
}

/// A blank line, and then a plot's figures under its title.
pub(crate) fn table(f: &mut fmt::Formatter<'_>, Plot { title, series }: &Plot) -> fmt::Result {
    writeln!(f, "\n{}", heading(title))?;
    series.iter().try_for_each(|(name, times)| writeln!(f, "{}", row(name, Some(*times))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_by_nearest_rank() {
        let of = |last: u64| Summary::of((1..=last).rev().map(Duration::from_millis));
        let figures = |last| of(last).map(|it| (it.count, it.percentiles_ms[0], it.p50_ms, it.p99_ms, it.max_ms));
        assert_eq!(figures(200), Some((200, 1.0, 100.0, 198.0, 200.0)));
        assert_eq!(figures(5), Some((5, 1.0, 3.0, 5.0, 5.0)));
        assert_eq!(figures(1), Some((1, 1.0, 1.0, 1.0, 1.0)));
        assert_eq!(of(0), None);
    }
}
