//! The `growth` benchmark: whether a create, a list or a routed request costs more on a node that holds more.
//!
//! The sandboxes that are added are paused, so that idle guests take no cores from what is timed.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use futures_util::{StreamExt, TryStreamExt, stream};
use hotbed_protocol::{
    api::{NewSnapshot, Pause, Sandbox},
    node::Durability,
};
use serde::Serialize;

use crate::{
    aim::Aim,
    bench::{Bench, Conditions},
    outcome::{Findings, Plot},
    pace, say,
    stats::{self, Summary},
};

const TIMES: u32 = 10;
const AIM: f64 = 1.2;
const OPERATIONS: [&str; 4] = ["warm create", "page of sandboxes", "page of snapshots", "routed request"];
/// The calls other than creates are cheap, so there are this many times more of them, that much more often.
const DENSER: u32 = 20;
const MAX_PAGE: u32 = 100;
const POOL: u32 = 4;

#[derive(Args)]
pub(crate) struct Options {
    /// How many sandboxes and how many templates the baseline has
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=100_000))]
    base: u32,
    /// How many creates to time in each state
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..=100_000))]
    count: u32,
    /// Creates a second, which the pool must keep up with
    #[arg(long, default_value_t = 1.5, value_parser = pace::rate)]
    rate: f64,
}

#[derive(Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    base: u32,
    operations: Vec<Compared>,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Compared {
    name: &'static str,
    /// Timed before the others and after them.
    baseline: Summary,
    more_sandboxes: Summary,
    more_templates: Summary,
}

pub(crate) async fn run(bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let (base, source) = (options.base, bench.create().await?.sandbox);
    add_sandboxes(bench, base).await?;
    add_templates(bench, &source, 0..base).await?;
    let before = time(bench, options, &source).await?;

    let added = add_sandboxes(bench, base * (TIMES - 1)).await?;
    let more_sandboxes = time(bench, options, &source).await?;
    for sandbox in added {
        bench.client.kill(&sandbox.sandbox_id).await?;
    }

    let added = add_templates(bench, &source, base..base * TIMES).await?;
    let more_templates = time(bench, options, &source).await?;
    for name in added {
        bench.client.delete_snapshot(&name).await?;
    }
    let after = time(bench, options, &source).await?;

    let of = |times: &[Duration]| Summary::of(times.iter().copied()).context("the pool served no create; lower --rate");
    let (mut operations, mut aims) = (Vec::new(), Vec::new());
    for (place, name) in OPERATIONS.into_iter().enumerate() {
        let baseline = of(&[&before[place][..], &after[place]].concat())?;
        let (more_sandboxes, more_templates) = (of(&more_sandboxes[place])?, of(&more_templates[place])?);
        for (what, times) in [("sandboxes", more_sandboxes), ("templates", more_templates)] {
            let name = format!("A {name} with {TIMES} times the {what}: p50");
            aims.push(Aim::at_most(&name, [times.p50_ms, baseline.p50_ms], "ms", AIM));
        }
        operations.push(Compared { name, baseline, more_sandboxes, more_templates });
    }
    Ok(Report { conditions: bench.conditions.clone(), base, operations, aims })
}

async fn add_sandboxes(bench: &Bench, count: u32) -> anyhow::Result<Vec<Sandbox>> {
    say(format_args!("adding {count} paused sandboxes"));
    let pause = Pause { durability: Some(Durability::Committed), ..Pause::default() };
    let add = async |_| {
        let sandbox = bench.unless_stopped(async {}).await.map(|()| bench.create())?.await?.sandbox;
        bench.client.pause(&sandbox.sandbox_id, &pause).await.context("a pause failed").map(|()| sandbox)
    };
    // Not cut short by a failure, which would cut off the creates that are under way.
    let added: Vec<_> = stream::iter(0..count).map(add).buffer_unordered(bench.conditions.host.cores).collect().await;
    added.into_iter().collect()
}

/// A snapshot is a template, and is the cheapest to make.
async fn add_templates(bench: &Bench, source: &Sandbox, numbers: std::ops::Range<u32>) -> anyhow::Result<Vec<String>> {
    say(format_args!("adding {} templates", numbers.len()));
    let add = async |number| {
        bench.unless_stopped(async {}).await?;
        let name = format!("{}-{number}", bench.name);
        let new = NewSnapshot { name: Some(name.clone()), ..NewSnapshot::default() };
        bench.client.snapshot(&source.sandbox_id, &new).await.context("a snapshot failed").map(|_| name)
    };
    stream::iter(numbers).then(add).try_collect().await
}

/// The times of each of [`OPERATIONS`].
async fn time(bench: &Bench, options: &Options, running: &Sandbox) -> anyhow::Result<[Vec<Duration>; 4]> {
    say(format_args!("timing"));
    bench.settle_pool(POOL).await?;
    let create = async |due: Instant| {
        let (created, took) = (bench.create().await?, due.elapsed());
        bench.client.kill(&created.sandbox.sandbox_id).await?;
        Ok(created.pool_hit.then_some(took))
    };
    let creates = pace::all(options.rate, options.count, &bench.stop, create).await?;
    bench.settle_pool(0).await?;

    let (page, envd) = (options.base.min(MAX_PAGE) as u8, bench.client.envd(running)?);
    let mut times = [creates.into_iter().flatten().collect(), Vec::new(), Vec::new(), Vec::new()];
    for (place, times) in times.iter_mut().enumerate().skip(1) {
        let call = async |due: Instant| {
            let listed = match place {
                1 => bench.client.newest_sandboxes(page).await?.len(),
                2 => bench.client.newest_snapshots(page).await?.len(),
                _ => envd.health().await.map(|()| page.into())?,
            };
            ensure!(listed == usize::from(page), "a page has {listed} entries, and not {page}");
            Ok(due.elapsed())
        };
        *times = pace::all(options.rate * f64::from(5 * DENSER), options.count * DENSER, &bench.stop, call).await?;
    }
    Ok(times)
}

impl Compared {
    fn rows(&self, base: u32) -> [(String, Option<Summary>); 3] {
        [
            (format!("{base} of each (baseline)"), Some(self.baseline)),
            (format!("{} sandboxes", base * TIMES), Some(self.more_sandboxes)),
            (format!("{} templates", base * TIMES), Some(self.more_templates)),
        ]
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        self.operations.iter().map(|it| Plot::new(format!("A {}", it.name), it.rows(self.base))).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.conditions)?;
        self.plots().iter().try_for_each(|plot| stats::table(f, plot))
    }
}
