//! The bytes of a Dockerfile or a `.dockerignore` as text, whichever editor saved them.

use std::io::Read;

use anyhow::{Context, bail, ensure};

/// In bytes.
const MAX_SIZE: usize = 1 << 20;

/// Takes UTF-8, and UTF-16 with a byte order mark. Every line of the result ends in LF alone.
pub(crate) fn read_text(file: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_SIZE, "it is larger than {} MiB", MAX_SIZE >> 20);
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => utf8(rest)?,
    };
    ensure!(!text.contains('\0'), "it holds NUL characters; save it as UTF-8");
    let text = text.replace("\r\n", "\n");
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> anyhow::Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(unit))).ok().filter(|_| rest.is_empty());
    text.context("it starts as UTF-16 and goes on as something else; save it as UTF-8")
}

/// A comment may be in any encoding, since nothing depends on it.
fn utf8(bytes: &[u8]) -> anyhow::Result<String> {
    let is_wrong = |line: &[u8]| str::from_utf8(line).is_err() && !line.trim_ascii_start().starts_with(b"#");
    if let Some(index) = bytes.split(|&byte| byte == b'\n').position(is_wrong) {
        bail!("line {} is not UTF-8; save the file as UTF-8", index + 1);
    }
    Ok(String::from_utf8_lossy(bytes).into_owned())
}
