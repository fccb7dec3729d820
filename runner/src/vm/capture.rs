//! Turning a VM into an image, at the cost of what it has changed.

use std::{sync::Arc, time::Instant};

use hotbed_images::store::Export;
use hotbed_observe::phase;
use hotbed_protocol::{guest::Request, node::Capture};
use tokio::sync::OwnedSemaphorePermit;

use super::{Record, Vm, step};
use crate::{
    confine::Allowance,
    error::{Doing, Error, blocking, describe},
    library::{Disk, Image, Lease, ids, shorten},
    vmm::{Dump, DumpTo, MAX_STATE},
};

/// A dump of memory that is prepared for.
struct Plan {
    /// What it will lie on. `None` asks for all of the memory.
    below: Option<Vec<Lease>>,
    to: DumpTo,
    _budget: Option<OwnedSemaphorePermit>,
    /// Room for it in the VM's cgroup. One that goes to disk needs that too, until its pages are written back.
    _allowance: Option<Allowance>,
}

impl Vm {
    /// Captures a running VM, which goes on. It is stopped only while its state and its changed pages are written out.
    /// With `sync`, and always without `memory`, its disks get every file that it has written.
    pub(crate) async fn capture_running(&mut self, memory: bool, sync: bool) -> Result<(Image, Capture), Error> {
        let sync = sync || !memory;
        self.check_not_stalled()?;
        // Ahead of the stop, which then has little left to write. A guest that is silent fails sooner below.
        if sync && self.envd.call_within(self.launcher.freeze_limit, &Request::Ping).await.is_ok() {
            self.sync(self.launcher.patience).await?;
        }
        self.flush_disks().await?;
        let plan = if memory { Some(self.plan(true).await?) } else { None };

        let stop = Instant::now();
        let taken = match self.halt(sync).await {
            Ok(()) => self.take(plan).await,
            Err(error @ (Error::Unresponsive(_) | Error::Stalled(_))) => {
                self.abandon(plan).await;
                return Err(error);
            }
            Err(error) => Err(error),
        };
        self.carry_on().await?;
        let stopped_us = stop.elapsed().as_micros() as u64;

        let (image, memory_bytes) = self.seal(taken?).await?;
        Ok((image, Capture { stopped_us, memory_bytes }))
    }

    /// Captures a VM that is stopped, and stays so.
    pub(crate) async fn capture_stopped(&mut self, memory: bool) -> Result<Image, Error> {
        let plan = if memory { Some(self.plan(false).await?) } else { None };
        let taken = self.take(plan).await?;
        Ok(self.seal(taken).await?.0)
    }

    /// Captures the disks of a VM that runs, and whose guest has written out all that it has and now leaves them alone.
    pub(crate) async fn capture_quiet_disks(&mut self) -> Result<Vec<Disk>, Error> {
        self.flush_disks().await?;
        self.take(None).await?;
        self.seal_disks().await.map(|()| self.disks_below.clone())
    }

    async fn flush_disks(&mut self) -> Result<(), Error> {
        let disks = self.exports()?;
        blocking(move || disks.iter().try_for_each(|disk| disk.flush())).await
    }

    async fn plan(&mut self, guest_waits: bool) -> Result<Plan, Error> {
        let below = self.memory_below.as_deref().map(shorten);
        // KVM's dirty log also has the pages that were written and then given back through the balloon.
        let written = || self.process.anonymous_mib(self.machine.forgets_what_it_dumps());
        let at_most_mib = below.as_ref().and_then(|_| written()).unwrap_or(u32::MAX);
        let budget = self.launcher.staging.clone().try_acquire_many_owned(at_most_mib.min(self.resources().memory_mib));
        let budget = budget.ok().filter(|_| guest_waits);
        let to = if budget.is_some() || !self.launcher.exact_holes { DumpTo::Memory } else { DumpTo::Disk };
        let (group, room) = (self.group.clone(), self.memory_bytes() + MAX_STATE);
        let allowance =
            if self.machine.writes_its_dumps() { Some(blocking(move || group.allow(room)).await?) } else { None };
        if self.machine.forgets_what_it_dumps() {
            // Whatever goes wrong from here on, the runner's own death included, the next dump is a whole one.
            self.set_memory_below(None).await?;
        }
        Ok(Plan { below, to, _budget: budget, _allowance: allowance })
    }

