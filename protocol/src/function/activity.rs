//! What a runner tells of the functions that it serves.

use std::ops::AddAssign;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{SandboxId, SnapshotId};

/// The upper bound of each class of latencies but the last, which has none.
pub const LATENCY_BOUNDS_MS: [u32; 18] =
    [1, 2, 5, 10, 20, 35, 50, 75, 100, 200, 350, 500, 1000, 2000, 5000, 10_000, 30_000, 120_000];

/// All that has happened to one version since the runner last told.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// Which version.
    pub snapshot: SnapshotId,
    /// What its instances printed, and what became of them.
    pub lines: Vec<OutputLine>,
    /// Its requests.
    pub tally: Tally,
}

/// A line of a function's log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct OutputLine {
    /// When the host read it.
    pub timestamp: Timestamp,
    /// The instance that it is from or about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<SandboxId>,
    /// Whether Hotbed wrote it, and not the program.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub system: bool,
    /// The line, which is safe to print.
    pub message: String,
}

/// What a request had to wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    /// At most its turn on an instance that ran.
    Running,
    /// An instance that was paused.
    Paused,
    /// A warm VM.
    Pool,
    /// A restore of the snapshot.
    Restore,
}

impl Start {
    /// As JSON and headers have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Pool => "pool",
            Self::Restore => "restore",
        }
    }
}

/// What a version or a function has at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct Instances {
    /// Instances on their way.
    pub starting: u32,
    /// Instances that can take a request.
    pub running: u32,
    /// Idle instances whose vCPUs are stopped.
    pub paused: u32,
    /// Requests that an instance has.
    pub serving: u32,
    /// Requests that wait for one.
    pub queued: u32,
}

impl Instances {
    /// How many have a VM, or are about to.
    pub fn total(&self) -> u32 {
        self.starting + self.running + self.paused
    }
}

impl AddAssign for Instances {
    fn add_assign(&mut self, more: Self) {
        self.starting += more.starting;
        self.running += more.running;
        self.paused += more.paused;
        self.serving += more.serving;
        self.queued += more.queued;
    }
}

/// Counts over a span of time. The catalog holds it as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct Tally {
    /// Requests that have ended, however they did.
    pub requests: u64,
    /// Those that got a status of 500 or more, or whose reply broke off.
    pub errors: u64,
    /// Those errors that were timeouts.
    pub timeouts: u64,
    /// Requests that got a 429 for the queue.
    pub throttled: u64,
    /// Instances that came from the pool.
    pub pool_hits: u64,
    /// Instances that had to be restored.
    pub pool_misses: u64,
    /// Instances that ended by themselves.
    pub crashes: u64,
    /// How many replies began within each of [`LATENCY_BOUNDS_MS`] of their requests' arrival, and above the last.
    pub latencies: Vec<u64>,
}

impl Tally {
    /// Counts the time until a reply began.
    pub fn add_latency(&mut self, took: std::time::Duration) {
        self.latencies.resize(LATENCY_BOUNDS_MS.len() + 1, 0);
        self.latencies[LATENCY_BOUNDS_MS.partition_point(|&bound| u128::from(bound) * 1000 < took.as_micros())] += 1;
    }

    /// An estimate of the latency below which this share of them lie. Above the last bound, it is that bound.
    pub fn latency_ms(&self, share: f64) -> Option<f64> {
        let (mut rank, mut low) = (share * self.latencies.iter().sum::<u64>() as f64, 0.0);
        for (class, &count) in self.latencies.iter().enumerate() {
            let (high, count) = (LATENCY_BOUNDS_MS.get(class).map_or(low, |&bound| bound.into()), count as f64);
            if count > 0.0 && rank <= count {
                return Some(low + (high - low) * rank / count);
            }
            (rank, low) = (rank - count, high);
        }
        None
    }
}

impl AddAssign<&Self> for Tally {
    fn add_assign(&mut self, more: &Self) {
        self.requests += more.requests;
        self.errors += more.errors;
        self.timeouts += more.timeouts;
        self.throttled += more.throttled;
        self.pool_hits += more.pool_hits;
        self.pool_misses += more.pool_misses;
        self.crashes += more.crashes;
        self.latencies.resize(self.latencies.len().max(more.latencies.len()), 0);
        self.latencies.iter_mut().zip(&more.latencies).for_each(|(count, more)| *count += more);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_percentile_lies_in_the_class_of_its_request() {
        let (mut quick, mut sum) = (Tally::default(), Tally::default());
        assert_eq!(sum.latency_ms(0.5), None);
        (0..98).for_each(|_| quick.add_latency(Duration::from_millis(10)));
        sum += &quick;
        [400, 999_999].into_iter().for_each(|ms| sum.add_latency(Duration::from_millis(ms)));
        assert_eq!([0.49, 0.99, 1.0].map(|share| sum.latency_ms(share).unwrap()), [7.5, 500.0, 120_000.0]);
    }
}
