//! What a function's request waits for, beside booting and initialising the program; then a burst, and a deploy under load.

mod subject;

use std::{
    collections::BTreeSet,
    fmt,
    num::NonZero,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::Args;
use futures_util::future::join_all;
use hotbed_protocol::{api::ChangeFunction, function::Start};
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::subject::{Answer, Subject};
use crate::{
    aim::Aim,
    bench::{Bench, Conditions},
    outcome::{Findings, Plot},
    pace,
    process::Scratch,
    say,
    stats::{Summary, heading, row, table},
};

/// How many instances may serve a burst.
const BURST_INSTANCES: u32 = 16;
/// How many may serve the load around a deploy.
const INSTANCES: u32 = 4;
/// How long the load goes on with no deploy, and after one.
const CALM: Duration = Duration::from_secs(3);
/// How many requests a running instance is timed for in each round.
const REPEATS: usize = 10;
const NEVER_S: u32 = 3600;

#[derive(Args)]
pub(crate) struct Options {
    /// How many samples to take of each kind of start
    #[arg(long, default_value = "10")]
    rounds: NonZero<usize>,
    /// How often to boot and initialise the program
    #[arg(long, default_value = "3")]
    baselines: NonZero<usize>,
    /// How many requests the burst has
    #[arg(long, default_value = "50")]
    burst: NonZero<usize>,
    /// Requests a second around a deploy, which must leave it some CPU time too
    #[arg(long, default_value_t = 20.0, value_parser = pace::rate)]
    rate: f64,
    /// What the handler imports
    #[arg(long, default_value = "numpy, pandas")]
    imports: String,
    /// A folder of packages for the guest's Python [default: what scripts/fixture-functions makes]
    #[arg(long, value_name = "DIR")]
    site: Option<PathBuf>,
}

#[derive(Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    imports: String,
    /// From the start of a boot until the handler has answered once.
    boot_and_init: Summary,
    restore: Summary,
    pool: Summary,
    paused: Summary,
    running: Summary,
    burst_from_zero: Load,
    burst_again: Load,
    load_alone: Load,
    load_with_deploy: Load,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Load {
    answered: Option<Summary>,
    failed: usize,
    versions: BTreeSet<u32>,
}

impl FromIterator<anyhow::Result<Answer>> for Load {
    fn from_iter<T: IntoIterator<Item = anyhow::Result<Answer>>>(outcomes: T) -> Self {
        let (mut times, mut failed, mut versions) = (Vec::new(), 0, BTreeSet::new());
        for outcome in outcomes {
            match outcome {
                Ok(Answer { took, version, .. }) => (times.push(took), versions.extend([version])).0,
                Err(error) => (say(format_args!("a request failed: {error:#}")), failed += 1).0,
            }
        }
        Self { answered: Summary::of(times), failed, versions }
    }
}

pub(crate) async fn run(bench: &Bench, options: &Options, scratch: &Scratch) -> anyhow::Result<Report> {
    let subject = Subject(bench);
    let outcome = bench.unless_stopped(measure(&subject, options, scratch)).await;
    subject.delete().await?;
    outcome?
}

async fn measure(subject: &Subject<'_>, options: &Options, scratch: &Scratch) -> anyhow::Result<Report> {
    say(format_args!("Deploying a handler that imports {}...", options.imports));
    subject.deploy(options, scratch).await?;
    let mut boots = Vec::new();
    for _ in 0..options.baselines.get() {
        say(format_args!("Booting and initialising it..."));
        boots.push(subject.redeploy(0).await?);
    }
    let boot_and_init = Summary::of(boots).context("there is no baseline")?;

    say(format_args!("Timing its starts..."));
    // Then one runner gets all requests, so that it is known what each will find.
    subject.change(ChangeFunction { max_instances: Some(1), ..Default::default() }).await?;
    let mut starts = Vec::new();
    for start in [Start::Restore, Start::Pool, Start::Paused, Start::Running] {
        starts.push(time_starts(subject, start, options.rounds.get()).await?);
    }
    let (restore, pool, paused, running) = (starts[0], starts[1], starts[2], starts[3]);

    say(format_args!("Sending bursts..."));
    subject.prepare(Start::Restore).await?;
    let (never, max_instances) = (Some(NEVER_S), Some(BURST_INSTANCES));
    subject
        .change(ChangeFunction { pause_after: never, drop_after: never, max_instances, ..Default::default() })
        .await?;
    // Until the edges have the new limit.
    sleep(CALM).await;
    let burst =
        async || Load::from_iter(join_all((0..options.burst.get()).map(|_| subject.call(Instant::now()))).await);
    let (burst_from_zero, burst_again) = (burst().await, burst().await);

    say(format_args!("Deploying under load..."));
    // A deploy starts as many instances as run, and the load needs fewer than the bursts did.
    subject.change(ChangeFunction { max_instances: Some(INSTANCES), ..Default::default() }).await?;
    let load_alone = load_during(subject, options.rate, async { Ok(()) }).await?;
    let load_with_deploy = load_during(subject, options.rate, async { subject.redeploy(100).await.map(drop) }).await?;
    ensure!(load_with_deploy.versions.len() == 2, "the load did not see both versions");

    let aims = vec![
        Aim::faster("First request from zero: p50", [restore.p50_ms, boot_and_init.p50_ms], "ms", 20.0),
        Aim::at_most_ms_more("A pool hit: p50", pool.p50_ms, running.p50_ms, 50.0),
        Aim::none("Failed in the burst from zero", burst_from_zero.failed),
        Aim::none("Failed during the deploy", load_with_deploy.failed),
    ];
    Ok(Report {
        conditions: subject.0.conditions.clone(),
        imports: options.imports.clone(),
        boot_and_init,
        restore,
        pool,
        paused,
        running,
        burst_from_zero,
        burst_again,
        load_alone,
        load_with_deploy,
        aims,
    })
}

/// Each reply must say that it waited for what it was meant to.
async fn time_starts(subject: &Subject<'_>, start: Start, rounds: usize) -> anyhow::Result<Summary> {
    let mut times = Vec::new();
    for _ in 0..rounds {
        subject.prepare(start).await?;
        for _ in 0..if start == Start::Running { REPEATS } else { 1 } {
            let answer = subject.call(Instant::now()).await?;
            ensure!(answer.start == start.name(), "a request found {:?}, and not {:?}", answer.start, start.name());
            times.push(answer.took);
        }
    }
    Summary::of(times).context("there are no samples")
}

async fn load_during(
    subject: &Subject<'_>,
    rate: f64,
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<Load> {
    let over = CancellationToken::new();
    let work = async {
        let outcome = work.await;
        sleep(CALM).await;
        over.cancel();
        outcome
    };
    let (outcomes, outcome) =
        tokio::join!(pace::open_loop(rate, u32::MAX, &over, async |due| subject.call(due).await), work);
    outcome.map(|()| outcomes.into_iter().collect())
}

impl Report {
    fn starts(&self) -> Plot {
        let rows = [
            ("boot and initialise (baseline)", self.boot_and_init),
            ("first request from zero", self.restore),
            ("pool hit", self.pool),
            ("paused instance", self.paused),
            ("running instance (baseline)", self.running),
        ];
        Plot::new(format!("import {}", self.imports), rows.map(|(name, times)| (name, Some(times))))
    }

    fn loads(&self) -> [(&'static str, &Load); 4] {
        [
            ("burst from zero", &self.burst_from_zero),
            ("the same again (baseline)", &self.burst_again),
            ("load during a deploy", &self.load_with_deploy),
            ("the same with none (baseline)", &self.load_alone),
        ]
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        vec![self.starts(), Plot::new("Many requests", self.loads().map(|(name, load)| (name, load.answered)))]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.conditions)?;
        table(f, &self.starts())?;
        writeln!(f, "\n{}{:>8}", heading("Many requests"), "failed")?;
        self.loads().iter().try_for_each(|(name, load)| writeln!(f, "{}{:>8}", row(name, load.answered), load.failed))
    }
}
