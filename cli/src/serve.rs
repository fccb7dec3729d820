//! The roles, alone and wired together as one node.

pub(crate) mod cluster;
mod display;
pub(crate) mod door;
mod process;

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::Arc,
    time::Duration,
};

use hotbed_images::{
    files,
    store::{Connection, Layout},
};
use hotbed_observe::Role;
use hotbed_pool_manager::PoolManager;
use hotbed_runner::{OnStop, Runner, Setup};
use tokio_util::sync::CancellationToken;

use self::{
    cluster::{cluster_token, secret_key},
    display::Display,
    process::{serve_metrics, until_signal},
};
use crate::{env, output, settings::Settings};

const ENVD: &[u8] = include_bytes!(env!("ENVD_PATH"));
const ALL_ROLES: &[Role] = &[Role::Edge, Role::PoolManager, Role::Runner];
/// Where benchmarks find the runner.
const RUNNER_ADDRESS_FILE: &str = "runner-address";

/// Runs every role in this process. They reach each other as in a cluster, over loopback.
pub(crate) fn up(mut settings: Settings, print_env: bool) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(
        settings.pool_managers.is_empty(),
        "pool_managers is set, so this host is one of a cluster; run `hotbed edge`, `hotbed pool-manager` or `hotbed runner`"
    );
    cluster::check_runner(&settings)?;
    hotbed_runner::host::require_root()?;
    let door = door::open(&settings)?;
    until_signal(&settings.clone(), ALL_ROLES, async move |stop| {
        serve_metrics(&settings, ALL_ROLES, false)?;
        let display = Display::new(stop.clone(), settings.log_format);
        let Some(runner) = open_runner(&settings, OnStop::Pause, &display, &stop).await? else { return Ok(()) };
        let (data_dir, token) = (&settings.data_dir, cluster_token(&settings)?);
        let manager = open_pool_manager(&settings).await?;

        let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let (manager_listener, runner_listener) = (bind_async(any_port)?, bind_async(any_port)?);
        let (manager_address, url) = (manager_listener.local_addr()?, door::url(&door)?);
        settings.edge.pool_manager = manager_address;
        publish_runner(data_dir, runner_listener.local_addr()?)?;
        door::publish(&door, &settings)?;
        let console = door::console_url(&door, &settings)?;

        // The runner stops first, while the pool manager can still hear that the sandboxes are paused and the edge can still
        // tell their clients. A role that fails stops the others in the same order.
        let runner_stopped = CancellationToken::new();
        let (ran, managed, served, ()) = tokio::join!(
            then_cancel(runner.serve(runner_listener, manager_address, token.clone(), stop.clone()), &runner_stopped),
            then_cancel(manager.serve(manager_listener, runner_stopped.clone()), &stop),
            then_cancel(hotbed_edge_proxy::serve(settings.edge.clone(), door, token, runner_stopped.clone()), &stop),
            async {
                if runner_stopped.run_until_cancelled(wait_until_healthy(manager_address)).await.is_some() {
                    console.iter().for_each(|url| display.say(&format!("console: {url}")));
                    announce(&display, &url, data_dir, print_env);
                }
            },
        );
        ran.and(managed).and(served)
    })
}

/// Runs the edge alone.
pub(crate) fn edge(mut settings: Settings, take_over: bool) -> anyhow::Result<ExitCode> {
    until_signal(&settings.clone(), &[Role::Edge], async |stop| {
        serve_metrics(&settings, &[Role::Edge], take_over)?;
        let door = door::open_alone(&settings, take_over)?;
        let (token, link) = (cluster_token(&settings)?, cluster::link(&settings)?);
        settings.edge.pool_manager = cluster::pool_manager(&settings, &link, settings.edge.pool_manager).await?;
        if settings.data_dir.is_dir() {
            door::publish(&door, &settings)?;
        }
        tracing::info!("the edge listens on {}", door::url(&door)?);
        Ok(hotbed_edge_proxy::serve_with(settings.edge, door, token, link, stop).await?)
    })
}

/// Runs the pool manager alone.
pub(crate) fn pool_manager(settings: Settings) -> anyhow::Result<ExitCode> {
    until_signal(&settings, &[Role::PoolManager], async |stop| {
        serve_metrics(&settings, &[Role::PoolManager], false)?;
        let (listener, manager) = (bind_async(settings.pool_manager.listen)?, open_pool_manager(&settings).await?);
        tracing::info!("the pool manager listens on {}", listener.local_addr()?);
        Ok(manager.serve(listener, stop).await?)
    })
}

/// Runs the runner alone.
pub(crate) fn runner(settings: Settings, drain_s: Option<u32>) -> anyhow::Result<ExitCode> {
    until_signal(&settings, &[Role::Runner], async |stop| {
        serve_metrics(&settings, &[Role::Runner], false)?;
        cluster::check_runner(&settings)?;
        let (listener, link) = (bind_async(settings.runner.listen)?, cluster::link(&settings)?);
        let Some(runner) =
            open_runner(&settings, OnStop::Leave, &Display::plain(stop.clone(), settings.log_format), &stop).await?
        else {
            return Ok(());
        };
        publish_runner(&settings.data_dir, listener.local_addr()?)?;
        tracing::info!("the runner listens on {}", listener.local_addr()?);
        let manager = cluster::pool_manager(&settings, &link, settings.runner.pool_manager).await?;
        let runner = runner.with_link(link).with_peers(settings.peers.clone());
        let runner = drain_s.into_iter().fold(runner, |runner, it| runner.leaving(Duration::from_secs(it.into())));
        Ok(runner.serve(listener, manager, cluster_token(&settings)?, stop).await?)
    })
}

