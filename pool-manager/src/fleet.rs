//! What the runners last said about themselves. It is rebuilt from their reports after a restart.

mod index;

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    time::Instant,
};

use hotbed_protocol::{
    Error, ErrorKind, NodeId, SnapshotId,
    api::BASE_TEMPLATE,
    node::{REPORT_INTERVAL, Report, State},
};
use parking_lot::Mutex;

use self::index::Index;
use crate::placement::{self, Needs, Node, Offer, SILENCE, Sharers, Wanted};

/// Up to this many nodes, each report is answered from a full look at the catalog and at the other nodes.
pub(crate) const FEW_NODES: usize = 50;

#[derive(Default)]
pub(crate) struct Fleet {
    index: Mutex<Index>,
    /// The nodes that get nothing new, whether they have reported or not. It is locked first.
    closed: Mutex<HashSet<NodeId>>,
    /// Who shares each pool, and since when that is remembered. It is locked last.
    sharers: Mutex<(Option<Instant>, HashMap<String, Sharers>)>,
}

/// Where to try a create.
pub(crate) struct Choice {
    pub(crate) node: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) snapshot: SnapshotId,
}

impl Index {
    fn meeting<'a>(&'a self, needs: Needs<'a>) -> impl Iterator<Item = &'a Node> {
        self.nodes.values().filter(move |node| needs.are_met_by(node))
    }

    fn offers<'a>(&'a self, wanted: Wanted<'a>) -> impl Iterator<Item = Offer<'a>> {
        placement::offers(self.nodes.values(), wanted, Instant::now())
    }
}

impl Fleet {
    pub(crate) fn hear(&self, report: &Report) {
        let running = report.sandboxes.iter().filter(|held| matches!(held.status.state, State::Running { .. }));
        let (running, closed) = (u32::try_from(running.count()).unwrap_or(u32::MAX), self.closed.lock());
        let builtins = report.snapshots.iter().filter_map(|held| Some((held.builtin.clone()?, held.id.clone())));
        let node = Node {
            id: report.node.clone(),
            address: report.address,
            platform: report.platform.clone(),
            labels: report.labels.clone(),
            is_open: !closed.contains(&report.node) && report.membership.problem.is_none(),
            max_sandboxes: report.max_sandboxes,
            headroom: report.max_sandboxes.saturating_sub(running),
            snapshots: report.snapshots.iter().map(|held| (held.id.clone(), held.warm)).collect(),
            builtins: builtins.collect(),
            heard_at: Instant::now(),
        };
        self.index.lock().insert(node);
    }

    /// Keeps a node in service while the catalog is slow. One that was silent comes back only with its whole report.
    pub(crate) fn note_heartbeat(&self, id: &NodeId, now: Instant) {
        if let Some(node) = self.index.lock().nodes.get_mut(id).filter(|node| node.is_reporting(now)) {
            node.heard_at = now;
        }
    }

    pub(crate) fn set_open(&self, id: &NodeId, is_open: bool) {
        let mut closed = self.closed.lock();
        let _ = if is_open { closed.remove(id) } else { closed.insert(id.clone()) };
        self.index.lock().nodes.get_mut(id).into_iter().for_each(|node| node.is_open = is_open);
    }

    /// Has a node that refused come last, until it reports again.
    pub(crate) fn pass_over(&self, id: &NodeId) {
        self.index.lock().nodes.get_mut(id).into_iter().for_each(|node| node.headroom = 0);
    }

    /// The catalog's address is not used instead, since a runner that restarted may have left that port to another
    /// program, which must not be sent the cluster token.
    pub(crate) fn address(&self, node: &NodeId) -> Result<SocketAddr, Error> {
        let unheard = || Error::new(ErrorKind::Unavailable, format!("node {node} has not reported yet"));
        self.index.lock().nodes.get(node).map(|node| node.address).ok_or_else(unheard)
    }

    #[cfg(test)]
    pub(crate) fn silence(&self, id: &NodeId) {
        self.index.lock().nodes.get_mut(id).into_iter().for_each(|node| node.heard_at -= SILENCE);
    }

    pub(crate) fn is_reporting(&self, id: &NodeId) -> bool {
        self.index.lock().nodes.get(id).is_some_and(|node| node.is_reporting(Instant::now()))
    }

    /// Whether no other node takes sandboxes.
    pub(crate) fn is_alone(&self, id: &NodeId) -> bool {
        let now = Instant::now();
        !self.index.lock().nodes.values().any(|node| node.id != *id && node.is_open && node.is_reporting(now))
    }

