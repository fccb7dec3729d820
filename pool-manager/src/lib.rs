//! The public API, the catalog and placement.
//!
//! The catalog says which sandboxes exist, and their runners say whether they run or are paused. A change to a sandbox
//! tells both, under its lock. Whatever a failure leaves half done, the next report puts right.

mod admission;
mod builds;
mod capture;
mod catalog;
mod checkpoints;
mod copies;
mod create;
mod doze;
mod error;
mod evacuation;
mod events;
mod fleet;
mod functions;
mod http;
mod kept;
mod keys;
mod lifecycle;
mod locks;
mod measure;
mod member;
mod membership;
mod moves;
mod network;
mod nodes;
mod pause;
mod peers;
mod placement;
mod pools;
mod quota;
mod reconcile;
mod removal;
mod roster;
mod runners;
mod sandbox;
mod sealing;
mod settings;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;
mod webhooks;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use hotbed_link::{Link, Listener};
use hotbed_protocol::{SandboxId, Secret, SnapshotId};
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::Notify};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use crate::{
    builds::BuildSettings,
    catalog::move_catalog,
    error::OpenError,
    kept::{SECRET_KEY_FILE, kept_secret},
    settings::Settings,
};
use crate::{
    builds::Builds, catalog::Catalog, events::Events, fleet::Fleet, functions::Functions, keys::Keys, locks::Locks,
    member::Member, membership::Membership, quota::StoredBytes, reconcile::Orphans, roster::Roster, runners::Runners,
    sealing::Sealer, templates::Templates, tenants::Tenants, webhooks::Webhooks,
};

/// The file in the data directory that holds the owner's copy of the API key.
pub const API_KEY_FILE: &str = "api-key";
/// How long a stop waits for the calls that are under way.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// The role that serves the public API and decides where sandboxes run.
pub struct PoolManager(Role);

enum Role {
    Alone(Arc<Manager>, Link),
    /// One of those that share a catalog in PostgreSQL.
    Member(Box<Member>),
}

/// What a pool manager is given.
#[derive(Debug, Clone)]
pub struct Setup {
    /// The `[pool_manager]` settings.
    pub settings: Settings,
    /// The `[builds]` settings.
    pub builds: BuildSettings,
    /// Where it keeps its files.
    pub data_dir: PathBuf,
    /// What the roles show each other.
    pub cluster_token: Secret,
    /// What encrypts functions' secrets.
    pub secret_key: Secret,
    /// How it talks to other roles.
    pub link: Link,
}

/// What every request shares.
struct Manager {
    settings: Settings,
    cluster_token: Secret,
    catalog: Catalog,
    keys: Keys,
    tenants: Tenants,
    stored: StoredBytes,
    templates: Templates,
    builds: Builds,
    functions: Functions,
    events: Events,
    webhooks: Webhooks,
    pool_book: Mutex<pools::Book>,
    peers: Mutex<peers::Peers>,
    pace: Mutex<reconcile::Pace>,
    membership: Membership,
    orphans: Orphans,
    roster: Roster,
    fleet: Fleet,
    runners: Runners,
    /// Held for each change to a sandbox.
    changing: Locks<SandboxId>,
    /// Held while a sandbox's row may exist ahead of its VM.
    starting: Locks<SandboxId>,
    /// Held while a snapshot is reserved and not yet published.
    taking: Locks<SnapshotId>,
    /// Told when there may be a deleted snapshot to remove.
    doomed: Notify,
    /// Held by a create, by tenant and idempotency key.
    keyed_creates: Locks<(String, String)>,
    /// Held for each change to a tenant or a key.
    administering: tokio::sync::Mutex<()>,
    /// Changes, which run to their end even if their caller goes away.
    tasks: TaskTracker,
}

impl PoolManager {
    /// Opens the catalog in `data_dir`. The first start makes it, and the API key.
    ///
    /// Builds have their default settings, and `secret_key` is the data directory's.
    pub async fn open(settings: Settings, data_dir: &Path, cluster_token: Secret) -> Result<Self, OpenError> {
        let secret_key = kept_secret(data_dir, SECRET_KEY_FILE)?;
        Self::open_with(settings, BuildSettings::default(), data_dir, cluster_token, secret_key).await
    }

