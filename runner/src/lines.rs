//! A guest's output as lines that are safe to print.

/// The most characters of a line.
const MAX_LINE: usize = 4096;

/// Cuts output into lines.
#[derive(Default)]
pub(crate) struct Lines(Vec<u8>);

impl Lines {
    /// Gives the lines that `bytes` end. A long one comes in pieces, with nothing left out between them.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.0.extend_from_slice(piece);
            while self.0.len() > MAX_LINE + 1 {
                let starts_a_character = |&at: &usize| self.0[at] & 0xc0 != 0x80;
                let cut = (MAX_LINE - 3..=MAX_LINE).rev().find(starts_a_character).unwrap_or(MAX_LINE);
                lines.push(tidy(&String::from_utf8_lossy(self.0.drain(..cut).as_slice())));
            }
            if piece.ends_with(b"\n") {
                lines.extend(self.rest());
            }
        }
        lines
    }

    /// Gives what has come of a line that has no end.
    pub(crate) fn rest(&mut self) -> Option<String> {
        (!self.0.is_empty()).then(|| tidy(&String::from_utf8_lossy(&std::mem::take(&mut self.0))))
    }
}

/// What a terminal would be left showing of a line, without anything that could steer one.
pub(crate) fn tidy(line: &str) -> String {
    let line = line.trim_end_matches(['\r', '\n']);
    let (mut chars, mut shown) = (line.rsplit('\r').next().unwrap_or_default().chars().peekable(), Vec::new());
    while let Some(c) = chars.next().filter(|_| shown.len() < MAX_LINE) {
        match c {
            '\u{1b}' if chars.next_if_eq(&'[').is_some() => drop(chars.find(|c| ('@'..='~').contains(c))),
            '\n' => shown.push(' '),
            c if c.is_control() && c != '\t' => {}
            c => shown.push(c),
        }
    }
    shown.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_cut_between_characters_and_loses_none() {
        let (long, mut lines) = (format!("a{}", "é".repeat(5000)), Lines::default());
        let cut = lines.push(format!("one\r\n{long}\nrest").as_bytes());
        assert_eq!((cut.len(), &*cut[0], cut[1..].concat()), (4, "one", long));
        assert_eq!([lines.rest(), lines.rest()], [Some("rest".into()), None]);
    }

    #[test]
    fn a_line_keeps_its_text_and_loses_what_steers_a_terminal() {
        assert_eq!(tidy("\u{1b}[1;31merror\u{1b}[0m:\tñ\u{7}\r\n"), "error:\tñ");
        assert_eq!(tidy("10%\r50%\r100%"), "100%");
        assert_eq!(tidy("one\nforged \u{1b}]0;title\u{9b}"), "one forged ]0;title");
        assert_eq!(tidy(&"é".repeat(10_000)).chars().count(), MAX_LINE);
    }
}
