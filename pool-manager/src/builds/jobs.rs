//! The builds that have been started and have not ended.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, OnceLock},
};

use hotbed_protocol::{Error, ErrorKind};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::journal::Journal;

type Live = Arc<Mutex<HashMap<String, Arc<Job>>>>;

/// By a build's id, or by what a create has asked for.
#[derive(Default)]
pub(crate) struct Jobs {
    live: Live,
    stopping: CancellationToken,
}

pub(super) struct Job {
    pub(super) tenant: String,
    /// Whether a create waits for it.
    pub(super) is_urgent: bool,
    pub(super) since: Instant,
    pub(super) journal: Mutex<Journal>,
    cancelled: CancellationToken,
    reason: OnceLock<&'static str>,
    ended: CancellationToken,
    outcome: OnceLock<Result<(), Error>>,
}

/// Whoever has it carries the job out. Dropping it ends the job.
pub(super) struct Duty {
    pub(super) job: Arc<Job>,
    key: String,
    live: Live,
}

impl Jobs {
    pub(super) fn get(&self, key: &str) -> Option<Arc<Job>> {
        self.live.lock().get(key).cloned()
    }

    /// Gives the job that has the key, if there is one already.
    pub(super) fn add(&self, key: &str, tenant: &str, is_urgent: bool, steps: usize) -> Result<Duty, Arc<Job>> {
        let job = match self.live.lock().entry(key.into()) {
            Entry::Occupied(known) => return Err(known.get().clone()),
            Entry::Vacant(free) => Arc::clone(free.insert(Arc::new(Job {
                tenant: tenant.into(),
                is_urgent,
                since: Instant::now(),
                journal: Mutex::new(Journal::new(steps)),
                cancelled: self.stopping.child_token(),
                reason: OnceLock::new(),
                ended: CancellationToken::new(),
                outcome: OnceLock::new(),
            }))),
        };
        Ok(Duty { job, key: key.into(), live: self.live.clone() })
    }

    pub(super) fn count_urgent(&self, tenant: &str) -> usize {
        self.live.lock().values().filter(|job| job.is_urgent && job.tenant == tenant).count()
    }

    pub(crate) fn cancel(&self, key: &str, reason: &'static str) {
        self.get(key).inspect(|job| job.cancel(reason));
    }

    pub(crate) fn cancel_all_of(&self, tenant: &str, reason: &'static str) {
        self.live.lock().values().filter(|job| job.tenant == tenant).for_each(|job| job.cancel(reason));
    }

    /// Cancels every job, and those that come later.
    pub(crate) fn stop(&self) {
        self.stopping.cancel();
    }
}

impl Job {
    pub(super) fn cancel(&self, reason: &'static str) {
        self.reason.get_or_init(|| reason);
        self.cancelled.cancel();
    }

    /// Waits until it is cancelled, and says why.
    pub(super) async fn cancellation(&self) -> Error {
        self.cancelled.cancelled().await;
        Error::new(ErrorKind::Unavailable, *self.reason.get().unwrap_or(&"the pool manager was stopped"))
    }

    /// Waits until the catalog has its end.
    pub(super) async fn outcome(&self) -> Result<(), Error> {
        self.ended.cancelled().await;
        self.outcome.get().cloned().unwrap_or_else(|| Err(Error::new(ErrorKind::Internal, "the build broke off")))
    }
}

impl Duty {
    pub(super) fn end(self, outcome: Result<(), Error>) {
        self.job.outcome.get_or_init(|| outcome);
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        self.live.lock().remove(&self.key);
        self.job.ended.cancel();
    }
}
