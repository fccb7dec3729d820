//! The public API, the catalog and placement.
//!
//! The catalog says which sandboxes exist, and their runners say whether they run or are paused. A change to a sandbox
//! tells both, under its lock. Whatever a failure leaves half done, the next report puts right.

mod admission;
mod builds;
mod capture;
mod catalog;
mod create;
mod doze;
mod error;
mod fleet;
mod functions;
mod http;
mod kept;
mod keys;
mod lifecycle;
mod locks;
mod network;
mod pause;
mod placement;
mod pools;
mod quota;
mod reconcile;
mod removal;
mod runners;
mod sandbox;
mod settings;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;

use std::{io, path::Path, sync::Arc, time::Duration};

use axum::serve::ListenerExt;
use hotbed_protocol::{SandboxId, Secret, SnapshotId};
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::Notify};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use crate::{
    builds::BuildSettings,
    error::OpenError,
    kept::{SECRET_KEY_FILE, kept_secret},
    settings::Settings,
};
use crate::{
    builds::Builds, catalog::Catalog, fleet::Fleet, functions::Functions, keys::Keys, locks::Locks, quota::StoredBytes,
    runners::Runners, templates::Templates, tenants::Tenants,
};

/// The file in the data directory that holds the owner's copy of the API key.
pub const API_KEY_FILE: &str = "api-key";
const CATALOG_FILE: &str = "catalog.db";
/// How long a stop waits for the calls that are under way.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// The role that serves the public API and decides where sandboxes run.
pub struct PoolManager(Arc<Manager>);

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
    pool_book: Mutex<pools::Book>,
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
        settings.check().and(builds.check()).map_err(OpenError::Settings)?;
        let catalog = Catalog::open(&data_dir.join(CATALOG_FILE)).await?;
        let manager = Manager {
            keys: Keys::open(&catalog, &data_dir.join(API_KEY_FILE)).await?,
            tenants: Tenants::open(&catalog).await?,
            stored: StoredBytes::default(),
            templates: Templates::open(catalog.clone()).await?,
            builds: Builds::open(builds, data_dir, &cluster_token)?,
            functions: Functions::open(catalog.clone(), secret_key).await?,
            pool_book: Mutex::default(),
            doomed: Notify::new(),
            runners: Runners::new(cluster_token.clone())?,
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
        manager.fail_interrupted_builds().await?;
        manager.take_up_functions().await?;
        Ok(Self(Arc::new(manager)))
    }

    /// Serves edges and runners until `stop` is cancelled.
    pub async fn serve(self, listener: TcpListener, stop: CancellationToken) -> io::Result<()> {
        let manager = self.0;
        let listener = listener.tap_io(|stream| {
            // It fails only on a connection that is already broken.
            let _ = stream.set_nodelay(true);
        });
        let serving = async {
            let router = http::router(manager.clone());
            axum::serve(listener, router).with_graceful_shutdown(stop.clone().cancelled_owned()).await?;
            manager.tasks.close();
            manager.tasks.wait().await;
            if let Err(error) = manager.templates.store_spawns().await {
                tracing::warn!("cannot store the templates' counts: {error}");
            }
            manager.catalog.close().await;
            Ok(())
        };
        let tidying = async {
            let chores = async { tokio::join!(manager.keep_tidy(), manager.keep_removing(), manager.keep_invoking()) };
            stop.run_until_cancelled(chores).await;
            manager.functions.stopping.cancel();
            manager.builds.jobs.stop();
            tokio::time::sleep(STOP_GRACE).await;
        };
        tokio::select! {
            result = serving => result,
            () = tidying => Ok(()),
        }
    }
}
