//! Where a sandbox goes, and where warm VMs are kept. These are plain functions of a view of the nodes.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use hotbed_protocol::{NodeId, SnapshotId, node::HeldSnapshot};

/// A node that has not reported for this long gets no new sandbox.
pub(crate) const SILENCE: Duration = Duration::from_secs(15);

/// A runner as of its last report, less what was placed on it since.
#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub(crate) id: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) max_sandboxes: u32,
    /// How many more sandboxes it admits.
    pub(crate) headroom: u32,
    pub(crate) snapshots: Vec<HeldSnapshot>,
    pub(crate) heard_at: Instant,
}

/// What a sandbox is to start from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Wanted<'a> {
    /// The node's own build of this built-in template.
    Builtin(&'a str),
    Snapshot(&'a SnapshotId),
}

/// The nodes that report and can start what is wanted, each with its snapshot of it.
pub(crate) fn offers<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    wanted: Wanted<'_>,
    now: Instant,
) -> impl Iterator<Item = (&'a Node, &'a HeldSnapshot)> {
    let fits = move |held: &&HeldSnapshot| match wanted {
        Wanted::Builtin(name) => held.builtin.as_deref() == Some(name),
        Wanted::Snapshot(id) => &held.id == id,
    };
    let reporting = nodes.into_iter().filter(move |node| now.saturating_duration_since(node.heard_at) < SILENCE);
    reporting.filter_map(move |node| Some((node, node.snapshots.iter().find(fits)?)))
}

/// Prefers a warm VM, then headroom. A node that looks full comes last but is still asked, since the view lags and the
/// runner alone admits.
pub(crate) fn choose<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    wanted: Wanted<'_>,
    refused: &[NodeId],
    now: Instant,
) -> Option<(&'a Node, &'a HeldSnapshot)> {
    let untried = offers(nodes, wanted, now).filter(|(node, _)| !refused.contains(&node.id));
    untried.max_by_key(|(node, held)| (node.headroom > 0, held.warm > 0, node.headroom))
}

/// One node's even share of a pool of `size`, but no more than it could hand out.
pub(crate) fn pool_target<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    wanted: Wanted<'_>,
    size: u32,
    node: &NodeId,
    now: Instant,
) -> u32 {
    let (mut holders, mut rank, mut most) = (0, 0, 0);
    for (holder, _) in offers(nodes, wanted, now) {
        holders += 1;
        rank += u32::from(&holder.id < node);
        if &holder.id == node {
            most = holder.max_sandboxes;
        }
    }
    if most == 0 { 0 } else { (size / holders + u32::from(rank < size % holders)).min(most) }
}

#[cfg(test)]
mod tests {
    use hotbed_protocol::node::{Durability, Resources};

    use super::*;

    const BASE: Wanted<'static> = Wanted::Builtin("base");

    fn node(name: &str, headroom: u32, warm: u32) -> Node {
        let resources = Resources { vcpus: 1, memory_mib: 128, disk_mib: 1024 };
        let id = format!("baseof{name}").parse().unwrap();
        Node {
            id: name.parse().unwrap(),
            address: "127.0.0.1:1".parse().unwrap(),
            max_sandboxes: 10,
            headroom,
            snapshots: vec![HeldSnapshot {
                id,
                builtin: Some("base".into()),
                resources,
                warm,
                durability: Durability::Local,
                stored_bytes: 0,
            }],
            heard_at: Instant::now(),
        }
    }

    fn order(nodes: &[Node], wanted: Wanted<'_>, now: Instant) -> Vec<String> {
        let mut refused = Vec::new();
        while let Some((node, _)) = choose(nodes, wanted, &refused, now) {
            refused.push(node.id.clone());
        }
        refused.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_warm_vm_comes_before_headroom_and_a_full_node_comes_last() {
        let nodes = [node("full", 0, 5), node("roomy", 9, 0), node("warm", 1, 1), node("tight", 2, 0)];
        assert_eq!(order(&nodes, BASE, Instant::now()), ["warm", "roomy", "tight", "full"]);
    }

    #[test]
    fn a_pinned_build_goes_only_where_its_snapshot_is() {
        let nodes = [node("a", 9, 9), node("b", 1, 0)];
        assert_eq!(order(&nodes, Wanted::Snapshot(&"baseofb".parse().unwrap()), Instant::now()), ["b"]);
    }

    #[test]
    fn a_silent_node_gets_no_sandbox_and_no_share_of_a_pool() {
        let later = Instant::now() + 2 * SILENCE;
        let nodes = [node("silent", 9, 9), Node { heard_at: later, ..node("talking", 1, 0) }];
        assert_eq!(order(&nodes, BASE, later), ["talking"]);
        assert_eq!(nodes.each_ref().map(|node| pool_target(&nodes, BASE, 6, &node.id, later)), [0, 6]);
    }

    #[test]
    fn shares_add_up_to_the_pool_until_the_nodes_could_not_hand_them_out() {
        let nodes = [node("c", 1, 0), node("a", 1, 0), node("b", 1, 0)];
        for size in 0..40 {
            let shares = nodes.each_ref().map(|node| pool_target(&nodes, BASE, size, &node.id, node.heard_at));
            assert_eq!(shares.iter().sum::<u32>(), size.min(30));
            assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1, "{shares:?}");
        }
    }
}
