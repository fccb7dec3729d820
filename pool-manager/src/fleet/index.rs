//! The reported nodes, with indexes that keep the cost of a placement the same however many there are.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
};

use hotbed_protocol::{NodeId, SnapshotId};

use crate::placement::{Node, Wanted};

/// How many nodes of each kind a placement compares: with a warm VM, with the snapshot at hand, and any.
const SAMPLE: usize = 16;

#[derive(Default)]
pub(super) struct Index {
    pub(super) nodes: BTreeMap<NodeId, Node>,
    /// By whether they have a warm VM of it, and then by a snapshot's id or a built-in template's name.
    holders: [HashMap<String, BTreeSet<NodeId>>; 2],
}

impl Index {
    pub(super) fn insert(&mut self, node: Node) {
        let is_warm =
            |(id, warm): (&SnapshotId, &u32)| node.snapshots.get(id).is_some_and(|now| (*now > 0) == (*warm > 0));
        let is_same = |old: &Node| {
            old.builtins == node.builtins
                && old.snapshots.len() == node.snapshots.len()
                && old.snapshots.iter().all(is_warm)
        };
        let old = self.nodes.remove(&node.id);
        if !old.as_ref().is_some_and(is_same) {
            old.iter().for_each(|old| old.snapshots.keys().for_each(|snapshot| self.mark(old, snapshot, false)));
            node.snapshots.keys().for_each(|snapshot| self.mark(&node, snapshot, true));
        }
        self.nodes.insert(node.id.clone(), node);
    }

    /// Counts a start against a node.
    pub(super) fn charge(&mut self, id: &NodeId, snapshot: &SnapshotId) {
        let Some(mut node) = self.nodes.remove(id) else { return };
        node.headroom = node.headroom.saturating_sub(1);
        if let Some(left) = node.snapshots.get(snapshot).and_then(|warm| warm.checked_sub(1)) {
            self.mark(&node, snapshot, false);
            node.snapshots.insert(snapshot.clone(), left);
            self.mark(&node, snapshot, true);
        }
        self.nodes.insert(id.clone(), node);
    }

    /// Some nodes of each kind, from a random one on. In a small cluster that is all of them.
    pub(super) fn sample<'a>(&'a self, wanted: Wanted<'a>, from: &'a NodeId) -> impl Iterator<Item = &'a Node> {
        let (key, maker) = (wanted.key(), if let Wanted::Stored { maker, .. } = wanted { Some(maker) } else { None });
        let (after, before) = ((Bound::Included(from), Bound::Unbounded), (Bound::Unbounded, Bound::Excluded(from)));
        let kinds = self.holders.iter().filter_map(move |kind| kind.get(key));
        let holders =
            kinds.flat_map(move |ids| ids.range::<NodeId, _>(after).chain(ids.range::<NodeId, _>(before)).take(SAMPLE));
        let any = self.nodes.range::<NodeId, _>(after).chain(self.nodes.range::<NodeId, _>(before)).take(SAMPLE);
        holders.chain(maker).filter_map(|id| self.nodes.get(id)).chain(any.map(|(_, node)| node))
    }

    fn mark(&mut self, node: &Node, snapshot: &SnapshotId, is_held: bool) {
        let kind = &mut self.holders[usize::from(node.snapshots.get(snapshot) > Some(&0))];
        let names = node.builtins.iter().filter(|(_, id)| *id == snapshot).map(|(name, _)| name.as_str());
        for key in names.chain([snapshot.as_str()]) {
            if is_held {
                kind.entry(key.into()).or_default().insert(node.id.clone());
            } else if kind.get_mut(key).is_some_and(|ids| ids.remove(&node.id) && ids.is_empty()) {
                kind.remove(key);
            }
        }
    }
}
