//! What a build tells the pool manager as it goes.

use hotbed_protocol::{LogLevel, node::BuildEvent};
use tokio::sync::mpsc;

/// How many events may wait. A step that prints faster than they are read is slowed down.
const BACKLOG: usize = 256;
/// The most characters of a line.
const MAX_LINE: usize = 4096;

#[derive(Clone)]
pub(super) struct Log(mpsc::Sender<BuildEvent>);

impl Log {
    pub(super) fn new() -> (Self, mpsc::Receiver<BuildEvent>) {
        let (sender, events) = mpsc::channel(BACKLOG);
        (Self(sender), events)
    }

    pub(super) async fn send(&self, event: BuildEvent) {
        let _ = self.0.send(event).await;
    }

    /// Waits until the pool manager has hung up.
    pub(super) async fn unheard(&self) {
        self.0.closed().await;
    }

    pub(super) async fn step(&self, step: &str) {
        self.send(BuildEvent::Step(step.into())).await;
    }

    pub(super) async fn info(&self, line: &str) {
        self.send(BuildEvent::Log { level: LogLevel::Info, message: tidy(line) }).await;
    }

    pub(super) async fn warn(&self, line: &str) {
        self.send(BuildEvent::Log { level: LogLevel::Warn, message: tidy(line) }).await;
    }

    /// One that finds no room is left out, since the next says more.
    pub(super) fn progress(&self, done: u64, total: u64) {
        let _ = self.0.try_send(BuildEvent::Progress { done, total });
    }
}

/// Cuts a command's output into lines.
#[derive(Default)]
pub(super) struct Lines(Vec<u8>);

impl Lines {
    pub(super) async fn push(&mut self, bytes: &[u8], log: &Log) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.0.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.0.len() >= MAX_LINE {
                self.flush(log).await;
            }
        }
    }

    pub(super) async fn flush(&mut self, log: &Log) {
        if !self.0.is_empty() {
            log.info(&String::from_utf8_lossy(&std::mem::take(&mut self.0))).await;
        }
    }
}

/// What a terminal would be left showing of a line, without anything that could steer one.
pub(super) fn tidy(line: &str) -> String {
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
    fn a_line_keeps_its_text_and_loses_what_steers_a_terminal() {
        assert_eq!(tidy("\u{1b}[1;31merror\u{1b}[0m:\tñ\u{7}\r\n"), "error:\tñ");
        assert_eq!(tidy("10%\r50%\r100%"), "100%");
        assert_eq!(tidy("one\nforged \u{1b}]0;title\u{9b}"), "one forged ]0;title");
        assert_eq!(tidy(&"é".repeat(10_000)).chars().count(), MAX_LINE);
    }
}
