//! Benchmarks of a node or a cluster, each beside a baseline that is taken in the same run.

mod aim;
mod bench;
mod benchmark;
mod command;
mod create;
mod density;
mod disk;
mod fork;
mod functions;
mod growth;
mod host;
mod html;
mod lazy;
mod node;
mod noise;
mod outcome;
mod pace;
mod pause;
mod peers;
mod pools;
mod process;
mod proxy;
mod rl;
mod runner;
mod s3;
mod scale;
mod site;
mod stats;
mod suite;

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context;
use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{benchmark::Benchmark, site::Site};

/// Benchmarks the node or the cluster that E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY name.
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Cli {
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    json: bool,
    /// Also write the JSON to this file
    #[arg(long, global = true, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    site: Site,
    #[command(subcommand)]
    job: Job,
}

#[derive(Subcommand)]
enum Job {
    /// Run every benchmark, and write a report as JSON and as HTML
    All(suite::Options),
    #[command(flatten)]
    One(Benchmark),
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
    async fn run(mut self) -> anyhow::Result<()> {
        self.site.stop = stop_on_signal()?;
        match &self.job {
            Job::All(options) => {
                let suite = suite::run(&self.site, options).await?;
                self.print(&suite.json(), &suite.to_string())?;
                suite.check()
            }
            Job::One(benchmark) => {
                let outcome = benchmark.run(&self.site).await?;
                self.print(&outcome.json, &outcome.table)
            }
        }
    }

    fn print(&self, json: &serde_json::Value, table: &str) -> anyhow::Result<()> {
        let json = serde_json::to_string_pretty(json)?;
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
