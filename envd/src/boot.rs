//! From the initramfs to a running system on the user's image.

mod network;

use std::{
    ffi::CStr,
    fs::{self, File},
    io,
    os::unix::fs::{chroot, symlink},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use hotbed_protocol::guest::{BOOT_MODULES_DIR, HOST_ADDR, ROOT_DEVICE};
use rustix::{
    fs::Mode,
    io::Errno,
    mount::{MountFlags, mount, mount_move},
    process::{Resource, Rlimit, setrlimit, umask},
};

const DEVICE_WAIT: Duration = Duration::from_secs(30);
const NEW_ROOT: &str = "/sysroot";
const DATA_ONLY: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const KERNEL_ONLY: MountFlags = DATA_ONLY.union(MountFlags::NOEXEC);

/// The step of the boot that failed, and why.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub(crate) struct BootError {
    step: String,
    cause: io::Error,
}

/// Names the step that a result belongs to.
pub(crate) trait Step<T> {
    fn step(self, step: &str) -> Result<T, BootError>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &str) -> Result<T, BootError> {
        self.map_err(|cause| BootError { step: step.to_owned(), cause: cause.into() })
    }
}

/// What a sandbox and a builder have in common.
pub(crate) fn begin() -> Result<(), BootError> {
    umask(Mode::from_raw_mode(0o022));
    load_modules()?;
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=0755")?;
    mount_at("/proc", "proc", KERNEL_ONLY, c"")
}

/// The rest of a builder's boot.
pub(crate) fn stay_in_initramfs() -> Result<(), BootError> {
    mount_at("/sys", "sysfs", KERNEL_ONLY, c"")?;
    tune_kernel()?;
    network::configure()
}

/// The rest of a sandbox's boot.
pub(crate) fn enter_image() -> Result<(), BootError> {
    switch_root()?;
    mount_system()?;
    tune_kernel()?;
    crate::toolkit::serve_modules();
    network::configure()?;
    // What an image holds here describes the machine that built it.
    let _ = fs::remove_file("/etc/resolv.conf");
    fs::create_dir_all("/etc").step("make /etc")?;
    fs::write("/etc/resolv.conf", format!("nameserver {HOST_ADDR}\n")).step("write /etc/resolv.conf")
}

fn load_modules() -> Result<(), BootError> {
    let listing = fs::read_dir(BOOT_MODULES_DIR).and_then(|dir| dir.map(|entry| Ok(entry?.path())).collect());
    let mut modules: Vec<_> = match listing {
        // A kernel with its drivers built in needs none.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        listing => listing.step("list the boot modules")?,
    };
    modules.sort();
    for path in modules {
        let step = format!("load {}", path.display());
        match rustix::system::finit_module(File::open(&path).step(&step)?, c"", 0) {
            Ok(()) | Err(Errno::EXIST | Errno::NODEV) => {}
            Err(error) => return Err(error).step(&step),
        }
        // The initramfs stays in memory for good.
        fs::remove_file(&path).step(&step)?;
    }
    Ok(())
}

fn switch_root() -> Result<(), BootError> {
    wait_for(ROOT_DEVICE)?;
    fs::create_dir_all(NEW_ROOT).step("make the mount point of the root")?;
    // Reading a file or leaving the guest idle must not write to the disk: every write grows the sandbox's layer.
    mount(ROOT_DEVICE, NEW_ROOT, "ext4", MountFlags::NOATIME, c"noinit_itable,discard")
        .step(&format!("mount {ROOT_DEVICE} as ext4"))?;
    std::env::set_current_dir(NEW_ROOT).step("enter the root")?;
    mount_move(".", "/").step("move the root into place")?;
    chroot(".").and_then(|()| std::env::set_current_dir("/")).step("switch to the root")
}

fn mount_system() -> Result<(), BootError> {
    mount_at("/proc", "proc", KERNEL_ONLY, c"")?;
    mount_at("/sys", "sysfs", KERNEL_ONLY, c"")?;
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=0755")?;
    mount_terminals_and_shm()?;
    // With `favordynmods`, moving a process between cgroups waits for no RCU grace period. Kernels before 6.0 lack it.
    mount_at(crate::cgroup::ROOT, "cgroup2", KERNEL_ONLY, c"favordynmods")
        .or_else(|_| mount_at(crate::cgroup::ROOT, "cgroup2", KERNEL_ONLY, c""))?;
    link_descriptors()
}

pub(crate) fn mount_terminals_and_shm() -> Result<(), BootError> {
    mount_at("/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, c"gid=5,mode=0620,ptmxmode=0666")?;
    mount_at("/dev/shm", "tmpfs", DATA_ONLY, c"mode=1777")
}

pub(crate) fn link_descriptors() -> Result<(), BootError> {
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}")).step(&format!("link /dev/{link}"))?;
    }
    Ok(())
}

fn tune_kernel() -> Result<(), BootError> {
    let files = Rlimit { current: Some(65_536), maximum: Some(1 << 20) };
    setrlimit(Resource::Nofile, files).step("raise the limit on open files")?;
    // A kernel that lacks one of these still makes a working guest.
    for (name, value) in [
        ("fs/inotify/max_user_instances", "1024"),
        ("fs/inotify/max_user_watches", "65536"),
        ("net/ipv4/ping_group_range", "0 2147483647"),
        // The link carries no IPv6, and looking for routers would wake an idle guest.
        ("net/ipv6/conf/eth0/disable_ipv6", "1"),
    ] {
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    Ok(())
}

pub(crate) fn mount_at(path: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<(), BootError> {
    let step = format!("mount {kind} on {path}");
    fs::create_dir_all(path).step(&step)?;
    mount(kind, path, kind, flags, options).step(&step)
}

pub(crate) fn wait_for(device: &str) -> Result<(), BootError> {
    let deadline = Instant::now() + DEVICE_WAIT;
    while !Path::new(device).exists() {
        if Instant::now() > deadline {
            return Err(io::Error::other("the VM has no such device, or the kernel no driver"))
                .step(&format!("find {device}"));
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
