//! What a node's builds share, and what one of them has.

use std::{
    collections::HashMap,
    fs::File,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use hotbed_images::{Context, oci::Registries, store::Layout};
use hotbed_protocol::{
    Secret, SnapshotId,
    node::{BuildOrder, RECAPTURES_PATH, Resources, UPLOADS_PATH},
};
use parking_lot::Mutex;
use tokio::{io::AsyncWriteExt, sync::OwnedMutexGuard};

use super::Log;
use crate::{
    Setup,
    error::{Doing, Error},
    node::Node,
};

/// How long the pool manager may be silent while it sends an upload.
const UPLOAD_SILENCE: Duration = Duration::from_secs(60);

pub(crate) struct Works {
    pub(crate) registries: Registries,
    /// The size of a guest whose order gives none.
    pub(super) defaults: Resources,
    /// Holds downloads, in files that have no names.
    pub(super) scratch: PathBuf,
    client: reqwest::Client,
    /// The pool manager's.
    origin: String,
    token: Secret,
    turns: Mutex<HashMap<SnapshotId, Weak<tokio::sync::Mutex<()>>>>,
}

/// The right to make one cached step.
pub(super) type Turn = OwnedMutexGuard<()>;

impl Works {
    pub(crate) fn new(setup: &Setup, pool_manager: SocketAddr, token: Secret) -> Result<Self, Error> {
        let client = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).read_timeout(UPLOAD_SILENCE);
        Ok(Self {
            registries: Registries::new(&setup.registries)?,
            defaults: setup.guest.resources(),
            scratch: Layout::new(&setup.data_dir).layers,
            client: client.build().map_err(std::io::Error::other).doing("make an HTTP client")?,
            origin: format!("http://{pool_manager}"),
            token,
            turns: Mutex::default(),
        })
    }

    /// Asks the pool manager for what a built snapshot's manifest lacks: its default user, and a function's variables.
    pub(super) async fn recapture_order(&self, snapshot: &SnapshotId) -> Result<BuildOrder, Error> {
        let ask = async {
            let request = self.client.get(format!("{}{RECAPTURES_PATH}/{snapshot}", self.origin));
            let response = request.bearer_auth(self.token.expose()).send().await?;
            Ok::<_, reqwest::Error>(match response.status().is_success() {
                true => Ok(response.json().await?),
                false => Err(response.json::<hotbed_protocol::Error>().await?),
            })
        };
        let answer = ask.await.map_err(std::io::Error::other).doing("ask the pool manager how to start a snapshot")?;
        answer.map_err(|refusal| Error::Build(refusal.message))
    }

    /// Waits until no other build of this node makes the step.
    pub(super) async fn turn(&self, step: &SnapshotId) -> Turn {
        let lock = {
            let mut turns = self.turns.lock();
            turns.retain(|_, lock| lock.strong_count() > 0);
            let lock = turns.get(step).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(step.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

/// One build.
pub(super) struct Job {
    pub(super) node: Arc<Node>,
    pub(super) log: Log,
    pub(super) order: BuildOrder,
}

impl Job {
    /// Gets one of the tenant's uploads from the pool manager.
    pub(super) async fn upload(&self, hash: &str) -> Result<File, Error> {
        let works = &self.node.works;
        let failed =
            |error| Error::Io { action: "get an upload from the pool manager", source: std::io::Error::other(error) };
        let request = works.client.get(format!("{}{UPLOADS_PATH}/{}/{hash}", works.origin, self.order.tenant));
        let response = request.bearer_auth(works.token.expose()).send().await.map_err(failed)?;
        if response.status() == reqwest::StatusCode::NOT_FOUND {
            return Err(Error::Build(format!("the files with the hash {hash} have not been uploaded")));
        }
        let mut response = response.error_for_status().map_err(failed)?;
        let file = tempfile::tempfile_in(&works.scratch).context("create a file in", &works.scratch)?;
        let mut file = tokio::fs::File::from_std(file);
        while let Some(piece) = response.chunk().await.map_err(failed)? {
            file.write_all(&piece).await.context("write in", &works.scratch)?;
        }
        file.flush().await.context("write in", &works.scratch)?;
        let mut file = file.into_std().await;
        std::io::Seek::rewind(&mut file).context("read in", &works.scratch)?;
        Ok(file)
    }
}
