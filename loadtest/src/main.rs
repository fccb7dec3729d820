//! Benchmarks of a running node, each beside a baseline that is taken in the same run.

mod aim;
mod bench;
mod create;
mod density;
mod disk;
mod fork;
mod functions;
mod host;
mod lazy;
mod noise;
mod pause;
mod pools;
mod process;
mod proxy;
mod runner;
mod scale;
mod stats;

use std::{
    fmt::Display,
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context;
use clap::{Parser, Subcommand};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::bench::Bench;

/// Benchmarks the node that E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY name.
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Cli {
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    json: bool,
    /// Also write the JSON to this file
    #[arg(long, global = true, value_name = "FILE")]
    save: Option<PathBuf>,
    /// The data directory of the node, through which its runner is found
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/hotbed")]
    data_dir: PathBuf,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Time create, and create through to the first output, beside the bare VMM's restore
    Create(create::Options),
    /// Measure the host memory of idle sandboxes beside the bare VMM's, and of guests that have worked
    Density(density::Options),
    /// Time pause, its way to the disk, and resume, beside the bare VMM's restore
    Pause(pause::Options),
    /// Time how long a fork or a snapshot stops its source, and sum the children's memory
    Fork(fork::Options),
    /// Measure the edge's throughput and latency beside nginx's, on the same upstream
    Proxy(proxy::Options),
    /// Measure the store's throughput beside qemu-storage-daemon's. It needs no node
    Disk(disk::Options),
    /// Time an empty node's start of a large template from S3, beside a download first. It starts its own nodes
    Lazy(lazy::Options),
    /// Time a function's first request beside booting and initialising it, then a burst and a deploy under load
    Functions(functions::Options),
    /// Simulate the sizing of a pool on steady, bursty and daily demand, beside fixed pools. It needs no node
    Pools(pools::Options),
    /// Time placement by a real pool manager and PostgreSQL, on simulated runners. It needs no node
    Scale(scale::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match Cli::parse().run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("hotbed-loadtest: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

impl Cli {
    async fn run(&self) -> anyhow::Result<()> {
        match &self.benchmark {
            Benchmark::Create(options) => self.report(async |bench| create::run(bench, options).await).await,
            Benchmark::Density(options) => {
                self.report(async |bench| density::run(bench, options, &self.data_dir).await).await
            }
            Benchmark::Pause(options) => self.report(async |bench| pause::run(bench, options).await).await,
            Benchmark::Fork(options) => self.report(async |bench| fork::run(bench, options).await).await,
            Benchmark::Proxy(options) => {
                self.report(async |bench| proxy::run(bench, options, &self.data_dir).await).await
            }
            Benchmark::Disk(options) => {
                let (options, stop) = (options.clone(), stop_on_signal()?);
                self.print(&tokio::task::spawn_blocking(move || disk::run(&options, &stop)).await??)
            }
            Benchmark::Lazy(options) => self.print(&lazy::run(options, &stop_on_signal()?).await?),
            Benchmark::Functions(options) => self.report(async |bench| functions::run(bench, options).await).await,
            Benchmark::Scale(options) => self.print(&scale::run(options, &stop_on_signal()?).await?),
            Benchmark::Pools(options) => self.print(&pools::run(options)),
        }
    }

    async fn report<T: Serialize + Display>(
        &self,
        benchmark: impl AsyncFnOnce(&Bench) -> anyhow::Result<T>,
    ) -> anyhow::Result<()> {
        self.print(&Bench::run(&self.data_dir, stop_on_signal()?, benchmark).await?)
    }

    fn print(&self, report: &(impl Serialize + Display)) -> anyhow::Result<()> {
        let (json, table) = (serde_json::to_string_pretty(report)?, report.to_string());
        writeln!(io::stdout(), "{}", if self.json { &json } else { table.trim_end() })?;
        let Some(path) = &self.save else { return Ok(()) };
        fs::write(path, json).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Signals only ask for a stop, since a benchmark has sandboxes to kill and a pool size to put back.
fn stop_on_signal() -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

/// A line on stderr. `eprintln!` would panic on a closed pipe, and so skip the tidying up.
fn say(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{line}");
}
