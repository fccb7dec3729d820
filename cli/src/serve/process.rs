//! What every serving process sets up: its log, its limits and its signals.

use std::{io::IsTerminal, process::ExitCode};

use anyhow::Context;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// Libraries that log every connection and request that does not go as planned. Hotbed says what matters of that.
const NOISY: [&str; 4] = ["pingora_core", "fuser", "libublk", "sqlx"];

/// Starts the log, filtered by `log`, and lifts the limit on open files.
pub(super) fn set_up(log: &str) -> anyhow::Result<()> {
    let wanted: Targets = log.parse().context("cannot read the `log` setting")?;
    let quiet = NOISY.into_iter().filter(|noisy| wanted.iter().all(|(target, _)| !target.starts_with(noisy)));
    let quiet: Vec<_> =
        quiet.filter(|noisy| wanted.would_enable(noisy, &Level::WARN)).map(|it| (it, Level::ERROR)).collect();
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry()
        .with(lines.log_internal_errors(false))
        .with(wanted.with_targets(quiet))
        .try_init()?;

    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")
}

/// Runs `work`, and cancels its token on SIGTERM, SIGINT or SIGHUP.
pub(super) fn until_signal(
    log: &str,
    work: impl AsyncFnOnce(CancellationToken) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    set_up(log)?;
    tokio::runtime::Runtime::new().context("cannot start the runtime")?.block_on(async {
        let stop = CancellationToken::new();
        for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
            if kind == SignalKind::hangup() && ignores_hangup() {
                continue;
            }
            let (mut signal, stop) = (signal(kind).context("cannot watch for signals")?, stop.clone());
            tokio::spawn(async move {
                signal.recv().await;
                stop.cancel();
            });
        }
        work(stop).await.map(|()| ExitCode::SUCCESS)
    })
}

/// Whether the process was started by `nohup`, or the like.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 != 0)
}
