//! Taking over the VMs that an earlier runner left, or ending them.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use hotbed_images::{files, store::Export};

use super::{
    Launcher, Record, Vm,
    launch::{Held, VmDir},
    step,
};
use crate::{
    confine::Confinement,
    envd::Envd,
    error::{Doing, Error, blocking, describe},
    library::Disk,
    net::NetSlot,
    process::{Process, Recorded},
    store::Store,
};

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
    /// Takes over the VM in each folder, and closes the store's other exports. A VM that has ended or does not answer
    /// is freed and left out. It fails only before it has touched any.
    pub(crate) async fn adopt<T>(self: &Arc<Self>, wanted: Vec<(PathBuf, T)>) -> Result<Vec<(Vm, T)>, Error> {
        let (store, mut found) = (self.store.get()?, Vec::new());
        for (dir, owner) in wanted {
            match (Record::read(&dir)?, Recorded::find(&dir)) {
                (Some(record), Some(_)) if record.platform.vmm != self.vmm.name() => {
                    let vmm = record.platform.vmm;
                    return Err(Error::Setting(format!("sandboxes still run under {vmm}; set runner.vmm to that")));
                }
                (Some(record), Some(process)) => found.push((dir, record, process, owner)),
                _ => free(&dir)?,
            }
        }
        store
            .client
            .close_all_but(found.iter().flat_map(|(_, record, ..)| record.memory.iter().chain(record.disks())))?;

        // Sandboxes of one capture share the export of its memory.
        let (mut memories, mut adopted) = (HashMap::new(), Vec::new());
        for name in found.iter().filter_map(|(_, record, ..)| record.memory.clone()) {
            memories.entry(name.clone()).or_insert_with(|| Arc::new(store.client.adopt(name)));
        }
        for (dir, record, process, owner) in found {
            let memory = record.memory.as_ref().map(|name| memories[name].clone());
            match self.adopt_one(&store, dir.clone(), record, process, memory).await {
                Ok(vm) => adopted.push((vm, owner)),
                Err(error) => tracing::error!("cannot adopt the VM in {}: {}", dir.display(), describe(&error)),
            }
        }
        Ok(adopted)
    }

    async fn adopt_one(
        self: &Arc<Self>,
        store: &Arc<Store>,
        dir: PathBuf,
        record: Record,
        recorded: Recorded,
        memory: Option<Arc<Export>>,
    ) -> Result<Vm, Error> {
        let disks: Vec<_> = record.disks().map(|name| Arc::new(store.client.adopt(name.clone()))).collect();
        let id = dir.file_name().unwrap_or_default().to_string_lossy();
        let enclosure = self.confinement.adopt(&id, record.uid, record.resources, self.vmm.extra_memory_mib());
        let group = enclosure.group.clone();
        let held = Held { _disks: disks.clone(), _memory: memory, _enclosure: enclosure, _dir: VmDir(dir.clone()) };
        let process = Process::adopt(recorded, store.ended.child_token(), held, store.vms.token())?;
        let slot = NetSlot::of(process.pid(), &self.uplink).doing("find a VM's network namespace")?;
        let control = async {
            let mut machine = self.vmm.adopt(&dir, process.pid(), record.uid, record.resources).await?;
            self.limit_disks(&mut *machine, disks.len()).await.map(|()| machine)
        };
        let machine = step(&process, self.patience, "adopting the VM", control).await?;
        // Only now, since the VMM may have been writing a dump under a raised limit.
        let own_group = group.clone();
        if let Err(error) = blocking(move || own_group.apply()).await {
            tracing::warn!("an adopted VM keeps its old limits: {}", describe(&error));
        }
        let mut disks_below = Vec::new();
        // The store knows better than the record: the earlier runner may have died in the middle of a capture.
        for (place, disk) in disks.iter().cloned().enumerate() {
            let layers = self.layers.lease_all(&blocking(move || disk.seal()).await?);
            disks_below.push(Disk { shape: record.shape(place), layers });
        }
        Ok(Vm {
            machine,
            envd: Arc::new(Envd::new(slot)),
            process,
            group,
            since: Instant::now(),
            dir,
            disks: disks.iter().map(Arc::downgrade).collect(),
            disks_below,
            memory_below: record.memory_below.as_ref().map(|below| self.layers.lease_all(below)),
            record,
            owed: None,
            lesson: None,
            launcher: self.clone(),
            store: store.clone(),
        })
    }
}
