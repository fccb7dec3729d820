//! The result of the `create` benchmark, as a table or as JSON.

use std::{fmt, time::Duration};

use serde::Serialize;

use super::{Round, Samples};
use crate::{
    aim::Aim,
    bench::Conditions,
    outcome::{Findings, Plot},
    stats::{self, Summary},
};

/// A warm create's median may be this share of the baseline's, or this long if that is more.
const WARM_SHARE: f64 = 0.1;
const WARM_MS: f64 = 10.0;
const TAIL_MS: f64 = 50.0;
const FIRST_OUTPUT_SHARE: f64 = 0.5;
const MISS_TIMES: f64 = 1.1;
/// The share in [`Loose`].
const LOOSE_SHARE: f64 = 0.25;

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

/// A looser bound for a warm create, which only the JSON has.
#[derive(Debug, Serialize)]
struct Loose {
    max_ratio: f64,
    under_ms: f64,
    met_at_p50: bool,
    met_at_p99: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    rate_per_s: f64,
    pool_size: u32,
    hits: usize,
    misses: usize,
    create: Figures,
    first_output: Figures,
    aim: Loose,
    aims: Vec<Aim>,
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

    fn lines(&self) -> [(&'static str, Option<Line>); 4] {
        [
            ("bare VMM (baseline)", Some(self.baseline)),
            ("warm", self.warm),
            ("all at the rate", self.all_at_rate),
            ("empty pool", self.pool_miss),
        ]
    }

    /// The time of one that has no sample meets no aim.
    fn p50(&self, line: Option<Line>) -> [f64; 2] {
        [line.map_or(f64::INFINITY, |line| line.times.p50_ms), self.baseline.times.p50_ms]
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, title: &str) -> fmt::Result {
        writeln!(f, "{}{:>10}{:>10}", stats::heading(title), "p50/base", "p99/base")?;
        for (name, line) in self.lines() {
            let ratios = line.map(|line| format!("{:>10.3}{:>10.3}", line.p50_ratio, line.p99_ratio));
            writeln!(f, "{}{}", stats::row(name, line.map(|line| line.times)), ratios.unwrap_or_default())?;
        }
        writeln!(f)
    }
}

impl Report {
    pub(super) fn new(conditions: Conditions, rate_per_s: f64, pool_size: u32, samples: &Samples) -> Self {
        let baselines = || samples.baselines.iter();
        let create = Figures::new(samples, baselines().map(|baseline| baseline.restore_us), |round| round.create);
        let first_output =
            Figures::new(samples, baselines().map(|baseline| baseline.first_output_us), |round| round.first_output);
        let meets = |ms: f64, ratio: f64| ms < TAIL_MS && ratio <= LOOSE_SHARE;
        let aim = Loose {
            max_ratio: LOOSE_SHARE,
            under_ms: TAIL_MS,
            met_at_p50: create.warm.is_some_and(|warm| meets(warm.times.p50_ms, warm.p50_ratio)),
            met_at_p99: create.warm.is_some_and(|warm| meets(warm.times.p99_ms, warm.p99_ratio)),
        };
        let warm @ [warm_ms, bare_ms] = create.p50(create.warm);
        let (name, bound) = (
            format!("Warm create: p50, at most {WARM_SHARE} of the baseline or {WARM_MS} ms"),
            WARM_MS.max(WARM_SHARE * bare_ms),
        );
        let aims = vec![
            Aim::new(name, warm_ms, bound, warm_ms <= bound).beside(warm, "ms"),
            Aim::under(
                "Every create at the rate: p99",
                create.all_at_rate.map_or(f64::INFINITY, |all| all.times.p99_ms),
                TAIL_MS,
                " ms",
            ),
            Aim::at_most(
                "Warm create to first output: p50",
                first_output.p50(first_output.warm),
                "ms",
                FIRST_OUTPUT_SHARE,
            ),
            Aim::at_most("Create with an empty pool: p50", create.p50(create.pool_miss), "ms", MISS_TIMES),
        ];
        let hits = samples.at_rate.iter().filter(|round| round.pool_hit).count();
        Self {
            conditions,
            rate_per_s,
            pool_size,
            hits,
            misses: samples.at_rate.len() - hits,
            create,
            first_output,
            aim,
            aims,
        }
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        let plot = |title, figures: &Figures| {
            Plot::new(title, figures.lines().map(|(name, line)| (name, line.map(|it| it.times))))
        };
        vec![plot("Create", &self.create), plot("Create to first output", &self.first_output)]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { conditions, rate_per_s, pool_size, hits, misses, .. } = self;
        writeln!(f, "{conditions}")?;
        writeln!(f, "Load:  {rate_per_s} creates a second, pool of {pool_size}: {hits} hits, {misses} misses\n")?;
        self.create.write(f, "Create")?;
        self.first_output.write(f, "Create to first output")
    }
}

#[cfg(test)]
mod tests {
    use hotbed_protocol::node::{Baseline, Resources};

    use super::*;
    use crate::host::Host;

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
            other_sandboxes: 0,
            nodes: 1,
        };
        Report::new(conditions, 1.0, 4, &samples)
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
    fn a_warm_create_may_take_a_tenth_of_the_baseline_or_ten_milliseconds_and_a_miss_counts_in_the_tail() {
        let met = |baseline_ms, creates: &[_]| [0, 1].map(|place| report(baseline_ms, creates).aims[place].met);
        assert_eq!([met(5, &[(true, 10)]), met(5, &[(true, 11)])], [[true, true], [false, true]]);
        assert_eq!([met(200, &[(true, 20)]), met(200, &[(true, 21)])], [[true, true], [false, true]]);
        assert_eq!([met(200, &[(true, 5), (false, 50)]), met(200, &[(false, 1)])], [[true, false], [false, true]]);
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
