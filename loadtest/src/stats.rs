//! Percentiles of measured times.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Exact percentiles, by nearest rank: each is one of the samples, and below 100 samples p99 is the largest.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) count: usize,
    pub(crate) p50_ms: f64,
    pub(crate) p99_ms: f64,
    pub(crate) max_ms: f64,
}

impl Summary {
    /// `None` without samples.
    pub(crate) fn of(samples: impl IntoIterator<Item = Duration>) -> Option<Self> {
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort_unstable();
        let count = samples.len();
        let at =
            |percent: usize| Some(samples[(count * percent).div_ceil(100).checked_sub(1)?].as_micros() as f64 / 1e3);
        Some(Self { count, p50_ms: at(50)?, p99_ms: at(99)?, max_ms: at(100)? })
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
        Some(Summary { count, p50_ms, p99_ms, max_ms }) => {
            format!("  {name:<36}{count:>6}{p50_ms:>10.1}{p99_ms:>10.1}{max_ms:>10.1}")
        }
        None => format!("  {name:<36}{:>6}", 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_by_nearest_rank() {
        let of = |last: u64| Summary::of((1..=last).rev().map(Duration::from_millis));
        assert_eq!(of(200), Some(Summary { count: 200, p50_ms: 100.0, p99_ms: 198.0, max_ms: 200.0 }));
        assert_eq!(of(5), Some(Summary { count: 5, p50_ms: 3.0, p99_ms: 5.0, max_ms: 5.0 }));
        assert_eq!(of(1), Some(Summary { count: 1, p50_ms: 1.0, p99_ms: 1.0, max_ms: 1.0 }));
        assert_eq!(of(0), None);
    }
}
