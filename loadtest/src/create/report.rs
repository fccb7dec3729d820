//! The result of the `create` benchmark, as a table or as JSON.

use std::{fmt, time::Duration};

use hotbed_protocol::node::Resources;
use serde::Serialize;

use super::{Round, Samples};
use crate::{host::Host, stats::Summary};

/// A warm create should take at most this share of the baseline, and less than [`AIM_MS`].
const AIM_RATIO: f64 = 0.25;
const AIM_MS: f64 = 50.0;

/// What the figures depend on.
#[derive(Debug, Serialize)]
pub(super) struct Conditions {
    pub(super) vmm: String,
    pub(super) emulated: bool,
    pub(super) guest: Resources,
    pub(super) host: Host,
    pub(super) rate_per_s: f64,
    pub(super) pool_size: u32,
    /// Sandboxes that ran on the node when the test began.
    pub(super) other_sandboxes: usize,
}

/// The figures for one of the two things that are timed.
#[derive(Debug, Serialize)]
struct Figures {
    baseline: Line,
    /// Those at the rate that the pool served.
    warm: Option<Line>,
    /// Those at the rate, hit or miss.
    all_at_rate: Option<Line>,
    /// Those that were made one at a time with an empty pool.
    pool_miss: Option<Line>,
}

/// Both ratios are to the baseline's median: its slowest run would flatter the tail.
#[derive(Debug, Clone, Copy, Serialize)]
struct Line {
    #[serde(flatten)]
    times: Summary,
    p50_ratio: f64,
    p99_ratio: f64,
}

#[derive(Debug, Serialize)]
struct Aim {
    max_ratio: f64,
    under_ms: f64,
    met_at_p50: bool,
    met_at_p99: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    hits: usize,
    misses: usize,
    create: Figures,
    first_output: Figures,
    aim: Aim,
}

impl Figures {
    fn new(samples: &Samples, baseline_us: impl Iterator<Item = u64>, time: fn(&Round) -> Duration) -> Self {
        let baseline = Summary::of(baseline_us.map(Duration::from_micros)).expect("a run takes at least one baseline");
        let line = |times: Summary| Line {
            times,
            p50_ratio: times.p50_ms / baseline.p50_ms,
            p99_ratio: times.p99_ms / baseline.p50_ms,
        };
        let of = |rounds: &[Round], wanted: fn(&&Round) -> bool| {
            Summary::of(rounds.iter().filter(wanted).map(time)).map(line)
        };
        Self {
            baseline: line(baseline),
            warm: of(&samples.at_rate, |round| round.pool_hit),
            all_at_rate: of(&samples.at_rate, |_| true),
            pool_miss: of(&samples.without_pool, |round| !round.pool_hit),
        }
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, title: &str) -> fmt::Result {
        writeln!(
            f,
            "{title:<26}{:>7}{:>10}{:>10}{:>10}{:>10}{:>10}",
            "count", "p50 ms", "p99 ms", "max ms", "p50/base", "p99/base"
        )?;
        let lines = [
            ("bare VMM (baseline)", Some(self.baseline)),
            ("warm", self.warm),
            ("all at the rate", self.all_at_rate),
            ("empty pool", self.pool_miss),
        ];
        for (name, line) in lines {
            match line {
                Some(Line { times: Summary { count, p50_ms, p99_ms, max_ms }, p50_ratio, p99_ratio }) => writeln!(
                    f,
                    "  {name:<24}{count:>7}{p50_ms:>10.1}{p99_ms:>10.1}{max_ms:>10.1}{p50_ratio:>10.3}{p99_ratio:>10.3}"
                )?,
                None => writeln!(f, "  {name:<24}{:>7}", 0)?,
            }
        }
        writeln!(f)
    }
}

