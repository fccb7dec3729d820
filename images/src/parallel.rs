//! Blocking work on several threads.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Instant,
};

use parking_lot::Mutex;
use tokio::runtime::{Handle, Runtime};

use crate::{Context, Error};

/// The most threads that wait for the network at one time. Further work waits for one of them.
const MAX_WAITING: usize = 1024;

/// The outcomes of `work` for each item, in order. After a failure no other item is begun.
pub fn each<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let run = || {
        while let place = next.fetch_add(1, Ordering::Relaxed)
            && let Some(item) = items.get(place)
        {
            let outcome = work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed));
            done.lock().push((place, outcome));
        }
    };
    thread::scope(|scope| {
        // The caller's own thread is enough, if no other can be had.
        (1..threads.min(items.len())).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, run)));
        run();
    });
    let mut done = done.into_inner();
    done.sort_by_key(|(place, _)| *place);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}

/// A lock around calls to the repository. Those who waited while one failed share its failure, so that they do not sit
/// out the same retries one after the other.
#[derive(Debug, Default)]
pub struct Turn(Mutex<Option<(Instant, String)>>);

impl Turn {
    /// Does `work` while nobody else does theirs.
    pub fn take<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let asked = Instant::now();
        let mut failure = self.0.lock();
        if let Some((_, reason)) = failure.as_ref().filter(|(at, _)| *at > asked) {
            return Err(Error::Repository(reason.clone()));
        }
        work().inspect_err(|error| {
            if let Error::Repository(reason) = error {
                *failure = Some((Instant::now(), reason.clone()));
            }
        })
    }
}

/// A runtime for the requests of threads that block. Dropping it waits for none of them.
#[derive(Debug)]
pub(crate) struct Background {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Background {
    pub(crate) fn new(name: &str) -> Result<Self, Error> {
        let workers = thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(workers).max_blocking_threads(MAX_WAITING).thread_name(name).enable_all();
        let runtime = builder.build().context("start the threads of", name)?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
