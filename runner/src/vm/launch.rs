//! Starting a VM from an image.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hotbed_images::{
    files,
    store::{Export, Transport},
};
use hotbed_observe::phase;
use hotbed_protocol::{VmId, builder, guest::Request};
use tokio::sync::{Semaphore, SetOnce, oneshot};

use super::{FirstReads, Lesson, Record, Vm, step};
use crate::{
    base::BootSource,
    confine::{Confinement, Enclosure, Group},
    envd::Envd,
    error::{Doing, Error, blocking, describe, within},
    library::{Disk, Image, Layers, Lease, ids, shorten},
    net::{Namespace, NetSlot, egress::EgressProxies},
    platform::Platforms,
    process::{Holdings, Process},
    store::Store,
    vmm::{MAX_STATE, Machine, Origin, Spec, Vmm},
};

/// Whether somebody waits for the VM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    /// It starts with less CPU than the sandboxes, until [`Vm::promote`].
    Background,
}

/// Starts this node's VMs, and holds what they share.
pub(crate) struct Launcher {
    pub(crate) platforms: Arc<Platforms>,
    pub(crate) transport: Transport,
    pub(crate) store: Arc<Store>,
    pub(crate) layers: Arc<Layers>,
    /// Set once the guest has been built, which at a first start takes minutes.
    pub(crate) boot: SetOnce<BootSource>,
    /// Holds a folder for each VM.
    pub(crate) dir: PathBuf,
    pub(crate) egress: Arc<EgressProxies>,
    pub(crate) confinement: Arc<Confinement>,
    pub(crate) min_free_memory_mib: u32,
    /// How long each step with a VM may take.
    pub(crate) patience: Duration,
    /// How long envd may take to freeze or thaw the users' processes.
    pub(crate) freeze_limit: Duration,
    /// The MiB of memory in which captures may be staged.
    pub(crate) staging: Arc<Semaphore>,
    /// Whether a dump on the data directory's filesystem keeps its holes where they were.
    pub(crate) exact_holes: bool,
    pub(crate) first_reads: Arc<FirstReads>,
}

/// How a start differs from the usual one.
enum Twist {
    /// The memory is in this plain file, and not in the store.
    Flat(PathBuf),
    /// envd is a builder.
    Builder,
}

/// A VMM's process that has not been told anything yet.
struct Spawned {
    vmm: Arc<dyn Vmm>,
    spec: Spec,
    record: Record,
    process: Process,
    group: Arc<Group>,
    slot: NetSlot,
    disks: Vec<Weak<Export>>,
    at: Instant,
    lesson: Option<Lesson>,
}

/// What is freed once the VMM has ended, in this order.
pub(super) struct Held {
    pub(super) disks: Vec<Arc<Export>>,
    pub(super) _memory: Option<Arc<Export>>,
    pub(super) _enclosure: Enclosure,
    pub(super) _dir: VmDir,
}

impl Holdings for Held {
    fn unblocker(&self) -> Box<dyn Fn() + Send + Sync> {
        let disks = Vec::from_iter(self.disks.iter().map(Arc::downgrade));
        Box::new(move || disks.iter().filter_map(Weak::upgrade).for_each(|disk| disk.abandon()))
    }
}

impl Launcher {
    /// Starts a VM. With memory, it is stopped afterwards. Without, it has booted and runs.
    pub(crate) async fn launch(self: &Arc<Self>, image: &Image, urgency: Urgency) -> Result<Vm, Error> {
        let disks = image.disks.iter().map(Disk::shortened).collect();
        let image = Image { memory: shorten(&image.memory), disks, ..image.clone() };
        match self.start(&image, urgency, None).await {
            Err(error @ Error::Vm { .. }) => Err(self.damage(image.layers().cloned().collect()).await.unwrap_or(error)),
            other => other,
        }
    }

    /// Restores an image with its memory in a plain file, and not through the store.
    pub(crate) async fn launch_flat(self: &Arc<Self>, image: &Image, memory: &Path) -> Result<Vm, Error> {
        self.start(image, Urgency::Now, Some(Twist::Flat(memory.to_owned()))).await
    }