impl Report {
    pub(super) fn new(conditions: Conditions, samples: &Samples) -> Self {
        let baselines = || samples.baselines.iter();
        let create = Figures::new(samples, baselines().map(|baseline| baseline.restore_us), |round| round.create);
        let first_output =
            Figures::new(samples, baselines().map(|baseline| baseline.first_output_us), |round| round.first_output);
        let meets = |ms: f64, ratio: f64| ms < AIM_MS && ratio <= AIM_RATIO;
        let aim = Aim {
            max_ratio: AIM_RATIO,
            under_ms: AIM_MS,
            met_at_p50: create.warm.is_some_and(|warm| meets(warm.times.p50_ms, warm.p50_ratio)),
            met_at_p99: create.warm.is_some_and(|warm| meets(warm.times.p99_ms, warm.p99_ratio)),
        };
        let hits = samples.at_rate.iter().filter(|round| round.pool_hit).count();
        Self { conditions, hits, misses: samples.at_rate.len() - hits, create, first_output, aim }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Conditions { vmm, emulated, guest, host, rate_per_s, pool_size, other_sandboxes } = &self.conditions;
        writeln!(f, "VMM:   {vmm}, {}", if *emulated { "emulated" } else { "not emulated" })?;
        writeln!(f, "Guest: {} vCPUs, {} MiB of RAM, {} MiB of disk", guest.vcpus, guest.memory_mib, guest.disk_mib)?;
        writeln!(f, "Host:  {}, {} cores, {other_sandboxes} other sandboxes", host.cpu_model, host.cores)?;
        writeln!(
            f,
            "Load:  {rate_per_s} creates a second, pool of {pool_size}: {} hits, {} misses\n",
            self.hits, self.misses
        )?;
        self.create.write(f, "Create")?;
        self.first_output.write(f, "Create to first output")?;
        let verdict = |met| if met { "met" } else { "NOT met" };
        write!(
            f,
            "Aim (a warm create at most {AIM_RATIO} of the baseline's p50, and under {AIM_MS} ms): {} at p50, {} at p99",
            verdict(self.aim.met_at_p50),
            verdict(self.aim.met_at_p99),
        )
    }
}

#[cfg(test)]
mod tests {
    use hotbed_protocol::node::Baseline;

    use super::*;

    /// A report on creates at the rate, given as (pool hit, milliseconds).
    fn report(baseline_ms: u64, creates: &[(bool, u64)]) -> Report {
        let round = |&(pool_hit, ms): &(bool, u64)| {
            let create = Duration::from_millis(ms);
            Round { pool_hit, create, first_output: 3 * create }
        };
        let samples = Samples {
            baselines: vec![Baseline { restore_us: baseline_ms * 1000, first_output_us: baseline_ms * 2000 }],
            without_pool: Vec::new(),
            at_rate: creates.iter().map(round).collect(),
        };
        let conditions = Conditions {
            vmm: "qemu 7.2".into(),
            emulated: true,
            guest: Resources { vcpus: 2, memory_mib: 1024, disk_mib: 2048 },
            host: Host::this(),
            rate_per_s: 1.0,
            pool_size: 4,
            other_sandboxes: 0,
        };
        Report::new(conditions, &samples)
    }

    #[test]
    fn the_aim_needs_the_ratio_and_the_time_and_at_least_one_hit() {
        let met = |baseline_ms, creates: &[_]| {
            let aim = report(baseline_ms, creates).aim;
            (aim.met_at_p50, aim.met_at_p99)
        };
        assert_eq!(met(100, &[(true, 25)]), (true, true));
        assert_eq!(met(100, &[(true, 26)]), (false, false));
        assert_eq!(met(1000, &[(true, 50)]), (false, false));
        assert_eq!(met(100, &[(true, 5), (true, 5), (true, 40)]), (true, false));
        assert_eq!(met(100, &[(false, 1)]), (false, false));
    }

    #[test]
    fn a_miss_at_the_rate_is_counted_and_shows_in_the_tail() {
        let report = report(100, &[(true, 10), (true, 10), (false, 300)]);
        assert_eq!(report.create.warm.unwrap().times.max_ms, 10.0);
        assert_eq!(report.create.all_at_rate.unwrap().p99_ratio, 3.0);
        assert_eq!(report.first_output.warm.unwrap().p50_ratio, 0.15);
        assert!(report.to_string().contains("2 hits, 1 misses"), "{report}");
    }
}
