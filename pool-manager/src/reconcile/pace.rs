//! How often a node's rows are compared with its report. In a large cluster that would be most of the database's work.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use hotbed_protocol::{
    NodeId,
    node::{REPORT_INTERVAL, Report, State},
    random_bytes,
};

use crate::fleet::FEW_NODES;

/// For each node, what its pauses were like at the last comparison, and when the next is due.
#[derive(Default)]
pub(crate) struct Pace(HashMap<NodeId, (u64, Instant)>);

impl Pace {
    /// What a runner does by itself is an ending, or shows in its pauses and stalls, and is followed at once. What is left for
    /// later is what only a failure brings about, such as a stray.
    pub(super) fn is_due(&self, report: &Report, now: Instant) -> bool {
        let is_same = |&(last, due): &(u64, Instant)| now < due && last == pauses(report);
        self.0.len() <= FEW_NODES || !report.ended.is_empty() || !self.0.get(&report.node).is_some_and(is_same)
    }

    /// The wait grows with the cluster, so that the comparisons in a second do not.
    pub(super) fn note(&mut self, report: &Report, now: Instant) {
        let wait: Duration = REPORT_INTERVAL * (self.0.len() / FEW_NODES) as u32;
        let wait = wait.mul_f32(0.5 + f32::from(random_bytes::<1>()[0]) / 256.0);
        self.0.insert(report.node.clone(), (pauses(report), now + wait));
    }
}

fn pauses(report: &Report) -> u64 {
    let paused = report
        .sandboxes
        .iter()
        .filter(|held| matches!(held.status.state, State::Paused(_)) || held.status.stalled.is_some());
    paused.fold(0, |sum, held| {
        let mut hasher = DefaultHasher::new();
        (&held.id, held.epoch, held.status.revision, held.stored_bytes).hash(&mut hasher);
        sum ^ hasher.finish()
    })
}
