//! The `create` benchmark.
//!
//! First the pool is emptied, and bare restores take turns with creates that must miss, one at a time. Then the pool
//! is filled, and creates arrive at a fixed rate.

mod report;

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hotbed_client::{Envd, exit_code};
use hotbed_protocol::{
    envd::process::{Config, Output, StartRequest},
    node::Baseline,
};

use self::report::Report;
use crate::{bench::Bench, pace, say};

#[derive(Args)]
pub(crate) struct Options {
    /// Creates a second, from 0.01 to 10000
    #[arg(long, default_value_t = 1.0, value_parser = pace::rate)]
    rate: f64,
    /// How many warm VMs the node keeps meanwhile
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    pool: u32,
    /// How many creates to time at that rate
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// How many bare restores to time, and as many creates with an empty pool
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=10_000))]
    baselines: u32,
}

/// One create, and the first command after it.
#[derive(Debug, Clone, Copy)]
struct Round {
    pool_hit: bool,
    create: Duration,
    first_output: Duration,
}

/// All that a run timed.
#[derive(Debug, Default)]
struct Samples {
    baselines: Vec<Baseline>,
    without_pool: Vec<Round>,
    at_rate: Vec<Round>,
}

pub(crate) async fn run(bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let &Options { rate, pool, count, baselines } = options;
    let mut samples = Samples::default();
    say(format_args!("timing {baselines} bare restores and {baselines} creates with an empty pool"));
    // Not counted: a cold page cache would make the baseline easy to beat.
    bench.runner.baseline(&bench.base).await?;
    for _ in 0..baselines {
        samples.baselines.push(bench.runner.baseline(&bench.base).await?);
        samples.without_pool.push(round(bench, Instant::now()).await?);
    }

    say(format_args!("timing {count} creates at {rate} a second, with a pool of {pool}"));
    bench.settle_pool(pool).await?;
    samples.at_rate = pace::all(rate, count, &bench.stop, async |due| round(bench, due).await).await?;
    Ok(Report::new(bench.conditions.clone(), rate, pool, &samples))
}

async fn round(bench: &Bench, due: Instant) -> anyhow::Result<Round> {
    let created = bench.create().await?;
    let create = due.elapsed();
    let envd = bench.client.envd(&created.sandbox)?;
    let first_output = bench.unless_stopped(first_output(&envd)).await?.context("a first command failed")? - due;
    bench.client.kill(&created.sandbox.sandbox_id).await.context("a kill failed")?;
    Ok(Round { pool_hit: created.pool_hit, create, first_output })
}

/// Runs a command as E2B's SDKs do, checks its answer, and returns when that began to arrive.
async fn first_output(envd: &Envd) -> anyhow::Result<Instant> {
    let args = ["-l", "-c", "echo ready"].map(str::to_owned).into();
    let process = Config { cmd: "/bin/bash".to_owned(), args, ..Config::default() };
    let start = StartRequest { process, stdin: Some(false), ..StartRequest::default() };
    let (_, mut events) = envd.start(&start, Some(Duration::from_secs(60))).await?;
    let first = events.output().await?;
    let arrived = Instant::now();
    let end = events.end().await?;
    ensure!(first == Some(Output::Stdout("ready\n".into())) && exit_code(&end) == 0, "it gave {first:?} and {end:?}");
    Ok(arrived)
}
