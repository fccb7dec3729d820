//! One VM with all that it holds, and how its guest is stopped and continued.

mod adopt;
mod capture;
mod first_reads;
mod launch;
mod record;

use std::{
    path::PathBuf,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hotbed_images::store::{Export, Transport};
use hotbed_observe::{call, phase};
use hotbed_protocol::{
    guest::{Identity, Request},
    node::Resources,
};
use jiff::Timestamp;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::{
    adopt::{Inherited, free, sweep},
    first_reads::FirstReads,
    launch::{Launcher, Urgency},
    record::read_note,
};
use self::{first_reads::Lesson, record::Record};
use crate::{
    confine::Group,
    envd::{self, Envd},
    error::{Error, blocking, describe, longer, within},
    library::{Disk, Lease},
    process::Process,
    store::StallWatch,
    vmm::Machine,
};

/// A running or stopped VM. Dropping it ends the VMM, and then frees its disk, network and folder.
pub(crate) struct Vm {
    pub(crate) machine: Box<dyn Machine>,
    pub(crate) envd: Arc<Envd>,
    pub(crate) process: Process,
    group: Arc<Group>,
    /// When this runner started or adopted the VMM's process.
    pub(crate) since: Instant,
    dir: PathBuf,
    record: Record,
    /// The root first. The process holds the disks, which must outlive it.
    disks: Vec<Weak<Export>>,
    /// What the store reads under each disk's writable layer.
    disks_below: Vec<Disk>,
    /// What the VMM's next dump of memory will lie on. `None` if a dump was lost, so that the next has to be whole.
    memory_below: Option<Vec<Lease>>,
    /// Repeats a message that a slow guest has not answered yet. Nothing may overtake it.
    owed: Option<AbortOnDropHandle<()>>,
    /// Whether its vCPUs may be stopped. A request to stop them that has failed may still take effect.
    pub(crate) is_halted: bool,
    pub(crate) stalls: StallWatch,
    lesson: Option<Lesson>,
    launcher: Arc<Launcher>,
}

impl Vm {
    pub(crate) fn resources(&self) -> Resources {
        self.record.resources
    }

    /// Those of its disks that have a page cache of their own.
    pub(crate) fn block_devices(&self) -> Vec<Weak<Export>> {
        if self.launcher.transport == Transport::Ublk { self.disks.clone() } else { Vec::new() }
    }

    /// Gives a VM that was started in the background its full share of the CPU.
    pub(crate) fn promote(&self) -> Result<(), Error> {
        self.group.set_background(false)
    }

    /// Continues a VM that has no identity, and gives it one. After a failure it is of no use.
    pub(crate) async fn claim(&mut self, identity: &Identity) -> Result<(), Error> {
        let asked = Instant::now();
        // The message waits in the tap for the guest, and so need not wait for the VMM's reply.
        let claim =
            async { tokio::try_join!(call("vmm resume", self.machine.resume()), self.envd.adopt(identity, false)) };
        let claim = step(
            &self.process,
            self.launcher.patience,
            "giving the VM its identity",
            self.stalls.unless_failing(claim),
        );
        match phase("claim", claim).await {
            Ok(_) => {
                self.is_halted = false;
                tracing::debug!(sandbox = %identity.sandbox_id, took = ?asked.elapsed(), "claimed");
                self.lesson.take().into_iter().for_each(Lesson::finish);
                Ok(())
            }
            Err(error) => Err(self.launcher.damage(self.layers()).await.unwrap_or(error)),
        }
    }

    /// Continues a VM that has `identity` already. A guest that is slow to answer is left to catch up.
    pub(crate) async fn wake(&mut self, identity: &Identity) -> Result<(), Error> {
        let identity = identity.clone();
        self.owed = None;
        self.continue_with(move || envd::adoption(&identity, false)).await
    }

    /// Undoes [`Self::halt`], or whatever part of it was done.
    pub(crate) async fn carry_on(&mut self) -> Result<(), Error> {
        self.continue_with(thaw).await
    }

    /// Repeats [`Self::carry_on`] until the VMM has obeyed or ended.
    pub(crate) async fn keep_continuing(&mut self) {
        let mut backoff = Duration::ZERO;
        while let Err(error) = self.carry_on().await
            && self.process.is_alive()
        {
            tracing::warn!("cannot continue a VM yet: {}", describe(&error));
            backoff = longer(backoff);
            tokio::time::sleep(backoff).await;
        }
    }

    /// Stops the users' processes and then the vCPUs. With `sync`, the guest writes its caches to its disk in between.
    /// If envd does not answer, it fails with `Unresponsive` and the VM goes on. After any other failure the caller
    /// has to [continue](Self::carry_on) it, or drop it.
    pub(crate) async fn halt(&mut self, sync: bool) -> Result<(), Error> {
        let mut outcome = self.freeze().await;
        if sync && outcome.is_ok() {
            outcome = self.sync(self.launcher.patience).await;
        }
        if outcome.is_err() {
            self.thaw_soon();
            return outcome;
        }
        self.stop().await
    }

    /// Stops the users' processes. Some may be stopped after a failure too.
    pub(crate) async fn freeze(&mut self) -> Result<(), Error> {
        let freeze = async {
            if let Some(owed) = &mut self.owed {
                let _ = owed.await;
            }
            self.owed = None;
            self.envd.call(&Request::Freeze).await
        };
        let outcome = phase("freeze", within(self.launcher.freeze_limit, "freezing its processes", freeze)).await;
        outcome.map(drop).map_err(|error| self.explain_silence(&error))
    }

    /// Has the guest write all that it has cached to its disks.
    pub(crate) async fn sync(&self, limit: Duration) -> Result<(), Error> {
        let sync = self.stalls.unless_failing(self.envd.call_within(limit, &Request::Sync));
        phase("sync", sync).await.map(drop).map_err(|error| self.explain_silence(&error))
    }

    /// Undoes [`Self::freeze`] as soon as the guest listens.
    pub(crate) fn thaw_soon(&mut self) {
        self.owe(thaw);
    }

    fn explain_silence(&self, error: &Error) -> Error {
        self.stalls.reason().map_or_else(|| Error::Unresponsive(describe(error)), Error::Stalled)
    }

    /// Fails if the guest waits for its disks or its memory, since its VMM could then not be stopped.
    pub(crate) fn check_not_stalled(&self) -> Result<(), Error> {
        self.stalls.reason().map_or(Ok(()), |reason| Err(Error::Stalled(reason)))
    }

    /// Says whether the guest is being paused, so that its last writes may use the space that is kept for pauses.
    pub(crate) async fn allow_overdraft(&self, allowed: bool) {
        let disks = self.disks.clone();
        let allow = move || disks.iter().filter_map(Weak::upgrade).for_each(|disk| disk.allow_overdraft(allowed));
        let _ = tokio::task::spawn_blocking(allow).await;
    }

    /// Stops the vCPUs without the guest's help.
    pub(crate) async fn stop(&mut self) -> Result<(), Error> {
        (self.owed, self.is_halted) = (None, true);
        step(&self.process, self.launcher.patience, "stopping the VM", call("vmm pause", self.machine.pause())).await
    }

    /// Whether its guest hands the pages that it frees back to the host by itself.
    pub(crate) fn reports_free_pages(&self) -> bool {
        self.launcher.platforms.vmm_for(&self.record.platform).is_ok_and(|vmm| vmm.reports_free_pages())
    }

    /// Waits until the VM ends by itself.
    pub(crate) async fn ended(&self) {
        self.process.exited().await;
    }

    /// Why a VM that has ended by itself did.
    pub(crate) async fn cause_of_end(&self) -> String {
        let exit = self.process.exited().await;
        if self.launcher.store.kill_vms.is_cancelled() {
            return "the store that served its disk ended".into();
        }
        if self.group.ran_out_of_memory() {
            return "the host's kernel killed its VMM for lack of memory; see limits.vmm_memory_mib".into();
        }
        tracing::info!("a VM ended by itself; its console ends with:\n{}", self.process.console());
        let damage = if exit.clean { None } else { self.launcher.damage(self.layers()).await };
        damage.map_or_else(|| format!("its guest or its VMM stopped ({})", exit.status), |damage| describe(&damage))
    }

    /// Leaves the VM as it is, with all that it holds, for the next runner to adopt.
    pub(crate) fn leave(self) {
        self.launcher.store.leave_running();
        self.process.leave();
        std::mem::forget((self.disks_below, self.memory_below));
    }

    /// Keeps `note` with the VM, for a runner that adopts it.
    pub(crate) async fn write_note(&self, note: &impl serde::Serialize) -> Result<(), Error> {
        let (dir, note) = (self.dir.clone(), serde_json::json!(note));
        blocking(move || record::write_note(&dir, &note)).await
    }

    fn layers(&self) -> Vec<Lease> {
        self.memory_below
            .iter()
            .flatten()
            .chain(self.disks_below.iter().flat_map(|disk| &disk.layers))
            .cloned()
            .collect()
    }

    async fn continue_with(&mut self, request: impl Fn() -> Request + Send + 'static) -> Result<(), Error> {
        self.owe(request);
        step(&self.process, self.launcher.patience, "continuing the VM", call("vmm resume", self.machine.resume()))
            .await?;
        self.is_halted = false;
        if let Some(owed) = &mut self.owed
            && phase("thaw", tokio::time::timeout(self.launcher.freeze_limit, owed)).await.is_ok()
        {
            self.owed = None;
        }
        Ok(())
    }

    /// Either message thaws the guest, so one that is owed already will do.
    fn owe(&mut self, request: impl Fn() -> Request + Send + 'static) {
        if self.owed.as_ref().is_some_and(|owed| !owed.is_finished()) {
            return;
        }
        let envd = self.envd.clone();
        self.owed = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut pause = Duration::ZERO;
            while envd.call(&request()).await.is_err() {
                tokio::time::sleep(pause).await;
                pause = longer(pause);
            }
        })));
    }
}

fn thaw() -> Request {
    Request::Thaw { now: Timestamp::now() }
}

/// Does something with a VM. It fails at once if the VMM ends, and a failure then carries the console's last lines.
pub(crate) async fn step<T>(
    process: &Process,
    limit: Duration,
    what: &'static str,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let error = tokio::select! {
        outcome = within(limit, what, work) => match outcome {
            Ok(done) => return Ok(done),
            Err(error) => Some(error),
        },
        _ = process.exited() => None,
    };
    // A VMM that is failing has its last words still to say.
    let reason = match (tokio::time::timeout(Duration::from_millis(50), process.exited()).await, error) {
        (Ok(exit), _) => format!("the VMM ended ({}) during {what}", exit.status),
        (_, Some(error @ Error::Timeout { .. })) => describe(&error),
        (_, error) => return Err(error.unwrap_or(Error::VmEnded)),
    };
    Err(Error::Vm { reason, console: process.console() })
}
