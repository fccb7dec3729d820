//! What every serving process sets up: its log, its metrics, its limits and its signals.

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::Context;
use hotbed_observe::{Role, Scraper, Traces};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use crate::settings::Settings;

const PORT_POLL: Duration = Duration::from_millis(250);

/// Starts the log and the traces, and lifts the limit on open files.
pub(super) fn set_up(settings: &Settings, roles: &[Role]) -> anyhow::Result<Traces> {
    let service = match roles {
        [Role::Edge] => "hotbed-edge",
        [Role::PoolManager] => "hotbed-pool-manager",
        [Role::Runner] => "hotbed-runner",
        _ => "hotbed",
    };
    let traces = hotbed_observe::start(service, &settings.log, settings.log_format, &settings.telemetry)?;
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")?;
    Ok(traces)
}

/// Serves the metrics of `roles` from now on, if the settings ask for that. With `inherits`, the port may still be that
/// of a process which this one takes over from.
pub(super) fn serve_metrics(settings: &Settings, roles: &'static [Role], inherits: bool) -> anyhow::Result<()> {
    let Some(address) = settings.telemetry.metrics_listen else { return Ok(()) };
    let bind = |address: SocketAddr| {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener))
    };
    let (scraper, mut bound) = (Scraper::install(roles)?, bind(address));
    if let Some(error) = bound.as_ref().err().filter(|it| !inherits || it.kind() != std::io::ErrorKind::AddrInUse) {
        anyhow::bail!("cannot serve metrics on {address}: {error}; each process needs a --metrics-listen of its own");
    }
    tokio::spawn(async move {
        loop {
            if let Ok(listener) = bound {
                tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
                return scraper.serve(listener).await;
            }
            tokio::time::sleep(PORT_POLL).await;
            bound = bind(address);
        }
    });
    Ok(())
}

/// Runs `work`, and cancels its token on SIGTERM, SIGINT or SIGHUP.
pub(super) fn until_signal(
    settings: &Settings,
    roles: &[Role],
    work: impl AsyncFnOnce(CancellationToken) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    let _traces = set_up(settings, roles)?;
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
