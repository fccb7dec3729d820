//! The `[limits]` section of the settings.

use std::path::{Component, PathBuf};

use hotbed_protocol::node::Resources;
use serde::{Deserialize, Serialize};

use crate::settings::in_range;

/// The host's page tables and KVM's own take about 1/170 of a guest's RAM.
const RAM_PER_TABLE: u64 = 128;
/// What the kernel gives a cgroup that asks for nothing.
const WEIGHT_OF_A_VCPU: u32 = 100;

/// Whether each VM gets a cgroup.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupChoice {
    /// Yes, or the node does not start.
    #[default]
    Required,
    /// Wherever they can be made. Elsewhere the node starts with a warning.
    Optional,
    /// No.
    Off,
}

/// What each VM may use of the host.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LimitSettings {
    /// Whether each VM gets a cgroup, which holds the limits on CPU, memory and threads.
    pub cgroups: CgroupChoice,
    /// The cgroup in which the node makes its own, as `/proc/PID/cgroup` shows one. Unset, the one it was started in.
    pub cgroup_parent: Option<PathBuf>,
    /// How much of a core a VM may use for each of its vCPUs, from 1 to 100.
    pub vcpu_percent: u32,
    /// How much of a core it may use on top of that, for its devices. From 0 to 400.
    pub vmm_cpu_percent: u32,
    /// How much memory it may use on top of its guest's RAM, in MiB. From 32 to 65536.
    pub vmm_memory_mib: u32,
    /// How many threads it may have besides one for each vCPU, from 80 to 4096.
    pub vmm_threads: u32,
    /// How many MiB a second its guest may read from and write to its disk. 0 is no limit.
    pub disk_mib_per_s: u32,
    /// How many requests a second its guest may send to its disk. 0 is no limit.
    pub disk_ops_per_s: u32,
}

impl Default for LimitSettings {
    fn default() -> Self {
        Self {
            cgroups: CgroupChoice::Required,
            cgroup_parent: None,
            vcpu_percent: 100,
            vmm_cpu_percent: 100,
            vmm_memory_mib: 96,
            vmm_threads: 96,
            disk_mib_per_s: 512,
            disk_ops_per_s: 20_000,
        }
    }
}

/// What one VM's cgroup is set to.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub(super) cpu_percent: u32,
    /// On the scale of cgroup v2.
    pub(super) cpu_weight: u32,
    pub(super) memory_bytes: u64,
    pub(super) threads: u32,
}

/// How much a guest may ask of its disk each second. 0 is no limit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DiskRate {
    pub(crate) bytes: u64,
    pub(crate) operations: u64,
}

impl LimitSettings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        in_range("limits.vcpu_percent", self.vcpu_percent, 1..=100)?;
        in_range("limits.vmm_cpu_percent", self.vmm_cpu_percent, 0..=400)?;
        in_range("limits.vmm_memory_mib", self.vmm_memory_mib, 32..=64 << 10)?;
        // QEMU starts up to 64 threads for its disk, and ends if it cannot have one.
        in_range("limits.vmm_threads", self.vmm_threads, 80..=4096)?;
        in_range("limits.disk_mib_per_s", self.disk_mib_per_s, 0..=1 << 20)?;
        in_range("limits.disk_ops_per_s", self.disk_ops_per_s, 0..=100_000_000)?;
        match &self.cgroup_parent {
            Some(path) if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) => {
                Err(format!("limits.cgroup_parent is {path:?}, and must be a path such as \"/hotbed.slice\""))
            }
            _ => Ok(()),
        }
    }

    /// The limits of a VM whose VMM needs `vmm_mib` more than others.
    pub(super) fn of(&self, resources: Resources, vmm_mib: u32) -> Limits {
        let bytes = |mib: u32| u64::from(mib) << 20;
        let ram = bytes(resources.memory_mib);
        Limits {
            cpu_percent: resources.vcpus * self.vcpu_percent + self.vmm_cpu_percent,
            cpu_weight: resources.vcpus * WEIGHT_OF_A_VCPU,
            memory_bytes: ram + ram / RAM_PER_TABLE + bytes(self.vmm_memory_mib) + bytes(vmm_mib),
            threads: resources.vcpus + self.vmm_threads,
        }
    }

    pub(super) fn disk_rate(&self) -> DiskRate {
        DiskRate { bytes: u64::from(self.disk_mib_per_s) << 20, operations: self.disk_ops_per_s.into() }
    }
}
