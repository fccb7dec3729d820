//! The limits that the host puts on each VM: a user and a cgroup of its own.

mod group;
mod hierarchy;
mod home;
mod settings;
#[cfg(test)]
mod tests;
mod users;

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use hotbed_protocol::node::Resources;

pub use self::settings::{CgroupChoice, LimitSettings};
pub(crate) use self::{
    group::{Allowance, Group},
    hierarchy::MemoryLimit,
    settings::DiskRate,
    users::User,
};
use self::{hierarchy::Cgroup, home::Home, users::Users};
use crate::{Error, Settings, error::describe, host};

/// Hands out the users and the cgroups of one node's VMs.
pub(crate) struct Confinement {
    settings: LimitSettings,
    users: Arc<Users>,
    home: Home,
    /// Why the VMs have no cgroups, if they have none.
    lacking: Option<String>,
}

/// A VM's user and cgroup. Drop it once the VMM has ended, on a thread that may block.
pub(crate) struct Enclosure {
    pub(crate) user: User,
    pub(crate) group: Arc<Group>,
}

impl Confinement {
    /// Makes the cgroup that will hold those of the VMs. It blocks.
    pub(crate) fn open(settings: &LimitSettings, runner: &Settings, data_dir: &Path) -> Result<Self, Error> {
        let mut home = Home::of(data_dir)?;
        let lacking = match settings.cgroups {
            CgroupChoice::Off => Some("limits.cgroups is off".into()),
            choice => match hierarchy::find(settings.cgroup_parent.as_deref()).and_then(|places| home.make(&places)) {
                Ok(()) => None,
                Err(error) if choice == CgroupChoice::Optional => Some(describe(&error)),
                Err(error) => return Err(required(error)),
            },
        };
        Ok(Self { settings: settings.clone(), users: Users::new(runner.jail_uid, runner.jail_uids), home, lacking })
    }

    /// Where the VMs' cgroups are, as a line for the operator.
    pub(crate) fn summary(&self) -> String {
        match &self.lacking {
            Some(reason) => format!("warning: VMs run without CPU, memory and thread limits: {reason}"),
            None => format!("cgroups: {}", hierarchy::describe(self.home.groups())),
        }
    }

    pub(crate) fn disk_rate(&self) -> DiskRate {
        self.settings.disk_rate()
    }

    /// Makes room for a new VM, whose VMM needs `vmm_mib` more than others. It blocks.
    pub(crate) fn enclose(&self, id: &str, resources: Resources, vmm_mib: u32) -> Result<Enclosure, Error> {
        let group = Group::new(self.home.for_new(id), self.settings.of(resources, vmm_mib));
        let enclosure = Enclosure { user: self.users.take()?, group };
        enclosure.group.create()?;
        Ok(enclosure)
    }

    /// Takes over what an earlier runner gave a VM. [`Group::apply`] puts it under the present settings.
    pub(crate) fn adopt(&self, id: &str, uid: u32, resources: Resources, vmm_mib: u32) -> Enclosure {
        let group = Group::new(self.home.for_old(id), self.settings.of(resources, vmm_mib));
        Enclosure { user: self.users.keep(uid), group }
    }

    /// Removes the groups that the last run left, with whatever runs in them, unless their VM `is_wanted`. It blocks.
    pub(crate) fn sweep(&self, is_wanted: impl Fn(&Path) -> bool) {
        self.home.sweep(is_wanted);
    }

    /// Removes the node's own cgroups, unless VMs are left in them.
    pub(crate) fn close(&self) {
        self.home.close();
    }

    /// The limits of the cgroups that hold the VMs or the runner.
    pub(crate) fn memory_limits(&self) -> Vec<MemoryLimit> {
        let above_vms = hierarchy::with_memory(self.home.groups()).into_iter().flat_map(Cgroup::memory_limits);
        let mut limits: Vec<_> = above_vms.chain(own_memory_limits()).collect();
        limits.sort_by(|a, b| a.path.cmp(&b.path));
        limits.dedup_by(|a, b| a.path == b.path);
        limits
    }

    /// How much more the VMs can take before the host, or one of those cgroups, runs out.
    pub(crate) fn available_memory_mib(&self) -> Option<u64> {
        host::available_memory_within(self.memory_limits())
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        self.group.remove();
    }
}

/// Where a node with these settings would make its cgroup. It changes nothing.
pub(crate) fn check(settings: &LimitSettings) -> Result<String, Error> {
    if settings.cgroups == CgroupChoice::Off {
        return Err(host::lacks("limits.cgroups is off", "set it to \"required\" to limit each VM's CPU and memory"));
    }
    let places = hierarchy::find(settings.cgroup_parent.as_deref()).map_err(required)?;
    Ok(hierarchy::describe(&places.into_iter().map(|place| place.parent).collect::<Vec<_>>()))
}

/// The limits of this process's own cgroup, and of those above it.
pub(crate) fn own_memory_limits() -> impl Iterator<Item = MemoryLimit> {
    static OWN: LazyLock<Vec<Cgroup>> = LazyLock::new(|| hierarchy::own().unwrap_or_default());
    hierarchy::with_memory(&OWN).into_iter().flat_map(Cgroup::memory_limits)
}

fn required(error: Error) -> Error {
    const WAY_OUT: &str = "set limits.cgroups = \"optional\" to run VMs without CPU, memory and thread limits";
    match error {
        Error::Host { problem, fix } => host::lacks(problem, format!("{fix}, or {WAY_OUT}")),
        other => host::lacks(format!("the VMs' cgroups cannot be made: {}", describe(&other)), WAY_OUT),
    }
}