    /// Boots a [builder](hotbed_protocol::builder) that changes the one disk of `image`.
    pub(crate) async fn launch_builder(self: &Arc<Self>, image: &Image) -> Result<Vm, Error> {
        self.start(image, Urgency::Now, Some(Twist::Builder)).await
    }

    pub(super) async fn limit_disks(&self, machine: &mut dyn Machine, disks: usize) -> Result<(), Error> {
        for disk in 0..disks {
            machine.limit_disk(disk, self.confinement.disk_rate()).await?;
        }
        Ok(())
    }

    /// The files that guests boot from.
    pub(crate) fn boot(&self) -> Result<&BootSource, Error> {
        self.boot.get().ok_or_else(|| Error::Stalled("the node is still building its guest".into()))
    }

    /// Why these layers cannot be read, if they cannot. All that a VMM shows of it is a fault. Nothing is fetched.
    pub(crate) async fn damage(&self, stack: Vec<Lease>) -> Option<Error> {
        let (layers, store) = (self.layers.clone(), self.store.clone());
        let look = move || match store.client.failure(&ids(&stack)).ok().flatten() {
            Some(failure) => Err(Error::Unreadable(failure)),
            None => Ok(stack.iter().try_for_each(|layer| layers.dir.verify(&layer.id))?),
        };
        blocking(look).await.err()
    }

    async fn start(self: &Arc<Self>, image: &Image, urgency: Urgency, twist: Option<Twist>) -> Result<Vm, Error> {
        let asked = Instant::now();
        if image.memory.is_empty() {
            within(self.patience, "building the guest", async { Ok(self.boot.wait().await) }).await?;
        }
        let (launcher, own_image, (done, spawned)) = (self.clone(), image.clone(), oneshot::channel());
        let runtime = tokio::runtime::Handle::current();
        // The VMM inherits its network and its mounts from a thread that is made to set them up.
        let thread = std::thread::Builder::new().name("launch".into()).spawn(move || {
            let _runtime = runtime.enter();
            let _ = done.send(launcher.spawn(&own_image, urgency, twist));
        });
        thread.doing("start a thread")?;
        let Spawned { vmm, spec, record, process, group, slot, disks, at, lesson } =
            phase("vmm_spawn", spawned).await.map_err(std::io::Error::other).doing("start a VM")??;
        let set_up = async {
            let mut machine = vmm.attach(&spec, process.pid()).await?;
            self.limit_disks(&mut *machine, disks.len()).await.map(|()| machine)
        };
        let stalls = self.store.watch_stalls(record.exports());
        let set_up = step(&process, self.patience, "setting the VM up", stalls.unless_failing(set_up));
        let machine = phase("vmm_load", set_up).await?;
        tracing::debug!(vm = %spec.id, prepare = ?(at - asked), vmm = ?at.elapsed(), "set up");
        let envd = Arc::new(Envd::new(slot));
        if image.memory.is_empty() {
            let boot = stalls.unless_failing(envd.wait_until_up());
            phase("boot", step(&process, self.patience, "the guest's boot", boot)).await?;
            let drives: Vec<_> = image.disks.iter().filter_map(|disk| disk.shape.mount.clone()).collect();
            if !drives.is_empty() {
                let request = Request::Mount { drives };
                step(&process, self.patience, "mounting the drives", envd.call_within(self.patience, &request)).await?;
            }
        }
        Ok(Vm {
            machine,
            envd,
            process,
            group,
            since: at,
            dir: spec.dir,
            record,
            disks,
            disks_below: image.disks.clone(),
            memory_below: Some(image.memory.clone()),
            owed: None,
            is_halted: !image.memory.is_empty(),
            stalls,
            lesson,
            launcher: self.clone(),
        })
    }

