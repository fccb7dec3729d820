//! What commands print: tables on a terminal, JSON in a pipe.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

/// Whether to print JSON: because `--json` was given, or because stdout is not a terminal.
pub(crate) fn wants_json(flag: bool) -> bool {
    flag || !io::stdout().is_terminal()
}

/// Writes to stdout. Unlike `print!`, it reports a closed pipe instead of panicking.
pub(crate) fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(write_failed)
}

/// Marks a closed pipe on this process's own output, as against one on a socket or to a child.
#[derive(Debug, thiserror::Error)]
#[error("the reader of the output has gone")]
struct ClosedPipe;

/// The error for a failed write to stdout or stderr.
pub(crate) fn write_failed(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::BrokenPipe => io::Error::new(kind, ClosedPipe),
        kind => io::Error::new(kind, format!("cannot write the output: {error}")),
    }
}

/// Whether the failure is only that nobody reads the output any more, which needs no message.
pub(crate) fn is_closed_pipe(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<ClosedPipe>())
}

/// Prints one JSON document.
pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    print(&json(value)?)
}

/// Prints one of a stream of JSON documents, on one line.
pub(crate) fn print_json_line(value: &impl Serialize) -> io::Result<()> {
    print(&harmless_json(&serde_json::to_string(value)?))
}

/// Prints aligned columns. Cells may hold any text.
pub(crate) fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    print(&table(header, rows))
}

/// Tells the user of a failure, on stderr. The message may quote a guest, so each line is made harmless.
pub(crate) fn report(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}").lines().map(harmless).collect();
    // With stderr gone there is nowhere left to complain.
    let _ = writeln!(io::stderr(), "hotbed: {}", lines.join("\n  "));
}

/// The text, with escapes in place of the characters that a terminal would act on.
pub(crate) fn harmless(text: &str) -> String {
    text.chars().map(|c| if steers_a_terminal(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// One word of a shell command that stands for exactly `text`.
pub(crate) fn quote(text: &str) -> String {
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:".contains(&byte)) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Control characters, line separators, and the marks that reorder text.
fn steers_a_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn json(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(harmless_json(&serde_json::to_string_pretty(value)?))
}

fn harmless_json(json: &str) -> String {
    // JSON must escape only the ASCII controls. The others can occur only inside strings, where an escape is equal.
    let escape = |c| match c {
        c if c != '\n' && steers_a_terminal(c) => format!("\\u{:04x}", u32::from(c)),
        c => c.to_string(),
    };
    json.chars().chain(['\n']).map(escape).collect()
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> =
        [header.map(str::to_owned)].into_iter().chain(rows).map(|row| row.map(|cell| harmless(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let mut text = String::new();
    for row in &rows {
        let padded =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.width() + 2)));
        text.push_str(padded.collect::<String>().trim_end());
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\n\x07\x7f\u{9b}\u{202e}é";

    #[test]
    fn columns_line_up_even_with_wide_characters() {
        let rows = [["日本語", "1"], ["x", ""]].map(|row| row.map(str::to_owned));
        assert_eq!(table(["NAME", "N"], rows), "NAME    N\n日本語  1\nx\n");
    }

    #[test]
    fn a_cell_cannot_steer_the_terminal_or_add_a_row() {
        assert_eq!(table(["A"], [[HOSTILE.to_owned()]]), "A\na\\u{1b}[2J\\r\\n\\u{7}\\u{7f}\\u{9b}\\u{202e}é\n");
    }

    #[test]
    fn json_is_harmless_and_still_means_the_same() {
        let text = json(&HOSTILE).unwrap();
        assert!(!text.trim_end().contains(steers_a_terminal), "{text:?}");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }

    #[test]
    fn a_shell_reads_back_exactly_what_was_quoted() {
        for text in ["", "plain", "it's", "$HOME `id` \"x\" \\", "a b\nc", "[::1]", "~", "*"] {
            let output = std::process::Command::new("sh")
                .args(["-c", &format!("printf '<%s>' {}", quote(text))])
                .output()
                .unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("<{text}>"));
        }
    }
}
