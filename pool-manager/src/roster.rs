//! Every node that the catalog knows: how it stands, what it last counted, and for how long it has been silent.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use hotbed_protocol::{
    NodeId,
    api::{self, NodeStatus},
    node::{Durability, MemoryUse, REPORT_INTERVAL, Report, State},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    catalog::{NodeRecord, Standing},
    placement::SILENCE,
};

/// How long a new holder of the lease keeps calls waiting for the nodes' first reports.
const FIRST_ROUND: Duration = REPORT_INTERVAL.saturating_mul(3);
/// While no node at all is heard for this long, the fault may be the pool manager's own.
const DEAF: Duration = REPORT_INTERVAL.saturating_mul(5);
/// How long the nodes then get to come back, at most.
const SECOND_CHANCE: Duration = Duration::from_secs(30);

pub(crate) struct Roster {
    opened_at: Instant,
    book: Mutex<Book>,
    unheard: watch::Sender<HashSet<NodeId>>,
}

struct Book {
    entries: BTreeMap<NodeId, Entry>,
    /// When any node last reported, and since when reports have come with no gap.
    heard_at: Instant,
    hearing_since: Instant,
}

struct Entry {
    record: NodeRecord,
    standing: Standing,
    heard_at: Instant,
    counts: Option<Counts>,
    /// Why it cannot be cleared.
    problem: Option<String>,
    /// Why its repository is not the cluster's.
    mismatch: Option<String>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Counts {
    max_sandboxes: u32,
    running: u32,
    paused: u32,
    warm: u32,
    instances: u32,
    uncommitted: u32,
    memory: Option<MemoryUse>,
}

impl Roster {
    pub(crate) fn new(nodes: Vec<(NodeRecord, Standing)>) -> Self {
        let now = Instant::now();
        let entry = |(record, standing): (NodeRecord, _)| {
            (record.id.clone(), Entry { record, standing, heard_at: now, counts: None, problem: None, mismatch: None })
        };
        let entries = BTreeMap::from_iter(nodes.into_iter().map(entry));
        let expected =
            entries.iter().filter(|(_, entry)| entry.standing != Standing::Removed).map(|(id, _)| id.clone());
        let unheard = watch::Sender::new(expected.collect());
        Self { opened_at: now, book: Mutex::new(Book { entries, heard_at: now, hearing_since: now }), unheard }
    }

    /// Returns once every node has reported, or has had the time to.
    pub(crate) async fn first_round(&self) {
        if let Some(left) = FIRST_ROUND.checked_sub(self.opened_at.elapsed()) {
            let _ = tokio::time::timeout(left, self.unheard.subscribe().wait_for(HashSet::is_empty)).await;
        }
    }

    pub(crate) fn is_first_round_over(&self) -> bool {
        self.opened_at.elapsed() >= FIRST_ROUND
    }

    /// Whether a node may only seem silent, since this pool manager has just started.
    pub(crate) fn is_expected(&self, node: &NodeId) -> bool {
        self.opened_at.elapsed() < SILENCE && self.unheard.borrow().contains(node)
    }

    /// Whether the catalog has this very record.
    pub(crate) fn has(&self, record: &NodeRecord) -> bool {
        self.book.lock().entries.get(&record.id).is_some_and(|entry| entry.record == *record)
    }

    /// Counts a report as a sign of life, however long the catalog then takes over it.
    pub(crate) fn note_heartbeat(&self, node: &NodeId, now: Instant) {
        let mut book = self.book.lock();
        if now.saturating_duration_since(std::mem::replace(&mut book.heard_at, now)) > DEAF {
            book.hearing_since = now;
        }
        if let Some(entry) = book.entries.get_mut(node) {
            entry.heard_at = now;
        }
    }

    /// For how long a node has been silent, if that is too long for a restart of its runner.
    pub(crate) fn silence_of(&self, node: &NodeId) -> Option<Duration> {
        Some(self.book.lock().entries.get(node)?.heard_at.elapsed()).filter(|&silence| silence >= SILENCE)
    }

    pub(crate) fn silent(&self) -> Vec<NodeId> {
        self.with(|entry| {
            entry.standing != Standing::Removed && (entry.counts.is_none() || entry.heard_at.elapsed() >= SILENCE)
        })
    }

    /// Whether the cluster has this node and no other.
    pub(crate) fn is_only(&self, node: &NodeId) -> bool {
        self.with(|entry| entry.standing != Standing::Removed) == std::slice::from_ref(node)
    }

    /// Whether a node that has no problem is reporting, or may be about to.
    pub(crate) fn has_live_node(&self) -> bool {
        let is_live = |entry: &Entry| entry.mismatch.is_none() && entry.heard_at.elapsed() < SILENCE;
        self.book.lock().entries.values().any(|entry| entry.standing == Standing::Open && is_live(entry))
    }

