//! Reads a TOML file, whichever editor saved it.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_BYTES: u64 = 1 << 20;

pub(crate) fn read_toml(path: &Path) -> io::Result<String> {
    bounded(path).map(|bytes| decode(&bytes))
}

fn bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES { Err(io::Error::other("it is larger than 1 MiB")) } else { Ok(bytes) }
}

/// Takes UTF-8, or UTF-16 with a byte order mark, and any line ending. Bytes that are neither become U+FFFD, which
/// does no harm in a comment and is refused in a value.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n").split(['\r', '\n']).map(plain_spaces).collect::<Vec<_>>().join("\n")
}

/// Text copied from a web page has no-break spaces, which TOML does not take for spaces. Those in quotes stay.
fn plain_spaces(line: &str) -> String {
    let quoted = line.find(['"', '\'']).unwrap_or(0)..line.rfind(['"', '\'']).unwrap_or(0);
    line.char_indices().map(|(at, c)| if c == '\u{a0}' && !quoted.contains(&at) { ' ' } else { c }).collect()
}
