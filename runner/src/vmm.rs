//! What the runner asks of a VMM. There are two drivers.

pub(crate) mod firecracker;
mod jail;
pub(crate) mod qemu;

use std::{
    fmt,
    fs::File,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use async_trait::async_trait;
use hotbed_images::Context;
use hotbed_protocol::{VmId, guest::GUEST_MAC, node::Resources};
use rustix::process::Pid;

pub(crate) use self::jail::MAX_STATE;
use crate::{Error, confine::DiskRate, process::Program};

/// What every guest kernel is told. A panic or a reboot ends the VMM. The last three would each wake an idle guest.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd \
                                cryptomgr.notests net.ifnames=0 nowatchdog sysctl.vm.compaction_proactiveness=0 \
                                sysctl.vm.stat_interval=60";

// A snapshot remembers the paths of its files, so every VM has them under the same names.
const DISK: &str = "disk";
const MEMORY: &str = "memory";
const STATE: &str = "state";
const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";

/// The files that a guest boots from.
pub(crate) struct BootFiles {
    pub(crate) kernel: Vec<u8>,
    pub(crate) initramfs: Vec<u8>,
    /// Added to the kernel's command line.
    pub(crate) arguments: &'static str,
}

/// Where a VM's first instruction comes from.
pub(crate) enum Origin {
    Boot(BootFiles),
    Restore { state: Arc<[u8]>, memory: PathBuf },
}

/// One VM to start.
pub(crate) struct Spec {
    pub(crate) id: VmId,
    /// An empty folder that is the driver's to use.
    pub(crate) dir: PathBuf,
    pub(crate) resources: Resources,
    /// The user and group that the VMM runs as.
    pub(crate) uid: u32,
    /// Files or block devices, the root first.
    pub(crate) disks: Vec<PathBuf>,
    pub(crate) origin: Origin,
}

#[async_trait]
pub(crate) trait Vmm: Send + Sync {
    fn name(&self) -> &'static str;

    fn version(&self) -> Version;

    /// Names the set of virtual devices that a guest gets. A snapshot needs the set that it was made with.
    fn devices(&self) -> u32;

    /// Whether a guest hands the pages that it frees back to the host by itself.
    fn reports_free_pages(&self) -> bool;

    /// How many MiB more than `limits.vmm_memory_mib` a guest can make this VMM use in ordinary work.
    fn extra_memory_mib(&self) -> u32;

    /// Lays out the VM's folder and says how to start the VMM, jailed. It runs on the thread that will do so, which is
    /// in the VM's network namespace and is not used again.
    fn program(&self, spec: &Spec) -> Result<Program, Error>;

    /// Takes control of the process. A VM that boots is running afterwards, and a restored one is paused.
    async fn attach(&self, spec: &Spec, pid: Pid) -> Result<Box<dyn Machine>, Error>;

    /// Takes control of a process that was attached to before, from the VM's folder, and leaves the VM as it is.
    async fn adopt(&self, dir: &Path, pid: Pid, uid: u32, resources: Resources) -> Result<Box<dyn Machine>, Error>;
}

/// Where a dump of memory is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DumpTo {
    /// It never waits for a disk, and has to be copied afterwards.
    Memory,
    /// The VM's folder.
    Disk,
}

/// What a VMM wrote of a stopped VM.
pub(crate) struct Dump {
    /// Its vCPUs and devices.
    pub(crate) state: Vec<u8>,
    /// A sparse file with each page at its own offset.
    pub(crate) memory: File,
    /// The file's name, if it has one.
    _name: Option<tempfile::TempPath>,
}

/// The controls of one VM. Pausing a paused VM does nothing, and nor does resuming a running one.
#[async_trait]
pub(crate) trait Machine: Send + Sync {
    async fn pause(&mut self) -> Result<(), Error>;

    async fn resume(&mut self) -> Result<(), Error>;

    /// Replaces the limit on the guest's use of one disk, which a snapshot may have brought along.
    async fn limit_disk(&mut self, disk: usize, rate: DiskRate) -> Result<(), Error>;

    /// Asks the guest to keep this many MiB in its balloon. It takes its time, and may never get there.
    async fn set_balloon(&mut self, mib: u32) -> Result<(), Error>;

    /// How many MiB the guest says that its balloon holds.
    async fn balloon(&mut self) -> Result<u32, Error>;

    /// Whether a dump has the pages that changed since the last dump, and not all since the VM was started.
    fn forgets_what_it_dumps(&self) -> bool;

    /// Whether the VMM writes a dump's pages, so that they count against its cgroup.
    fn writes_its_dumps(&self) -> bool;

    /// Writes out a paused VM's state and changed pages. Only a VMM that forgets is asked for the `whole` memory.
    async fn dump(&mut self, to: DumpTo, whole: bool) -> Result<Dump, Error>;
}

/// A VMM's release.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) u32, pub(crate) u32, pub(crate) u32);

impl Version {
    /// Asks a program for its version.
    pub(crate) fn of(program: &Path) -> Result<Self, Error> {
        let output = Command::new(program).arg("--version").output().context("run", program)?;
        let text = String::from_utf8_lossy(&output.stdout);
        Self::find(&text).ok_or_else(|| Error::Setting(format!("{} --version names no version", program.display())))
    }

    fn find(text: &str) -> Option<Self> {
        text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
            let mut numbers = word.split('.').map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??, numbers.next()??))
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// The name of a disk's file in the jail, and that of its drive.
fn disk_names(disk: usize) -> (String, String) {
    if disk == 0 { (DISK.into(), "root".into()) } else { (format!("{DISK}{disk}"), format!("drive{disk}")) }
}

fn guest_mac() -> String {
    GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_found_in_what_either_vmm_prints() {
        assert_eq!(Version::find("QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7)"), Some(Version(7, 2, 22)));
        assert_eq!(Version::find("Firecracker v1.17.0-dev\n"), Some(Version(1, 17, 0)));
        assert_eq!(Version::find("usage: x86_64 2.0"), None);
    }
}
