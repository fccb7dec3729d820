//! Taking over the VMs that an earlier runner left, or ending them.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hotbed_images::{files, store::Export};
use hotbed_protocol::node::Resources;

use super::{
    Launcher, Record, Vm,
    launch::{Held, VmDir},
};
use crate::{
    confine::{Confinement, Group},
    envd::Envd,
    error::{Doing, Error, blocking, describe, longer},
    library::{Disk, Lease},
    net::{Namespace, NetSlot},
    process::{Process, Recorded},
    vmm::Machine,
};

/// An earlier runner's VM, with all that it holds. Its VMM has not been spoken to, and may not answer.
pub(crate) struct Inherited {
    pub(crate) process: Process,
    slot: NetSlot,
    group: Arc<Group>,
    dir: PathBuf,
    record: Record,
    disks: Vec<Weak<Export>>,
    disks_below: Vec<Disk>,
    memory_below: Option<Vec<Lease>>,
    launcher: Arc<Launcher>,
}

/// Ends the VM of the folder `dir` if it still runs, and removes the folder. It blocks.
pub(crate) fn free(dir: &Path) -> Result<(), Error> {
    Recorded::find(dir).map_or(Ok(()), Recorded::kill)?;
    Ok(files::remove(dir)?)
}

/// Removes the cgroup of every VM that is not on record in `vms` as running, with whatever is left in it. It blocks.
pub(crate) fn sweep(confinement: &Confinement, vms: &Path) {
    confinement.sweep(|id| Recorded::find(&vms.join(id)).is_some());
}

impl Launcher {
    /// Takes over the VM in each folder, and closes the store's other exports. A VM that has ended is freed and left
    /// out. It waits for no VMM, and after a failure every VM is left for the next runner.
    pub(crate) async fn adopt<T>(self: &Arc<Self>, wanted: Vec<(PathBuf, T)>) -> Result<Vec<(Inherited, T)>, Error> {
        let (store, mut found) = (&self.store, Vec::new());
        for (dir, owner) in wanted {
            match (Record::read(&dir)?, Recorded::find(&dir)) {
                (Some(record), Some(_)) if record.platform.vmm != self.platforms.vmm.name() => {
                    let vmm = record.platform.vmm;
                    return Err(Error::Setting(format!("sandboxes still run under {vmm}; set runner.vmm to that")));
                }
                (Some(record), Some(process)) => found.push((dir, record, process, owner)),
                _ => free(&dir)?,
            }
        }
        store.client.close_all_but(&Vec::from_iter(found.iter().flat_map(|(_, record, ..)| record.exports())))?;

        // Sandboxes of one capture share the export of its memory.
        let (mut memories, mut adopted) = (HashMap::new(), Vec::new());
        for name in found.iter().filter_map(|(_, record, ..)| record.memory.clone()) {
            memories.entry(name.clone()).or_insert_with(|| Arc::new(store.client.adopt(name)));
        }
        // Dropping an export closes it, so none may be dropped before its VM has it.
        let memories = std::mem::ManuallyDrop::new(memories);
        for (dir, record, process, owner) in found {
            let memory = record.memory.as_ref().map(|name| memories[name].clone());
            match self.inherit(dir, record, process, memory).await {
                Ok(vm) => adopted.extend(vm.map(|vm| (vm, owner))),
                Err(error) => {
                    adopted.into_iter().for_each(|(vm, _)| vm.leave());
                    return Err(error);
                }
            }
        }
        drop(std::mem::ManuallyDrop::into_inner(memories));
        Ok(adopted)
    }

