//! The store's process, which takes the runner's requests.

use std::{
    os::{
        fd::{AsFd, AsRawFd},
        unix::net::UnixStream,
    },
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use super::{
    Connection, Layout,
    exports::Exports,
    stalls::Stalls,
    wire::{self, Reply, Request, SOCKET},
};
use crate::{
    Context, Error, files,
    layer::{Cache, LayerDir},
    oci::Registries,
    repository::Repository,
};

/// How often the cache looks for layers that have been uploaded or removed.
const TIDY_INTERVAL: Duration = Duration::from_secs(1);

struct Store {
    layout: Layout,
    layers: Arc<LayerDir>,
    cache: Arc<Cache>,
    stalls: Arc<Stalls>,
    exports: Exports,
    stopping: AtomicBool,
}

/// Runs the store of `layout` until it is told to stop. With the connection of a store that has died, it takes over that
/// one's exports.
pub fn serve(layout: &Layout, inherited: Option<Connection>) -> Result<(), Error> {
    // A disk's threads and buffers are mostly untouched, and huge pages would fill them.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    if inherited.is_some() {
        files::remove(&layout.run.join(SOCKET))?;
    } else {
        // A look at a mount that has no server yet would wait for this very process.
        [&layout.layers, &layout.run, &layout.mount].into_iter().try_for_each(|dir| files::create_private_dir(dir))?;
    }
    // The socket is taken first, so that a second store fails before it mounts over this one.
    let listener = files::listen(&layout.run, SOCKET).context("listen in", &layout.run)?;
    let (layers, cache) = LayerDir::with_cache(layout.layers.clone(), layout.data_dir.join("pieces"))?;
    keep_tidy(Arc::downgrade(&cache), Arc::downgrade(&layers)).context("start a thread for", &layout.layers)?;
    let stalls = Stalls::new(cache.runtime().clone());
    let exports = Exports::open(layout, layers.clone(), stalls.clone(), inherited)?;
    let store = Store { layout: layout.clone(), layers, cache, stalls, exports, stopping: AtomicBool::new(false) };
    thread::scope(|scope| {
        for stream in listener.incoming().take_while(|_| !store.stopping.load(Ordering::SeqCst)) {
            let store = &store;
            let spawned =
                stream.and_then(|stream| thread::Builder::new().spawn_scoped(scope, move || store.answer(stream)));
            if let Err(error) = spawned {
                tracing::warn!("cannot take a request: {error}");
                thread::sleep(Duration::from_millis(100));
            }
        }
    });
    drop(store);
    files::remove(&layout.run.join(SOCKET))
}

fn keep_tidy(cache: Weak<Cache>, layers: Weak<LayerDir>) -> std::io::Result<()> {
    let tidy = move || {
        while layers.strong_count() > 0 {
            if let Some(Err(error)) = cache.upgrade().map(|cache| cache.tidy()) {
                tracing::warn!("cannot tidy the cache: {}", error.describe());
            }
            thread::sleep(TIDY_INTERVAL);
        }
    };
    thread::Builder::new().name("tidy".into()).spawn(tidy).map(drop)
}

fn failed(error: Error) -> Reply {
    match error {
        Error::Repository(reason) | Error::Lost(reason) => Reply::RepositoryFailed(reason),
        error => Reply::Failed(error.describe()),
    }
}

impl Store {
    fn answer(&self, stream: UnixStream) {
        let Ok(request) = wire::receive(&stream) else { return };
        // These two take long, and a stop does not wait for them.
        let reply = match request {
            Request::Complete { layers } => {
                return self.cache.in_background(move |cache| {
                    let _ = wire::send(&stream, &cache.complete(&layers).map_or_else(failed, |()| Reply::Done));
                });
            }
            Request::Watch { layers } => match self.cache.watch(&layers) {
                Ok(read) => {
                    let watch = move || {
                        let _ = wire::send(&stream, &Reply::Done).and_then(|()| wire::receive::<Request>(&stream));
                        let _ = wire::send(&stream, &Reply::Read(read()));
                    };
                    return drop(thread::Builder::new().name("watch".into()).spawn(watch));
                }
                Err(error) => failed(error),
            },
            request => self.carry_out(request).unwrap_or_else(failed),
        };
        // A runner that has died leaves its exports to the next one, which closes those that it does not know.
        let _ = wire::send(&stream, &reply);
    }

    fn carry_out(&self, request: Request) -> Result<Reply, Error> {
        let exports = &self.exports;
        match request {
            Request::Configure { settings } => {
                let repository = Repository::open(&settings.repository, &self.layout.data_dir)?;
                self.layers.set_repository(Arc::new(repository.with_key(settings.secret_key)));
                self.cache.configure(u64::from(settings.cache.size_mib) << 20, Registries::new(&settings.registries)?);
                Ok(Reply::Done)
            }
            Request::Prefetch { chunks } => {
                // Whoever needs these chunks will hear of a failure.
                self.cache.in_background(move |cache| drop(cache.prefetch(&chunks)));
                Ok(Reply::Done)
            }
            Request::Share { sharing } => self.cache.share(sharing.as_ref()).map(|()| Reply::Done),
            Request::Evict { layers } => self.cache.evict(&layers).map(|()| Reply::Done),
            Request::Failure { layers } => Ok(Reply::Failure(self.cache.failure(&layers))),
            Request::Usage => self.cache.tidy().map(|()| Reply::Usage(self.cache.usage())),
            Request::Ping | Request::Complete { .. } | Request::Watch { .. } => Ok(Reply::Done),
            Request::Hello => Ok(Reply::Hello { fuse_descriptor: exports.mount.connection.as_fd().as_raw_fd() }),
            Request::OpenDisk { export, layers, size, transport } => {
                exports.open_disk(export, layers, size, transport).map(|path| Reply::Opened { path })
            }
            Request::OpenMemory { export, layers, size } => {
                exports.open_memory(export, layers, size).map(|path| Reply::Opened { path })
            }
            Request::Cut { export } => exports.disk(export)?.cut().map(|()| Reply::Done),
            Request::Seal { export } => exports.disk(export)?.seal().map(Reply::Sealed),
            // A disk that could not be reopened has none, and must not keep the others from being adopted.
            Request::Layers { export } => {
                Ok(Reply::Sealed(exports.disk(export).map(|disk| disk.layers()).unwrap_or_default()))
            }
            Request::Rebase { export, layers } => exports.rebase(export, layers).map(|()| Reply::Done),
            Request::CloseAllBut { exports: kept } => exports.close_all_but(&kept).map(|()| Reply::Done),
            Request::Close { export } => exports.close(export).map(|()| Reply::Done),
            Request::Abandon { export } => {
                exports.disk(export)?;
                self.stalls.set_abandoned(export, true);
                Ok(Reply::Done)
            }
            Request::Overdraw { export, allowed } => {
                exports.disk(export)?.set_may_overdraw(allowed);
                Ok(Reply::Done)
            }
            Request::Stalls { reserved_bytes } => {
                self.cache.set_reserved_bytes(reserved_bytes);
                Ok(Reply::Stalls(self.stalls.list()))
            }
            Request::Stop => {
                self.stopping.store(true, Ordering::SeqCst);
                // Only a connection wakes the listener.
                files::connect(&self.layout.run, SOCKET).context("stop listening in", &self.layout.run)?;
                Ok(Reply::Done)
            }
        }
    }
}
