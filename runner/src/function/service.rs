//! One version on this node: its queue, and its instances.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hotbed_protocol::{
    ErrorKind, SandboxId,
    function::{Failure, Fault, Instances, Plan, Start},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    Link, instance,
    roster::{Entry, Number, Phase, Roster},
};
use crate::{error::longer, node::Node};

/// How soon a start is tried again that found the node full.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(250);
/// How long after a connection to it has broken a program is believed to live.
const DOUBT: Duration = Duration::from_secs(1);

type Waiter = oneshot::Sender<Result<Slot, Failure>>;

pub(super) struct Service {
    node: Weak<Node>,
    state: Mutex<State>,
    /// Cancelled when the version has been deleted.
    pub(super) closed: CancellationToken,
}

struct State {
    plan: Plan,
    roster: Roster,
    ties: HashMap<Number, Ties>,
    queue: VecDeque<Waiter>,
    /// When a start last failed, and how long none is tried from then.
    backoff: Option<(Instant, Duration)>,
    /// Why no instance could be added just now.
    obstacle: Option<String>,
}

/// What joins an entry of the roster to its task.
struct Ties {
    changed: Arc<Notify>,
    program: Option<(SandboxId, Arc<Link>)>,
    /// The phase that the task was last told of.
    told: Phase,
}

/// One request's share of an instance, until it is dropped.
pub(super) struct Slot {
    service: Arc<Service>,
    number: Number,
    pub(super) instance: SandboxId,
    pub(super) link: Arc<Link>,
    pub(super) start: Start,
}

impl Service {
    pub(super) fn new(node: &Arc<Node>, plan: Plan) -> Arc<Self> {
        let (roster, ties, queue, backoff, obstacle) = Default::default();
        let state = Mutex::new(State { plan, roster, ties, queue, backoff, obstacle });
        Arc::new(Self { node: Arc::downgrade(node), state, closed: CancellationToken::new() })
    }

    pub(super) fn has_minimum(&self) -> bool {
        self.state.lock().plan.min > 0 && !self.closed.is_cancelled()
    }

    pub(super) fn census(&self) -> Instances {
        let state = self.state.lock();
        state.roster.census(state.queue.len() as u32)
    }

    pub(super) fn follow(self: &Arc<Self>, plan: &Plan) {
        self.change(|state| state.plan = plan.clone());
    }

    pub(super) fn close(self: &Arc<Self>) {
        self.closed.cancel();
        self.change(|_| ());
    }

    /// Waits for a request's turn. It can be cancelled.
    pub(super) async fn take(self: &Arc<Self>) -> Result<Slot, Failure> {
        let (waiter, turn) = oneshot::channel();
        let (most, patience) = self.change(|state| {
            if state.queue.len() >= state.plan.queue as usize {
                state.queue.retain(|waiter| !waiter.is_closed());
            }
            // With the queue full, there is no room on any instance either.
            let has_room = state.queue.len() < state.plan.queue as usize;
            state.queue.extend(has_room.then_some(waiter));
            (state.plan.queue, state.plan.queue_timeout_s)
        });
        let problem = match tokio::time::timeout(Duration::from_secs(patience.into()), turn).await {
            Ok(Ok(outcome)) => return outcome,
            Ok(Err(_)) => format!("{most} requests wait for an instance already (queue)"),
            Err(_) => format!("no instance had room within {patience} s (queueTimeout)"),
        };
        let obstacle = self.change(|state| state.obstacle.clone()).map(|obstacle| format!("; {obstacle}"));
        Err(Fault::Throttled.because(format!("{problem}{}", obstacle.unwrap_or_default())))
    }

    /// An instance has begun to run, for the first time or after a pause.
    pub(super) fn arrive(self: &Arc<Self>, number: Number, id: &SandboxId, link: &Arc<Link>, start: Start) {
        self.change(|state| {
            state.ties.get_mut(&number).into_iter().for_each(|ties| ties.program = Some((id.clone(), link.clone())));
            if let Some(entry) = state.roster.entries.get_mut(&number).filter(|entry| entry.phase != Phase::Retiring) {
                (entry.phase, entry.start, entry.idle_since) = (Phase::Running, start, Instant::now());
            }
        });
    }

    /// What an instance is to do by now. With `age`, its idle time counts.
    pub(super) fn look(self: &Arc<Self>, number: Number, age: bool) -> Option<Entry> {
        self.change(|State { roster, plan, .. }| {
            if age {
                roster.age(number, plan, Instant::now());
            }
            roster.entries.get(&number).copied()
        })
    }

    pub(super) fn retire(self: &Arc<Self>, number: Number) {
        self.change(|state| {
            state.roster.entries.get_mut(&number).into_iter().for_each(|it| it.phase = Phase::Retiring)
        });
    }

