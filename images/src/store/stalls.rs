//! Guests' requests that wait for the repository, a registry or room on the host's disk.
//!
//! An I/O error would abort a guest's journal or end its VMM, so such a request is repeated for as long as it takes. It is
//! given up only once nobody is left to take the answer, since the kernel cannot end a process that still waits for one.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::sleep};

use super::wire::{ExportId, Stall};
use crate::Error;

/// A request that has not failed counts as stalled after this long.
const SLOW: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// How often a waiting request looks whether its answer is still wanted.
const POLL: Duration = Duration::from_millis(250);

pub(super) struct Stalls {
    pub(super) runtime: Handle,
    waiting: Mutex<HashMap<u64, Waiting>>,
    next_key: AtomicU64,
    /// The disks whose VMMs have been killed.
    abandoned: Mutex<HashSet<ExportId>>,
}

struct Waiting {
    export: ExportId,
    since: Instant,
    /// Why its last attempt failed.
    failure: Option<String>,
}

impl Stalls {
    pub(super) fn new(runtime: Handle) -> Arc<Self> {
        Arc::new(Self { runtime, waiting: Mutex::default(), next_key: 0.into(), abandoned: Mutex::default() })
    }

    /// Repeats `attempt`, on threads that may block, until it succeeds, fails for good, or `is_wanted` no more.
    pub(super) async fn retry<T: Send + 'static>(
        &self,
        export: ExportId,
        is_wanted: impl Fn() -> bool,
        attempt: impl Fn() -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let (key, attempt) = (self.next_key.fetch_add(1, Ordering::Relaxed), Arc::new(attempt));
        self.waiting.lock().insert(key, Waiting { export, since: Instant::now(), failure: None });
        let attempts = async {
            loop {
                let attempt = attempt.clone();
                match self.runtime.spawn_blocking(move || attempt()).await {
                    Ok(Err(error)) if error.is_transient() => self.note_failure(key, &error),
                    Ok(outcome) => return outcome,
                    Err(panic) => return Err(Error::Store(panic.to_string())),
                }
                sleep(RETRY_DELAY).await;
            }
        };
        let unwanted = async {
            sleep(POLL).await;
            while is_wanted() && !self.abandoned.lock().contains(&export) {
                sleep(POLL).await;
            }
            Err(Error::Abandoned)
        };
        let outcome = tokio::select! { outcome = attempts => outcome, outcome = unwanted => outcome };
        self.waiting.lock().remove(&key);
        outcome
    }

    fn note_failure(&self, key: u64, error: &Error) {
        super::log_rarely(|| tracing::warn!("a guest has to wait: {}", error.describe()));
        if let Some(waiting) = self.waiting.lock().get_mut(&key) {
            waiting.failure = Some(error.describe());
        }
    }

    /// Says whether the requests of a disk that have to wait are to fail instead.
    pub(super) fn set_abandoned(&self, export: ExportId, is_abandoned: bool) {
        let mut abandoned = self.abandoned.lock();
        if is_abandoned {
            abandoned.insert(export);
        } else {
            abandoned.remove(&export);
        }
    }

    /// One for each export that has a stalled request.
    pub(super) fn list(&self) -> Vec<Stall> {
        let mut stalls = HashMap::<ExportId, Option<String>>::new();
        for Waiting { export, since, failure } in self.waiting.lock().values() {
            if failure.is_some() || since.elapsed() >= SLOW {
                let known = stalls.entry(*export).or_default();
                *known = known.take().or_else(|| failure.clone());
            }
        }
        stalls.into_iter().map(|(export, failure)| Stall { export, failure }).collect()
    }
}

/// Whether the thread that made a FUSE request is a program's, and is not being killed. The kernel's own threads only
/// fetch ahead, and whoever needs the page asks again.
pub(super) fn still_waits(thread: u32) -> bool {
    const SIGKILL: u64 = 1 << (libc::SIGKILL - 1);
    let Ok(status) = std::fs::read(format!("/proc/{thread}/status")) else {
        // Running out of descriptors says nothing about the thread.
        return std::path::Path::new(&format!("/proc/{thread}")).exists();
    };
    let status = String::from_utf8_lossy(&status);
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let is_killed = |name| field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0) & SIGKILL != 0;
    field("VmSize:").is_some() && !is_killed("SigPnd:") && !is_killed("ShdPnd:")
}
