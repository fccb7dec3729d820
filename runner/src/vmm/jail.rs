//! The folder that becomes a VMM's root.
//!
//! A VMM that runs a guest may have been taken over by it. So it can make, rename and remove nothing in there, and
//! writes only to its disk and to the [`Output`]s that the runner has made and opened for it.

use std::{
    ffi::CString,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown},
    path::{Path, PathBuf},
};

use hotbed_images::{Context, Error, files};
use rustix::{
    fs::{CWD, FileType, Mode, mknodat},
    mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change, mount_remount},
    process::{Pid, umask},
    thread::{UnshareFlags, unshare_unsafe},
};
use tempfile::TempPath;

/// The folder of a jail that is in memory.
pub(super) const STAGING: &str = "staging";
/// The most that a VMM may write of its vCPUs and devices.
pub(crate) const MAX_STATE: u64 = 16 << 20;

pub(super) struct Jail {
    pub(super) root: PathBuf,
    pub(super) uid: u32,
}

/// What a VMM may do with something of the host's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

impl Jail {
    /// Makes the folder, and gives the calling thread mounts of its own. What is bound into the jail then never shows on
    /// the host, and ends with the VMM.
    pub(super) fn enter_mount_namespace(&self) -> Result<(), Error> {
        files::create_private_dir(&self.root)?;
        // SAFETY: only `UnshareFlags::FILES` can invalidate what other threads hold.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }
            .and_then(|()| mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC))
            .context("make a mount namespace for", &self.root)?;
        // The mask is this thread's own now, and the operator's could keep the jail's user out.
        umask(Mode::WGRP | Mode::WOTH);
        Ok(())
    }

    /// Makes a folder of the jail, or with `""` all of it, a filesystem that takes no memory while it is empty.
    pub(super) fn mount_memory(&self, name: &str, size: u64) -> Result<(), Error> {
        let target = self.root.join(name);
        let mounted = || -> io::Result<()> {
            // Huge pages would fill the holes of a dump.
            let options = CString::new(format!("size={size},mode=755,huge=never"))?;
            fs::create_dir_all(&target)?;
            Ok(mount("hotbed", &target, "tmpfs", MountFlags::NOEXEC | MountFlags::NOSUID, &*options)?)
        };
        mounted().context("mount", &target)
    }

    /// Makes a file, a folder or a device of the host appear in the jail. A device can always be written.
    pub(super) fn share(&self, source: &Path, name: impl AsRef<Path>, access: Access) -> Result<(), Error> {
        let target = self.root.join(name.as_ref().strip_prefix("/").unwrap_or(name.as_ref()));
        let share = || -> io::Result<()> {
            let metadata = fs::metadata(source)?;
            let kind = metadata.file_type();
            fs::create_dir_all(target.parent().filter(|_| !kind.is_dir()).unwrap_or(&target))?;
            if kind.is_block_device() || kind.is_char_device() {
                mknodat(
                    CWD,
                    &target,
                    FileType::from_raw_mode(metadata.mode()),
                    Mode::RUSR | Mode::WUSR,
                    metadata.rdev(),
                )?;
                return chown(&target, Some(self.uid), Some(self.uid));
            }
            if !target.exists() {
                File::create_new(&target)?;
            }
            mount_bind(source, &target)?;
            if access == Access::Read {
                let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
                mount_remount(&target, flags, "")?;
            }
            Ok(())
        };
        share().context("give the jail", source)
    }

    /// Gives the jail a file to read.
    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let target = self.root.join(name);
        fs::write(&target, bytes).context("write", &target)
    }
}

/// Takes back the folders that Firecracker's jailer has given to the jail's user. The VMM must not have seen anything
/// of a guest yet. It blocks.
pub(super) fn seal(folder: &Path) -> io::Result<()> {
    chown(folder, Some(0), Some(0))?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            seal(&entry.path())?;
        }
    }
    Ok(())
}

/// The host's way into a jail, with what is mounted only there.
pub(super) fn root_of(pid: Pid) -> PathBuf {
    format!("/proc/{}/root", pid.as_raw_nonzero()).into()
}

/// An empty file for the VMM to write. It goes when this is dropped.
pub(super) struct Output {
    file: File,
    name: TempPath,
}

impl Output {
    pub(super) fn create(path: PathBuf, uid: u32) -> Result<Self, Error> {
        // A runner that was killed may have left one.
        files::remove(&path)?;
        let create = || -> io::Result<Self> {
            let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
            let name = TempPath::try_from_path(&path)?;
            fchown(&file, Some(uid), Some(uid)).map(|()| Self { file, name })
        };
        create().context("create", &path)
    }

    /// What the VMM wrote. It can no longer open the file.
    pub(super) fn take(self) -> Result<(File, TempPath), Error> {
        fchown(&self.file, Some(0), Some(0))
            .and_then(|()| self.file.set_permissions(Permissions::from_mode(0o600)))
            .context("take", &self.name)?;
        Ok((self.file, self.name))
    }

    /// The state that the VMM wrote.
    pub(super) fn read_state(self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        let read = (&self.file).take(MAX_STATE + 1).read_to_end(&mut bytes).and_then(|len| match len as u64 {
            0 => Err(io::Error::other("the VMM wrote nothing")),
            1..=MAX_STATE => Ok(()),
            _ => Err(io::Error::other(format!("the VMM wrote more than {} MiB", MAX_STATE >> 20))),
        });
        read.map(|()| bytes).context("read", &self.name)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_in_the_place_of_an_output_is_never_followed() {
        let dir = tempfile::tempdir().unwrap();
        let (secret, path) = (dir.path().join("secret"), dir.path().join("state"));
        fs::write(&secret, "secret").unwrap();
        symlink(&secret, &path).unwrap();
        let output = Output::create(path.clone(), 1234).unwrap();
        fs::write(&path, "state").unwrap();
        fs::remove_file(&path).and_then(|()| symlink(&secret, &path)).unwrap();
        assert_eq!(output.read_state().unwrap(), b"state");
        assert_eq!((fs::read(&secret).unwrap(), fs::metadata(&secret).unwrap().uid()), (b"secret".into(), 0));
    }

    #[test]
    fn a_state_that_is_empty_or_over_the_limit_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let read = |len| {
            let output = Output::create(dir.path().join("state"), 1234).unwrap();
            output.file.set_len(len).unwrap();
            output.read_state().map(|state| state.len() as u64).map_err(|error| crate::error::describe(&error))
        };
        assert_eq!(read(MAX_STATE), Ok(MAX_STATE));
        assert!(read(1 << 40).unwrap_err().contains("more than 16 MiB"));
        assert!(read(0).unwrap_err().contains("wrote nothing"));
    }
}
