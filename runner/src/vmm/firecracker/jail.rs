//! The folder that becomes a jailed Firecracker's root.

use std::{
    ffi::CString,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown},
    path::{Path, PathBuf},
};

use hotbed_images::{Context, Error, files};
use rustix::{
    fs::{CWD, FileType, Mode, mknodat},
    mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change},
    process::Pid,
    thread::{UnshareFlags, unshare_unsafe},
};

use tempfile::TempPath;

/// The folder of a jail that is in memory.
pub(super) const STAGING: &str = "staging";

pub(super) struct Jail {
    pub(super) root: PathBuf,
    pub(super) uid: u32,
}

impl Jail {
    /// Makes the folder, and gives the calling thread mounts of its own. What is bound into the jail then never shows on
    /// the host, and ends with the VMM.
    pub(super) fn enter_mount_namespace(&self) -> Result<(), Error> {
        files::create_private_dir(&self.root)?;
        // SAFETY: only `UnshareFlags::FILES` can invalidate what other threads hold.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }
            .and_then(|()| mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC))
            .context("make a mount namespace for", &self.root)
    }

    /// Gives the jail its [`STAGING`] folder, which takes no memory while it is empty.
    pub(super) fn mount_staging(&self, size: u64) -> Result<(), Error> {
        let target = self.root.join(STAGING);
        let mounted = || -> io::Result<()> {
            // Huge pages would fill the holes of a dump.
            let options = CString::new(format!("size={size},uid={},mode=700,huge=never", self.uid))?;
            fs::create_dir(&target)?;
            Ok(mount(
                "hotbed",
                &target,
                "tmpfs",
                MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOSUID,
                &*options,
            )?)
        };
        mounted().context("mount", &target)
    }

    /// Makes a block device or a FUSE file of the host appear in the jail.
    pub(super) fn share(&self, source: &Path, name: &str) -> Result<(), Error> {
        let target = self.root.join(name);
        let share = || -> io::Result<()> {
            let metadata = fs::metadata(source)?;
            if metadata.file_type().is_block_device() {
                mknodat(CWD, &target, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, metadata.rdev())?;
                self.give(&target)
            } else {
                File::create(&target)?;
                Ok(mount_bind(source, &target)?)
            }
        };
        share().context("give the jail", source)
    }

    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let target = self.root.join(name);
        fs::write(&target, bytes).and_then(|()| self.give(&target)).context("write", &target)
    }

    fn give(&self, path: &Path) -> io::Result<()> {
        chown(path, Some(self.uid), Some(self.uid))
    }
}

/// The host's way to the [`STAGING`] folder of a jailed process, which is mounted only in its namespace.
pub(super) fn staging_of(pid: Pid) -> PathBuf {
    format!("/proc/{}/root/{STAGING}", pid.as_raw_nonzero()).into()
}

/// A file that the VMM is about to write. Whatever is there goes when this is dropped.
pub(super) struct Output(TempPath);

impl Output {
    pub(super) fn at(path: PathBuf) -> Result<Self, Error> {
        // Firecracker would merge a diff into the file of an earlier one.
        files::remove(&path)?;
        TempPath::try_from_path(&path).map(Self).context("name", &path)
    }

    /// Opens what the VMM wrote, and takes away its right to open it again.
    pub(super) fn take(self) -> Result<(File, TempPath), Error> {
        let take = || -> io::Result<File> {
            let file = File::options()
                .read(true)
                .write(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(&self.0)?;
            if !file.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            fchown(&file, Some(0), Some(0))?;
            file.set_permissions(Permissions::from_mode(0o600)).map(|()| file)
        };
        let file = take().context("take", &self.0)?;
        Ok((file, self.0))
    }
}
