//! The kernel's end of the FUSE mount, which passes from one store to the next.
//!
//! A mount lives for as long as any process has its connection open. Requests that no store has read wait in the kernel.
//! What becomes of those that a store had read when it died depends on the kernel: since Linux 6.9 it can send them
//! again, and before that they fail.

use std::{
    ffi::CString,
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    path::Path,
};

use fuser::{Filesystem, Session, SessionACL};
use rustix::{
    fs::{fstat, makedev},
    mount::{MountFlags, UnmountFlags},
    net::{AddressFamily, SocketFlags, SocketType, socketpair},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

const DEVICE: &str = "/dev/fuse";
/// The major and minor number of that device.
const DEVICE_NUMBER: (u32, u32) = (10, 229);
const FUSE_INIT: u32 = 26;
const FUSE_NOTIFY_RESEND: u32 = 7;
const FUSE_DEV_IOC_CLONE: libc::Ioctl = 0x8004_e500;
const FIRST_KERNEL_THAT_RESENDS: (u32, u32) = (6, 9);

/// Keeps a store's mount alive.
#[derive(Debug)]
pub struct Connection(OwnedFd);

impl Connection {
    /// The connection that `descriptor` is, if it is one.
    pub fn inherit(descriptor: impl AsFd) -> Option<Self> {
        fstat(&descriptor).ok().filter(|about| about.st_rdev == makedev(DEVICE_NUMBER.0, DEVICE_NUMBER.1))?;
        descriptor.as_fd().try_clone_to_owned().ok().map(Self)
    }

    /// The connection that another process has as `descriptor`.
    pub fn copy_from(process: Pid, descriptor: RawFd) -> io::Result<Self> {
        let copy = pidfd_getfd(pidfd_open(process, PidfdFlags::empty())?, descriptor, PidfdGetfdFlags::empty())?;
        Self::inherit(copy).ok_or_else(|| io::Error::other("it has no FUSE connection"))
    }

    pub(super) fn mount(path: &Path) -> io::Result<Self> {
        let device = open_device()?;
        // A jailed VMM is not root. It reaches only the files that are bound into its jail, since the folder above the
        // mount is private.
        let options =
            CString::new(format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", device.as_raw_fd()))?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        rustix::mount::mount("hotbed", path, "fuse", flags, &*options)?;
        Ok(Self(device))
    }

    /// A session that serves this connection. `is_new` says that no store has served it before.
    pub(super) fn session<F: Filesystem>(
        &self,
        files: F,
        config: fuser::Config,
        is_new: bool,
    ) -> io::Result<Session<F>> {
        // fuser begins every session by answering `FUSE_INIT`, which the kernel sends only once. So a later session
        // answers a stand-in, and has its descriptor replaced afterwards.
        let (greeter, _stand_in) = if is_new { (self.0.try_clone()?, None) } else { stand_in()? };
        let session = Session::from_fd(files, greeter, SessionACL::All, config)?;
        let served = if self.resend_requests() { self.0.try_clone()? } else { self.private_queue()? };
        // SAFETY: the session owns the second descriptor, which stays open, and no thread is reading it yet.
        if unsafe { libc::dup3(served.as_raw_fd(), session.as_fd().as_raw_fd(), libc::O_CLOEXEC) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(session)
    }

    /// Has the kernel queue again what an earlier store had read and not answered. Says whether it can.
    fn resend_requests(&self) -> bool {
        // The length, the notification, and a request id of zero.
        let message = [16, FUSE_NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes);
        rustix::io::write(&self.0, message.as_flattened()).is_ok()
    }

    /// Another descriptor of the connection. When it closes, the requests that were read from it fail. Otherwise their
    /// VMMs would wait for ever, and could not even be killed.
    fn private_queue(&self) -> io::Result<OwnedFd> {
        let (clone, original) = (open_device()?, self.0.as_raw_fd());
        // SAFETY: the request reads one 32-bit descriptor number, which `original` is.
        if unsafe { libc::ioctl(clone.as_raw_fd(), FUSE_DEV_IOC_CLONE, &raw const original) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(clone)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn open_device() -> io::Result<OwnedFd> {
    File::options().read(true).write(true).open(DEVICE).map(Into::into)
}

/// A socket from which one `FUSE_INIT` can be read, and its other end, which takes the answer.
fn stand_in() -> io::Result<(OwnedFd, Option<File>)> {
    let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    // A header of ten words: the length, the operation, and a request id. Then protocol 7.31, with no capabilities.
    let init = [56, FUSE_INIT, 2, 0, 0, 0, 0, 0, 0, 0, 7, 31, 128 << 10, 0].map(u32::to_ne_bytes);
    let mut theirs = File::from(theirs);
    theirs.write_all(init.as_flattened())?;
    Ok((ours, Some(theirs)))
}

/// Takes away the mount at `path`, if there is one, even while it is in use or its server is dead.
pub(super) fn unmount(path: &Path) {
    let _ = rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
}

/// Whether this kernel's release is one that keeps the FUSE requests which a store had in hand when it died.
pub fn kernel_resends_requests() -> bool {
    crate::kernel_series() >= FIRST_KERNEL_THAT_RESENDS
}
