//! What a step's command finds around the image's files. All of it is in memory, and goes with the order's thread.

use std::{
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use hotbed_protocol::guest::HOST_ADDR;
use rustix::{
    fs::{CWD, FileType, Mode, makedev, mknodat},
    mount::{MountFlags, MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
    system::sethostname,
    thread::{UnshareFlags, unshare_unsafe},
};

use crate::{
    boot::{BootError, Step, link_descriptors, mount_at, mount_terminals_and_shm},
    hostname::{BOOT_NAME, hosts_text},
};

const DEVICES: [(&str, u32, u32); 7] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
    ("fuse", 10, 229),
];

/// The thread's next child is the first process of a namespace, and has to mount `/proc`. The mount points that this
/// leaves in the image are those that a boot makes too.
pub(super) fn set_up() -> Result<(), BootError> {
    // SAFETY: the table of descriptors stays shared with the other threads.
    unsafe { unshare_unsafe(UnshareFlags::NEWPID | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC) }
        .step("make the step's namespaces")?;
    sethostname(BOOT_NAME.as_bytes()).step("set the host name")?;
    fs::create_dir_all("/proc").step("make /proc")?;
    mount_at("/sys", "sysfs", MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, c"")?;
    mount_at("/dev", "tmpfs", MountFlags::NOSUID, c"mode=0755")?;
    make_devices().step("fill /dev")?;
    mount_terminals_and_shm()?;
    link_descriptors()?;

    let is_file = fs::metadata("/etc/hosts").is_ok_and(|found| found.is_file());
    let own_hosts = is_file.then(|| fs::read_to_string("/etc/hosts").ok()).flatten().unwrap_or_default();
    for (path, text) in [
        ("/etc/hosts", hosts_text(&own_hosts)),
        ("/etc/hostname", format!("{BOOT_NAME}\n")),
        ("/etc/resolv.conf", format!("nameserver {HOST_ADDR}\n")),
    ] {
        cover(path, &text).step(&format!("mount {path}"))?;
    }
    Ok(())
}

fn make_devices() -> io::Result<()> {
    for (name, major, minor) in DEVICES {
        let path = Path::new("/dev").join(name);
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666))?;
    }
    symlink("pts/ptmx", "/dev/ptmx")
}

/// A link is covered and not followed, since it may lead nowhere.
fn cover(path: &str, text: &str) -> io::Result<()> {
    if fs::symlink_metadata(path).is_err() {
        fs::create_dir_all("/etc")?;
        fs::write(path, "")?;
    }
    let staged = path.replace("/etc/", "/dev/.");
    fs::write(&staged, text)?;
    let file = open_tree(CWD, &staged, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    Ok(move_mount(&file, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