    /// Gives nothing if the VM has ended meanwhile.
    async fn inherit(
        self: &Arc<Self>,
        dir: PathBuf,
        record: Record,
        recorded: Recorded,
        memory: Option<Arc<Export>>,
    ) -> Result<Option<Inherited>, Error> {
        let store = &self.store;
        let disks: Vec<_> = record.disks().map(|name| Arc::new(store.client.adopt(name.clone()))).collect();
        let id = dir.file_name().unwrap_or_default().to_string_lossy();
        let enclosure =
            self.confinement.adopt(&id, record.uid, record.resources, self.platforms.vmm.extra_memory_mib());
        let group = enclosure.group.clone();
        let held = Held { disks: disks.clone(), _memory: memory, _enclosure: enclosure, _dir: VmDir(dir.clone()) };
        let process = Process::adopt(recorded, store.kill_vms.child_token(), held, store.vms.token())?;
        let namespace = match Namespace::of(process.pid()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            other => other.doing("find a VM's network namespace"),
        };
        let layers = async {
            let mut disks_below = Vec::new();
            // The store knows better than the record: the earlier runner may have died in the middle of a capture.
            for (place, disk) in disks.iter().cloned().enumerate() {
                let layers = self.layers.lease_all(&blocking(move || disk.layers()).await?);
                disks_below.push(Disk { shape: record.shape(place), layers });
            }
            Ok::<_, Error>((namespace?, disks_below))
        };
        let (namespace, disks_below) = match layers.await {
            Ok(found) => found,
            Err(error) => {
                process.leave();
                return Err(error);
            }
        };
        Ok(Some(Inherited {
            slot: NetSlot::new(namespace, process.pid(), &self.egress),
            process,
            group,
            dir,
            disks: disks.iter().map(Arc::downgrade).collect(),
            disks_below,
            memory_below: record.memory_below.as_ref().map(|below| self.layers.lease_all(below)),
            record,
            launcher: self.clone(),
        }))
    }
}

impl Inherited {
    pub(crate) fn resources(&self) -> Resources {
        self.record.resources
    }

    /// Takes control of its VMM, however long that takes. Gives nothing if the VMM ends first.
    pub(crate) async fn connect(&self) -> Option<Box<dyn Machine>> {
        let (launcher, Record { uid, resources, .. }) = (&self.launcher, &self.record);
        let attempt = async || {
            let mut machine = launcher.platforms.vmm.adopt(&self.dir, self.process.pid(), *uid, *resources).await?;
            launcher.limit_disks(&mut *machine, self.disks.len()).await?;
            // The earlier runner may have died in the middle of a reclaim.
            machine.set_balloon(0).await.map(|()| machine)
        };
        let attempts = async {
            let mut backoff = Duration::ZERO;
            loop {
                match attempt().await {
                    Ok(machine) => return machine,
                    Err(error) => tracing::warn!("cannot adopt a VM yet: {}", describe(&error)),
                }
                backoff = longer(backoff);
                tokio::time::sleep(backoff).await;
            }
        };
        let machine = tokio::select! { machine = attempts => machine, _ = self.process.exited() => return None };
        // Only now, since the VMM may have been writing a dump under a raised limit.
        let group = self.group.clone();
        if let Err(error) = blocking(move || group.apply()).await {
            tracing::warn!("an adopted VM keeps its old limits: {}", describe(&error));
        }
        Some(machine)
    }

    /// The earlier runner may have died halfway through stopping or continuing it, so it counts as halted.
    pub(crate) fn into_vm(self, machine: Box<dyn Machine>) -> Vm {
        let Self { process, slot, group, dir, record, disks, disks_below, memory_below, launcher } = self;
        Vm {
            machine,
            envd: Arc::new(Envd::new(slot)),
            process,
            group,
            since: Instant::now(),
            dir,
            disks,
            disks_below,
            memory_below,
            owed: None,
            is_halted: true,
            stalls: launcher.store.watch_stalls(record.exports()),
            record,
            lesson: None,
            launcher,
        }
    }

    /// See [`Vm::leave`].
    pub(crate) fn leave(self) {
        self.launcher.store.leave_running();
        self.process.leave();
        std::mem::forget((self.disks_below, self.memory_below));
    }
}