    pub(crate) fn takes_more(&self, id: &NodeId) -> bool {
        self.index.lock().nodes.get(id).is_some_and(|node| node.is_open && node.is_reporting(Instant::now()))
    }

    pub(crate) fn has_room_besides(&self, id: &NodeId, needs: Needs<'_>) -> bool {
        let now = Instant::now();
        self.index.lock().meeting(needs).any(|node| node.id != *id && node.headroom > 0 && node.is_reporting(now))
    }

    /// Leaves out a platform that no node has, so that a runner says what it lacks.
    pub(crate) fn attainable<'a>(&self, needs: Needs<'a>) -> Needs<'a> {
        let (index, now) = (self.index.lock(), Instant::now());
        let is_had = |needed: &&str| {
            index.nodes.values().any(|it| it.platform.as_deref() == Some(needed) && it.is_reporting(now))
        };
        Needs { platform: needs.platform.filter(is_had), ..needs }
    }

    /// Picks a node, and counts the sandbox against it so that a burst between two reports spreads out.
    pub(crate) fn place(&self, wanted: Wanted<'_>, needs: Needs<'_>, refused: &[NodeId]) -> Option<Choice> {
        let (from, mut index, now) = (NodeId::random(), self.index.lock(), Instant::now());
        let sample = index.sample(wanted, &from).filter(|node| needs.are_met_by(node));
        let near = placement::choose(sample, wanted, refused, now).filter(|offer| offer.node.headroom > 0);
        let Offer { node, snapshot, .. } =
            near.or_else(|| placement::choose(index.meeting(needs), wanted, refused, now))?;
        let choice = Choice { node: node.id.clone(), address: node.address, snapshot: snapshot.clone() };
        index.charge(&choice.node, &choice.snapshot);
        Some(choice)
    }

    pub(crate) fn reporting(&self) -> Vec<NodeId> {
        let now = Instant::now();
        self.index.lock().nodes.values().filter(|node| node.is_reporting(now)).map(|node| node.id.clone()).collect()
    }

    /// The nodes that may build. One that has made its `base` has the kernel that builders boot.
    pub(crate) fn builders(&self, needs: Needs<'_>) -> Vec<NodeId> {
        self.able(Wanted::Builtin(BASE_TEMPLATE), needs).into_iter().map(|(node, _)| node).collect()
    }

    /// The nodes that have a snapshot at hand.
    pub(crate) fn holders(&self, wanted: Wanted<'_>) -> Vec<NodeId> {
        self.index
            .lock()
            .offers(wanted)
            .filter(|offer| offer.warm.is_some())
            .map(|offer| offer.node.id.clone())
            .collect()
    }

    /// The nodes that may be given a snapshot, and have it or can fetch it.
    pub(crate) fn able(&self, wanted: Wanted<'_>, needs: Needs<'_>) -> Vec<(NodeId, SocketAddr)> {
        let index = self.index.lock();
        placement::offers(index.meeting(needs), wanted, Instant::now())
            .map(|it| (it.node.id.clone(), it.node.address))
            .collect()
    }

    /// Whether any node could, even a cordoned one.
    pub(crate) fn can_start(&self, wanted: Wanted<'_>) -> bool {
        let (index, from) = (self.index.lock(), NodeId::random());
        placement::offers(index.sample(wanted, &from), wanted, Instant::now())
            .chain(index.offers(wanted))
            .next()
            .is_some()
    }

    pub(crate) fn warm(&self, wanted: Wanted<'_>) -> u32 {
        self.index.lock().offers(wanted).filter_map(|offer| offer.warm).sum()
    }

    pub(crate) fn pool_target(&self, wanted: Wanted<'_>, needs: Needs<'_>, size: u32, node: &NodeId) -> u32 {
        if size == 0 {
            return 0;
        }
        let (index, mut known, now) = (self.index.lock(), self.sharers.lock(), Instant::now());
        if index.nodes.len() <= FEW_NODES || known.0.is_none_or(|since| now - since >= REPORT_INTERVAL) {
            *known = (Some(now), HashMap::new());
        }
        let find = || Sharers::of(index.meeting(needs), wanted, now);
        known.1.entry(wanted.key().into()).or_insert_with(find).share(size, node)
    }

    /// Why no node has a template to start.
    pub(crate) fn why_not(&self) -> String {
        match self.index.lock().nodes.values().map(|node| node.heard_at.elapsed()).min() {
            None => "no runner has reported yet".into(),
            Some(silence) if silence >= SILENCE => format!("no runner has reported for {} s", silence.as_secs()),
            Some(_) => "no runner has finished preparing it".into(),
        }
    }
}
