//! The `rl` benchmark: rollouts from forks of a prepared repository, beside a cold boot and a set-up for each.

use std::{
    cell::Cell,
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use futures_util::future::join_all;
use hotbed_protocol::{
    api::{NewSnapshot, Sandbox},
    node::{MAX_CHILDREN, REPORT_INTERVAL},
};
use serde::Serialize;
use tokio::time::sleep;

use crate::{
    aim::Aim,
    bench::{Bench, Conditions, make_repository},
    outcome::{Findings, Plot},
    say,
    stats::{self, Summary},
};

#[derive(Args)]
pub(crate) struct Options {
    /// How many rollouts run side by side
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=MAX_CHILDREN as i64))]
    width: u32,
    /// How often the prepared sandbox is forked into that many
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// How often the baseline boots that many
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=10_000))]
    baselines: u32,
    /// How many commands a rollout runs
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    steps: u32,
    /// How long it thinks before each of them but the first
    #[arg(long, default_value_t = 2000)]
    think_ms: u32,
    /// How many files of Python's library the repository has
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    files: u32,
}

#[derive(Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    width: u32,
    steps: u32,
    think_ms: u32,
    files: u32,
    forked: Way,
    booted: Way,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Way {
    /// Over the whole time, with the forks' one set-up.
    rollouts_per_min: f64,
    /// How far the available memory of all nodes fell, at most.
    peak_mib: u64,
    /// From the start of its round until a rollout has its repository, and until it has ended.
    ready: Summary,
    whole: Summary,
}

pub(crate) async fn run(bench: &Bench, options: &Options) -> anyhow::Result<Report> {
    let &Options { width, rounds, baselines, steps, think_ms, files } = options;
    let set_up = format!("{} && python3 -m compileall -q usr", make_repository(files));
    let disk_only = NewSnapshot { name: Some(bench.name.clone()), memory: Some(false), ..NewSnapshot::default() };
    bench.client.snapshot(&bench.create().await?.sandbox.sandbox_id, &disk_only).await.context("a snapshot failed")?;
    bench.kill_all().await?;

    say(format_args!("running {rounds} rounds of {width} forks"));
    let forked = measure(bench, async {
        let (source, mut times) = (bench.create().await?.sandbox, Vec::new());
        bench.shell(&source, &set_up).await?;
        for _ in 0..rounds {
            let (began, children) = (Instant::now(), bench.fork(&source, width).await?.made);
            times.extend(join_all(children.iter().map(|child| rollout(bench, options, child, began))).await);
        }
        Ok(times)
    });
    let forked = forked.await?;

    say(format_args!("running {baselines} rounds of {width} boots"));
    let booted = measure(bench, async {
        let mut times = Vec::new();
        for _ in 0..baselines {
            let began = Instant::now();
            let from_cold = async |_| {
                let sandbox = bench.create_of(&bench.name).await?.sandbox;
                bench.shell(&sandbox, &set_up).await?;
                rollout(bench, options, &sandbox, began).await
            };
            times.extend(join_all((0..width).map(from_cold)).await);
        }
        Ok(times)
    });
    let booted = booted.await?;
    let aims = vec![
        Aim::at_least("Rollouts", [forked.rollouts_per_min, booted.rollouts_per_min], "a minute", 1.0),
        Aim::at_most("Peak memory", [forked.peak_mib as f64, booted.peak_mib.max(1) as f64], "MiB", 1.0),
    ];
    Ok(Report { conditions: bench.conditions.clone(), width, steps, think_ms, files, forked, booted, aims })
}

/// Each step changes a file, asks git what has changed, and runs the file. It must see its own changes alone.
async fn rollout(bench: &Bench, options: &Options, sandbox: &Sandbox, began: Instant) -> anyhow::Result<[Duration; 2]> {
    let (ready, id) = (began.elapsed(), &sandbox.sandbox_id);
    for step in 1..=options.steps {
        if step > 1 {
            bench.unless_stopped(sleep(Duration::from_millis(options.think_ms.into()))).await?;
        }
        let script = format!("cd made && echo 'print(\"{id}\")' >>task.py && git status -s task.py && python3 task.py");
        let printed = bench.shell(sandbox, &script).await?;
        let expected = format!("?? task.py\n{}", format!("{id}\n").repeat(step as usize));
        ensure!(printed == expected, "step {step} of a rollout printed {printed:?}");
    }
    bench.client.kill(id).await.context("a kill failed")?;
    Ok([ready, began.elapsed()])
}

async fn measure(
    bench: &Bench,
    work: impl Future<Output = anyhow::Result<Vec<anyhow::Result<[Duration; 2]>>>>,
) -> anyhow::Result<Way> {
    let available = async || {
        let nodes = bench.client.nodes().await?;
        anyhow::Ok(nodes.iter().filter_map(|node| node.memory).map(|memory| memory.available_mib).sum::<u64>())
    };
    bench.unless_stopped(sleep(3 * REPORT_INTERVAL)).await?;
    let (before, began) = (available().await?, Instant::now());
    let least = Cell::new(before);
    let watch = async {
        loop {
            sleep(REPORT_INTERVAL / 2).await;
            least.set(available().await.unwrap_or(before).min(least.get()));
        }
    };
    let times = tokio::select! { times = work => times?, never = watch => never };
    let (times, took) = (times.into_iter().collect::<anyhow::Result<Vec<_>>>()?, began.elapsed());
    bench.kill_all().await?;
    let [ready, whole] = [0, 1].map(|it| Summary::of(times.iter().map(|pair| pair[it])).expect("there is a rollout"));
    let rollouts_per_min = 60.0 * times.len() as f64 / took.as_secs_f64();
    Ok(Way { rollouts_per_min, peak_mib: before - least.get(), ready, whole })
}

impl Report {
    fn ways(&self) -> [(&'static str, &Way); 2] {
        [("from a fork", &self.forked), ("boot and set-up (baseline)", &self.booted)]
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        vec![
            Plot::new("Until a rollout has its repository", self.ways().map(|(name, way)| (name, Some(way.ready)))),
            Plot::new("Until it has ended", self.ways().map(|(name, way)| (name, Some(way.whole)))),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { conditions, width, steps, think_ms, files, .. } = self;
        writeln!(f, "{conditions}")?;
        writeln!(f, "Load:  {width} at a time, {steps} steps {think_ms} ms apart, in a repository of {files} files\n")?;
        writeln!(f, "{}{:>14}{:>10}{:>10}", stats::heading("A rollout"), "p50 ready ms", "a minute", "peak MiB")?;
        self.ways().iter().try_for_each(|(name, Way { rollouts_per_min, peak_mib, ready, whole })| {
            let row = stats::row(name, Some(*whole));
            writeln!(f, "{row}{:>14.0}{rollouts_per_min:>10.1}{peak_mib:>10}", ready.p50_ms)
        })
    }
}
