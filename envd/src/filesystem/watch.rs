//! Watches, as a stream or as a watcher that is polled.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use hotbed_protocol::{
    envd::{
        Code, Empty, RpcError,
        filesystem::{EventType, FsEvent, WatchRequest, WatchResponse, WatcherId},
        frame,
    },
    random_bytes,
};
use parking_lot::Mutex;
use tokio::{
    io::Interest,
    sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc},
    task::AbortHandle,
};

use super::{
    entry, failed,
    notify::{Change, Notifier},
    require_dir,
};
use crate::{
    accounts::Accounts,
    body::{self, Response},
    descriptor::{self, Descriptor},
    guest::Life,
    paths::Caller,
    rpc::{Source, Terms, exhausted, internal, invalid},
};

const MAX_WATCHES: usize = 128;
/// How many events of a stream are prepared at once.
const BATCH_LEN: usize = 64;
/// NFS, SMB, CIFS, SMB2 and FUSE. inotify sees only the changes that are made through this kernel.
const REMOTE_FILE_SYSTEMS: [i64; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];

pub(crate) struct Watchers {
    polled: Mutex<BTreeMap<String, Running>>,
    slots: Arc<Semaphore>,
}

impl Default for Watchers {
    fn default() -> Self {
        Self { polled: Mutex::default(), slots: Arc::new(Semaphore::new(MAX_WATCHES)) }
    }
}

struct Watch {
    /// Locked only on blocking threads.
    notifier: Mutex<Notifier>,
    root: PathBuf,
    include_entry: bool,
    collected: Notify,
}

impl Watch {
    fn events(&self, changes: Vec<Change>) -> impl Iterator<Item = FsEvent> + use<> {
        let (root, accounts) = (self.root.clone(), self.include_entry.then(Accounts::load).and_then(Result::ok));
        changes.into_iter().map(move |(name, kind)| {
            let accounts = accounts.as_ref().filter(|_| !matches!(kind, EventType::Remove | EventType::Rename));
            let path = || root.join(&name).components().collect::<PathBuf>();
            let entry = accounts.and_then(|accounts| entry::describe(&path(), accounts).ok());
            FsEvent { name: name.to_string_lossy().into_owned(), kind, entry: entry.map(Box::new) }
        })
    }
}

/// A watch and its tasks, which end with it.
struct Running {
    watch: Arc<Watch>,
    tasks: Vec<AbortHandle>,
    _slot: OwnedSemaphorePermit,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.tasks.iter().for_each(AbortHandle::abort);
    }
}

impl Watchers {
    async fn start(&self, life: Arc<Life>, terms: Terms, request: WatchRequest) -> Result<Running, RpcError> {
        let slot = self.slots.clone().try_acquire_owned();
        let slot = slot
            .map_err(|_| exhausted(format!("the sandbox has reached its limit of {MAX_WATCHES} watches; stop one")))?;
        let armed = body::blocking(move || {
            let root = Caller::find(life, terms.user.as_deref())?.resolve(&request.path)?;
            require_dir(&root)?;
            if !request.allow_network_mounts {
                require_local(&root)?;
            }
            Ok((Notifier::new(root.clone(), request.recursive)?, root))
        });
        let (notifier, root) = armed.await??;
        let ready = descriptor::register(notifier.fd(), Interest::READABLE).map_err(internal)?;
        let notifier = Mutex::new(notifier);
        let watch = Arc::new(Watch { notifier, root, include_entry: request.include_entry, collected: Notify::new() });
        let collector = tokio::spawn(collect(watch.clone(), ready)).abort_handle();
        Ok(Running { watch, tasks: vec![collector], _slot: slot })
    }

    pub(super) async fn stream(
        &self,
        life: Arc<Life>,
        terms: Terms,
        request: WatchRequest,
    ) -> Result<(Bytes, WatchStream), RpcError> {
        let mut running = self.start(life, terms, request).await?;
        let (sender, frames) = mpsc::channel(1);
        running.tasks.push(tokio::spawn(forward(running.watch.clone(), sender)).abort_handle());
        Ok((frame::message(&WatchResponse::Start(Empty {})), WatchStream { frames, _running: running }))
    }

    pub(super) async fn create(
        &self,
        life: Arc<Life>,
        terms: Terms,
        request: WatchRequest,
    ) -> Result<Response, RpcError> {
        let running = self.start(life, terms, request).await?;
        let watcher_id = format!("{:016x}", u64::from_ne_bytes(random_bytes()));
        self.polled.lock().insert(watcher_id.clone(), running);
        Ok(body::json(200, &WatcherId { watcher_id }))
    }

    pub(super) async fn events(&self, id: WatcherId) -> Result<Response, RpcError> {
        let watch =
            self.polled.lock().get(&id.watcher_id).map(|running| running.watch.clone()).ok_or_else(|| unknown(&id))?;
        body::blocking(move || {
            let mut notifier = watch.notifier.lock();
            // So that the caller sees a write of its own that has just returned.
            notifier.collect();
            let changes = notifier.take(usize::MAX)?;
            drop(notifier);
            body::json_array(Some("events"), watch.events(changes).map(Ok)).map_err(internal)
        })
        .await?
    }

    pub(super) fn remove(&self, id: &WatcherId) -> Result<Response, RpcError> {
        self.polled.lock().remove(&id.watcher_id).map(|_| body::json(200, &Empty {})).ok_or_else(|| unknown(id))
    }
}

fn unknown(id: &WatcherId) -> RpcError {
    RpcError::new(Code::NotFound, format!("watcher {:?} not found", id.watcher_id))
}

fn require_local(path: &Path) -> Result<(), RpcError> {
    let kind = rustix::fs::statfs(path).map_err(|error| failed("watch", path)(error.into()))?.f_type;
    if REMOTE_FILE_SYSTEMS.contains(&kind) {
        return Err(invalid(format!(
            "{path:?} is on a network or FUSE mount, where changes can go unnoticed; allow network mounts to watch it"
        )));
    }
    Ok(())
}

/// Keeps up with the kernel whatever the client does, so that new folders are watched at once.
async fn collect(watch: Arc<Watch>, ready: Descriptor) {
    while let Ok(mut guard) = ready.readable().await {
        let shared = watch.clone();
        let Ok(is_drained) = body::blocking(move || shared.notifier.lock().collect()).await else { return };
        if is_drained {
            guard.clear_ready();
        }
        watch.collected.notify_one();
    }
}

async fn forward(watch: Arc<Watch>, frames: mpsc::Sender<Result<Bytes, RpcError>>) {
    loop {
        let shared = watch.clone();
        let batch = body::blocking(move || {
            let changes = shared.notifier.lock().take(BATCH_LEN)?;
            let frames: Vec<_> =
                shared.events(changes).map(|event| frame::message(&WatchResponse::Filesystem(event))).collect();
            Ok(Bytes::from(frames.concat()))
        });
        match batch.await.flatten() {
            Ok(batch) if batch.is_empty() => watch.collected.notified().await,
            batch => {
                if frames.send(batch).await.is_err() {
                    return;
                }
            }
        }
    }
}

pub(super) struct WatchStream {
    frames: mpsc::Receiver<Result<Bytes, RpcError>>,
    _running: Running,
}

impl Source for WatchStream {
    async fn next(&mut self) -> Result<Option<Bytes>, RpcError> {
        self.frames.recv().await.transpose()
    }

    fn keepalive(&self) -> Bytes {
        frame::message(&WatchResponse::Keepalive(Empty {}))
    }
}
