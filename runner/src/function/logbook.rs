//! What has happened to the node's functions since the pool manager was last told.

use std::collections::HashMap;

use hotbed_protocol::{
    SandboxId, SnapshotId,
    function::{Activity, OutputLine, Tally},
};
use jiff::Timestamp;
use parking_lot::Mutex;

/// The most of one version's log that waits. The runner tells every second.
const MAX_LINES: usize = 1000;
const MAX_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Logbook(Mutex<HashMap<SnapshotId, Page>>);

#[derive(Default)]
struct Page {
    lines: Vec<OutputLine>,
    bytes: usize,
    dropped: u64,
    tally: Tally,
}

impl Page {
    fn add(&mut self, line: OutputLine) {
        // A flood of output must not hide why its instance ended.
        let times = if line.system { 2 } else { 1 };
        if self.lines.len() < times * MAX_LINES && self.bytes < times * MAX_BYTES {
            self.bytes += line.message.len();
            self.lines.push(line);
        } else {
            self.dropped += 1;
        }
    }
}

impl Logbook {
    /// Keeps a line that an instance's program printed.
    pub(super) fn output(&self, snapshot: &SnapshotId, instance: &SandboxId, message: String) {
        self.write(snapshot, OutputLine { instance: Some(instance.clone()), system: false, ..remark(message) });
    }

    /// Keeps a line of the node's own.
    pub(super) fn remark(&self, snapshot: &SnapshotId, instance: Option<&SandboxId>, message: &str) {
        self.write(snapshot, OutputLine { instance: instance.cloned(), ..remark(crate::lines::tidy(message)) });
    }

    pub(super) fn count(&self, snapshot: &SnapshotId, count: impl FnOnce(&mut Tally)) {
        count(&mut self.0.lock().entry(snapshot.clone()).or_default().tally);
    }

    pub(crate) fn take(&self) -> Vec<Activity> {
        let told = |(snapshot, Page { mut lines, dropped, tally, .. })| {
            lines.extend((dropped > 0).then(|| remark(format!("{dropped} lines came too fast, and were dropped"))));
            Activity { snapshot, lines, tally }
        };
        let pages = std::mem::take(&mut *self.0.lock());
        pages.into_iter().map(told).collect()
    }

    /// Takes back what could not be told, in front of what has come since.
    pub(crate) fn put_back(&self, untold: Vec<Activity>) {
        let mut pages = self.0.lock();
        for Activity { snapshot, lines, tally } in untold {
            let page = pages.entry(snapshot).or_default();
            let newer = std::mem::take(&mut page.lines);
            page.bytes = 0;
            page.tally += &tally;
            lines.into_iter().chain(newer).for_each(|line| page.add(line));
        }
    }

    fn write(&self, snapshot: &SnapshotId, line: OutputLine) {
        self.0.lock().entry(snapshot.clone()).or_default().add(line);
    }
}

fn remark(message: String) -> OutputLine {
    OutputLine { timestamp: Timestamp::now(), instance: None, system: true, message }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_counted_and_what_was_not_told_keeps_its_place() {
        let (logbook, snapshot, instance) = (Logbook::default(), SnapshotId::random(), SandboxId::random());
        logbook.output(&snapshot, &instance, "first".into());
        logbook.count(&snapshot, |tally| tally.requests += 1);
        let untold = logbook.take();
        (0..5000).for_each(|n| logbook.output(&snapshot, &instance, n.to_string()));
        logbook.remark(&snapshot, Some(&instance), "it crashed");
        logbook.put_back(untold);
        let Activity { lines, tally, .. } = logbook.take().remove(0);
        let texts = Vec::from_iter(lines.iter().map(|line| &*line.message));
        assert_eq!((&texts[..2], tally.requests), (&["first", "0"][..], 1));
        assert_eq!(texts[MAX_LINES..], ["it crashed", "4001 lines came too fast, and were dropped"]);
    }
}
