//! Reads a tar as a stream, in the formats that image builders write: V7, ustar, GNU and PAX.
//!
//! The `tar` crate decodes the headers. Its own reader is not used, since it splits PAX records at line breaks, which
//! a file's capabilities may contain, knows no PAX sparse files, and keeps extensions of any size in memory.

mod extents;

use std::{
    fs::File,
    io::{self, BufRead, Read},
    os::unix::fs::FileExt,
};

use rustix::fs::{Dev, FileType, Timespec, makedev};
use tar::Header;

use super::root::Owner;

const BLOCK: u64 = 512;
/// The most bytes of a long name, or of an entry's PAX records.
const MAX_EXTENSION: u64 = 1 << 20;

pub(super) struct Entry {
    pub(super) name: Vec<u8>,
    pub(super) kind: Kind,
    pub(super) mode: u32,
    pub(super) owner: Owner,
    pub(super) mtime: Timespec,
    pub(super) xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

pub(super) enum Kind {
    /// Its length, and the offset and the length of each part that is stored.
    File(u64, Vec<(u64, u64)>),
    Folder,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Node(FileType, Dev),
}

pub(super) struct Archive<'a> {
    input: &'a mut dyn BufRead,
    /// The current entry's bytes that have not been read, and the zeros after them.
    unread: u64,
    padding: u64,
}

/// What PAX records and GNU's long names say of the next entry.
#[derive(Default)]
struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl<'a> Archive<'a> {
    pub(super) fn new(input: &'a mut dyn BufRead) -> Self {
        Self { input, unread: 0, padding: 0 }
    }

    /// How many bytes the current entry stores.
    pub(super) fn stored(&self) -> u64 {
        self.unread
    }

    /// At the end it reads all that is left of the input.
    pub(super) fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::default();
        loop {
            self.pass(self.unread, |_| Ok(()))?;
            // Some builders end a layer right after its last byte of data.
            io::copy(&mut (&mut self.input).take(self.padding), &mut io::sink())?;
            let mut block = [0; BLOCK as usize];
            if !self.input.fill_buf()?.is_empty() {
                self.input.read_exact(&mut block).map_err(|_| cut_short())?;
            }
            if block == [0; BLOCK as usize] {
                io::copy(&mut self.input, &mut io::sink())?;
                return if records.0.is_empty() { Ok(None) } else { Err(cut_short()) };
            }
            let header = checked(&block)?;
            let key = match header.entry_type().as_byte() {
                b'L' => Some("path"),
                b'K' => Some("linkpath"),
                b'x' | b'g' | b'V' => None,
                _ => return self.entry(header, records).map(Some),
            };
            self.begin(header.entry_size()?);
            if self.unread + records.0.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum::<u64>()
                > MAX_EXTENSION
            {
                return Err(io::Error::other(format!("an entry's name and attributes are over {MAX_EXTENSION} bytes")));
            }
            let bytes = self.read(self.unread)?;
            match key {
                Some(key) => records.0.push((key.into(), bytes.split(|&byte| byte == 0).next().unwrap_or(&[]).into())),
                None if header.entry_type().is_pax_local_extensions() => {
                    records.parse(&bytes).ok_or_else(|| malformed("PAX record"))?;
                }
                None => {}
            }
        }
    }

    /// Writes the current entry's bytes.
    pub(super) fn fill(&mut self, file: &File, len: u64, extents: &[(u64, u64)]) -> io::Result<()> {
        let mut end = 0;
        for &(mut offset, count) in extents {
            self.pass(count, |bytes| {
                file.write_all_at(bytes, offset)?;
                offset += bytes.len() as u64;
                end = offset;
                Ok(())
            })?;
        }
        if end == len { Ok(()) } else { file.set_len(len) }
    }

    fn entry(&mut self, header: &Header, records: Records) -> io::Result<Entry> {
        // A field may be left blank.
        let fields = header.as_old();
        let field = |bytes: &[u8], value: io::Result<u64>| match value {
            Err(_) if bytes.iter().all(|byte| b"\0 ".contains(byte)) => Ok(0),
            value => value,
        };
        let number = |key, usual: io::Result<u64>| records.get(key).map_or(usual, decimal);
        let id = |key, usual| {
            u32::try_from(number(key, usual)?).ok().filter(|&id| id != u32::MAX).ok_or_else(|| malformed("owner"))
        };
        let owner = (id("uid", field(&fields.uid, header.uid()))?, id("gid", field(&fields.gid, header.gid()))?);
        let mode = field(&fields.mode, header.mode().map(u64::from))? as u32 & 0o7777;
        let seconds = Timespec { tv_sec: field(&fields.mtime, header.mtime())? as i64, tv_nsec: 0 };
        let mtime = records.get("mtime").map_or(Some(seconds), time).ok_or_else(|| malformed("time"))?;
        let name = records.get("GNU.sparse.name").or(records.get("path"));
        let name = name.map_or_else(|| header.path_bytes().into_owned(), Vec::from);
        let link =
            || records.get("linkpath").map_or_else(|| header.link_name_bytes().unwrap_or_default().into(), Vec::from);
        let device =
            || io::Result::Ok(makedev(header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0)));

        self.begin(0);
        let kind = match header.as_old().linkflag[0] {
            b'1' => Kind::HardLink(link()),
            b'2' => Kind::Symlink(link()),
            b'3' => Kind::Node(FileType::CharacterDevice, device()?),
            b'4' => Kind::Node(FileType::BlockDevice, device()?),
            b'5' => Kind::Folder,
            b'6' => Kind::Node(FileType::Fifo, 0),
            0 | b'0' if name.ends_with(b"/") => Kind::Folder,
            0 | b'0' | b'7' | b'S' => {
                self.begin(number("size", field(&fields.size, header.entry_size()))?);
                self.file(header, &records)?
            }
            other => return Err(io::Error::other(format!("an entry has the unknown type {:?}", char::from(other)))),
        };
        let xattr = |(key, value): (Vec<u8>, _)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value));
        Ok(Entry { name, kind, mode, owner, mtime, xattrs: records.0.into_iter().filter_map(xattr).collect() })
    }

    fn begin(&mut self, len: u64) {
        (self.unread, self.padding) = (len.min(i64::MAX as u64), len.wrapping_neg() % BLOCK);
    }

    fn read(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut all = Vec::new();
        self.pass(count, |bytes| io::Write::write_all(&mut all, bytes)).map(|()| all)
    }

    /// Hands on the entry's next bytes, straight from the input's buffer.
    fn pass(&mut self, mut count: u64, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        self.unread = self.unread.checked_sub(count).ok_or_else(|| malformed("sparse file"))?;
        while count > 0 {
            let ready = self.input.fill_buf()?;
            let len = ready.len().min(usize::try_from(count).unwrap_or(usize::MAX));
            if len == 0 {
                return Err(cut_short());
            }
            take(&ready[..len])?;
            self.input.consume(len);
            count -= len as u64;
        }
        Ok(())
    }
}