    /// Like [`Self::open`], with the settings for builds and the key that encrypts functions' secrets.
    pub async fn open_with(
        settings: Settings,
        builds: BuildSettings,
        data_dir: &Path,
        cluster_token: Secret,
        secret_key: Secret,
    ) -> Result<Self, OpenError> {
        let link = Link::default();
        Self::open_as(Setup { settings, builds, data_dir: data_dir.into(), cluster_token, secret_key, link }).await
    }

    /// Opens the catalog that `setup` names. One in PostgreSQL is only looked at, until it is this pool manager's turn.
    pub async fn open_as(setup: Setup) -> Result<Self, OpenError> {
        setup.settings.check().and(setup.builds.check()).map_err(OpenError::Settings)?;
        Ok(Self(match setup.settings.database_url.clone() {
            Some(url) => Role::Member(Box::new(Member::open(setup, url).await?)),
            None => Role::Alone(Manager::open(&setup, Catalog::open(&setup.data_dir).await?).await?, setup.link),
        }))
    }

    /// Serves edges and runners until `stop` is cancelled.
    pub async fn serve(self, listener: TcpListener, stop: CancellationToken) -> io::Result<()> {
        match self.0 {
            Role::Alone(manager, link) => {
                let serving = axum::serve(Listener::new(listener, link), http::router(manager.clone()));
                manager
                    .run_until(serving.with_graceful_shutdown(stop.clone().cancelled_owned()).into_future(), &stop)
                    .await
            }
            Role::Member(member) => member.serve(listener, stop).await,
        }
    }
}

impl Manager {
    /// Nobody else may be using the catalog.
    async fn open(setup: &Setup, catalog: Catalog) -> Result<Arc<Self>, OpenError> {
        let Setup { settings, builds, data_dir, cluster_token, secret_key, link } = setup.clone();
        if settings.auto_pause_retention_s.is_none() {
            catalog.lift_default_retention().await?;
        }
        let sealer = Sealer(secret_key.clone());
        let manager = Self {
            membership: Membership::open(catalog.clone(), settings.cluster_id.as_ref()).await?,
            orphans: Orphans::new(sealer.clone()),
            keys: Keys::open(&catalog, &data_dir.join(API_KEY_FILE)).await?,
            tenants: Tenants::open(&catalog).await?,
            stored: StoredBytes::default(),
            templates: Templates::open(catalog.clone()).await?,
            builds: Builds::open(builds, &data_dir, &cluster_token)?,
            webhooks: Webhooks::new(secret_key),
            functions: Functions::open(catalog.clone(), sealer).await?,
            events: Events::default(),
            pool_book: Mutex::default(),
            peers: Mutex::default(),
            pace: Mutex::default(),
            doomed: Notify::new(),
            runners: Runners::new(cluster_token.clone(), link)?,
            roster: Roster::new(catalog.nodes().await?),
            fleet: Fleet::default(),
            changing: Locks::default(),
            starting: Locks::default(),
            taking: Locks::default(),
            keyed_creates: Locks::default(),
            administering: tokio::sync::Mutex::default(),
            tasks: TaskTracker::new(),
            settings,
            cluster_token,
            catalog,
        };
        manager.roster.closed().iter().for_each(|node| manager.fleet.set_open(node, false));
        manager.fail_interrupted_builds().await?;
        manager.take_up_functions().await?;
        Ok(Arc::new(manager))
    }

    /// Does the chores until `stop`, and then gives `serving` and the changes that are under way a moment to end.
    async fn run_until(
        self: &Arc<Self>,
        serving: impl Future<Output = io::Result<()>>,
        stop: &CancellationToken,
    ) -> io::Result<()> {
        let serving = async {
            serving.await?;
            self.tasks.close();
            self.tasks.wait().await;
            if let Err(error) = self.templates.store_spawns().await {
                tracing::warn!("cannot store the templates' counts: {error}");
            }
            self.catalog.close().await;
            Ok(())
        };
        let tidying = async {
            let chores = async {
                tokio::join!(
                    self.keep_tidy(),
                    self.keep_removing(),
                    self.keep_invoking(),
                    self.keep_clearing(),
                    self.keep_settling(),
                    self.keep_checkpointing(),
                    self.keep_publishing(),
                    self.keep_delivering(),
                    self.keep_measuring()
                )
            };
            stop.run_until_cancelled(Box::pin(chores)).await;
            self.functions.stopping.cancel();
            self.builds.jobs.stop();
            tokio::time::sleep(STOP_GRACE).await;
        };
        tokio::select! {
            result = serving => result,
            () = tidying => Ok(()),
        }
    }
}