    fn spawn(&self, image: &Image, urgency: Urgency, twist: Option<Twist>) -> Result<Spawned, Error> {
        let (store, alive) = (&self.store, self.store.vms.token());
        if store.kill_vms.is_cancelled() {
            return Err(Error::Stopping);
        }
        let floor = self.min_free_memory_mib;
        if let Some(available) = self.confinement.available_memory_mib().filter(|&available| available < floor.into()) {
            return Err(Error::Full(format!(
                "it has {available} MiB of memory left, and runner.min_free_memory_mib is {floor}"
            )));
        }
        let vmm =
            if image.memory.is_empty() { &self.platforms.vmm } else { self.platforms.vmm_for(&image.platform)? };
        let Image { resources, .. } = *image;
        let (mut platform, mut control_version, mut memory) = (image.platform.clone(), image.control_version, None);
        let mut lesson = None;
        let origin = if image.memory.is_empty() {
            let files =
                self.boot()?.read(if matches!(twist, Some(Twist::Builder)) { builder::KERNEL_ARGUMENT } else { "" })?;
            (platform, control_version) =
                (self.platforms.current(&files.kernel), hotbed_protocol::guest::CONTROL_VERSION);
            Origin::Boot(files)
        } else {
            platform.host_kernel.clone_from(&self.platforms.host_kernel);
            let path = match twist {
                Some(Twist::Flat(path)) => path,
                _ => {
                    let (file, is_new) = store.memory(ids(&image.memory), resources)?;
                    if is_new && urgency == Urgency::Now {
                        lesson = self.first_reads.anticipate(&image.memory[0].id, &file);
                    }
                    memory.insert(file).path().to_owned()
                }
            };
            Origin::Restore { state: image.state.clone(), memory: path }
        };
        let id = VmId::random();
        let enclosure = self.confinement.enclose(id.as_str(), resources, vmm.extra_memory_mib())?;
        let (uid, group) = (enclosure.user.id, enclosure.group.clone());
        if urgency == Urgency::Background {
            group.set_background(true)?;
        }
        let namespace = Namespace::enter_new(uid).doing("make a network namespace with a tap")?;
        let open =
            |disk: &Disk| store.client.open_disk(&ids(&disk.layers), disk.shape.size, self.transport).map(Arc::new);
        let disks = image.disks.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let (root, drives) =
            disks.split_first().ok_or_else(|| Error::Unsupported("the snapshot has no disk".into()))?;
        let dir = VmDir(self.dir.join(id.as_str()));
        files::create_private_dir(&dir.0)?;
        let record = Record {
            platform,
            control_version,
            resources,
            uid,
            disk: root.name().clone(),
            drives: drives.iter().map(|drive| drive.name().clone()).collect(),
            shapes: image.disks.iter().map(|disk| disk.shape.clone()).collect(),
            memory: memory.as_ref().map(|memory| memory.name().clone()),
            memory_below: Some(ids(&image.memory)),
        };
        record.write(&dir.0)?;
        let paths = disks.iter().map(|disk| disk.path().to_owned()).collect();
        let spec = Spec { id, dir: dir.0.clone(), resources, uid, disks: paths, origin };
        let (mut program, weak_disks) = (vmm.program(&spec)?, disks.iter().map(Arc::downgrade).collect());
        let sizes = image.disks.iter().map(|disk| disk.shape.size);
        program.largest_file = sizes.fold(u64::from(resources.memory_mib) << 20, u64::max) + MAX_STATE;
        let (held, at) = (Held { disks, _memory: memory, _enclosure: enclosure, _dir: dir }, Instant::now());
        let process =
            Process::spawn(&program, &group.entrances()?, &spec.dir, store.kill_vms.child_token(), held, alive)?;
        let slot = NetSlot::new(namespace, process.pid(), &self.egress);
        Ok(Spawned { vmm: vmm.clone(), spec, record, process, group, slot, disks: weak_disks, at, lesson })
    }
}

pub(super) struct VmDir(pub(super) PathBuf);

impl Drop for VmDir {
    fn drop(&mut self) {
        if let Err(error) = files::remove(&self.0) {
            tracing::warn!("{}", describe(&error));
        }
    }
}
