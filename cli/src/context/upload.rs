//! What is sent to a node for a build, and the hash that names it there.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// Keeps these hashes apart from those that other clients make in other ways.
const HASH_PREFIX: &[u8] = b"hotbed files 1\0";

#[derive(Debug)]
pub(crate) enum Upload {
    /// A tar of these, in this order.
    Entries(Vec<Entry>),
    /// A file that is an archive already. There is no link in its path.
    Archive { path: PathBuf, size: u64 },
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) name: PathBuf,
    pub(crate) mode: u32,
    pub(crate) modified: SystemTime,
    pub(crate) content: Content,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Folder,
    Link(PathBuf),
    File { path: PathBuf, size: u64 },
    Text(String),
}

/// What writing an upload gave.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Summary {
    /// Of names, modes and contents. Times and owners do not count.
    pub(crate) hash: String,
    pub(crate) length: u64,
}

impl Upload {
    /// The length is the same each time, since no more of a file is read than it had when it was listed.
    pub(crate) fn write(&self, out: impl Write) -> io::Result<Summary> {
        let (mut out, mut hash) = (Counted(out, 0), Sha256::new());
        match self {
            Self::Archive { path, size } => drop(io::copy(&mut Hashed::open(path, *size, &mut hash)?, &mut out)?),
            Self::Entries(entries) => {
                hash.update(HASH_PREFIX);
                let mut builder = Builder::new(&mut out);
                entries.iter().try_for_each(|entry| entry.append(&mut builder, &mut hash))?;
                builder.finish()?;
            }
        }
        Ok(Summary { hash: hex::encode(hash.finalize()), length: out.1 })
    }
}

impl Entry {
    fn append(&self, builder: &mut Builder<impl Write>, hash: &mut Sha256) -> io::Result<()> {
        let (kind, size, inline) = match &self.content {
            Content::Folder => (EntryType::Directory, 0, &[][..]),
            Content::Link(target) => (EntryType::Symlink, 0, target.as_os_str().as_bytes()),
            Content::File { size, .. } => (EntryType::Regular, *size, &[][..]),
            Content::Text(text) => (EntryType::Regular, text.len() as u64, text.as_bytes()),
        };
        hash.update(self.name.as_os_str().as_bytes());
        hash.update(format!("\0{} {:o} {}\0", kind.as_byte(), self.mode, size.max(inline.len() as u64)));
        hash.update(inline);

        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs());
        match &self.content {
            Content::Link(target) => builder.append_link(&mut header, &self.name, target),
            Content::File { path, .. } => builder.append_data(&mut header, &self.name, Hashed::open(path, size, hash)?),
            Content::Folder | Content::Text(_) => builder.append_data(&mut header, &self.name, inline),
        }
    }
}

/// Exactly so many bytes of a file, which are hashed as they are read.
struct Hashed<'a> {
    path: &'a Path,
    file: io::Take<io::BufReader<File>>,
    hash: &'a mut Sha256,
}

impl<'a> Hashed<'a> {
    fn open(path: &'a Path, size: u64, hash: &'a mut Sha256) -> io::Result<Self> {
        // What has become a link or a pipe since it was listed must not be followed or waited for.
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let file = File::options().read(true).custom_flags(flags).open(path).map_err(|error| named(path, &error))?;
        Ok(Self { path, file: io::BufReader::with_capacity(size.min(256 << 10) as usize, file).take(size), hash })
    }
}

impl Read for Hashed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(buffer).map_err(|error| named(self.path, &error))?;
        if len == 0 && !buffer.is_empty() && self.file.limit() > 0 {
            return Err(named(self.path, &io::Error::other("it shrank while it was read")));
        }
        self.hash.update(&buffer[..len]);
        Ok(len)
    }
}

fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

struct Counted<W>(W, u64);

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|len| self.1 += *len as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