    /// An instance has gone. `failure` says why, if it never served.
    pub(super) fn leave(self: &Arc<Self>, node: &Node, number: Number, failure: Option<hotbed_protocol::Error>) {
        let (refused, wait) = self.change(|state| {
            state.roster.entries.remove(&number);
            state.ties.remove(&number);
            let mut seated = node.functions.seated.lock();
            seated.get_mut(&state.plan.tenant).into_iter().for_each(|count| *count -= 1);
            seated.retain(|_, count| *count > 0);

            let Some(failure) = failure else { return (VecDeque::new(), None) };
            let is_full = failure.kind == ErrorKind::Full;
            let wait =
                if is_full { WAIT_FOR_ROOM } else { longer(state.backoff.map_or(Duration::ZERO, |(_, wait)| wait)) };
            (state.backoff, state.obstacle) = (Some((Instant::now(), wait)), Some(failure.message.clone()));
            // They would wait for the same failure again.
            let is_hopeless = !is_full && state.roster.entries.is_empty();
            let refused = if is_hopeless { std::mem::take(&mut state.queue) } else { VecDeque::new() };
            (refused, Some((wait, Fault::Unavailable.because(format!("no instance can be started: {failure}")))))
        });
        let Some((wait, failure)) = wait else { return };
        refused.into_iter().for_each(|waiter| drop(waiter.send(Err(failure.clone()))));
        let service = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            service.change(|_| ());
        });
    }

    /// Changes the state, and then does all that follows from it.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        let answers = match self.node.upgrade().filter(|node| !node.stopping.is_cancelled()) {
            Some(_) if self.closed.is_cancelled() => state.refuse_all("the version has been deleted"),
            Some(node) => self.settle(&node, &mut state),
            None => state.refuse_all("the node is stopping"),
        };
        let State { roster, ties, .. } = &mut *state;
        for (entry, ties) in ties.iter_mut().filter_map(|(number, ties)| Some((roster.entries.get(number)?, ties))) {
            let is_done = entry.phase == Phase::Retiring && entry.serving == 0;
            if std::mem::replace(&mut ties.told, entry.phase) != entry.phase || is_done {
                ties.changed.notify_one();
            }
        }
        // A slot whose request has left comes back as it drops, which takes the lock.
        drop(state);
        answers.into_iter().for_each(|(waiter, answer)| drop(waiter.send(answer)));
        outcome
    }

    fn settle(self: &Arc<Self>, node: &Arc<Node>, state: &mut State) -> Vec<(Waiter, Result<Slot, Failure>)> {
        let mut answers = Vec::new();
        while let Some(waiter) = state.queue.pop_front() {
            if waiter.is_closed() {
                continue;
            }
            let seat = state.roster.seat(&state.plan);
            let Some(((number, start), (instance, link))) =
                seat.and_then(|it| Some((it, state.ties.get(&it.0)?.program.clone()?)))
            else {
                state.queue.push_front(waiter);
                break;
            };
            answers.push((waiter, Ok(Slot { service: self.clone(), number, instance, link, start })));
        }
        state.roster.entries.values_mut().for_each(|entry| entry.start = Start::Running);

        let more = state.roster.scale(&state.plan, state.queue.len() as u32, at_once());
        let waits = state.backoff.is_some_and(|(since, wait)| since.elapsed() < wait);
        for _ in (0..more).filter(|_| !waits) {
            let mut seated = node.functions.seated.lock();
            if seated.get(&state.plan.tenant).zip(state.plan.seats).is_some_and(|(&taken, seats)| taken >= seats) {
                break;
            }
            *seated.entry(state.plan.tenant.clone()).or_default() += 1;
            let (number, changed) = (state.roster.add(Instant::now()), Arc::<Notify>::default());
            state.ties.insert(number, Ties { changed: changed.clone(), program: None, told: Phase::Starting });
            node.tasks.spawn(instance::live(node.clone(), self.clone(), state.plan.snapshot.clone(), number, changed));
        }
        if !state.queue.is_empty() && state.plan.seats.is_some() && state.roster.entries.is_empty() && !waits {
            state.obstacle = Some("the tenant's quota of sandboxes has no seat left".into());
        }
        answers
    }
}

/// A restore keeps a core busy.
fn at_once() -> u32 {
    static CORES: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| crate::pressure::cores() as u32);
    *CORES
}

impl State {
    fn refuse_all(&mut self, why: &str) -> Vec<(Waiter, Result<Slot, Failure>)> {
        self.roster.entries.values_mut().for_each(|entry| entry.phase = Phase::Retiring);
        self.queue.drain(..).map(|waiter| (waiter, Err(Fault::Unavailable.because(why)))).collect()
    }
}

impl Slot {
    /// Gives its instance no more requests.
    pub(super) fn retire(&self) {
        self.service.retire(self.number);
    }

    /// The connection to its program has broken, which is the first sign of a crash.
    pub(super) fn doubt(self) {
        let count = |slot: &Self, step: i32| {
            let roster = &mut slot.service.state.lock().roster;
            roster
                .entries
                .get_mut(&slot.number)
                .into_iter()
                .for_each(|it| it.broken = it.broken.saturating_add_signed(step));
        };
        count(&self, 1);
        tokio::spawn(async move {
            if self.link.cut.run_until_cancelled(tokio::time::sleep(DOUBT)).await.is_some() {
                count(&self, -1);
            }
        });
    }

    /// The program has answered, so whatever kept instances from starting is over.
    pub(super) fn answered(&self) {
        let state = &mut *self.service.state.lock();
        (state.backoff, state.obstacle) = (None, None);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.service.change(|state| {
            if let Some(entry) = state.roster.entries.get_mut(&self.number) {
                (entry.serving, entry.idle_since) = (entry.serving - 1, Instant::now());
            }
        });
    }
}
