//! What this host offers, and the choice of VMM and disk export that follows from it.

mod checks;
mod releases;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

pub use checks::{Check, cgroups, checks, netfilter};
use hotbed_images::{
    Context,
    guest::Progress,
    store::{Transport, UBLK_CONTROL},
};

use crate::{
    Error, ExportChoice, Settings, VmmChoice, confine,
    platform::Platforms,
    vmm::{
        Version, Vmm,
        firecracker::{self, Firecracker, cpu::CpuTemplate, release::PINNED},
        qemu::{self, Qemu},
    },
};

/// The VMM and the disk export that a node uses, each with the reason for it.
pub(crate) struct Host {
    pub(crate) platforms: Arc<Platforms>,
    pub(crate) emulated: bool,
    pub(crate) transport: Transport,
    vmm_reason: String,
    transport_reason: String,
}

impl Host {
    /// Makes both choices. Where Firecracker is chosen and no binary is named, gets the pinned one into `cache`.
    pub(crate) async fn probe(
        settings: &Settings,
        data_dir: &Path,
        cache: &Path,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let (emulated, vmm_reason) = choose_emulation(settings.vmm, kvm())?;
        let (transport, transport_reason) = choose_transport(settings.disk_export, Path::new(UBLK_CONTROL).exists())?;
        let cpu_template = settings.cpu_template.as_deref().map(CpuTemplate::read).transpose()?;
        let vendor = field("/proc/cpuinfo", "vendor_id").unwrap_or_default();
        let cpu = cpu_template.as_ref().map_or_else(cpu_model, |template| template.shown(&vendor));
        let platforms = if emulated {
            if cpu_template.is_some() {
                return Err(Error::Setting("runner.cpu_template needs Firecracker, and this node runs QEMU".into()));
            }
            Platforms { vmm: Arc::new(find_qemu(settings)?), kept: Vec::new(), cpu, host_kernel: None }
        } else {
            let program = match &settings.firecracker {
                Some(program) => program.clone(),
                None => PINNED.install(&settings.firecracker_releases, cache, progress).await?,
            };
            let vmm = Firecracker { cpu_template, ..find_firecracker(&program)? };
            let kept = releases::keep(&vmm, data_dir)?.into_iter().map(|it| Arc::new(it) as Arc<dyn Vmm>).collect();
            let (major, minor) = hotbed_images::kernel_series();
            Platforms { vmm: Arc::new(vmm), kept, cpu, host_kernel: Some(format!("{major}.{minor}")) }
        };
        Ok(Self { platforms: Arc::new(platforms), emulated, transport, vmm_reason, transport_reason })
    }

    /// The VMM's name and version.
    pub(crate) fn vmm_label(&self) -> String {
        format!("{} {}", self.platforms.vmm.name(), self.platforms.vmm.version())
    }

    /// The choices, as lines for the operator.
    pub(crate) fn summary(&self) -> Vec<String> {
        let disks = if self.transport == Transport::Ublk { "ublk" } else { "fuse" };
        let mut lines = vec![
            format!("vmm: {} ({})", self.vmm_label(), self.vmm_reason),
            format!("disks: {disks} ({})", self.transport_reason),
        ];
        if self.emulated {
            lines.push(
                "warning: guests run under software emulation, which is slow and is not a hardened boundary".into(),
            );
        }
        lines
    }
}

/// Fails unless this process may run VMs.
pub fn require_root() -> Result<(), Error> {
    const CAP_NET_ADMIN: u64 = 1 << 12;
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let capabilities = field("/proc/self/status", "CapEff").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let needed = CAP_NET_ADMIN | CAP_SYS_PTRACE | CAP_SYS_ADMIN;
    if !rustix::process::geteuid().is_root() {
        Err(lacks("a node needs root, to make network namespaces and mounts", "run it with sudo"))
    } else if capabilities.is_some_and(|mask| mask & needed != needed) {
        Err(lacks(
            "this root lacks CAP_SYS_ADMIN, CAP_NET_ADMIN or CAP_SYS_PTRACE",
            "run it on the host, or in a privileged container",
        ))
    } else {
        Ok(())
    }
}

