//! Where a sandbox goes, and where warm VMs are kept. These are plain functions of a view of the nodes.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use hotbed_protocol::{NodeId, SnapshotId, node::Labels};

/// A node that has not reported for this long gets no new sandbox.
pub(crate) const SILENCE: Duration = Duration::from_secs(15);

/// A runner as of its last report, less what was placed on it since.
#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub(crate) id: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) platform: Option<String>,
    pub(crate) labels: Labels,
    /// False while it is cordoned or draining.
    pub(crate) is_open: bool,
    pub(crate) max_sandboxes: u32,
    /// How many more sandboxes it admits.
    pub(crate) headroom: u32,
    /// Those that it has at hand, each with its count of warm VMs.
    pub(crate) snapshots: HashMap<SnapshotId, u32>,
    /// Its own builds of the built-in templates, by name.
    pub(crate) builtins: HashMap<String, SnapshotId>,
    pub(crate) heard_at: Instant,
}

/// What a sandbox is to start from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Wanted<'a> {
    /// The node's own build of this built-in template.
    Builtin(&'a str),
    /// A snapshot that only a node which reports it can start.
    Held(&'a SnapshotId),
    /// One that its maker has before any report names it, and that any node can fetch once it is committed.
    Stored { id: &'a SnapshotId, maker: &'a NodeId, committed: bool },
}

impl<'a> Wanted<'a> {
    /// A built-in template's name, or a snapshot's id.
    pub(crate) fn key(self) -> &'a str {
        match self {
            Self::Builtin(name) => name,
            Self::Held(id) | Self::Stored { id, .. } => id.as_str(),
        }
    }
}

/// What a node must be like.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Needs<'a> {
    /// That of the node where the memory was captured, if there is any.
    pub(crate) platform: Option<&'a str>,
    pub(crate) labels: &'a Labels,
}

impl Needs<'_> {
    pub(crate) const NONE: Needs<'static> = Needs { platform: None, labels: &Labels::new() };

    /// Whether a node may be given such a thing. One that does not tell its platform is asked.
    pub(crate) fn are_met_by(&self, node: &Node) -> bool {
        node.is_open
            && self.platform.zip(node.platform.as_deref()).is_none_or(|(needed, has)| needed == has)
            && self.labels.iter().all(|(name, value)| node.labels.get(name) == Some(value))
    }

    /// Why none of the nodes that could start a template may.
    pub(crate) fn why_not(&self, template: &str) -> String {
        let labels = Vec::from_iter(self.labels.iter().map(|(name, value)| format!("{name}={value}"))).join(", ");
        let or = if labels.is_empty() { labels } else { format!(", or lacks one of the labels {labels}") };
        format!("template {template:?} cannot start: each node that could run it is cordoned{or}")
    }
}

/// A node that can start what is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Offer<'a> {
    pub(crate) node: &'a Node,
    pub(crate) snapshot: &'a SnapshotId,
    /// How many warm VMs it has, if it has the snapshot at hand.
    pub(crate) warm: Option<u32>,
    is_maker: bool,
}

impl Node {
    pub(crate) fn is_reporting(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.heard_at) < SILENCE
    }
}

pub(crate) fn offers<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    wanted: Wanted<'a>,
    now: Instant,
) -> impl Iterator<Item = Offer<'a>> {
    nodes.into_iter().filter(move |node| node.is_reporting(now)).filter_map(move |node| {
        let (snapshot, is_maker, can_fetch) = match wanted {
            Wanted::Builtin(name) => (node.builtins.get(name)?, false, false),
            Wanted::Held(id) => (id, false, false),
            Wanted::Stored { id, maker, committed } => (id, maker == &node.id, committed),
        };
        let warm = node.snapshots.get(snapshot).copied();
        (warm.is_some() || is_maker || can_fetch).then_some(Offer { node, snapshot, warm, is_maker })
    })
}

/// Prefers a warm VM, then a node that has the snapshot at hand, then its maker, then headroom. A node that looks full
/// comes last but is still asked, since the view lags and the runner alone admits.
pub(crate) fn choose<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    wanted: Wanted<'a>,
    refused: &[NodeId],
    now: Instant,
) -> Option<Offer<'a>> {
    offers(nodes, wanted, now).filter(|offer| !refused.contains(&offer.node.id)).max_by_key(|offer| {
        let headroom = offer.node.headroom;
        (headroom > 0, offer.warm.map(|warm| warm > 0), offer.warm.is_none() && offer.is_maker, headroom)
    })
}

/// The nodes that share a pool, in order, each with the most sandboxes that it runs.
pub(crate) struct Sharers(Vec<(NodeId, u32)>);

