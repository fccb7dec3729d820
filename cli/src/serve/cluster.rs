//! What a role needs to talk to the others: the secrets that they share, its link, and the way to a pool manager.

use std::{net::SocketAddr, process::ExitCode};

use anyhow::{Context, ensure};
use hotbed_images::repository::Backend;
use hotbed_link::{Link, Relay};
use hotbed_pool_manager::{SECRET_KEY_FILE, kept_secret};
use hotbed_protocol::Secret;

use crate::{output, settings::Settings};

const CLUSTER_TOKEN_FILE: &str = "cluster-token";

pub(super) fn cluster_token(settings: &Settings) -> anyhow::Result<Secret> {
    shared_secret(settings, "cluster_token", &settings.cluster_token, CLUSTER_TOKEN_FILE)
}

pub(super) fn secret_key(settings: &Settings) -> anyhow::Result<Secret> {
    shared_secret(settings, "secret_key", &settings.secret_key, SECRET_KEY_FILE)
}

/// A host of a cluster makes none of its own, since no other would have it.
fn shared_secret(settings: &Settings, key: &str, given: &Option<Secret>, file: &str) -> anyhow::Result<Secret> {
    ensure!(
        given.is_some() || settings.pool_managers.is_empty() || settings.data_dir.join(file).exists(),
        "pool_managers is set and {key} is not; give every host the same one, such as from `openssl rand -hex 32`"
    );
    Ok(given.clone().map_or_else(|| kept_secret(&settings.data_dir, file), Ok)?)
}

pub(super) fn link(settings: &Settings) -> anyhow::Result<Link> {
    Ok(if settings.pool_managers.is_empty() { Link::default() } else { Link::encrypted(&cluster_token(settings)?)? })
}

/// Where an edge or a runner sends its calls: to `only`, or in a cluster to a relay that it starts.
pub(super) async fn pool_manager(settings: &Settings, link: &Link, only: SocketAddr) -> anyhow::Result<SocketAddr> {
    if settings.pool_managers.is_empty() {
        return Ok(only);
    }
    let relay = Relay::bind(link.clone(), settings.pool_managers.clone()).await.context("cannot listen on loopback")?;
    let address = relay.address();
    tokio::spawn(relay.serve());
    Ok(address)
}

pub(super) fn check_runner(settings: &Settings) -> anyhow::Result<()> {
    let (listen, is_alone) = (settings.runner.listen, settings.pool_managers.is_empty());
    ensure!(!is_alone || !settings.peers.enabled, "peers.enabled needs a cluster; set pool_managers");
    ensure!(
        is_alone || !listen.ip().is_unspecified(),
        "runner.listen is {listen}; in a cluster it must be the address at which other hosts reach this one"
    );
    if !is_alone && settings.repository.backend == Backend::PosixFs && settings.repository.path.is_none() {
        tracing::warn!("the repository is in the data directory, so no other node can take over what this one has");
    }
    Ok(())
}

/// `hotbed move-catalog`.
pub(crate) fn move_catalog(settings: Settings) -> anyhow::Result<ExitCode> {
    let url = settings.pool_manager.database_url.context(
        "pool_manager.database_url is not set; name an empty database there, or in HOTBED_POOL_MANAGER_DATABASE_URL",
    )?;
    let rows = tokio::runtime::Runtime::new()?.block_on(hotbed_pool_manager::move_catalog(&settings.data_dir, &url))?;
    output::print(&format!("Moved {rows} rows. From now on this node needs pool_manager.database_url.\n"))?;
    Ok(ExitCode::SUCCESS)
}