impl Records {
    /// Each record is `LENGTH KEY=VALUE\n`, where the length counts all of it.
    fn parse(&mut self, mut bytes: &[u8]) -> Option<()> {
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let space = memchr::memchr(b' ', bytes)?;
            let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space]).ok()?.try_into().ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = memchr::memchr(b'=', pair)?;
            self.0.push((pair[..equals].into(), pair[equals + 1..].into()));
            bytes = rest;
        }
        Some(())
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rfind(|record| record.0 == key.as_bytes()).map(|record| &*record.1).filter(|it| !it.is_empty())
    }
}

fn checked(block: &[u8; BLOCK as usize]) -> io::Result<&Header> {
    let header = Header::from_byte_slice(block);
    // The checksum's own field counts as spaces. Old programs summed signed bytes.
    let sum = |value: fn(u8) -> i32| block[..148].iter().chain(&block[156..]).fold(256, |sum, &byte| sum + value(byte));
    match header.cksum().map(u32::cast_signed) {
        Ok(stated) if stated == sum(i32::from) || stated == sum(|byte| byte.cast_signed().into()) => Ok(header),
        _ => Err(io::Error::other("it is not a tar, or a header is damaged")),
    }
}

fn decimal(text: &[u8]) -> io::Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| malformed("number"))
}

/// Seconds with an optional fraction. That of a time before 1970 is dropped.
fn time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec { tv_sec: whole.parse().ok()?, tv_nsec: if text.starts_with('-') { 0 } else { nanoseconds.into() } })
}

fn cut_short() -> io::Error {
    io::Error::other("the archive ends in the middle of an entry")
}

fn malformed(what: &str) -> io::Error {
    io::Error::other(format!("an entry has a malformed {what}"))
}
