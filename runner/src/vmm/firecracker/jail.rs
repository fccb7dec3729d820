//! The folder that becomes a jailed Firecracker's root.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, chown},
    path::{Path, PathBuf},
};

use hotbed_images::{Context, Error, files};
use rustix::{
    fs::{CWD, FileType, Mode, mknodat},
    mount::{MountPropagationFlags, mount_bind, mount_change},
    thread::{UnshareFlags, unshare_unsafe},
};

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

    /// Moves a file that the VMM wrote out of its reach.
    pub(super) fn take(&self, name: &str, target: &Path) -> Result<(), Error> {
        let source = self.root.join(name);
        let take = || -> io::Result<()> {
            fs::rename(&source, target)?;
            if !fs::symlink_metadata(target)?.is_file() {
                fs::remove_file(target)?;
                return Err(io::Error::other("it is not a regular file"));
            }
            chown(target, Some(0), Some(0))
        };
        take().context("take", &source)
    }

    fn give(&self, path: &Path) -> io::Result<()> {
        chown(path, Some(self.uid), Some(self.uid))
    }
}