    /// Why some node's repository is not the cluster's.
    pub(crate) fn mismatch(&self) -> Option<String> {
        let book = self.book.lock();
        let mut reporting = book.entries.iter().filter(|(_, entry)| entry.heard_at.elapsed() < SILENCE);
        reporting.find_map(|(id, entry)| Some(format!("node {id}: {}", entry.mismatch.as_ref()?)))
    }

    pub(crate) fn hear(&self, record: NodeRecord, report: &Report, now: Instant) {
        let is_running = |state: &State| matches!(state, State::Running { .. });
        let running = report.sandboxes.iter().filter(|held| is_running(&held.status.state)).count() as u32;
        let own = report.snapshots.iter().filter(|held| held.builtin.is_none());
        let counts = Some(Counts {
            max_sandboxes: report.max_sandboxes,
            running,
            paused: report.sandboxes.len() as u32 - running,
            warm: report.snapshots.iter().map(|held| held.warm).sum(),
            instances: report.services.iter().map(|held| held.instances.total()).sum(),
            uncommitted: own.filter(|held| held.durability < Durability::Committed).count() as u32,
            memory: report.memory,
        });
        let (mut book, mismatch) = (self.book.lock(), report.membership.problem.clone());
        let (standing, problem) =
            book.entries.remove(&report.node).map(|it| (it.standing, it.problem)).unwrap_or_default();
        book.entries.insert(report.node.clone(), Entry { record, standing, heard_at: now, counts, problem, mismatch });
        self.unheard.send_if_modified(|unheard| unheard.remove(&report.node));
    }

    #[cfg(test)]
    pub(crate) fn silence(&self, node: &NodeId) {
        self.book.lock().entries.get_mut(node).into_iter().for_each(|entry| entry.heard_at -= SILENCE);
    }

    pub(crate) fn standing(&self, node: &NodeId) -> Option<Standing> {
        Some(self.book.lock().entries.get(node)?.standing)
    }

    pub(crate) fn set_standing(&self, node: &NodeId, standing: Standing) {
        if let Some(entry) = self.book.lock().entries.get_mut(node) {
            (entry.standing, entry.problem) = (standing, None);
        }
    }

    pub(crate) fn set_problem(&self, node: &NodeId, problem: Option<String>) {
        if let Some(entry) = self.book.lock().entries.get_mut(node) {
            entry.problem = problem;
        }
    }

    pub(crate) fn platform(&self, node: &NodeId) -> Option<String> {
        self.book.lock().entries.get(node)?.record.platform.clone()
    }

    /// The nodes that get nothing new.
    pub(crate) fn closed(&self) -> Vec<NodeId> {
        self.with(|entry| entry.standing != Standing::Open)
    }

    pub(crate) fn removed(&self) -> Vec<NodeId> {
        self.with(|entry| entry.standing == Standing::Removed)
    }

    fn with(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<NodeId> {
        self.book.lock().entries.values().filter(|it| is_wanted(it)).map(|it| it.record.id.clone()).collect()
    }

    /// All but those that were removed. Without `lost_after`, none is ever lost.
    pub(crate) fn show(&self, lost_after: Option<Duration>, now: Instant) -> Vec<api::Node> {
        let (book, since) = (self.book.lock(), |then| now.saturating_duration_since(then));
        let is_sure =
            |limit: &Duration| since(book.heard_at) <= DEAF && since(book.hearing_since) >= SECOND_CHANCE.min(*limit);
        let lost_after = lost_after.filter(is_sure);
        let show = |Entry { record, standing, heard_at, counts, problem, mismatch }: &Entry| {
            let Counts { max_sandboxes, running, paused, warm, instances, uncommitted, memory } =
                counts.unwrap_or_default();
            let status = match standing {
                Standing::Removed => return None,
                _ if lost_after.is_some_and(|limit| since(*heard_at) >= limit) => NodeStatus::Lost,
                _ if counts.is_none() || since(*heard_at) >= SILENCE => NodeStatus::Silent,
                Standing::Open if mismatch.is_none() => NodeStatus::Ready,
                Standing::Open | Standing::Cordoned => NodeStatus::Cordoned,
                Standing::Draining if running + paused + instances + uncommitted == 0 => NodeStatus::Drained,
                Standing::Draining => NodeStatus::Draining,
            };
            let NodeRecord { id, address, vmm, emulated, platform, labels } = record.clone();
            Some(api::Node {
                node_id: id,
                address,
                status,
                vmm,
                emulated,
                platform,
                labels,
                max_sandboxes,
                running,
                paused,
                warm,
                instances,
                uncommitted,
                memory,
                silent_seconds: since(*heard_at).as_secs(),
                problem: problem
                    .clone()
                    .filter(|_| matches!(status, NodeStatus::Draining | NodeStatus::Lost))
                    .or_else(|| mismatch.clone()),
            })
        };
        book.entries.values().filter_map(show).collect()
    }
}