/// Fails unless the devices that every node needs can be opened.
pub(crate) fn require_devices() -> Result<(), Error> {
    DEVICES.iter().try_for_each(|(path, module)| require_device(path, module))
}

/// Each with the kernel module that offers it.
const DEVICES: [(&str, &str); 2] = [("/dev/fuse", "fuse"), ("/dev/net/tun", "tun")];

fn require_device(path: &str, module: &str) -> Result<(), Error> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map(drop).map_err(|error| lacks(format!("cannot open {path}: {error}"), format!("sudo modprobe {module}")))
}

pub(crate) fn lacks(problem: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::Host { problem: problem.into(), fix: fix.into() }
}

fn cpu_model() -> String {
    let [name, family, model] =
        ["model name", "cpu family", "model"].map(|key| field("/proc/cpuinfo", key).unwrap_or_default());
    format!("{name} (family {family}, model {model})")
}

/// What the host has left, or less if the limit of this process's cgroup leaves less.
pub(crate) fn available_memory_mib() -> Option<u64> {
    available_memory_within(confine::own_memory_limits())
}

pub(crate) fn available_memory_within(limits: impl IntoIterator<Item = confine::MemoryLimit>) -> Option<u64> {
    let of_the_host = kib_field("/proc/meminfo", "MemAvailable").map(|kib| kib >> 10);
    limits.into_iter().map(|limit| limit.left_mib.max(0).unsigned_abs()).chain(of_the_host).min()
}

/// A size in one of the kernel's files of `key: value` lines.
pub(crate) fn kib_field(path: &str, key: &str) -> Option<u64> {
    field(path, key)?.strip_suffix(" kB")?.parse().ok()
}

/// The first value of `key` in a file of `key: value` lines.
fn field(path: &str, key: &str) -> Option<String> {
    // A process can give itself a name that is not UTF-8.
    let bytes = fs::read(path).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

/// Why KVM cannot be used, if it cannot. The device alone proves nothing: some hosts have one that needs a special
/// guest kernel.
fn kvm() -> Result<(), String> {
    let flags = field("/proc/cpuinfo", "flags").unwrap_or_default();
    if !flags.split(' ').any(|flag| flag == "vmx" || flag == "svm") {
        return Err("the CPU has no vmx or svm flag, so KVM cannot run a stock kernel".into());
    }
    let device = File::options().read(true).write(true).open("/dev/kvm");
    let device = device.map_err(|error| format!("cannot open /dev/kvm: {error}"))?;
    const KVM_GET_API_VERSION: libc::Ioctl = 0xae00;
    // SAFETY: the request takes no argument.
    match unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&device), KVM_GET_API_VERSION, 0) } {
        12 => Ok(()),
        _ => Err("/dev/kvm does not answer as KVM".into()),
    }
}

/// Whether guests are emulated, and why.
fn choose_emulation(choice: VmmChoice, kvm: Result<(), String>) -> Result<(bool, String), Error> {
    match (choice, kvm) {
        (VmmChoice::Qemu, _) => Ok((true, "set by runner.vmm".into())),
        (VmmChoice::Firecracker, Ok(())) => Ok((false, "set by runner.vmm".into())),
        (VmmChoice::Auto, Ok(())) => Ok((false, "KVM is usable".into())),
        (VmmChoice::Auto, Err(reason)) => Ok((true, reason)),
        (VmmChoice::Firecracker, Err(reason)) => Err(lacks(
            format!("runner.vmm asks for Firecracker, but {reason}"),
            "turn on virtualisation in the firmware or the cloud instance, or set runner.vmm to auto",
        )),
    }
}

