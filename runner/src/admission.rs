//! Whether the node has room for one more running sandbox.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use hotbed_protocol::node::Resources;
use parking_lot::Mutex;

use crate::{
    Error, MemorySettings, Settings,
    node::Node,
    pressure::{Account, Ledger, start_mib},
};

/// The sandboxes that have a VM.
#[derive(Debug, Clone, Copy, Default)]
struct Load {
    count: u32,
    memory_mib: u64,
}

/// Why a sandbox needs a VM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    New,
    /// It is let in on a full disk too, since running it may be the only way to get at its files.
    Resumed,
    /// It has one already.
    Adopted,
}

pub(crate) struct Admission {
    settings: Settings,
    data_dir: PathBuf,
    load: Mutex<Load>,
    /// Tells the store how much of the disk is kept for the pauses of that load.
    reserved_bytes: Arc<AtomicU64>,
    pub(crate) memory: Ledger,
}

/// A sandbox's share of the node, until this is dropped.
pub(crate) struct Seat {
    admission: Arc<Admission>,
    memory_mib: u64,
    pub(crate) account: Arc<Account>,
}

impl Node {
    /// Gives a sandbox a seat, if the node has the memory for its VM as well.
    pub(crate) fn admit(&self, resources: Resources, arrival: Arrival) -> Result<Seat, Error> {
        let (admission, start_mib) = (&self.admission, start_mib(resources, self.host.emulated));
        admission.seat(resources, arrival, admission.memory.promise(start_mib, arrival == Arrival::Resumed, self)?)
    }
}

impl Admission {
    pub(crate) fn new(
        settings: Settings,
        memory: MemorySettings,
        data_dir: PathBuf,
        reserved_bytes: Arc<AtomicU64>,
    ) -> Arc<Self> {
        let memory = Ledger::new(memory, settings.min_free_memory_mib);
        let admission = Self { settings, data_dir, load: Mutex::default(), reserved_bytes, memory };
        admission.carry(&mut admission.load.lock(), Load::default());
        Arc::new(admission)
    }

    fn carry(&self, load: &mut Load, new: Load) {
        *load = new;
        self.reserved_bytes.store(reserve_mib(new, &self.settings) << 20, Ordering::Relaxed);
    }

    pub(crate) fn max_sandboxes(&self) -> u32 {
        self.settings.max_sandboxes
    }

    /// Gives a seat to a sandbox whose VM has its memory already.
    pub(crate) fn admit(self: &Arc<Self>, resources: Resources, arrival: Arrival) -> Result<Seat, Error> {
        self.seat(resources, arrival, self.memory.open(start_mib(resources, false)))
    }

    fn seat(self: &Arc<Self>, resources: Resources, arrival: Arrival, account: Arc<Account>) -> Result<Seat, Error> {
        let (memory_mib, free_disk_mib) = (resources.memory_mib.into(), self.free_disk_mib());
        let mut load = self.load.lock();
        let with = Load { count: load.count + 1, memory_mib: load.memory_mib + memory_mib };
        decide(with, arrival, free_disk_mib, &self.settings)?;
        self.carry(&mut load, with);
        Ok(Seat { admission: self.clone(), memory_mib, account })
    }

    /// Fails if a snapshot would take the space that is kept for the running sandboxes.
    pub(crate) fn admit_snapshot(&self) -> Result<(), Error> {
        check_disk(*self.load.lock(), self.free_disk_mib(), &self.settings)
    }

    fn free_disk_mib(&self) -> u64 {
        rustix::fs::statvfs(&self.data_dir).map_or(0, |disk| (disk.f_bavail * disk.f_frsize) >> 20)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut load = self.admission.load.lock();
        let without = Load { count: load.count - 1, memory_mib: load.memory_mib - self.memory_mib };
        self.admission.carry(&mut load, without);
    }
}

/// Whether the node can carry `load`, which includes the sandbox that arrives.
fn decide(load: Load, arrival: Arrival, free_disk_mib: u64, settings: &Settings) -> Result<(), Error> {
    if arrival != Arrival::Adopted && load.count > settings.max_sandboxes {
        return Err(Error::Full(format!("runner.max_sandboxes is {}", settings.max_sandboxes)));
    }
    if arrival == Arrival::New { check_disk(load, free_disk_mib, settings) } else { Ok(()) }
}

fn reserve_mib(load: Load, settings: &Settings) -> u64 {
    u64::from(settings.min_free_disk_mib) + load.memory_mib * u64::from(settings.disk_reserve_percent) / 100
}

fn check_disk(load: Load, free_mib: u64, settings: &Settings) -> Result<(), Error> {
    let needed_mib = reserve_mib(load, settings);
    if free_mib >= needed_mib {
        return Ok(());
    }
    Err(Error::Full(format!(
        "its disk space is down to {free_mib} MiB, and runner.min_free_disk_mib and runner.disk_reserve_percent keep \
         {needed_mib} MiB for pauses"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_kept_on_disk_for_the_pauses_of_those_that_run() {
        let settings = Settings { min_free_disk_mib: 100, disk_reserve_percent: 50, ..Settings::default() };
        let load = Load { count: 2, memory_mib: 2000 };
        assert!(decide(load, Arrival::New, 1100, &settings).is_ok());
        assert!(decide(load, Arrival::New, 1099, &settings).unwrap_err().to_string().contains("disk space"));
        assert!(decide(load, Arrival::Resumed, 0, &settings).is_ok());
    }

    #[test]
    fn only_a_sandbox_that_runs_already_is_let_past_the_count() {
        let (settings, load) = (Settings { max_sandboxes: 1, ..Settings::default() }, Load { count: 2, memory_mib: 0 });
        for arrival in [Arrival::New, Arrival::Resumed] {
            assert!(decide(load, arrival, u64::MAX, &settings).unwrap_err().to_string().contains("max_sandboxes is 1"));
        }
        assert!(decide(load, Arrival::Adopted, 0, &settings).is_ok());
    }
}
