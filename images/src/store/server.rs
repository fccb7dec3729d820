//! The store's process: it takes requests, and keeps the table of exports.

use std::{
    collections::HashMap,
    os::unix::net::UnixStream,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use hotbed_protocol::LayerId;
use parking_lot::Mutex;

use super::{
    Layout,
    fuse::{Content, Mount},
    ublk::Device,
    wire::{self, ExportId, Reply, Request, SOCKET, Transport},
};
use crate::{
    Context, Error, files,
    layer::{Cache, Disk, LayerDir, Stack},
    oci::Registries,
    repository::Repository,
};

/// How often the cache looks for layers that have been uploaded or removed.
const TIDY_INTERVAL: Duration = Duration::from_secs(1);

type StackKey = (Vec<LayerId>, u64);

struct Store {
    layout: Layout,
    layers: Arc<LayerDir>,
    cache: Arc<Cache>,
    mount: Mount,
    /// Sandboxes of one snapshot share one map of its layers.
    stacks: Mutex<HashMap<StackKey, Weak<Stack>>>,
    devices: Mutex<HashMap<ExportId, (Device, Arc<Disk>)>>,
    stopping: AtomicBool,
}

/// Runs the store of `layout` until it is told to stop.
pub fn serve(layout: &Layout) -> Result<(), Error> {
    // A disk's threads and buffers are mostly untouched, and huge pages would fill them.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    for dir in [&layout.layers, &layout.run, &layout.mount] {
        files::create_private_dir(dir)?;
    }
    // The socket is taken first, so that a second store fails before it mounts over this one.
    let listener = files::listen(&layout.run, SOCKET).context("listen in", &layout.run)?;
    let (layers, cache) = LayerDir::with_cache(layout.layers.clone(), layout.data_dir.join("pieces"))?;
    keep_tidy(Arc::downgrade(&cache), Arc::downgrade(&layers)).context("start a thread for", &layout.layers)?;
    let store = Store {
        layout: layout.clone(),
        layers,
        mount: Mount::new(&layout.mount, cache.clone())?,
        cache,
        stacks: Mutex::default(),
        devices: Mutex::default(),
        stopping: AtomicBool::new(false),
    };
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
        Error::Repository(reason) => Reply::RepositoryFailed(reason),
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
        if let (Err(_), Reply::Opened { export, .. }) = (wire::send(&stream, &reply), &reply) {
            self.close(*export);
        }
    }

    fn carry_out(&self, request: Request) -> Result<Reply, Error> {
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
            Request::OpenDisk { layers, size, transport } => {
                let disk = Arc::new(Disk::open(self.layers.clone(), self.stack((layers, size))?)?);
                match transport {
                    Transport::Fuse => Ok(self.export_file(Content::Disk(disk))),
                    Transport::Ublk => {
                        let device = Device::add(disk.clone(), self.layout.tag())?;
                        let (export, path) = (self.mount.next_id(), device.path());
                        self.devices.lock().insert(export, (device, disk));
                        Ok(Reply::Opened { export, path })
                    }
                }
            }
            Request::OpenMemory { layers, size } => Ok(self.export_file(Content::Memory(self.stack((layers, size))?))),
            Request::Cut { export } => self.disk(export)?.cut().map(|()| Reply::Done),
            Request::Seal { export } => self.disk(export)?.seal().map(Reply::Sealed),
            Request::Rebase { export, layers } => {
                let disk = self.disk(export)?;
                disk.rebase(self.stack((layers, disk.size()))?);
                Ok(Reply::Done)
            }
            Request::CloseAllBut { exports } => {
                let all: Vec<_> = self.devices.lock().keys().copied().chain(self.mount.ids()).collect();
                all.into_iter().filter(|export| !exports.contains(export)).for_each(|export| self.close(export));
                Ok(Reply::Done)
            }
            Request::Close { export } => {
                self.close(export);
                Ok(Reply::Done)
            }
            Request::Stop => {
                self.stopping.store(true, Ordering::SeqCst);
                // Only a connection wakes the listener.
                files::connect(&self.layout.run, SOCKET).context("stop listening in", &self.layout.run)?;
                Ok(Reply::Done)
            }
        }
    }

    fn disk(&self, export: ExportId) -> Result<Arc<Disk>, Error> {
        let on_device = self.devices.lock().get(&export).map(|(_, disk)| Content::Disk(disk.clone()));
        match on_device.or_else(|| self.mount.get(export)) {
            Some(Content::Disk(disk)) => Ok(disk),
            _ => Err(Error::Store(format!("export {export} is not a disk"))),
        }
    }

    fn export_file(&self, content: Content) -> Reply {
        let export = self.mount.add(content);
        Reply::Opened { export, path: self.layout.mount.join(export.to_string()) }
    }

    fn close(&self, export: ExportId) {
        // Removing a device waits for the kernel, so it happens outside the lock.
        let device = self.devices.lock().remove(&export);
        drop(device);
        self.mount.remove(export);
    }

    fn stack(&self, key: StackKey) -> Result<Arc<Stack>, Error> {
        if let Some(stack) = self.stacks.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(stack);
        }
        let stack = Arc::new(match key.0.split_first() {
            // The lowest layer is a template's. It has the most extents by far, and is usually mapped already.
            Some((lowest, rest @ [_, ..])) => {
                self.layers.stack_on(Stack::clone(&*self.stack((vec![lowest.clone()], key.1))?), rest)?
            }
            _ => self.layers.stack(&key.0, key.1)?,
        });
        let mut stacks = self.stacks.lock();
        stacks.retain(|_, stack| stack.strong_count() > 0);
        stacks.insert(key, Arc::downgrade(&stack));
        Ok(stack)
    }
}
