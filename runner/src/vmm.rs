//! What the runner asks of a VMM. There are two drivers.

pub(crate) mod firecracker;
pub(crate) mod qemu;

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use async_trait::async_trait;
use hotbed_images::{Context, snapshot::Snapshot};
use hotbed_protocol::{VmId, guest::GUEST_MAC, node::Resources};
use rustix::process::Pid;

use crate::Error;

/// What every guest kernel is told. A panic or a reboot ends the VMM.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd \
                                cryptomgr.notests net.ifnames=0";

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
}

/// Where a VM's first instruction comes from.
pub(crate) enum Origin {
    Boot(Arc<BootFiles>),
    Restore { snapshot: Arc<Snapshot>, memory: PathBuf },
}

/// One VM to start.
pub(crate) struct Spec {
    pub(crate) id: VmId,
    /// An empty folder that is the driver's to use.
    pub(crate) dir: PathBuf,
    pub(crate) resources: Resources,
    /// A file or a block device.
    pub(crate) disk: PathBuf,
    pub(crate) origin: Origin,
}

#[async_trait]
pub(crate) trait Vmm: Send + Sync {
    fn name(&self) -> &'static str;

    fn version(&self) -> Version;

    /// Names the set of virtual devices that a guest gets. A snapshot needs the set that it was made with.
    fn devices(&self) -> u32;

    /// Lays out the VM's folder and gives the command that starts the VMM, with the VM's id among its arguments. It runs
    /// on the thread that will start the command, which is in the VM's network namespace and is not used again.
    fn command(&self, spec: &Spec) -> Result<Command, Error>;

    /// Takes control of the process. A VM that boots is running afterwards, and a restored one is paused.
    async fn attach(&self, spec: &Spec, pid: Pid) -> Result<Box<dyn Machine>, Error>;
}

/// The controls of one VM.
#[async_trait]
pub(crate) trait Machine: Send + Sync {
    async fn pause(&mut self) -> Result<(), Error>;

    async fn resume(&mut self) -> Result<(), Error>;

    /// Replaces the file at `memory` with a sparse one that holds the pages which a paused VM has changed since it was
    /// started, and returns the state of its vCPUs and devices.
    async fn capture(&mut self, memory: &Path) -> Result<Vec<u8>, Error>;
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
