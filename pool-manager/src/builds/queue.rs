//! Which build runs next, and where.

use std::collections::{BTreeMap, HashMap};

use hotbed_protocol::NodeId;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Manager, placement::Needs};

/// A build that wants a node.
#[derive(Debug, Clone, Default)]
pub(super) struct Request {
    pub(super) tenant: String,
    /// Whether a create waits for it.
    pub(super) is_urgent: bool,
    /// The nodes that have what it needs in their caches, best first.
    pub(super) prefers: Vec<NodeId>,
    /// Whether no other node could get that.
    pub(super) insists: bool,
}

/// Each build has a ticket, and a later build has a higher one.
#[derive(Default)]
struct View {
    waiting: BTreeMap<u64, Request>,
    running: BTreeMap<u64, (Request, NodeId)>,
    /// The count of all turns when each tenant had its last one.
    turns: HashMap<String, u64>,
}

impl View {
    /// The tenant with the fewest running builds is next, and among those the one whose last turn is longest ago. Its
    /// urgent builds come before its others. A full node still takes an urgent build if it runs none, so that a create
    /// never waits for a template.
    fn next(&self, nodes: &[NodeId], per_node: u32) -> Option<(u64, NodeId)> {
        let (mut loads, mut shares) = (HashMap::<_, (u32, bool)>::new(), HashMap::<_, u32>::new());
        for (request, node) in self.running.values() {
            let (count, has_urgent) = loads.entry(node).or_default();
            (*count, *has_urgent) = (*count + 1, *has_urgent || request.is_urgent);
            *shares.entry(&request.tenant).or_default() += 1;
        }
        let best_node = |request: &Request| {
            let rank = |node| {
                let (count, has_urgent) = loads.get(node).copied().unwrap_or_default();
                let place = request.prefers.iter().position(|preferred| preferred == node);
                let fits =
                    (count < per_node || (request.is_urgent && !has_urgent)) && (place.is_some() || !request.insists);
                fits.then_some((count >= per_node, place.unwrap_or(usize::MAX), count, node))
            };
            nodes.iter().filter_map(rank).min().map(|(.., node)| node)
        };
        let ready = self.waiting.iter().filter_map(|(&ticket, request)| {
            let turn = (shares.get(&request.tenant), self.turns.get(&request.tenant));
            Some((turn, !request.is_urgent, ticket, best_node(request)?))
        });
        ready.min().map(|(.., ticket, node)| (ticket, node.clone()))
    }

    fn start_next(&mut self, nodes: &[NodeId], per_node: u32) -> Option<(u64, NodeId)> {
        let (ticket, node) = self.next(nodes, per_node)?;
        let request = self.waiting.remove(&ticket)?;
        self.turns.insert(request.tenant.clone(), self.turns.values().max().map_or(0, |last| last + 1));
        self.running.insert(ticket, (request, node.clone()));
        Some((ticket, node))
    }

    fn leave(&mut self, ticket: u64) {
        let Some(left) = self.waiting.remove(&ticket).or_else(|| Some(self.running.remove(&ticket)?.0)) else { return };
        let mut others = self.waiting.values().chain(self.running.values().map(|(request, _)| request));
        if others.all(|other| other.tenant != left.tenant) {
            self.turns.remove(&left.tenant);
        }
    }
}

#[derive(Default)]
pub(super) struct Queue(Mutex<State>);

#[derive(Default)]
struct State {
    view: View,
    last_ticket: u64,
    calls: HashMap<u64, oneshot::Sender<NodeId>>,
}

/// A place in the queue, and later on a node, until it is dropped.
pub(super) struct Place<'a> {
    manager: &'a Manager,
    ticket: u64,
    /// Gives the node once it is this build's turn.
    pub(super) turn: oneshot::Receiver<NodeId>,
}

impl Manager {
    pub(super) fn enqueue(&self, request: Request) -> Place<'_> {
        let ((call, turn), mut state) = (oneshot::channel(), self.builds.queue.0.lock());
        let ticket = state.last_ticket + 1;
        state.last_ticket = ticket;
        state.view.waiting.insert(ticket, request);
        state.calls.insert(ticket, call);
        drop(state);
        self.dispatch_builds();
        Place { manager: self, ticket, turn }
    }

    pub(crate) fn dispatch_builds(&self) {
        let mut state = self.builds.queue.0.lock();
        let nodes = if state.view.waiting.is_empty() { return } else { self.fleet.builders(Needs::NONE) };
        while let Some((ticket, node)) = state.view.start_next(&nodes, self.builds.settings.per_node) {
            // One that no longer listens is about to drop its place.
            let _ = state.calls.remove(&ticket).map(|call| call.send(node));
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut state = self.manager.builds.queue.0.lock();
        state.calls.remove(&self.ticket);
        state.view.leave(self.ticket);
        drop(state);
        self.manager.dispatch_builds();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(names: &str) -> Vec<NodeId> {
        names.split_whitespace().map(|name| name.parse().unwrap()).collect()
    }

    /// Each letter is a build of that tenant. A capital one is urgent.
    fn view(builds: &str) -> View {
        let request = |letter: char| Request {
            tenant: letter.to_lowercase().to_string(),
            is_urgent: letter.is_uppercase(),
            ..Request::default()
        };
        View { waiting: (0..).zip(builds.chars().map(request)).collect(), ..View::default() }
    }

    fn started(view: &mut View, on: &str, per_node: u32) -> Vec<u64> {
        std::iter::from_fn(|| view.start_next(&nodes(on), per_node)).map(|(ticket, _)| ticket).collect()
    }

    #[test]
    fn tenants_take_turns_however_many_builds_each_has() {
        let (mut queue, mut order) = (view("aaaabbc"), Vec::new());
        while let [ticket] = started(&mut queue, "n", 1)[..] {
            order.push(ticket);
            queue.leave(ticket);
        }
        assert_eq!((order, queue.turns.len()), (vec![0, 4, 6, 1, 5, 2, 3], 0));
    }

    #[test]
    fn a_free_place_goes_to_the_tenant_that_has_the_fewest() {
        let mut queue = view("aaabbb");
        assert_eq!(started(&mut queue, "n", 2), [0, 3]);
        queue.leave(3);
        assert_eq!(started(&mut queue, "n", 2), [4]);
    }

    #[test]
    fn a_full_node_takes_one_urgent_build_more() {
        let mut queue = view("aa");
        assert_eq!(started(&mut queue, "n", 1), [0]);
        queue.waiting.extend(view("..AA").waiting.split_off(&2));
        assert_eq!(started(&mut queue, "n", 1), [2]);
        queue.leave(2);
        assert_eq!(started(&mut queue, "n", 1), [3]);
    }

    #[test]
    fn a_build_goes_where_its_cache_is_while_there_is_room_and_one_that_insists_holds_up_no_other() {
        let mut queue = view("aaaa");
        for (ticket, request) in &mut queue.waiting {
            (request.prefers, request.insists) = (nodes("z"), *ticket == 1);
        }
        let placed = Vec::from_iter(std::iter::from_fn(|| queue.start_next(&nodes("y z"), 1)));
        assert_eq!(placed, Vec::from_iter([0, 2].into_iter().zip(nodes("z y"))));
    }
}
