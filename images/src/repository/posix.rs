//! A repository in a folder. It needs no lock, only a rename that is atomic, so nodes can share it over NFS.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;

use super::{CONDEMNED, Fault, HOLDS, LAYERS, Listed, Objects, Shelf, WORKING_SETS};
use crate::{Error, files};

/// Holds files while they are written.
const UNFINISHED: &str = "unfinished";
/// No write takes this long.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(super) struct Folder(pub(super) PathBuf);

impl Folder {
    fn sync_folder_of(&self, key: &str) -> io::Result<()> {
        File::open(self.0.join(key).parent().unwrap_or(&self.0))?.sync_all()
    }

    /// Whether a failure only says that there is no such object.
    fn lacks(&self, error: &io::Error) -> bool {
        error.kind() == ErrorKind::NotFound && self.0.join(LAYERS).is_dir()
    }

    fn fault(&self, error: &io::Error) -> Fault {
        let reason = format!("{}: {error}", self.0.display());
        match error.kind() {
            ErrorKind::StorageFull
            | ErrorKind::QuotaExceeded
            | ErrorKind::PermissionDenied
            | ErrorKind::ReadOnlyFilesystem => Fault::Lasting(reason),
            _ => Fault::Passing(reason),
        }
    }
}

impl Objects for Folder {
    /// Only this makes the folders, so a write fails while the filesystem is not mounted.
    fn prepare(&self) -> Result<(), Error> {
        let folders =
            [LAYERS, HOLDS, CONDEMNED, WORKING_SETS, UNFINISHED].into_iter().chain(Shelf::ALL.map(Shelf::name));
        for missing in folders.map(|name| self.0.join(name)).filter(|folder| !folder.is_dir()) {
            files::create_private_dir(&missing)?;
            files::sync(&self.0)?;
        }
        Ok(())
    }

    fn put(&self, key: &str, bytes: &Bytes) -> Result<(), Fault> {
        let write = || {
            let mut file = tempfile::Builder::new().rand_bytes(20).tempfile_in(self.0.join(UNFINISHED))?;
            // It only tells `tidy` that the writer lives. A file that is removed all the same is written again.
            let _ = file.as_file().try_lock();
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(self.0.join(key))?;
            self.sync_folder_of(key)
        };
        write().map_err(|error| self.fault(&error))
    }

    fn link(&self, key: &str, file: &Path) -> bool {
        fs::hard_link(file, self.0.join(key)).and_then(|()| self.sync_folder_of(key)).is_ok()
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>, Fault> {
        let read = || {
            let Some(range) = range else { return fs::read(self.0.join(key)) };
            let (mut file, len) = (File::open(self.0.join(key))?, range.end - range.start);
            let mut bytes = Vec::with_capacity(len as usize);
            file.seek(SeekFrom::Start(range.start))?;
            file.take(len).read_to_end(&mut bytes).map(|_| bytes)
        };
        match read() {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.fault(&error)),
        }
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>, Fault> {
        let list = || {
            let mut listed = Vec::new();
            for entry in fs::read_dir(self.0.join(folder))? {
                let entry = entry?;
                let about = match entry.metadata() {
                    Err(error) if self.lacks(&error) => continue,
                    about => about?,
                };
                let version = format!("{} {} {} {}", about.ino(), about.len(), about.mtime(), about.mtime_nsec());
                let name = entry.file_name().to_string_lossy().into_owned();
                listed.push(Listed { name, modified: about.modified()?, version });
            }
            Ok(listed)
        };
        list().map_err(|error| self.fault(&error))
    }

    fn delete(&self, key: &str) -> Result<(), Fault> {
        match fs::remove_file(self.0.join(key)) {
            Err(error) if self.lacks(&error) => Ok(()),
            // A record that came back after a crash would name what has gone. A pack would only be collected again.
            Ok(()) if key.ends_with(".pack") => Ok(()),
            removed => removed.and_then(|()| self.sync_folder_of(key)).map_err(|error| self.fault(&error)),
        }
    }

    fn tidy(&self) {
        for left in self.list(UNFINISHED).unwrap_or_default() {
            let path = self.0.join(UNFINISHED).join(&left.name);
            let is_unlocked = || File::open(&path).is_ok_and(|file| file.try_lock_shared().is_ok());
            if left.is_older_than(ABANDONED) || is_unlocked() {
                let _ = fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_dead_writer_left_is_removed_and_what_a_live_one_has_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder(dir.path().to_owned());
        folder.prepare().unwrap();
        let [_dead, live] = ["dead", "live"].map(|name| File::create(dir.path().join(UNFINISHED).join(name)).unwrap());
        live.lock().unwrap();
        folder.tidy();
        assert_eq!(Vec::from_iter(folder.list(UNFINISHED).unwrap().into_iter().map(|it| it.name)), ["live"]);
    }
}
