//! One sandbox's line in the ledger. The watch sets its phase, and the sandbox's task carries that out.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hotbed_images::store::Export;
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::{sync::Notify, task::JoinHandle};

use super::{
    MemorySettings,
    ladder::{Phase, Standing},
    probe::{Activity, Probe},
};
use crate::error::describe;

/// How long a VM that has started is still expected to take what it was promised.
const PROMISE_TIME: Duration = Duration::from_secs(2);
const BUSY_SAMPLING: Duration = Duration::from_secs(1);
const IDLE_SAMPLING: Duration = Duration::from_secs(10);
/// How much a guest that should be stopped may grow while it is given time to answer.
const GRACE_MIB: i64 = 32;
const GRACE_POLL: Duration = Duration::from_millis(10);

pub(crate) struct Account {
    entry: Mutex<Entry>,
    changed: Notify,
    settings: MemorySettings,
}

struct Entry {
    standing: Standing,
    vm: Option<Watched>,
}

struct Watched {
    probe: Arc<Probe>,
    since: Instant,
    /// `None` until the first sample, which a create need not wait for.
    activity: Option<Activity>,
    /// The disks that have a page cache of their own.
    devices: Vec<Weak<Export>>,
    flush: Option<JoinHandle<()>>,
}

impl Account {
    pub(super) fn new(start_mib: i64, settings: MemorySettings) -> Self {
        let now = Instant::now();
        let standing = Standing {
            phase: Phase::Starting,
            phase_since: now,
            may_doze: false,
            own: 0,
            start: start_mib,
            before_holding: 0,
            worked_at: now,
            reclaimed_at: None,
        };
        Self { entry: Mutex::new(Entry { standing, vm: None }), changed: Notify::new(), settings }
    }

    /// Says which VMM the sandbox has now. `devices` are those of its disks that are block devices.
    pub(crate) fn attach(&self, vmm: Pid, devices: Vec<Weak<Export>>, may_doze: bool) {
        let entry = &mut *self.entry.lock();
        entry.standing.may_doze = may_doze;
        if entry.vm.as_ref().is_none_or(|vm| vm.probe.pid() != vmm) {
            let probe = Arc::new(Probe::new(vmm));
            let own = probe.own_mib();
            entry.standing = Standing { own, before_holding: own, reclaimed_at: None, ..entry.standing };
            entry.vm = Some(Watched { probe, since: Instant::now(), activity: None, devices, flush: None });
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        self.entry.lock().standing.phase
    }

    /// Says what the VM does, whatever it had been told.
    pub(crate) fn enter(&self, phase: Phase) {
        let (standing, now) = (&mut self.entry.lock().standing, Instant::now());
        (standing.phase, standing.phase_since, standing.worked_at) = (phase, now, now);
    }

    /// Waits until it is told something else. Only the sandbox's task may wait.
    pub(crate) async fn other_than(&self, phase: Phase) -> Phase {
        loop {
            match self.phase() {
                same if same == phase => self.changed.notified().await,
                other => return other,
            }
        }
    }

    /// What the guest did for a reclaim is no work of its own.
    pub(crate) fn reclaimed(&self) {
        let Entry { standing, vm } = &mut *self.entry.lock();
        if let Some(vm) = vm {
            vm.activity = Some(Activity::since(vm.probe.counters()));
        }
        standing.reclaimed_at = Some(Instant::now());
        if standing.phase == Phase::Reclaiming {
            standing.phase = Phase::Running;
        }
    }

    /// Whether the guest has worked since the sample by which it was judged.
    pub(crate) fn has_stirred(&self) -> bool {
        self.entry.lock().vm.as_mut().is_none_or(|vm| vm.sample(self.settings.idle_cpu_percent))
    }

    /// The memory that its VMM has as its own at this moment.
    pub(crate) fn own_mib(&self) -> i64 {
        self.probe().map_or(0, |probe| probe.own_mib())
    }

    /// Waits until the guest grows although it should be stopped. It must not gain by being slow to answer.
    pub(crate) async fn overrun(&self) {
        let mut least = i64::MAX;
        loop {
            if matches!(self.phase(), Phase::Held | Phase::Evicted) {
                let own = self.own_mib();
                least = least.min(own);
                if own > least + GRACE_MIB {
                    return;
                }
            }
            tokio::time::sleep(GRACE_POLL).await;
        }
    }

    pub(super) fn probe(&self) -> Option<Arc<Probe>> {
        self.entry.lock().vm.as_ref().map(|vm| vm.probe.clone())
    }

    pub(super) fn standing(&self) -> Standing {
        self.entry.lock().standing
    }

    /// Moves it on, unless it is no longer as it was `seen`.
    pub(super) fn tell(&self, seen: Phase, phase: Phase) {
        let standing = &mut self.entry.lock().standing;
        if standing.phase == seen {
            (standing.phase, standing.phase_since) = (phase, Instant::now());
            self.changed.notify_one();
        }
    }

    /// What it holds, and what more it has been promised. Unless that must be `exact`, an old figure may do.
    pub(super) fn weigh(&self, exact: bool) -> (i64, i64) {
        let Entry { standing, vm } = &mut *self.entry.lock();
        let Some(vm) = vm else { return (0, standing.start) };
        let is_new = vm.since.elapsed() < PROMISE_TIME;
        // A VMM that has been killed reads as empty before its memory is free.
        if (exact || is_new) && standing.phase != Phase::Leaving {
            standing.own = vm.probe.own_mib();
        }
        (standing.own, if is_new { (standing.start - standing.own).max(0) } else { 0 })
    }

    /// Samples a running guest if that is due, and drops its disk's own cache.
    pub(super) fn look(&self, holding: bool, now: Instant) {
        let Entry { standing, vm: Some(vm) } = &mut *self.entry.lock() else { return };
        let is_idle = (now - standing.worked_at).as_secs() >= self.settings.idle_s.into();
        let interval = if is_idle && now - vm.since > IDLE_SAMPLING { IDLE_SAMPLING } else { BUSY_SAMPLING };
        if standing.phase == Phase::Running && vm.activity.as_ref().is_none_or(|it| now - it.sampled_at() >= interval) {
            if vm.sample(self.settings.idle_cpu_percent) {
                standing.worked_at = now;
            }
            standing.own = vm.probe.own_mib();
            vm.drop_device_cache();
        }
        standing.before_holding = if holding { standing.before_holding.min(standing.own) } else { standing.own };
    }
}

impl Watched {
    fn sample(&mut self, idle_cpu_percent: u32) -> bool {
        let counters = self.probe.counters();
        let worked = self.activity.as_mut().is_none_or(|activity| activity.sample(counters, idle_cpu_percent));
        self.activity.get_or_insert(Activity::since(counters));
        worked
    }

    /// The guest has its own copy of what it has read, and the layers' files are cached once for all sandboxes.
    fn drop_device_cache(&mut self) {
        let devices: Vec<_> = self.devices.iter().filter_map(Weak::upgrade).collect();
        if !devices.is_empty() && self.flush.as_ref().is_none_or(JoinHandle::is_finished) {
            self.flush = Some(tokio::task::spawn_blocking(move || {
                if let Err(error) = devices.iter().try_for_each(|device| device.drop_cache()) {
                    tracing::debug!("a disk keeps its page cache: {}", describe(&error));
                }
            }));
        }
    }
}
