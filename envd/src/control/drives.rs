//! Mounts the drives that follow the root.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
};

use hotbed_protocol::guest::{Mount, TOOLKIT_DIR};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, openat2},
    mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount},
};

use crate::boot::{BootError, Step, wait_for};

const STAGING_DIR: &str = "/dev/.drive";
/// envd itself needs what is in these.
const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev", TOOLKIT_DIR];

/// Blocks.
pub(super) fn mount_all(drives: &[Mount]) -> Result<(), BootError> {
    for (drive, letter) in drives.iter().zip('b'..='z') {
        let device = format!("/dev/vd{letter}");
        wait_for(&device)?;
        mount_one(&device, drive).step(&format!("mount a drive on {:?}", drive.path))?;
    }
    // As after the boot: every clone would otherwise write these changes to a disk of its own.
    rustix::fs::sync();
    Ok(())
}

fn mount_one(device: &str, drive: &Mount) -> io::Result<()> {
    fs::create_dir_all(&drive.path)?;
    let path = fs::canonicalize(&drive.path)?;
    if path == Path::new("/") || RESERVED.iter().any(|reserved| path.starts_with(reserved)) {
        return Err(io::Error::other(format!("{path:?} belongs to the system")));
    }
    let (flags, options) = match drive.read_only {
        true => (MountFlags::RDONLY, c""),
        false => (MountFlags::NOATIME, c"noinit_itable,discard"),
    };
    fs::create_dir_all(STAGING_DIR)?;
    mount(device, STAGING_DIR, "ext4", flags, options)
        .map_err(|error| io::Error::other(format!("it cannot be read as ext4: {error}")))?;
    let shown = show(drive.sub_path.as_deref().filter(|folder| !folder.is_empty()).unwrap_or("/"), &path);
    unmount(STAGING_DIR, UnmountFlags::DETACH)?;
    fs::remove_dir(STAGING_DIR)?;
    shown
}

/// The drive's links are followed as if it were the root.
fn show(folder: &str, at: &Path) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let found = openat2(File::open(STAGING_DIR)?, folder, flags, Mode::empty(), ResolveFlags::IN_ROOT)
        .map_err(|error| io::Error::other(format!("it has no folder {folder:?}: {error}")))?;
    Ok(mount_bind(format!("/proc/self/fd/{}", found.as_raw_fd()), at)?)
}
