//! The files of a layout or of an archive. An archive may be hostile, so it is read in place and never extracted.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sha2::{Digest, Sha256};
use tar::EntryType;

use super::{
    Error, Part,
    blob::{Compression, expand},
    download::cannot_keep,
    manifest::{MAX_DOCUMENT, finish},
    quote,
};

/// The bytes of an archive that are headers and names, which bounds what its index holds.
const MAX_HEADERS: u64 = 16 << 20;
const MAX_LINKS: usize = 8;
/// A compressed archive may unpack to this many times its size, and to [`LEAST_ROOM`] in any case.
const MAX_EXPANSION: u64 = 50;
const LEAST_ROOM: u64 = 1 << 30;

/// A range of a file. Each clone reads it by itself.
#[derive(Debug, Clone)]
pub(super) struct Slice {
    file: Arc<File>,
    start: u64,
    end: u64,
}

impl Slice {
    pub(super) fn whole(file: File) -> io::Result<Self> {
        Ok(Self { start: 0, end: file.metadata()?.len(), file: Arc::new(file) })
    }

    pub(super) fn len(&self) -> u64 {
        self.end - self.start
    }
}

impl Read for Slice {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let most = buf.len().min(usize::try_from(self.len()).unwrap_or(usize::MAX));
        let count = self.file.read_at(&mut buf[..most], self.start)?;
        self.start += count as u64;
        Ok(count)
    }
}

/// How much one new file may take on the filesystem of `file`. Sandboxes need the rest.
pub(super) fn room_in(file: &File) -> Result<u64, Error> {
    let stats = rustix::fs::fstatvfs(file).map_err(|error| cannot_keep(error.into()))?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize) / 2)
}

#[derive(Debug)]
pub(super) enum Member {
    File(Slice),
    Link(String),
}

#[derive(Debug)]
pub(super) enum Files {
    /// Only the operator can name one.
    Folder(PathBuf),
    Archive(HashMap<String, Member>),
}

/// A path from the top of an archive, which it cannot leave.
fn normal(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    names.join("/")
}

impl Files {
    pub(super) fn index(archive: File, scratch: &Path) -> Result<Self, Error> {
        let mut archive = Slice::whole(archive).map_err(cannot_keep)?;
        if Compression::of(&archive)? != Compression::None {
            let file = tempfile::tempfile_in(scratch).map_err(cannot_keep)?;
            let most = archive.len().saturating_mul(MAX_EXPANSION).max(LEAST_ROOM).min(room_in(&file)?);
            let mut out = BufWriter::new(&file);
            expand(archive, most, &mut |bytes| out.write_all(bytes).map_err(cannot_keep))?;
            out.into_inner().map_err(|error| cannot_keep(error.into_error()))?;
            archive = Slice::whole(file).map_err(cannot_keep)?;
        }
        let members = members(&archive);
        members
            .map(Self::Archive)
            .map_err(|it| Error::Refused(format!("it is no valid tar: {}", quote(&it.to_string()))))
    }

    pub(super) fn find(&self, path: &str) -> Result<Option<Slice>, Error> {
        let mut path = normal(path);
        match self {
            Self::Folder(folder) => match File::open(folder.join(&path)).and_then(Slice::whole) {
                Ok(slice) => Ok(Some(slice)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(Error::Refused(format!("cannot open {}: {error}", quote(&path)))),
            },
            Self::Archive(members) => {
                for _ in 0..=MAX_LINKS {
                    match members.get(&path) {
                        Some(Member::Link(target)) => path.clone_from(target),
                        Some(Member::File(slice)) => return Ok(Some(slice.clone())),
                        None => return Ok(None),
                    }
                }
                Err(Error::Refused(format!("{} is in a loop of links", quote(&path))))
            }
        }
    }

    pub(super) fn open(&self, part: &Part) -> Result<Slice, Error> {
        let path = part.digest().map_or_else(|| part.name.clone(), |it| format!("blobs/{}", it.replace(':', "/")));
        self.find(&path)?.ok_or_else(|| Error::Refused(format!("it lacks {}", quote(&path))))
    }

    /// Opens a part, having read it against its digest if it has one.
    pub(super) fn checked(&self, part: &Part) -> Result<Slice, Error> {
        let slice = self.open(part)?;
        if let Some(digest) = part.digest() {
            let mut hasher = Sha256::new();
            io::copy(&mut slice.clone(), &mut hasher).map_err(cannot_read)?;
            if finish(hasher) != digest {
                return Err(Error::Refused(format!("{digest} is damaged: its bytes do not have that digest")));
            }
        }
        Ok(slice)
    }

    pub(super) fn document(&self, part: &Part) -> Result<Vec<u8>, Error> {
        if self.open(part)?.len() > MAX_DOCUMENT {
            return Err(Error::Refused(format!("{} is over {} MiB", quote(&part.name), MAX_DOCUMENT >> 20)));
        }
        let mut text = Vec::new();
        self.checked(part)?.read_to_end(&mut text).map_err(cannot_read)?;
        Ok(text)
    }
}

pub(super) fn cannot_read(error: io::Error) -> Error {
    Error::Unavailable(format!("the node cannot read it: {error}"))
}

fn members(archive: &Slice) -> io::Result<HashMap<String, Member>> {
    let mut members = HashMap::new();
    let mut headers = tar::Archive::new(Headers { file: &archive.file, position: 0, left: MAX_HEADERS });
    for entry in headers.entries_with_seek()? {
        let entry = entry?;
        let path = normal(&String::from_utf8_lossy(&entry.path_bytes()));
        let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
        let member = match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous => {
                let start = entry.raw_file_position();
                let end = start.checked_add(entry.size()).filter(|&end| end <= archive.end);
                let end = end.ok_or_else(|| io::Error::other(format!("it is cut short in {path}")))?;
                Member::File(Slice { file: archive.file.clone(), start, end })
            }
            EntryType::Symlink if !target.starts_with('/') => Member::Link(normal(&format!("{path}/../{target}"))),
            EntryType::Symlink | EntryType::Link => Member::Link(normal(&target)),
            _ => continue,
        };
        members.insert(path, member);
    }
    Ok(members)
}

/// An archive of which only so much may be read. The contents of its files are sought past.
struct Headers<'a> {
    file: &'a File,
    position: u64,
    left: u64,
}

impl Read for Headers<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buf, self.position)?;
        let too_many = || io::Error::other(format!("its headers take over {} MiB", MAX_HEADERS >> 20));
        self.left = self.left.checked_sub(count as u64).ok_or_else(too_many)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(ahead) => self.position.checked_add_signed(ahead).filter(|_| ahead >= 0),
            SeekFrom::End(_) => None,
        };
        self.position = position.ok_or_else(|| io::Error::other("a member has an impossible size"))?;
        Ok(self.position)
    }
}
