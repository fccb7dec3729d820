//! Benchmarks of a running node, each beside a baseline that is taken in the same run.

mod create;
mod host;
mod runner;
mod stats;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use hotbed_client::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Benchmarks the node that E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY name.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Time create, and create through to the first output, beside the bare VMM's restore
    Create(create::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Cli::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("hotbed-loadtest: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

async fn run(cli: Cli) -> anyhow::Result<()> {
    let Benchmark::Create(options) = cli.benchmark;
    let report = create::run(Client::from_env()?, &options, stop_on_signal()?).await?;
    let text = if cli.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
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