    /// Notes that the planned dump was never asked for.
    async fn abandon(&mut self, plan: Option<Plan>) {
        if let Some(plan) = plan
            && let Err(error) = self.set_memory_below(plan.below).await
        {
            tracing::warn!("the VM's next capture will be a whole one: {}", describe(&error));
        }
    }

    /// All that has to happen while the vCPUs are stopped.
    async fn take(&mut self, plan: Option<Plan>) -> Result<Option<(Plan, Dump)>, Error> {
        let disks = self.exports()?;
        let take = async {
            let dump = match plan {
                Some(plan) => Some((self.machine.dump(plan.to, plan.below.is_none()).await?, plan)),
                None => None,
            };
            blocking(move || disks.iter().try_for_each(|disk| disk.cut())).await?;
            Ok(dump.map(|(dump, plan)| (plan, dump)))
        };
        phase("capture", step(&self.process, self.launcher.patience, "capturing the VM", take)).await
    }

    /// Makes layers of what was taken. Returns the image, and how many bytes of memory are new in it.
    async fn seal(&mut self, dump: Option<(Plan, Dump)>) -> Result<(Image, u64), Error> {
        let (mut memory, mut state, mut new_bytes) = (Vec::new(), Arc::default(), 0);
        if let Some((plan, dump)) = dump {
            let (layers, below) = (self.launcher.layers.clone(), plan.below.unwrap_or_default());
            state = Arc::from(&*dump.state);
            let size = self.memory_bytes();
            let import = move || {
                let (_allowance, _budget, dump) = (plan._allowance, plan._budget, dump);
                let len = dump.memory.metadata().doing("look at a dump of memory")?.len();
                if len != size {
                    return Err(Error::Unsaved(format!("the VMM wrote {len} bytes of memory, and not {size}")));
                }
                let layer = layers.lease(&layers.dir.import(&dump.memory)?);
                Ok::<_, Error>((layers.dir.summary(&layer.id)?.data_len, layer))
            };
            let (bytes, layer) = phase("seal", blocking(import)).await?;
            (memory, new_bytes) = ([&below[..], &[layer]].concat(), bytes);
            let next = if self.machine.forgets_what_it_dumps() { memory.clone() } else { below };
            self.set_memory_below(Some(next)).await?;
        }

        self.seal_disks().await?;
        let Record { platform, control_version, resources, .. } = self.record.clone();
        let image = Image { platform, control_version, resources, memory, disks: self.disks_below.clone(), state };
        self.launcher.layers.note(&image.memory);
        image.disks.iter().for_each(|disk| self.launcher.layers.note(disk.upper()));
        Ok((image, new_bytes))
    }

    async fn seal_disks(&mut self) -> Result<(), Error> {
        for (place, disk) in self.exports()?.into_iter().enumerate() {
            let layers = self.launcher.layers.clone();
            let seal = move || {
                let sealed = layers.lease_all(&disk.seal()?);
                let short = shorten(&sealed);
                let rebased = short.len() < sealed.len() && disk.rebase(&ids(&short)).is_ok();
                Ok::<_, Error>(if rebased { short } else { sealed })
            };
            self.disks_below[place].layers = blocking(seal).await?;
        }
        Ok(())
    }

    async fn set_memory_below(&mut self, below: Option<Vec<Lease>>) -> Result<(), Error> {
        let record = Record { memory_below: below.as_deref().map(ids), ..self.record.clone() };
        if record.memory_below != self.record.memory_below {
            let dir = self.dir.clone();
            self.record = blocking(move || record.write(&dir).map(|()| record)).await?;
        }
        self.memory_below = below;
        Ok(())
    }

    fn memory_bytes(&self) -> u64 {
        u64::from(self.resources().memory_mib) << 20
    }

    fn exports(&self) -> Result<Vec<Arc<Export>>, Error> {
        self.disks.iter().map(|disk| disk.upgrade().ok_or(Error::VmEnded)).collect()
    }
}
