//! The `pause` benchmark: a pause's answer and its way to the disk, and a resume at each stage of that way.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hotbed_protocol::{
    SandboxId, SnapshotId,
    api::{NewSnapshot, Pause, Resume, Sandbox},
    node::Durability,
};
use serde::Serialize;

use crate::{
    aim::Aim,
    bench::{Bench, Conditions, DIRTY_FILE, LIFETIME_S},
    outcome::{Findings, Plot},
    say,
    stats::{self, Summary},
};

#[derive(Args)]
pub(crate) struct Options {
    /// How many MiB each guest writes to its RAM first. Each size is timed apart, and must fit half of the RAM
    #[arg(long, value_name = "MIB", value_delimiter = ',', default_value = "0,16,256")]
    dirty: Vec<u32>,
    /// How many times to time each thing
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// The node's runner.pause_linger_ms, from which the middle of a capture is worked out
    #[arg(long, value_name = "MS", default_value_t = 2000)]
    linger_ms: u32,
}

#[derive(Default)]
struct Samples {
    default_pause: Vec<Duration>,
    resume_after_default: Vec<Duration>,
    pause: Vec<Duration>,
    to_local: Vec<Duration>,
    to_committed: Vec<Duration>,
    resume_lingering: Vec<Duration>,
    resume_mid_capture: Vec<Duration>,
    resume_from_disk: Vec<Duration>,
    baseline: Vec<Duration>,
}

/// The figures for one dirty size. The times to a level count from a `resident` pause, so they include the lingering.
#[derive(Debug, Serialize)]
struct Figures {
    dirty_mib: u32,
    /// Until it is `local`.
    default_pause: Summary,
    resume_after_default: Summary,
    /// One that asks for `resident`.
    pause: Summary,
    to_local: Summary,
    to_committed: Summary,
    resume_lingering: Summary,
    /// Only those that found the pause still `resident`, so there may be none.
    resume_mid_capture: Option<Summary>,
    resume_from_disk: Summary,
    baseline: Summary,
}

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    linger_ms: u32,
    sizes: Vec<Figures>,
    aims: Vec<Aim>,
}

pub(crate) async fn run(bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let linger = Duration::from_millis(options.linger_ms.into());
    let mut sizes = Vec::new();
    for &dirty_mib in &options.dirty {
        say(format_args!("timing {} rounds with {dirty_mib} MiB dirty", options.rounds));
        let (flat, mut samples) = (baseline_snapshot(bench, dirty_mib).await?, Samples::default());
        for _ in 0..options.rounds {
            round(bench, dirty_mib, linger, &mut samples).await?;
            samples.baseline.push(Duration::from_micros(bench.runner.baseline(&flat).await?.restore_us));
        }
        bench.delete_snapshots().await?;
        let of = |times| Summary::of(times).expect("there is at least one round");
        sizes.push(Figures {
            dirty_mib,
            default_pause: of(samples.default_pause),
            resume_after_default: of(samples.resume_after_default),
            pause: of(samples.pause),
            to_local: of(samples.to_local),
            to_committed: of(samples.to_committed),
            resume_lingering: of(samples.resume_lingering),
            resume_mid_capture: Summary::of(samples.resume_mid_capture),
            resume_from_disk: of(samples.resume_from_disk),
            baseline: of(samples.baseline),
        });
    }
    let aims = sizes.iter().flat_map(Figures::aims).collect();
    Ok(Report { conditions: bench.conditions.clone(), linger_ms: options.linger_ms, sizes, aims })
}

/// A snapshot of a guest like those that are timed, by the id that the runner knows it under.
async fn baseline_snapshot(bench: &Bench, dirty_mib: u32) -> anyhow::Result<SnapshotId> {
    let sandbox = bench.dirty_sandbox(dirty_mib, 0).await?;
    let before = bench.runner.report().await?.snapshots;
    let new = NewSnapshot { name: Some(bench.name.clone()), ..NewSnapshot::default() };
    bench.client.snapshot(&sandbox.sandbox_id, &new).await.context("a snapshot failed")?;
    bench.kill_all().await?;
    let mut added = bench.runner.report().await?.snapshots;
    added.retain(|held| before.iter().all(|old| old.id != held.id));
    let [held] = &added[..] else {
        anyhow::bail!("the runner gained {} snapshots, not one; is it quiet?", added.len())
    };
    // Not counted: a cold page cache would make the baseline easy to match.
    bench.runner.baseline(&held.id).await?;
    Ok(held.id.clone())
}