impl Sharers {
    /// Those that have the snapshot at hand. If none has, one is to fetch it.
    pub(crate) fn of<'a>(nodes: impl IntoIterator<Item = &'a Node>, wanted: Wanted<'a>, now: Instant) -> Self {
        let (mut sharers, others): (Vec<_>, Vec<_>) =
            offers(nodes, wanted, now).partition(|offer| offer.warm.is_some());
        if sharers.is_empty() {
            sharers.extend(others.into_iter().max_by_key(|offer| (offer.is_maker, &offer.node.id)));
        }
        let mut sharers = Vec::from_iter(sharers.iter().map(|offer| (offer.node.id.clone(), offer.node.max_sandboxes)));
        sharers.sort_unstable();
        Self(sharers)
    }

    /// One node's even share of a pool of `size`, but no more than it could hand out.
    pub(crate) fn share(&self, size: u32, node: &NodeId) -> u32 {
        let Ok(rank) = self.0.binary_search_by(|(id, _)| id.cmp(node)) else { return 0 };
        let count = self.0.len() as u32;
        (size / count + u32::from((rank as u32) < size % count)).min(self.0[rank].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: Wanted<'static> = Wanted::Builtin("base");

    fn node(name: &str, headroom: u32, warm: u32) -> Node {
        let id: SnapshotId = format!("baseof{name}").parse().unwrap();
        Node {
            id: name.parse().unwrap(),
            address: "127.0.0.1:1".parse().unwrap(),
            platform: None,
            labels: Labels::new(),
            is_open: true,
            max_sandboxes: 10,
            headroom,
            snapshots: [(id.clone(), warm)].into(),
            builtins: [("base".into(), id)].into(),
            heard_at: Instant::now(),
        }
    }

    fn order(nodes: &[Node], wanted: Wanted<'_>, now: Instant) -> Vec<String> {
        let mut refused = Vec::new();
        while let Some(Offer { node, .. }) = choose(nodes, wanted, &refused, now) {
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
    fn a_node_must_be_open_and_have_the_platform_and_every_label() {
        let labels = |pairs: &[(&str, &str)]| pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let fit =
            Node { platform: Some("p".into()), labels: labels(&[("gpu", "a"), ("zone", "1")]), ..node("n", 1, 0) };
        let needs = Needs { platform: Some("p"), labels: &labels(&[("gpu", "a")]) };
        assert!(needs.are_met_by(&fit) && Needs::NONE.are_met_by(&fit));
        for unfit in [
            Node { is_open: false, ..fit.clone() },
            Node { platform: Some("q".into()), ..fit.clone() },
            Node { labels: labels(&[("gpu", "b")]), ..fit.clone() },
            Node { labels: Labels::new(), ..fit.clone() },
        ] {
            assert!(!needs.are_met_by(&unfit), "{unfit:?}");
        }
    }

    #[test]
    fn a_pinned_build_goes_only_where_its_snapshot_is() {
        let nodes = [node("a", 9, 9), node("b", 1, 0)];
        assert_eq!(order(&nodes, Wanted::Held(&"baseofb".parse().unwrap()), Instant::now()), ["b"]);
    }

    #[test]
    fn a_committed_snapshot_goes_where_it_is_then_to_its_maker_then_anywhere() {
        let nodes = [node("other", 9, 9), node("maker", 2, 0), node("holder", 1, 0)];
        let (held, evicted, now) = ("baseofholder".parse().unwrap(), SnapshotId::random(), Instant::now());
        let stored = |id, committed| Wanted::Stored { id, maker: &nodes[1].id, committed };
        assert_eq!(order(&nodes, stored(&held, true), now), ["holder", "maker", "other"]);
        assert_eq!(order(&nodes, stored(&held, false), now), ["holder", "maker"]);
        let shares = |id| nodes.each_ref().map(|node| Sharers::of(&nodes, stored(id, true), now).share(3, &node.id));
        assert_eq!((shares(&held), shares(&evicted)), ([0, 0, 3], [0, 3, 0]));
    }

    #[test]
    fn a_silent_node_gets_no_sandbox_and_no_share_of_a_pool() {
        let later = Instant::now() + 2 * SILENCE;
        let nodes = [node("silent", 9, 9), Node { heard_at: later, ..node("talking", 1, 0) }];
        assert_eq!(order(&nodes, BASE, later), ["talking"]);
        assert_eq!(nodes.each_ref().map(|node| Sharers::of(&nodes, BASE, later).share(6, &node.id)), [0, 6]);
    }

    #[test]
    fn shares_add_up_to_the_pool_until_the_nodes_could_not_hand_them_out() {
        let nodes = [node("c", 1, 0), node("a", 1, 0), node("b", 1, 0)];
        for size in 0..40 {
            let shares = nodes.each_ref().map(|node| Sharers::of(&nodes, BASE, node.heard_at).share(size, &node.id));
            assert_eq!(shares.iter().sum::<u32>(), size.min(30));
            assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1, "{shares:?}");
        }
    }
}
