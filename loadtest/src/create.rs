//! The `create` benchmark.
//!
//! First the pool is emptied, and bare restores take turns with creates that must miss, one at a time. Then the pool
//! is filled, and creates arrive at a fixed rate whether or not earlier ones are done. Each is timed from when it was
//! due, so a node that falls behind cannot slow the test down and hide it.

mod report;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hotbed_client::{Client, Envd, Filter, exit_code};
use hotbed_protocol::{
    SandboxId, SnapshotId,
    api::{BASE_TEMPLATE, NewSandbox},
    envd::process::{Config, Output, StartRequest},
    node::Baseline,
};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use self::report::{Conditions, Report};
use crate::{host::Host, runner::Runner, say};

/// How long a sandbox lives if this process is killed before it can tidy up.
const SANDBOX_TIMEOUT_S: u32 = 300;
/// How long the pool may go without coming nearer to its size.
const POOL_PATIENCE: Duration = Duration::from_secs(300);
const POOL_POLL: Duration = Duration::from_millis(100);
/// tokio's timers are up to 2 ms late, which would count against the node. A thread sleeps for this last stretch.
const PRECISE_SLEEP: Duration = Duration::from_millis(5);
const INTERRUPTED: &str = "interrupted";

#[derive(Args)]
pub(crate) struct Options {
    /// The data directory of the node, through which its runner is found
    #[arg(long, value_name = "DIR", default_value = "/var/lib/hotbed")]
    data_dir: PathBuf,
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

pub(crate) async fn run(client: Client, options: &Options, stop: CancellationToken) -> anyhow::Result<Report> {
    let runner = Runner::find(&options.data_dir)?;
    let node = runner.report().await?;
    let base = node.snapshots.iter().find(|snapshot| snapshot.builtin.as_deref() == Some(BASE_TEMPLATE));
    let base = base.context("the node has not made `base` yet; wait until GET /health succeeds")?;
    let size_before = client.pool(BASE_TEMPLATE).await?.size;

    let labels = [("hotbed-loadtest".to_owned(), SandboxId::random().to_string())].into();
    let bench = Bench { client, labels, stop };
    let samples = bench.measure(&runner, &base.id, options).await;
    let killed = bench.kill_leftovers().await.context("cannot kill the test's sandboxes");
    let restored = bench.restore_pool(size_before).await.context("cannot put the pool's size back");
    for error in [&killed, &restored].into_iter().filter_map(|tidied| tidied.as_ref().err()) {
        say(format_args!("hotbed-loadtest: {error:#}"));
    }
    let samples = samples?;
    ensure!(killed.is_ok() && restored.is_ok(), "the node was not left as it was found");

    let conditions = Conditions {
        vmm: node.vmm,
        emulated: node.emulated,
        guest: base.resources,
        host: Host::this(),
        rate_per_s: options.rate,
        pool_size: options.pool,
        other_sandboxes: node.sandboxes.len(),
    };
    Ok(Report::new(conditions, &samples))
}

#[derive(Clone)]
struct Bench {
    client: Client,
    /// On every sandbox of this run, so that one whose create seemed to fail is found too.
    labels: BTreeMap<String, String>,
    stop: CancellationToken,
}

impl Bench {
    async fn measure(&self, runner: &Runner, snapshot: &SnapshotId, options: &Options) -> anyhow::Result<Samples> {
        let mut samples = Samples::default();
        say(format_args!("timing {0} bare restores and {0} creates with an empty pool", options.baselines));
        self.settle_pool(0).await?;
        // Not counted: a cold page cache would make the baseline easy to beat.
        runner.baseline(snapshot).await?;
        for _ in 0..options.baselines {
            ensure!(!self.stop.is_cancelled(), INTERRUPTED);
            samples.baselines.push(runner.baseline(snapshot).await?);
            samples.without_pool.push(self.clone().round(Instant::now()).await?);
        }

        say(format_args!(
            "timing {} creates at {} a second, with a pool of {}",
            options.count, options.rate, options.pool
        ));
        self.settle_pool(options.pool).await?;
        samples.at_rate = self.at_rate(options.count, options.rate).await?;
        Ok(samples)
    }

    async fn at_rate(&self, count: u32, rate: f64) -> anyhow::Result<Vec<Round>> {
        let (began, mut rounds) = (Instant::now(), JoinSet::new());
        let failed = self.stop.child_token();
        for index in 0..count {
            let due = began + Duration::from_secs_f64(f64::from(index) / rate);
            if failed.run_until_cancelled(sleep_until(due)).await.is_none() {
                break;
            }
            let (round, failed) = (self.clone().round(due), failed.clone());
            rounds.spawn(async move { round.await.inspect_err(|_| failed.cancel()) });
        }
        // Every round is waited for, even after a failure: a create that was cut off could land after the tidying up.
        let rounds = rounds.join_all().await;
        ensure!(!self.stop.is_cancelled(), INTERRUPTED);
        rounds.into_iter().collect()
    }

    async fn round(self, due: Instant) -> anyhow::Result<Round> {
        let new = NewSandbox {
            template_id: BASE_TEMPLATE.to_owned(),
            timeout: Some(SANDBOX_TIMEOUT_S),
            metadata: Some(self.labels),
            ..NewSandbox::default()
        };
        let created = self.client.create(&new).await.context("a create failed")?;
        let create = due.elapsed();
        let envd = self.client.envd(&created.sandbox)?;
        let answered = self.stop.run_until_cancelled(first_output(&envd)).await.context(INTERRUPTED)?;
        let first_output = answered.context("a first command failed")? - due;
        self.client.kill(&created.sandbox.sandbox_id).await.context("a kill failed")?;
        Ok(Round { pool_hit: created.pool_hit, create, first_output })
    }

    /// Sets the pool's size, and waits until it holds exactly that many.
    async fn settle_pool(&self, size: u32) -> anyhow::Result<()> {
        let mut pool = self.client.set_pool(BASE_TEMPLATE, Some(size)).await?;
        let (mut nearest, mut since) = (u32::MAX, Instant::now());
        while pool.warm != size {
            if pool.warm.abs_diff(size) < nearest {
                (nearest, since) = (pool.warm.abs_diff(size), Instant::now());
            }
            ensure!(
                since.elapsed() < POOL_PATIENCE,
                "the pool stays at {} of {size} VMs; see the node's log",
                pool.warm
            );
            self.stop.run_until_cancelled(sleep(POOL_POLL)).await.context(INTERRUPTED)?;
            pool = self.client.pool(BASE_TEMPLATE).await?;
        }
        Ok(())
    }

    async fn kill_leftovers(&self) -> Result<(), hotbed_client::Error> {
        let mut outcome = Ok(());
        for left in self.client.list(&Filter { metadata: self.labels.clone(), ..Filter::default() }).await? {
            match self.client.kill(&left.sandbox.sandbox_id).await {
                Err(error) if !error.is_not_found() => outcome = Err(error),
                _ => {}
            }
        }
        outcome
    }

    /// A size that came from the node's settings is not pinned, so that it still follows them.
    async fn restore_pool(&self, size: u32) -> Result<(), hotbed_client::Error> {
        if self.client.set_pool(BASE_TEMPLATE, None).await?.size != size {
            self.client.set_pool(BASE_TEMPLATE, Some(size)).await?;
        }
        Ok(())
    }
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
