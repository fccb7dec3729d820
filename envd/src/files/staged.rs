//! The whole content of an upload, held apart from its destination so that a broken upload changes nothing.

use std::{
    fs::File,
    io::{self, Seek, Write},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, FallocateFlags, fallocate, linkat},
    io::Errno,
};

const MAX_IN_MEMORY: usize = 1 << 20;

pub(super) struct Staged<'a> {
    destination: &'a Path,
    content: Content,
    len: u64,
}

enum Content {
    Memory(Vec<u8>),
    /// It has no name, so nothing is left of it if envd dies.
    File(File),
}

impl<'a> Staged<'a> {
    pub(super) fn new(destination: &'a Path) -> Self {
        Self { destination, content: Content::Memory(Vec::new()), len: 0 }
    }

    pub(super) fn append(&mut self, piece: &[u8]) -> io::Result<()> {
        match &mut self.content {
            Content::Memory(bytes) if bytes.len() + piece.len() <= MAX_IN_MEMORY => bytes.extend_from_slice(piece),
            Content::Memory(bytes) => {
                let mut file = unnamed_file_near(self.destination)?;
                file.write_all(bytes)?;
                file.write_all(piece)?;
                self.content = Content::File(file);
            }
            Content::File(file) => file.write_all(piece)?,
        }
        self.len += piece.len() as u64;
        Ok(())
    }

    /// Gives the destination this content, and returns it as `open` opened it. A file that exists is written in place,
    /// so that links, the mode and open descriptors go on meaning it.
    pub(super) fn commit(self, open: impl FnOnce() -> io::Result<File>) -> io::Result<File> {
        let is_linked = matches!(&self.content, Content::File(file) if link(file, self.destination).is_ok());
        let mut target = open()?;
        let old_len = target.metadata()?.len();
        if !is_linked {
            if old_len > 0 && self.len > 0 {
                reserve(&target, self.len)?;
            }
            match self.content {
                Content::Memory(bytes) => target.write_all(&bytes)?,
                Content::File(mut file) => {
                    file.rewind()?;
                    io::copy(&mut file, &mut target)?;
                }
            }
        }
        // Where nothing was written, this is what tells a watcher of the write.
        if is_linked || self.len == 0 || old_len > self.len {
            target.set_len(self.len)?;
        }
        Ok(target)
    }
}

/// In the nearest folder above `path` that exists and whose file system has such files.
fn unnamed_file_near(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).mode(0o644).custom_flags(libc::O_TMPFILE);
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for folder in path.ancestors().skip(1) {
        outcome = options.open(folder);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// Fails if the name is taken, or is on another file system.
fn link(file: &File, name: &Path) -> Result<(), Errno> {
    linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, name, AtFlags::SYMLINK_FOLLOW)
}

/// A full disk must refuse the upload before the first old byte is overwritten.
fn reserve(file: &File, len: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, 0, len) {
        Ok(()) | Err(Errno::OPNOTSUPP | Errno::NODEV) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