/// Builds the guest's assets.
pub(crate) fn prepare(settings: Settings) -> anyhow::Result<ExitCode> {
    until_signal(&settings.clone(), &[], async |stop| {
        let display = Display::new(stop, settings.log_format);
        let build = move || hotbed_runner::prepare_assets(&settings.guest, &settings.data_dir, &*display);
        Ok(tokio::task::spawn_blocking(build).await??)
    })
}

/// Runs the store, until the runner tells it to stop.
pub(crate) fn store(data_dir: PathBuf) -> anyhow::Result<ExitCode> {
    let _traces = process::set_up(&Settings { log: "warn".into(), ..Settings::default() }, &[])?;
    hotbed_images::store::serve(&Layout::new(&data_dir), Connection::inherit(std::io::stdin()))?;
    Ok(ExitCode::SUCCESS)
}

/// Runs an egress proxy, until its runner and its VMs have ended.
pub(crate) fn egress(socket: PathBuf) -> anyhow::Result<ExitCode> {
    let _traces = process::set_up(&Settings { log: "warn".into(), ..Settings::default() }, &[])?;
    tokio::runtime::Runtime::new()?.block_on(hotbed_runner::serve_egress(&socket))?;
    Ok(ExitCode::SUCCESS)
}

/// Takes a port, or says why it cannot be had.
pub(crate) fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| match error.kind() {
        std::io::ErrorKind::AddrInUse => {
            anyhow::anyhow!("{address} is in use; stop what listens there, or choose another address with --listen")
        }
        _ => anyhow::anyhow!("cannot listen on {address}: {error}"),
    })?;
    // The standard library's queue of 128 is too short for a batch of clients that start together.
    rustix::net::listen(&listener, 4096)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn bind_async(address: SocketAddr) -> anyhow::Result<tokio::net::TcpListener> {
    Ok(tokio::net::TcpListener::from_std(bind(address)?)?)
}

fn publish_runner(data_dir: &Path, address: SocketAddr) -> anyhow::Result<()> {
    Ok(files::write_durably(data_dir, RUNNER_ADDRESS_FILE, format!("{address}\n").as_bytes())?)
}

async fn open_pool_manager(settings: &Settings) -> anyhow::Result<PoolManager> {
    let setup = hotbed_pool_manager::Setup {
        settings: settings.pool_manager.clone(),
        builds: settings.builds.clone(),
        data_dir: settings.data_dir.clone(),
        cluster_token: cluster_token(settings)?,
        secret_key: secret_key(settings)?,
        link: cluster::link(settings)?,
    };
    Ok(PoolManager::open_as(setup).await?)
}

/// `None` if the node was stopped first.
async fn open_runner(
    settings: &Settings,
    on_stop: OnStop,
    display: &Arc<Display>,
    stop: &CancellationToken,
) -> anyhow::Result<Option<Runner>> {
    hotbed_runner::host::require_root()?;
    let setup = Setup {
        settings: settings.runner.clone(),
        guest: settings.guest.clone(),
        network: settings.network.clone(),
        limits: settings.limits.clone(),
        memory: settings.memory.clone(),
        registries: settings.registries.clone(),
        repository: settings.repository.clone(),
        cache: settings.cache.clone(),
        secret_key: secret_key(settings)?,
        data_dir: settings.data_dir.clone(),
        envd: ENVD,
        store_command: |data_dir| helper_command(["store", "--data-dir"], data_dir),
        egress_command: |socket| helper_command(["egress", "--socket"], socket),
        progress: display.clone(),
        on_stop,
    };
    let runner = stop.run_until_cancelled(Runner::open(setup)).await.transpose()?;
    runner.iter().flat_map(Runner::summary).for_each(|line| display.say(&line));
    Ok(runner)
}

fn helper_command(args: [&str; 2], path: &Path) -> Command {
    // This very program, even if an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("hotbed").args(args).arg(path);
    command
}

async fn then_cancel<E: Into<anyhow::Error>>(
    role: impl Future<Output = Result<(), E>>,
    next: &CancellationToken,
) -> anyhow::Result<()> {
    let _next = next.drop_guard_ref();
    role.await.map_err(Into::into)
}

async fn wait_until_healthy(pool_manager: SocketAddr) {
    let Ok(client) = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).build() else { return };
    while !client.get(format!("http://{pool_manager}/health")).send().await.is_ok_and(|it| it.status().is_success()) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn announce(display: &Display, url: &str, data_dir: &Path, print_env: bool) {
    if !print_env {
        let dir = output::quote(&data_dir.to_string_lossy());
        return display.say(&format!(
            "Hotbed is ready at {url}. To connect:\n\n  eval \"$(sudo hotbed env --data-dir {dir})\"\n"
        ));
    }
    display.say(&format!("Hotbed is ready at {url}. Paste these lines into another shell:\n"));
    if let Err(error) = env::exports(data_dir).and_then(|lines| Ok(output::print(&lines)?)) {
        output::report(&error);
    }
}