fn choose_transport(choice: ExportChoice, has_ublk: bool) -> Result<(Transport, String), Error> {
    match (choice, has_ublk) {
        (ExportChoice::Fuse, _) => Ok((Transport::Fuse, "set by runner.disk_export".into())),
        (ExportChoice::Ublk, true) => Ok((Transport::Ublk, "set by runner.disk_export".into())),
        (ExportChoice::Auto, true) => Ok((Transport::Ublk, format!("{UBLK_CONTROL} exists"))),
        (ExportChoice::Auto, false) => Ok((Transport::Fuse, format!("there is no {UBLK_CONTROL}"))),
        (ExportChoice::Ublk, false) => {
            Err(lacks(format!("runner.disk_export asks for ublk, but there is no {UBLK_CONTROL}"), UBLK_FIX))
        }
    }
}

const UBLK_FIX: &str = "sudo modprobe ublk_drv (Linux 6.0 or later)";

fn find_qemu(settings: &Settings) -> Result<Qemu, Error> {
    let fix = "sudo apt-get install qemu-system-x86, or name the binary in runner.qemu";
    let program =
        locate(&settings.qemu).ok_or_else(|| lacks(format!("{} is not found", settings.qemu.display()), fix))?;
    let program = program.canonicalize().context("find", &program)?;
    Ok(Qemu { version: version_from(&program, qemu::OLDEST, fix)?, program })
}

fn find_firecracker(program: &Path) -> Result<Firecracker, Error> {
    let fix =
        "set runner.firecracker to a release's binary with its jailer beside it, or unset it for the pinned release";
    let found = locate(program).ok_or_else(|| lacks(format!("{} is not found", program.display()), fix))?;
    // A release's archive calls them `firecracker-v1.2.3-x86_64` and `jailer-v1.2.3-x86_64`.
    let twin = found.file_name().unwrap_or_default().to_string_lossy().replacen("firecracker", "jailer", 1);
    let jailer =
        [found.with_file_name(twin), found.with_file_name("jailer")].into_iter().find(|it| *it != found && it.exists());
    let jailer = jailer.ok_or_else(|| lacks(format!("there is no jailer beside {}", found.display()), fix))?;
    let program = found.canonicalize().context("find", &found)?;
    Ok(Firecracker { version: version_from(&program, firecracker::OLDEST, fix)?, program, jailer, cpu_template: None })
}

fn version_from(program: &Path, oldest: Version, fix: &str) -> Result<Version, Error> {
    match Version::of(program)? {
        version if version >= oldest => Ok(version),
        version => Err(lacks(format!("{} is version {version}, and {oldest} is needed", program.display()), fix)),
    }
}

/// The absolute path of a program. A bare name is looked for in `PATH` and in `sbin`.
pub(crate) fn locate(program: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders: Vec<PathBuf> = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]).collect();
    if program.components().count() > 1 {
        folders = vec![PathBuf::new()];
    }
    folders
        .iter()
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
        .and_then(|path| std::path::absolute(path).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firecracker_is_chosen_only_where_kvm_is_usable() {
        let unusable = || Err("no flag".to_owned());
        assert_eq!(choose_emulation(VmmChoice::Auto, Ok(())).unwrap(), (false, "KVM is usable".into()));
        assert_eq!(choose_emulation(VmmChoice::Auto, unusable()).unwrap(), (true, "no flag".into()));
        assert!(choose_emulation(VmmChoice::Qemu, Ok(())).unwrap().0);
        assert!(choose_emulation(VmmChoice::Firecracker, unusable()).unwrap_err().to_string().contains("no flag"));
    }

    #[test]
    fn ublk_is_chosen_only_where_the_host_has_it() {
        assert_eq!(choose_transport(ExportChoice::Auto, true).unwrap().0, Transport::Ublk);
        assert_eq!(choose_transport(ExportChoice::Auto, false).unwrap().0, Transport::Fuse);
        assert_eq!(choose_transport(ExportChoice::Fuse, true).unwrap().0, Transport::Fuse);
        assert!(choose_transport(ExportChoice::Ublk, false).unwrap_err().to_string().contains("modprobe ublk_drv"));
    }
}
