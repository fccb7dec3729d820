//! One VM with all that it holds, and how it is started.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use hotbed_images::{
    files,
    snapshot::{DiskLayers, Snapshot},
    store::{DiskExport, MemoryExport, Transport},
};
use hotbed_protocol::{VmId, node::Resources};
use tokio::sync::oneshot;

use crate::{
    envd::Envd,
    error::{Doing, Error, describe, within},
    host,
    net::NetSlot,
    process::Process,
    store::{CurrentStore, Store},
    vmm::{BootFiles, Machine, Origin, Spec, Vmm},
};

/// What a VM is started from.
pub(crate) enum Source {
    Boot { files: Arc<BootFiles>, resources: Resources, disk: DiskLayers },
    Snapshot(Arc<Snapshot>),
}

/// Whether somebody waits for the VM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    /// It starts with less CPU than the sandboxes, until [`Vm::promote`].
    Background,
}

const BACKGROUND_NICENESS: i32 = 10;

/// A running or paused VM. Dropping it ends the VMM, and then frees its disk, network and folder.
pub(crate) struct Vm {
    pub(crate) machine: Box<dyn Machine>,
    pub(crate) envd: Arc<Envd>,
    pub(crate) process: Process,
    /// The process holds the disk, which must outlive it.
    pub(crate) disk: std::sync::Weak<DiskExport>,
    /// When the VMM's process was started.
    pub(crate) spawned: std::time::Instant,
    store: Arc<Store>,
}

impl Vm {
    /// Gives a VM that was started in the background its full share of the CPU.
    pub(crate) fn promote(&self) -> Result<(), Error> {
        self.process.set_niceness(rustix::process::getpriority_process(Some(rustix::process::getpid())).unwrap_or(0))
    }

    /// Waits until the VM ends by itself, and says why it did.
    pub(crate) async fn lost(&self) -> String {
        let status = self.process.exited().await;
        if self.store.ended.is_cancelled() {
            "the store that served its disk ended".into()
        } else {
            format!("its guest or its VMM stopped ({status})")
        }
    }
}

/// Does one step of starting a VM. It fails at once if the VMM ends, and a failure carries the console's last lines.
pub(crate) async fn starting<T>(
    process: &Process,
    limit: Duration,
    what: &'static str,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let reason = tokio::select! {
        outcome = within(limit, what, step) => match outcome {
            Ok(done) => return Ok(done),
            Err(error) => describe(&error),
        },
        status = process.exited() => format!("the VMM ended ({status}) during {what}"),
    };
    // A VMM that is failing has its last words still to say.
    let _ = tokio::time::timeout(Duration::from_millis(200), process.exited()).await;
    Err(Error::Start { reason, console: process.console() })
}

/// Starts this node's VMs.
pub(crate) struct Launcher {
    pub(crate) vmm: Arc<dyn Vmm>,
    pub(crate) transport: Transport,
    pub(crate) store: CurrentStore,
    /// Holds a folder for each VM.
    pub(crate) dir: PathBuf,
    pub(crate) jail_uid: u32,
    pub(crate) min_free_memory_mib: u32,
    /// How long each step of starting a VM may take.
    pub(crate) patience: Duration,
}

/// A VMM's process that has not been told anything yet.
struct Spawned {
    spec: Spec,
    process: Process,
    slot: Arc<NetSlot>,
    disk: std::sync::Weak<DiskExport>,
    at: std::time::Instant,
}

/// What is freed once the VMM has ended, in this order.
struct Held {
    _disk: Arc<DiskExport>,
    _memory: Option<Arc<MemoryExport>>,
    _dir: VmDir,
}

impl Launcher {
    /// Starts a VM. One that boots is running afterwards, and one from a snapshot is paused.
    pub(crate) async fn launch(self: &Arc<Self>, source: Source, urgency: Urgency) -> Result<Vm, Error> {
        let (store, (done, spawned)) = (self.store.get()?, oneshot::channel());
        let (launcher, runtime, own_store) = (self.clone(), tokio::runtime::Handle::current(), store.clone());
        // The VMM inherits its namespaces from a thread that is made for this. Entering them between fork and exec
        // instead would mean copying this process's page tables for every VM.
        let thread = std::thread::Builder::new().name("launch".into()).spawn(move || {
            let _runtime = runtime.enter();
            let _ = done.send(launcher.spawn(&own_store, source, urgency));
        });
        thread.doing("start a thread")?;
        let Spawned { spec, process, slot, disk, at } =
            spawned.await.map_err(std::io::Error::other).doing("start a VM")??;
        let machine =
            starting(&process, self.patience, "setting the VM up", self.vmm.attach(&spec, process.pid())).await?;
        Ok(Vm { machine, envd: Arc::new(Envd::new(slot)), process, disk, spawned: at, store })
    }

    fn spawn(&self, store: &Store, source: Source, urgency: Urgency) -> Result<Spawned, Error> {
        let alive = store.vms.token();
        if store.ended.is_cancelled() {
            return Err(Error::StoreDown);
        }
        if let Some(available_mib) = host::available_memory_mib().filter(|&it| it < self.min_free_memory_mib.into()) {
            return Err(Error::NoMemory { available_mib, floor_mib: self.min_free_memory_mib });
        }
        let slot = Arc::new(NetSlot::enter_new(self.jail_uid).doing("make a network namespace with a tap")?);
        if urgency == Urgency::Background {
            rustix::process::nice(BACKGROUND_NICENESS).doing("lower a VM's priority")?;
        }
        let (resources, layers, memory, origin) = match source {
            Source::Boot { files, resources, disk } => (resources, disk, None, Origin::Boot(files)),
            Source::Snapshot(snapshot) => {
                let (manifest, memory) = (&snapshot.manifest, store.memory(&snapshot)?);
                let origin = Origin::Restore { snapshot: snapshot.clone(), memory: memory.path().to_owned() };
                (manifest.resources, manifest.disks[0].clone(), Some(memory), origin)
            }
        };
        let disk = Arc::new(store.client.open_disk(&layers.layers, layers.size, self.transport)?);
        let id = VmId::random();
        let dir = VmDir::create(self.dir.join(id.as_str()))?;
        let spec = Spec { id, dir: dir.0.clone(), resources, disk: disk.path().to_owned(), origin };
        let (command, weak_disk) = (self.vmm.command(&spec)?, Arc::downgrade(&disk));
        let (held, at) = (Held { _disk: disk, _memory: memory, _dir: dir }, std::time::Instant::now());
        let process = Process::spawn(command, &spec.dir, store.ended.child_token(), held, alive)?;
        Ok(Spawned { spec, process, slot, disk: weak_disk, at })
    }
}

/// Ends the VMs that an earlier runner left in `dir`, and removes their folders. It blocks.
pub(crate) fn free_leftovers(dir: &Path) -> Result<(), Error> {
    for vm in files::entries(dir)? {
        crate::process::kill_recorded(&vm)?;
        files::remove(&vm)?;
    }
    Ok(())
}

struct VmDir(PathBuf);

impl VmDir {
    fn create(path: PathBuf) -> Result<Self, Error> {
        files::create_private_dir(&path)?;
        Ok(Self(path))
    }
}

impl Drop for VmDir {
    fn drop(&mut self) {
        if let Err(error) = files::remove(&self.0) {
            tracing::warn!("{}", describe(&error));
        }
    }
}
