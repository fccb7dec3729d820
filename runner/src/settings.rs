//! The `[runner]` and `[guest]` sections of the settings.

use std::{
    net::{Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use hotbed_images::guest::Recipe;
use hotbed_protocol::node::{Labels, Resources, check_labels};
use serde::{Deserialize, Serialize};

/// Which VMM runs the guests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VmmChoice {
    /// Firecracker where KVM is usable, else QEMU.
    #[default]
    Auto,
    /// Firecracker, or an error.
    Firecracker,
    /// QEMU, with software emulation.
    Qemu,
}

/// How disks are presented to the VMM.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExportChoice {
    /// ublk where the host has it, else FUSE.
    #[default]
    Auto,
    /// A ublk block device, or an error.
    Ublk,
    /// A FUSE file.
    Fuse,
}

/// The settings of a runner.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where `hotbed runner` listens.
    pub listen: SocketAddr,
    /// The pool manager that `hotbed runner` reports to.
    pub pool_manager: SocketAddr,
    /// What templates can ask of this node.
    pub labels: Labels,
    /// The name of one of Firecracker's static CPU templates, or the path of a custom one.
    pub cpu_template: Option<String>,
    /// Which VMM runs the guests.
    pub vmm: VmmChoice,
    /// How disks are presented to the VMM.
    pub disk_export: ExportChoice,
    /// The most sandboxes that have a VM at one time. Warm VMs and pauses on disk do not count.
    pub max_sandboxes: u32,
    /// No VM is started while the host has less memory available than this, in MiB.
    pub min_free_memory_mib: u32,
    /// No sandbox or snapshot is made while the data directory has less space than this, in MiB, plus the reserve.
    pub min_free_disk_mib: u32,
    /// The reserve: this share of the running guests' RAM is kept free on disk, for their pauses.
    pub disk_reserve_percent: u32,
    /// How long a guest may take to boot, to become warm or to be captured, in seconds.
    pub boot_timeout_s: u32,
    /// How long a guest may take to freeze its processes before it counts as unresponsive, in milliseconds.
    pub freeze_timeout_ms: u32,
    /// How long a pause waits before its capture, in milliseconds. A resume in that time only continues the VM.
    pub pause_linger_ms: u32,
    /// For how many seconds `hotbed runner` drains its node when it is told to stop. With 0 its VMs run on.
    pub drain_on_stop_s: u32,
    /// How much memory forks and snapshots may use together to keep their sources' stops short, in MiB.
    pub staging_mib: u32,
    /// A stack of more layers than this is compacted, from 4 to 256.
    pub max_layers: u32,
    /// A `firecracker` binary with its `jailer` beside it. Unset, the pinned release is downloaded.
    pub firecracker: Option<PathBuf>,
    /// Where the pinned release is downloaded from. It is checked against its hash wherever it comes from.
    pub firecracker_releases: String,
    /// The first of the user and group ids that VMMs run as. Each has one of its own. No account may have any of them.
    pub jail_uid: u32,
    /// How many such ids there are.
    pub jail_uids: u32,
    /// The QEMU binary.
    pub qemu: PathBuf,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 9091).into(),
            pool_manager: (Ipv4Addr::LOCALHOST, 9090).into(),
            labels: Labels::new(),
            cpu_template: None,
            vmm: VmmChoice::Auto,
            disk_export: ExportChoice::Auto,
            max_sandboxes: 256,
            min_free_memory_mib: 256,
            min_free_disk_mib: 1024,
            disk_reserve_percent: 25,
            boot_timeout_s: 300,
            freeze_timeout_ms: 5000,
            pause_linger_ms: 2000,
            drain_on_stop_s: 0,
            staging_mib: 512,
            max_layers: 8,
            firecracker: None,
            firecracker_releases: "https://github.com/firecracker-microvm/firecracker/releases/download".into(),
            // Above the ranges that distributions give to accounts and to containers.
            jail_uid: 1_900_000_000,
            jail_uids: 1 << 24,
            qemu: "qemu-system-x86_64".into(),
        }
    }
}

/// What the `base` template is made of.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GuestSettings {
    /// Where the kernel and the base image are kept. Nodes may share it. Unset, `guest` in the data directory.
    pub assets_dir: Option<PathBuf>,
    /// Number of vCPUs, from 1 to 32.
    pub vcpus: u32,
    /// RAM in MiB, from 128 to 262144.
    pub memory_mib: u32,
    /// The sparse root disk in MiB, from 1024 to 1048576.
    pub disk_mib: u32,
    /// The URL of a Debian mirror. Unset, Debian's own.
    pub mirror: Option<String>,
    /// More Debian packages to install.
    pub packages: Vec<String>,
    /// Another kernel, as ELF or bzImage, with virtio-mmio, virtio-blk, virtio-net and ext4 built in.
    pub kernel: Option<PathBuf>,
}

impl Default for GuestSettings {
    fn default() -> Self {
        Self {
            assets_dir: None,
            vcpus: 2,
            memory_mib: 1024,
            disk_mib: 20 * 1024,
            mirror: None,
            packages: Vec::new(),
            kernel: None,
        }
    }
}

impl Settings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        check_labels(&self.labels).map_err(|problem| format!("runner.labels {problem}"))?;
        self.cpu_template.iter().try_for_each(|text| crate::vmm::firecracker::cpu::check(text))?;
        in_range("runner.boot_timeout_s", self.boot_timeout_s, 1..=86_400)?;
        in_range("runner.disk_reserve_percent", self.disk_reserve_percent, 0..=100)?;
        in_range("runner.freeze_timeout_ms", self.freeze_timeout_ms, 1..=600_000)?;
        in_range("runner.max_layers", self.max_layers, 4..=256)?;
        in_range("runner.jail_uid", self.jail_uid, 1..=u32::MAX - 1)?;
        in_range("runner.jail_uids", self.jail_uids, 1..=u32::MAX - self.jail_uid)
    }
}

impl GuestSettings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        in_range("guest.vcpus", self.vcpus, 1..=32)?;
        in_range("guest.memory_mib", self.memory_mib, 128..=256 << 10)?;
        in_range("guest.disk_mib", self.disk_mib, 1 << 10..=1 << 20)?;
        let is_name = |name: &&String| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
        };
        match self.packages.iter().find(|name| !is_name(name)) {
            Some(name) => Err(format!("guest.packages has {name:?}, which is not a package's name")),
            None => Ok(()),
        }
    }

    pub(crate) fn assets_dir(&self, data_dir: &Path) -> PathBuf {
        let dir = self.assets_dir.clone().unwrap_or_else(|| data_dir.join("guest"));
        std::path::absolute(&dir).unwrap_or(dir)
    }

    pub(crate) fn resources(&self) -> Resources {
        Resources { vcpus: self.vcpus, memory_mib: self.memory_mib, disk_mib: self.disk_mib }
    }

    pub(crate) fn recipe(&self) -> Recipe {
        Recipe {
            mirror: self.mirror.clone(),
            packages: self.packages.clone(),
            disk_size: u64::from(self.disk_mib) << 20,
        }
    }
}

pub(crate) fn in_range(key: &str, value: u32, range: RangeInclusive<u32>) -> Result<(), String> {
    let problem = || format!("{key} is {value}, and must be from {} to {}", range.start(), range.end());
    range.contains(&value).then_some(()).ok_or_else(problem)
}
