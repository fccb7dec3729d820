//! File operations that the standard library lacks.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::{
            fs::DirBuilderExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
};

use crate::{Context, Error};

/// Makes a folder that only its owner can enter, and its parents.
pub fn create_private_dir(path: &Path) -> Result<(), Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).context("create", path)
}

/// Replaces `dir/name` so that a crash leaves either the old bytes or the new ones.
pub fn write_durably(dir: &Path, name: &str, bytes: &[u8]) -> Result<(), Error> {
    let path = dir.join(name);
    let mut file = tempfile::NamedTempFile::new_in(dir).context("create a file in", dir)?;
    file.write_all(bytes).and_then(|()| file.as_file().sync_all()).context("write", &path)?;
    file.persist(&path).context("write", &path)?;
    sync(dir)
}

/// Waits until a file, or a folder's list of names, is on disk.
pub fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).context("sync", path)
}

/// The paths in a folder. A missing folder has none.
pub fn entries(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing.and_then(|listing| listing.map(|entry| Ok(entry?.path())).collect()).context("list", dir),
    }
}

/// Removes a file, or a folder with all that is in it. A missing one is no error.
pub fn remove(path: &Path) -> Result<(), Error> {
    let removed = path
        .symlink_metadata()
        .and_then(|it| if it.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.context("remove", path),
    }
}

/// Listens on the Unix socket `dir/name`, however long that path is.
pub fn listen(dir: &Path, name: &str) -> io::Result<UnixListener> {
    by_short_path(dir, name, UnixListener::bind)
}

/// Connects to the Unix socket `dir/name`, however long that path is.
pub fn connect(dir: &Path, name: &str) -> io::Result<UnixStream> {
    by_short_path(dir, name, UnixStream::connect)
}

// A socket's address holds 107 bytes, which a data directory can exceed.
fn by_short_path<T>(dir: &Path, name: &str, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()))
}
