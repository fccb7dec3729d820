//! The log of a build that runs.
//!
//! Clients follow it by counting entries, so it only ever grows. Past its bound, lines are held back, and the last of
//! them are added when their step ends.

use std::collections::VecDeque;

use hotbed_protocol::{
    LogLevel,
    api::{BuildFailure, BuildLogEntry, BuildProgress},
    node::BASE_STEP,
};

use crate::{
    catalog::{self, LogBatch},
    functions::Redactor,
};

/// How much is shown as it comes. The ends of steps may take as much again.
const LIVE: Amount = Amount { lines: 10_000, bytes: 1 << 20 };
/// How much of a step's end is held back.
const TAIL: Amount = Amount { lines: 500, bytes: 128 << 10 };
/// How many lines come with a failure.
const REASON_LINES: usize = 20;
const MAX_LINE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
struct Amount {
    lines: usize,
    bytes: usize,
}

pub(super) struct Journal {
    entries: Vec<BuildLogEntry>,
    bytes: usize,
    /// How many of the entries the catalog has, and the step that it has.
    stored: (usize, String),
    held: VecDeque<BuildLogEntry>,
    held_bytes: usize,
    dropped: u64,
    pub(super) progress: BuildProgress,
    pub(super) redactor: Redactor,
}

impl Journal {
    pub(super) fn new(steps: usize) -> Self {
        let steps = steps.try_into().unwrap_or(u32::MAX);
        Self {
            entries: Vec::new(),
            bytes: 0,
            stored: (0, BASE_STEP.into()),
            held: VecDeque::new(),
            held_bytes: 0,
            dropped: 0,
            redactor: Redactor::default(),
            progress: BuildProgress { step: BASE_STEP.into(), steps, ..BuildProgress::default() },
        }
    }

    /// One that the catalog has, to be ended.
    pub(super) fn stored(entries: Vec<BuildLogEntry>, step: Option<String>) -> Self {
        let mut journal = Self { stored: (entries.len(), String::new()), entries, ..Self::new(0) };
        journal.progress.step = step.unwrap_or(journal.progress.step);
        journal
    }

    pub(super) fn entries(&self) -> &[BuildLogEntry] {
        &self.entries
    }

    pub(super) fn write(&mut self, level: LogLevel, message: String) {
        let entry = self.entry(level, message);
        if self.is_within(1) {
            self.add(entry);
            if !self.is_within(1) {
                self.note("This log is long. From here on, it shows only the end of each step".into());
            }
            return;
        }
        self.held_bytes += entry.message.len();
        self.held.push_back(entry);
        while (self.held.len() > TAIL.lines || self.held_bytes > TAIL.bytes)
            && let Some(oldest) = self.held.pop_front()
        {
            self.held_bytes -= oldest.message.len();
            self.dropped += 1;
        }
    }

    pub(super) fn enter(&mut self, step: String) {
        if self.is_within(2) {
            self.release();
        }
        self.progress.step = step;
    }

    /// Ends the log of a build that has succeeded.
    pub(super) fn close(&mut self) {
        self.release();
    }

    /// Ends the log with a failure of the current step.
    pub(super) fn fail(&mut self, cause: &str) -> BuildFailure {
        self.release();
        let step = Some(self.progress.step.clone());
        let lines = self.entries.iter().rev().take_while(|entry| entry.step == step).take(REASON_LINES).count();
        let log_entries = self.entries[self.entries.len() - lines..].to_vec();
        let last = self.entry(LogLevel::Error, format!("the build failed at step {}: {cause}", self.progress.step));
        let message = last.message.clone();
        self.add(last);
        BuildFailure { message, step, log_entries }
    }

    pub(super) fn has_news(&self) -> bool {
        self.stored.0 < self.entries.len() || self.stored.1 != self.progress.step
    }

    pub(super) fn unstored(&self) -> LogBatch {
        let first = self.stored.0;
        LogBatch { first, entries: self.entries[first..].to_vec(), step: self.progress.step.clone() }
    }

    pub(super) fn note_stored(&mut self, batch: LogBatch) {
        self.stored = (batch.first + batch.entries.len(), batch.step);
    }

    fn is_within(&self, times: usize) -> bool {
        self.entries.len() < times * LIVE.lines && self.bytes < times * LIVE.bytes
    }

    fn release(&mut self) {
        if let (dropped @ 1.., Some(next)) = (std::mem::take(&mut self.dropped), self.held.front()) {
            let message = format!("{dropped} lines were dropped here");
            self.add(BuildLogEntry {
                level: LogLevel::Warn,
                message,
                step: next.step.clone(),
                timestamp: next.timestamp,
            });
        }
        self.held_bytes = 0;
        std::mem::take(&mut self.held).into_iter().for_each(|entry| self.add(entry));
    }

    fn note(&mut self, message: String) {
        self.add(self.entry(LogLevel::Warn, message));
    }

    fn entry(&self, level: LogLevel, message: String) -> BuildLogEntry {
        let mut message = self.redactor.clean(message);
        message.truncate(message.floor_char_boundary(MAX_LINE_BYTES));
        BuildLogEntry { timestamp: catalog::now(), level, message, step: Some(self.progress.step.clone()) }
    }

    fn add(&mut self, entry: BuildLogEntry) {
        self.bytes += entry.message.len();
        self.entries.push(entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_its_start_and_its_end_and_accounts_for_every_line() {
        for (steps, lines, width) in [(1, 30_000, 1), (200, 600, 1), (40, 50, 10_000)] {
            let (mut journal, mut seen) = (Journal::new(steps), Vec::new());
            for step in 1..=steps {
                journal.enter(step.to_string());
                (0..lines).for_each(|n| journal.write(LogLevel::Info, format!("{n:0width$}")));
                seen.extend_from_slice(&journal.entries()[seen.len()..]);
            }
            let failure = journal.fail("it broke");
            let entries = journal.entries();
            assert_eq!(entries[..seen.len()], seen);
            assert!(
                entries.len() <= 2 * (LIVE.lines + TAIL.lines + 2) && journal.bytes <= 2 * (LIVE.bytes + TAIL.bytes)
            );

            let dropped =
                |entry: &BuildLogEntry| entry.message.strip_suffix(" lines were dropped here")?.parse::<usize>().ok();
            let shown = entries.iter().filter(|entry| entry.level == LogLevel::Info).count();
            assert_eq!(shown + entries.iter().filter_map(dropped).sum::<usize>(), steps * lines);
            let number = |entry: &BuildLogEntry| entry.message.parse::<usize>().unwrap();
            assert_eq!((number(&entries[0]), number(failure.log_entries.last().unwrap())), (0, lines - 1));
            assert_eq!(failure.message, format!("the build failed at step {steps}: it broke"));
        }
    }
}
