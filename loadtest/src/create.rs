//! The `create` benchmark.
//!
//! First the pool is emptied, and bare restores take turns with creates that must miss, one at a time. Then the pool
//! is filled, and creates arrive at a fixed rate whether or not earlier ones are done. Each is timed from when it was
//! due, so a node that falls behind cannot slow the test down and hide it.

mod report;

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hotbed_client::{Envd, exit_code};
use hotbed_protocol::{
    envd::process::{Config, Output, StartRequest},
    node::Baseline,
};
use tokio::{task::JoinSet, time::sleep};

use self::report::Report;
use crate::{
    bench::{Bench, INTERRUPTED},
    say,
};

/// tokio's timers are up to 2 ms late, which would count against the node. A thread sleeps for this last stretch.
const PRECISE_SLEEP: Duration = Duration::from_millis(5);

#[derive(Args)]
pub(crate) struct Options {
    /// Creates a second, from 0.01 to 10000
    #[arg(long, default_value_t = 1.0, value_parser = rate)]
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

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.01..=10_000.0).contains(rate)).ok_or("expected a number from 0.01 to 10000")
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
        samples.without_pool.push(round(bench.clone(), Instant::now()).await?);
    }

    say(format_args!("timing {count} creates at {rate} a second, with a pool of {pool}"));
    bench.settle_pool(pool).await?;
    samples.at_rate = at_rate(bench, count, rate).await?;
    Ok(Report::new(bench.conditions.clone(), rate, pool, &samples))
}

async fn at_rate(bench: &Bench, count: u32, rate: f64) -> anyhow::Result<Vec<Round>> {
    let (began, mut rounds) = (Instant::now(), JoinSet::new());
    let failed = bench.stop.child_token();
    for index in 0..count {
        let due = began + Duration::from_secs_f64(f64::from(index) / rate);
        if failed.run_until_cancelled(sleep_until(due)).await.is_none() {
            break;
        }
        let (round, failed) = (round(bench.clone(), due), failed.clone());
        rounds.spawn(async move { round.await.inspect_err(|_| failed.cancel()) });
    }
    // Every round is waited for, even after a failure: a create that was cut off could land after the tidying up.
    let rounds = rounds.join_all().await;
    ensure!(!bench.stop.is_cancelled(), INTERRUPTED);
    rounds.into_iter().collect()
}

async fn round(bench: Bench, due: Instant) -> anyhow::Result<Round> {
    let created = bench.create().await?;
    let create = due.elapsed();
    let envd = bench.client.envd(&created.sandbox)?;
    let first_output = bench.unless_stopped(first_output(&envd)).await?.context("a first command failed")? - due;
    bench.client.kill(&created.sandbox.sandbox_id).await.context("a kill failed")?;
    Ok(Round { pool_hit: created.pool_hit, create, first_output })
}

async fn sleep_until(due: Instant) {
    let left = move || due.saturating_duration_since(Instant::now());
    if left() > PRECISE_SLEEP {
        sleep(left().saturating_sub(PRECISE_SLEEP)).await;
    }
    if !left().is_zero() {
        tokio::task::spawn_blocking(move || std::thread::sleep(left())).await.expect("sleeping cannot panic");
    }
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
