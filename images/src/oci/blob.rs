//! Taking the compression off layers and archives.

use std::{
    fs::File,
    io::{BufReader, Read, Write},
};

use sha2::{Digest, Sha256};

use super::{
    Error,
    files::{Slice, cannot_read},
    manifest::finish,
};

/// 128 MiB, which is also the most that `zstd` reads unasked. A frame names the memory that it wants.
const MAX_WINDOW_LOG: u32 = 27;
const MAX_PLAIN: u64 = 1 << 40;
const BUFFER: usize = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Goes by the first bytes, since media types are often wrong and archives have none.
    pub(super) fn of(stored: &Slice) -> Result<Self, Error> {
        let mut head = Vec::new();
        stored.clone().take(10).read_to_end(&mut head).map_err(cannot_read)?;
        let unknown = |name| Err(Error::Refused(format!("it is compressed with {name}; use gzip or zstd")));
        match head[..] {
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            // The second is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => unknown("xz"),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => unknown("bzip2"),
            _ => Ok(Self::None),
        }
    }
}

/// Hands the plain bytes of `stored` to `out`, but no more than `most`.
pub(super) fn expand(stored: Slice, most: u64, out: &mut dyn FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error> {
    let compression = Compression::of(&stored)?;
    let broken = |error: std::io::Error| match error.raw_os_error() {
        Some(_) => cannot_read(error),
        None => Error::Refused(format!("it cannot be decompressed: {error}")),
    };
    let stored = BufReader::with_capacity(BUFFER, stored);
    let mut plain: Box<dyn Read> = match compression {
        Compression::None => Box::new(stored),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(stored).map_err(broken)?;
            decoder.window_log_max(MAX_WINDOW_LOG).map_err(broken)?;
            Box::new(decoder)
        }
    };
    let (mut buffer, mut total) = (vec![0; BUFFER], 0);
    loop {
        let count = plain.read(&mut buffer).map_err(broken)?;
        total += count as u64;
        if count == 0 {
            return Ok(());
        } else if total > most {
            return Err(Error::Refused(format!("it unpacks to more than the {} MiB that it may", most >> 20)));
        }
        out(&buffer[..count])?;
    }
}

fn pass_on(bytes: &[u8], out: &mut dyn Write) -> Result<(), Error> {
    out.write_all(bytes).map_err(|error| Error::Unavailable(format!("cannot pass it on: {error}")))
}

/// A layer on this node, as it was stored.
#[derive(Debug)]
pub struct Blob {
    pub(super) stored: Slice,
    pub(super) diff_id: String,
    /// How its errors begin.
    pub(super) subject: String,
}

impl Blob {
    /// Writes its plain tar to `out`, and then fails unless that had its `diff_id`. It blocks.
    pub fn unpack(self, out: &mut dyn Write) -> Result<(), Error> {
        let mut hasher = Sha256::new();
        let expanded = expand(self.stored, MAX_PLAIN, &mut |bytes| {
            hasher.update(bytes);
            pass_on(bytes, out)
        });
        let checked = expanded.and_then(|()| match finish(hasher) {
            digest if digest == self.diff_id => Ok(()),
            digest => Err(Error::Refused(format!("it is damaged: it unpacks to {digest} and not to {}", self.diff_id))),
        });
        checked.map_err(|error| error.about(self.subject))
    }
}

/// Writes an archive to `out`, without its gzip or zstd if it has either. It blocks.
pub fn decompress(archive: File, out: &mut dyn Write) -> Result<(), Error> {
    let stored = Slice::whole(archive).map_err(cannot_read);
    let expanded = stored.and_then(|stored| expand(stored, MAX_PLAIN, &mut |bytes| pass_on(bytes, out)));
    expanded.map_err(|error| error.about("cannot read the archive"))
}
