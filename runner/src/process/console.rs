//! What a guest's console and its VMM print. The guest decides what that is, and how much.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};

/// How much is kept.
const KEPT_BYTES: usize = 8 << 10;
/// The rest after each read. A flood fills the pipe and slows its own guest, and costs the runner next to nothing.
const REST: Duration = Duration::from_millis(5);
/// A guest that halts leaves its VMM running, and under Firecracker so does one that powers off.
const LAST_WORDS: [&[u8]; 3] = [b"reboot: System halted", b"reboot: Power down", b"System halted instead"];

/// The newest output.
#[derive(Default)]
pub(super) struct Console(Mutex<VecDeque<u8>>);

impl Console {
    /// Reads `output` to its end. `on_halt` is called if the guest says that it has stopped.
    pub(super) async fn follow(&self, mut output: impl AsyncRead + Unpin, on_halt: impl Fn()) {
        let mut buffer = vec![0; KEPT_BYTES / 2];
        while let Ok(len @ 1..) = output.read(&mut buffer).await {
            if self.add(&buffer[..len]) {
                on_halt();
            }
            tokio::time::sleep(REST).await;
        }
    }

    /// Each line is marked and has no control characters, so that it cannot pass for a line of the node's log.
    pub(super) fn quoted(&self) -> String {
        let text = String::from_utf8_lossy(self.0.lock().make_contiguous()).into_owned();
        let quote = |line: &str| format!("  | {}", crate::error::printable(line, KEPT_BYTES));
        text.lines().map(quote).collect::<Vec<_>>().join("\n")
    }

    /// Says whether the bytes complete a guest's last words.
    fn add(&self, bytes: &[u8]) -> bool {
        let mut tail = self.0.lock();
        tail.extend(bytes);
        let excess = tail.len().saturating_sub(KEPT_BYTES);
        tail.drain(..excess);
        let text = tail.make_contiguous();
        LAST_WORDS.iter().any(|words| text.windows(words.len()).rev().take(bytes.len()).any(|it| it == *words))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_is_cut_to_its_end_and_cannot_forge_a_log_line() {
        let console = Console::default();
        let flood = "x".repeat(5 * KEPT_BYTES) + "\r\n2030-01-01 ERROR forged\rERROR\u{1b}[2J\u{2028}\u{202e}again\r\n";
        console.follow(flood.as_bytes(), || panic!("it did not halt")).await;
        let quoted = console.quoted();
        assert!(quoted.len() < KEPT_BYTES + 100);
        assert_eq!(quoted.lines().nth(1), Some(r"  | 2030-01-01 ERROR forged\rERROR\u{1b}[2J\u{2028}\u{202e}again"));
    }

    #[test]
    fn last_words_are_noticed_once_even_when_they_come_in_pieces() {
        let console = Console::default();
        assert_eq!([&b"reboot: Pow"[..], b"er down", b"\n"].map(|piece| console.add(piece)), [false, true, false]);
    }
}
