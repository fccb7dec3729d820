//! Cuts a command's output into the lines of a log.

/// Escaped for JSON, a line this long still fits one of the builder's words.
const MAX_LINE: usize = 4096;

#[derive(Default)]
pub(super) struct Lines {
    line: Vec<u8>,
    /// After a carriage return, more text replaces the line, as a progress bar means it to.
    has_returned: bool,
}

impl Lines {
    /// The lines that `bytes` complete.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut complete = Vec::new();
        for &byte in bytes {
            match byte {
                b'\n' => complete.push(self.take()),
                b'\r' => self.has_returned = true,
                _ => {
                    if std::mem::take(&mut self.has_returned) {
                        self.line.clear();
                    }
                    // A character has up to three more bytes, and is not torn.
                    let limit = if byte & 0xc0 == 0x80 { MAX_LINE + 3 } else { MAX_LINE };
                    if self.line.len() >= limit {
                        complete.push(self.take());
                    }
                    self.line.push(byte);
                }
            }
        }
        complete
    }

    /// The last line, if it had no end.
    pub(super) fn finish(mut self) -> Vec<String> {
        if self.line.is_empty() { Vec::new() } else { vec![self.take()] }
    }

    fn take(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.line)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use hotbed_protocol::builder::{MAX_WORD, Word};

    use super::*;

    fn cut(bytes: &[u8], chunk: usize) -> Vec<String> {
        let mut lines = Lines::default();
        let complete: Vec<_> = bytes.chunks(chunk).flat_map(|chunk| lines.feed(chunk)).collect();
        [complete, lines.finish()].concat()
    }

    #[test]
    fn a_progress_bar_leaves_its_last_state_however_the_output_is_read() {
        for chunk in [1, 2, 100] {
            assert_eq!(cut(b"a\r\n\n 1%\r50%\r100%\r\nb\xff\nend\r", chunk), ["a", "", "100%", "b\u{fffd}", "end"]);
        }
    }

    #[test]
    fn a_long_line_is_split_between_characters_into_words_that_fit() {
        for text in ["€".repeat(10_000), "\x01".repeat(10_000)] {
            let lines = cut(text.as_bytes(), 999);
            assert_eq!(lines.concat(), text);
            assert!(lines.into_iter().all(|line| serde_json::to_vec(&Word::Output(line)).unwrap().len() < MAX_WORD));
        }
    }
}
