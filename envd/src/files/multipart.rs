//! Reads `multipart/form-data` in constant memory.
//!
//! `multer`, the usual choice, buffers a preamble or a part's headers without limit, and cannot read a file name that
//! ends in a backslash.

use std::io::{self, BufRead, Read};

use bytes::{Buf, BytesMut};
use memchr::memmem::{self, Finder};

const MAX_HEADERS_LEN: usize = 16 << 10;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) name: Option<String>,
    pub(super) filename: Option<String>,
}

/// Reads as the content of the current part.
pub(super) struct Multipart<R> {
    source: R,
    delimiter: Finder<'static>,
    buffer: BytesMut,
    /// How much of the buffer is known to be content.
    content_len: usize,
}

fn malformed(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

impl<R: BufRead> Multipart<R> {
    pub(super) fn new(source: R, content_type: &str) -> io::Result<Self> {
        let boundary = parameter(content_type, "boundary").filter(|boundary| (1..=256).contains(&boundary.len()));
        let boundary = boundary.ok_or_else(|| malformed("the content type names no multipart boundary"))?;
        let delimiter = Finder::new(&format!("\r\n--{boundary}")).into_owned();
        // The first delimiter needs no line break before it. With one, the preamble reads as any other part.
        Ok(Self { source, delimiter, buffer: BytesMut::from("\r\n"), content_len: 0 })
    }

    /// Skips what is left of the current part.
    pub(super) fn next_part(&mut self) -> io::Result<Option<Part>> {
        while let len @ 1.. = self.fill_buf()?.len() {
            self.consume(len);
        }
        let after = self.delimiter.needle().len();
        let end = loop {
            if self.buffer[after..].starts_with(b"--") {
                return Ok(None);
            }
            match memmem::find(&self.buffer[after..], b"\r\n\r\n") {
                Some(len) if len <= MAX_HEADERS_LEN => break after + len,
                None if self.buffer.len() <= after + MAX_HEADERS_LEN => self.read_more()?,
                _ => return Err(malformed("the headers of a part are over 16 KiB")),
            }
        };
        let headers = self.buffer.split_to(end + 4);
        let headers =
            str::from_utf8(&headers[after..]).map_err(|_| malformed("the headers of a part are not UTF-8"))?;
        let mut fields = headers.split("\r\n").filter_map(|line| line.split_once(':'));
        let disposition =
            fields.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition")).map_or("", |field| field.1);
        // Form encoders write these three characters so, and leave a percent sign as it is.
        let unescape = |name: String| name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r");
        Ok(Some(Part {
            name: parameter(disposition, "name"),
            filename: parameter(disposition, "filename").map(unescape),
        }))
    }

    fn read_more(&mut self) -> io::Result<()> {
        let piece = self.source.fill_buf()?;
        if piece.is_empty() {
            return Err(malformed("the multipart body ends before its closing boundary"));
        }
        self.buffer.extend_from_slice(piece);
        let len = piece.len();
        self.source.consume(len);
        Ok(())
    }
}

impl<R: BufRead> BufRead for Multipart<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.content_len == 0 {
            if let Some(index) = self.delimiter.find(&self.buffer) {
                self.content_len = index;
                break;
            }
            // The last bytes may be the start of a delimiter.
            self.content_len = self.buffer.len().saturating_sub(self.delimiter.needle().len() - 1);
            if self.content_len == 0 {
                self.read_more()?;
            }
        }
        Ok(&self.buffer[..self.content_len])
    }

    fn consume(&mut self, len: usize) {
        self.buffer.advance(len);
        self.content_len -= len;
    }
}

impl<R: BufRead> Read for Multipart<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

/// A parameter of a header such as `form-data; name="file"`.
fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header.trim_end();
    loop {
        let (name, text) = rest.split_once(';')?.1.split_once('=')?;
        let value;
        (value, rest) = match text.trim_start().strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => {
                let (token, rest) = text.split_at(text.find(';').unwrap_or(text.len()));
                (token.trim().to_owned(), rest)
            }
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

/// The text up to the closing quote, and what follows. Python doubles a backslash and JavaScript does not, so one
/// escapes only another backslash, or a quote that is not the header's last character.
fn unquote(mut text: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    loop {
        let mut character = text.chars().next()?;
        text = &text[character.len_utf8()..];
        if character == '"' {
            return Some((value, text));
        }
        if character == '\\' && text != "\"" && text.starts_with(['\\', '"']) {
            character = char::from(text.as_bytes()[0]);
            text = &text[1..];
        }
        value.push(character);
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    fn parts(body: &[u8], piece_len: usize) -> io::Result<Vec<(Part, Vec<u8>)>> {
        let mut multipart =
            Multipart::new(BufReader::with_capacity(piece_len, body), "multipart/form-data; boundary=\"XX\"")?;
        let mut parts = Vec::new();
        while let Some(part) = multipart.next_part()? {
            let mut content = Vec::new();
            multipart.read_to_end(&mut content)?;
            parts.push((part, content));
        }
        Ok(parts)
    }

    fn filename(written: &str) -> String {
        let body =
            format!("--XX\r\nContent-Disposition: form-data; name=\"file\"; filename={written}\r\n\r\n\r\n--XX--");
        parts(body.as_bytes(), 100).unwrap().remove(0).0.filename.unwrap()
    }

    #[test]
    fn parts_come_out_the_same_wherever_the_body_is_cut() {
        let body = b"preamble\r\n--XX\r\ncontent-disposition: form-data; name=file\r\nContent-Type: a/b\r\n\r\n\
            a\r\n--X\r\n\r\n--XX \r\n\r\n\r\n--XX--\r\nepilogue";
        for piece_len in 1..=body.len() {
            let named = Part { name: Some("file".into()), filename: None };
            assert_eq!(
                parts(body, piece_len).unwrap(),
                [(named, b"a\r\n--X\r\n".into()), (Part::default(), Vec::new())]
            );
        }
    }

    #[test]
    fn a_file_name_is_the_whole_path_as_either_sdk_writes_it() {
        assert_eq!(filename(r#""/a b/ü; name=x.txt""#), "/a b/ü; name=x.txt");
        assert_eq!(filename(r#""say %22hi%22 100%25""#), "say \"hi\" 100%25");
        assert_eq!(filename(r#""a\"b""#), "a\"b");
        assert_eq!(filename(r#""python\\a\\""#), r"python\a\");
        assert_eq!(filename(r#""js\a\""#), r"js\a\");
    }

    #[test]
    fn a_body_that_is_cut_short_is_an_error_wherever_it_ends() {
        let body = b"--XX\r\nContent-Disposition: form-data; name=file\r\n\r\ncontent\r\n--XX--";
        for len in 0..body.len() {
            assert!(parts(&body[..len], 7).is_err(), "{len}");
        }
    }

    #[test]
    fn endless_headers_are_refused_without_being_held() {
        let endless = BufReader::new(Read::chain(&b"--XX\r\n"[..], io::repeat(b'h').take(1 << 30)));
        let mut multipart = Multipart::new(endless, "multipart/form-data; boundary=XX").unwrap();
        assert!(multipart.next_part().unwrap_err().to_string().contains("16 KiB"));
        assert!(multipart.buffer.len() < 2 * MAX_HEADERS_LEN);
    }
}
