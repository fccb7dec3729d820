//! Work inside an image.
//!
//! Each order has a thread whose root is the image, in a mount namespace that holds nothing else. So the kernel keeps
//! every path inside, whatever `..` and symbolic links it has, and whatever the order mounts goes with its thread.

use std::{
    env, fs, io,
    os::unix::fs::{DirBuilderExt, chroot, lchown},
    path::{Path, PathBuf},
    thread,
};

use hotbed_protocol::guest::TOOLKIT_DIR;
use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_move, mount_remount},
    thread::{UnshareFlags, unshare_unsafe},
};

use super::Failure;
use crate::boot::Step;

/// Enough to recurse through the deepest tree that is allowed.
const STACK: usize = 16 << 20;
/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

/// A user's and a group's number.
pub(super) type Owner = (u32, u32);
pub(super) const ROOT: Owner = (0, 0);

pub(super) fn inside<T: Send>(image: &Path, work: impl FnOnce() -> Result<T, Failure> + Send) -> Result<T, Failure> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || {
            enter(image).step("enter the image")?;
            work()
        });
        worker.step("start a thread")?.join().unwrap_or_else(|_| Err(Failure::Refused("the builder crashed".into())))
    })
}

fn enter(image: &Path) -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared with the other threads.
    unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_bind(image, image)?;
    env::set_current_dir(image)?;
    // After `chroot` alone, the kernel would refuse a step a user namespace.
    mount_move(".", "/")?;
    chroot(".")?;
    env::set_current_dir("/")
}

/// Makes the toolkit read-only for the rest of the order, by whatever path it is reached.
pub(super) fn guard_toolkit() -> Result<(), Failure> {
    if fs::symlink_metadata(TOOLKIT_DIR).is_ok_and(|found| found.is_dir()) {
        mount_bind(TOOLKIT_DIR, TOOLKIT_DIR)
            .and_then(|()| mount_remount(TOOLKIT_DIR, MountFlags::BIND | MountFlags::RDONLY, c""))
            .step("protect the toolkit")?;
    }
    Ok(())
}

/// What becomes of a file that is where a folder has to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum InTheWay {
    Fails,
    Goes,
}

/// Makes the folders of `path` that are missing, and those that a link on the way points to.
pub(super) fn make_folders(path: &Path, owner: Owner, file: InTheWay) -> io::Result<()> {
    make_through_links(path, owner, file, MAX_LINKS)
}

fn make_through_links(path: &Path, owner: Owner, file: InTheWay, links_left: usize) -> io::Result<()> {
    let mut folder = PathBuf::from("/");
    for part in path.components() {
        let next = folder.join(part);
        let make = || fs::DirBuilder::new().mode(0o755).create(&next).and_then(|()| chown(&next, owner));
        match fs::metadata(&next) {
            Ok(found) if found.is_dir() => {}
            Ok(_) if file == InTheWay::Goes => fs::remove_file(&next).and_then(|()| make())?,
            Ok(_) => return Err(io::Error::other(format!("{next:?} is not a folder"))),
            Err(error) if error.kind() != io::ErrorKind::NotFound || links_left == 0 => return Err(error),
            Err(_) => match fs::read_link(&next) {
                Ok(target) => make_through_links(&folder.join(target), owner, file, links_left - 1)?,
                Err(_) => make()?,
            },
        }
        folder = next;
    }
    Ok(())
}

pub(super) fn chown(path: &Path, (uid, gid): Owner) -> io::Result<()> {
    lchown(path, Some(uid), Some(gid))
}
