//! The newest events of this life, for the host to collect.

use std::collections::VecDeque;

use hotbed_protocol::{LogEntry, LogLevel};
use jiff::Timestamp;
use parking_lot::Mutex;

const MAX_ENTRIES: usize = 1000;
/// With this, a full log fits a line of the control channel even if every character needs an escape.
const MAX_FIELD_LEN: usize = 200;

#[derive(Default)]
pub(crate) struct Log(Mutex<VecDeque<LogEntry>>);

impl Log {
    pub(crate) fn info<const N: usize>(&self, message: &str, fields: [(&str, String); N]) {
        self.add(LogLevel::Info, message, &fields);
    }

    pub(crate) fn warn<const N: usize>(&self, message: &str, fields: [(&str, String); N]) {
        self.add(LogLevel::Warn, message, &fields);
    }

    fn add(&self, level: LogLevel, message: &str, fields: &[(&str, String)]) {
        let fields = fields
            .iter()
            .map(|(name, value)| ((*name).to_owned(), value[..value.floor_char_boundary(MAX_FIELD_LEN)].to_owned()))
            .collect();
        let mut entries = self.0.lock();
        if entries.len() == MAX_ENTRIES {
            entries.pop_front();
        }
        entries.push_back(LogEntry { timestamp: Timestamp::now(), level, message: message.to_owned(), fields });
    }

    pub(crate) fn entries(&self) -> Vec<LogEntry> {
        self.0.lock().iter().cloned().collect()
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use hotbed_protocol::guest::{MAX_LINE, Reply};

    use super::*;

    #[test]
    fn a_flooded_log_keeps_its_newest_entries_and_fits_one_reply() {
        let log = Log::default();
        for pid in 0..3 * MAX_ENTRIES {
            log.info(
                "event",
                [("pid", pid.to_string()), ("program", "\u{1}".repeat(5000)), ("user", "\u{1}é".repeat(5000))],
            );
        }
        let entries = log.entries();
        assert_eq!(entries.len(), MAX_ENTRIES);
        assert_eq!(entries[0].fields["pid"], (2 * MAX_ENTRIES).to_string());
        assert!(serde_json::to_vec(&Reply::Logs(entries)).unwrap().len() < MAX_LINE);
    }
}