async fn round(bench: &Bench, dirty_mib: u32, linger: Duration, samples: &mut Samples) -> anyhow::Result<()> {
    let (sandbox, asked) = (bench.dirty_sandbox(dirty_mib, 0).await?, Instant::now());
    bench.client.pause(&sandbox.sandbox_id, &Pause::default()).await.context("a pause failed")?;
    samples.default_pause.push(asked.elapsed());
    samples.resume_after_default.push(resume(bench, &sandbox, dirty_mib).await?);
    bench.kill_all().await?;

    let sandbox = bench.dirty_sandbox(dirty_mib, 0).await?;
    pause(bench, &sandbox.sandbox_id, samples).await?;
    samples.resume_lingering.push(resume(bench, &sandbox, dirty_mib).await?);

    let asked = pause(bench, &sandbox.sandbox_id, samples).await?;
    let to_local = reached(bench, &sandbox.sandbox_id, Durability::Local).await? - asked;
    samples.to_local.push(to_local);
    samples.to_committed.push(reached(bench, &sandbox.sandbox_id, Durability::Committed).await? - asked);
    samples.resume_from_disk.push(resume(bench, &sandbox, dirty_mib).await?);
    bench.kill_all().await?;

    // A new sandbox, since the first has nothing dirty any more.
    ensure!(to_local > linger, "a pause was saved in {to_local:?}, before its lingering was over; set --linger-ms");
    let sandbox = bench.dirty_sandbox(dirty_mib, 0).await?;
    let asked = pause(bench, &sandbox.sandbox_id, samples).await?;
    bench.unless_stopped(tokio::time::sleep_until((asked + (linger + to_local) / 2).into())).await?;
    if bench.client.get(&sandbox.sandbox_id).await?.durability == Some(Durability::Resident) {
        samples.resume_mid_capture.push(resume(bench, &sandbox, dirty_mib).await?);
    }
    Ok(bench.kill_all().await?)
}

/// A `resident` one. Returns when it was asked for.
async fn pause(bench: &Bench, id: &SandboxId, samples: &mut Samples) -> anyhow::Result<Instant> {
    let (pause, asked) = (Pause { durability: Some(Durability::Resident), ..Pause::default() }, Instant::now());
    bench.client.pause(id, &pause).await.context("a pause failed")?;
    samples.pause.push(asked.elapsed());
    Ok(asked)
}

/// Returns when the pause was seen at `level`.
async fn reached(bench: &Bench, id: &SandboxId, level: Durability) -> anyhow::Result<Instant> {
    loop {
        let detail = bench.unless_stopped(bench.client.get_at(id, level)).await??;
        ensure!(
            detail.durability_error.is_none(),
            "a pause was not saved: {}",
            detail.durability_error.unwrap_or_default()
        );
        if detail.durability.context("a paused sandbox runs again")? >= level {
            return Ok(Instant::now());
        }
    }
}

/// Times a resume, and then checks that the guest answers and has what it wrote.
async fn resume(bench: &Bench, sandbox: &Sandbox, dirty_mib: u32) -> anyhow::Result<Duration> {
    let (resume, asked) = (Resume { timeout: Some(LIFETIME_S), ..Resume::default() }, Instant::now());
    bench.client.resume(&sandbox.sandbox_id, &resume).await.context("a resume failed")?;
    let took = asked.elapsed();
    bench.shell(sandbox, &format!("test $(stat -c %s {DIRTY_FILE}) = {}", u64::from(dirty_mib) << 20)).await?;
    Ok(took)
}

impl Figures {
    fn aims(&self) -> [Aim; 4] {
        let name = |what| format!("{} MiB dirty: {what}", self.dirty_mib);
        let from_disk = [self.resume_from_disk.p50_ms, self.baseline.p50_ms];
        [
            Aim::under(&name("slowest resident pause"), self.pause.max_ms, 100.0, " ms"),
            Aim::under(&name("slowest resume while lingering"), self.resume_lingering.max_ms, 50.0, " ms"),
            Aim::under(&name("slowest resume after a default pause"), self.resume_after_default.max_ms, 50.0, " ms"),
            Aim::at_most(&name("p50 resume from disk"), from_disk, "ms", 1.1),
        ]
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        let plot = |size: &Figures| {
            let rows = [
                ("default pause answers", Some(size.default_pause)),
                ("resume right after it", Some(size.resume_after_default)),
                ("resident pause answers", Some(size.pause)),
                ("until local", Some(size.to_local)),
                ("until committed", Some(size.to_committed)),
                ("resume while lingering", Some(size.resume_lingering)),
                ("resume in mid-capture", size.resume_mid_capture),
                ("resume from disk", Some(size.resume_from_disk)),
                ("bare VMM (baseline)", Some(size.baseline)),
            ];
            Plot::new(format!("{} MiB dirty", size.dirty_mib), rows)
        };
        self.sizes.iter().map(plot).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\nA pause lingers for {} ms.", self.conditions, self.linger_ms)?;
        self.plots().iter().try_for_each(|plot| stats::table(f, plot))
    }
}
