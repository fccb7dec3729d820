//! What the runners last said about themselves. It is rebuilt from their reports after a restart.

use std::{collections::BTreeMap, net::SocketAddr, time::Instant};

use hotbed_protocol::{
    Error, ErrorKind, NodeId, SnapshotId,
    api::BASE_TEMPLATE,
    node::{Report, State},
};
use parking_lot::Mutex;

use crate::placement::{self, Node, Offer, SILENCE, Wanted};

#[derive(Default)]
pub(crate) struct Fleet(Mutex<BTreeMap<NodeId, Node>>);

/// Where to try a create.
pub(crate) struct Choice {
    pub(crate) node: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) snapshot: SnapshotId,
}

impl Fleet {
    pub(crate) fn hear(&self, report: &Report) {
        let running = report.sandboxes.iter().filter(|held| matches!(held.status.state, State::Running { .. }));
        let running = u32::try_from(running.count()).unwrap_or(u32::MAX);
        let node = Node {
            id: report.node.clone(),
            address: report.address,
            max_sandboxes: report.max_sandboxes,
            headroom: report.max_sandboxes.saturating_sub(running),
            snapshots: report.snapshots.iter().map(|held| (held.id.clone(), held.warm)).collect(),
            builtins: report
                .snapshots
                .iter()
                .filter_map(|held| Some((held.builtin.clone()?, held.id.clone())))
                .collect(),
            heard_at: Instant::now(),
        };
        self.0.lock().insert(node.id.clone(), node);
    }

    /// The catalog's address is not used instead, since a runner that restarted may have left that port to another
    /// program, which must not be sent the cluster token.
    pub(crate) fn address(&self, node: &NodeId) -> Result<SocketAddr, Error> {
        let unheard = || Error::new(ErrorKind::Unavailable, format!("node {node} has not reported yet"));
        self.0.lock().get(node).map(|node| node.address).ok_or_else(unheard)
    }

    /// Picks a node, and counts the sandbox against it so that a burst between two reports spreads out.
    pub(crate) fn place(&self, wanted: Wanted<'_>, refused: &[NodeId]) -> Option<Choice> {
        let mut nodes = self.0.lock();
        let Offer { node, snapshot, .. } = placement::choose(nodes.values(), wanted, refused, Instant::now())?;
        let choice = Choice { node: node.id.clone(), address: node.address, snapshot: snapshot.clone() };
        let node = nodes.get_mut(&choice.node)?;
        node.headroom = node.headroom.saturating_sub(1);
        if let Some(warm) = node.snapshots.get_mut(&choice.snapshot) {
            *warm = warm.saturating_sub(1);
        }
        Some(choice)
    }

    pub(crate) fn reporting(&self) -> Vec<NodeId> {
        self.0.lock().values().filter(|node| node.heard_at.elapsed() < SILENCE).map(|node| node.id.clone()).collect()
    }

    /// The nodes that can build. One that has made its `base` has the kernel that builders boot.
    pub(crate) fn builders(&self) -> Vec<NodeId> {
        self.holders(Wanted::Builtin(BASE_TEMPLATE))
    }

    /// The nodes that have a snapshot at hand.
    pub(crate) fn holders(&self, wanted: Wanted<'_>) -> Vec<NodeId> {
        let nodes = self.0.lock();
        let holders = placement::offers(nodes.values(), wanted, Instant::now()).filter(|offer| offer.warm.is_some());
        holders.map(|offer| offer.node.id.clone()).collect()
    }

    /// The nodes that have a snapshot or can fetch it.
    pub(crate) fn able(&self, wanted: Wanted<'_>) -> Vec<(NodeId, SocketAddr)> {
        placement::offers(self.0.lock().values(), wanted, Instant::now())
            .map(|it| (it.node.id.clone(), it.node.address))
            .collect()
    }

    pub(crate) fn can_start(&self, wanted: Wanted<'_>) -> bool {
        placement::offers(self.0.lock().values(), wanted, Instant::now()).next().is_some()
    }

    pub(crate) fn warm(&self, wanted: Wanted<'_>) -> u32 {
        placement::offers(self.0.lock().values(), wanted, Instant::now()).filter_map(|offer| offer.warm).sum()
    }

    pub(crate) fn pool_target(&self, wanted: Wanted<'_>, size: u32, node: &NodeId) -> u32 {
        placement::pool_target(self.0.lock().values(), wanted, size, node, Instant::now())
    }

    /// Why no node can start a template.
    pub(crate) fn why_not(&self, template: &str) -> String {
        let cause = match self.0.lock().values().map(|node| node.heard_at.elapsed()).min() {
            None => "no runner has reported yet".into(),
            Some(silence) if silence >= SILENCE => format!("no runner has reported for {} s", silence.as_secs()),
            Some(_) => "no runner has finished preparing it".into(),
        };
        format!("template {template:?} is not ready: {cause}")
    }
}
