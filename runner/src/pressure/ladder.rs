//! The decisions: what to ask of the pools and of each guest, given how much memory is left. Sizes are in MiB.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use hotbed_protocol::node::Pressure;

/// How long the node must have had room to spare before its pools grow again.
const POOLS_WAIT: Duration = Duration::from_secs(3);
/// How long a reclaim keeps others waiting. A guest can drag its own out, and must not stall anybody else's.
const RECLAIM_TURN: Duration = Duration::from_secs(3);
/// Long enough for a sample of a guest's activity, and for it to report what it has freed.
const SETTLING: Duration = Duration::from_secs(2);
/// How much a guest may grow while others are held.
const SLACK: i64 = 2;
/// How long guests are held before one is paused to make room for them.
const HOLD_LIMIT: Duration = Duration::from_secs(1);

/// How much memory is left.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Room {
    pub(super) available: i64,
    /// What VMs that are starting have yet to take.
    pub(super) promised: i64,
    /// What a VM that was just refused would have taken.
    pub(super) wanted: i64,
    pub(super) headroom: i64,
}

impl Room {
    /// How far the node is above this many eighths of its headroom, once its promises are kept.
    fn above(self, eighths: i64) -> i64 {
        self.available - self.promised - self.headroom * eighths / 8
    }

    /// What new VMs and captures may take. A sandbox that resumes may go a little further, so that creates cannot
    /// keep it out.
    pub(super) fn spare(self, resumes: bool) -> i64 {
        self.above(if resumes { 3 } else { 4 })
    }

    /// How much has to be freed to be at this many eighths of the headroom.
    fn lack(self, eighths: i64) -> i64 {
        self.wanted - self.above(eighths)
    }

    pub(super) fn pressure(self) -> Pressure {
        if self.available < self.headroom / 4 {
            return Pressure::Holding;
        }
        let marks = [(4, Pressure::Refusing), (6, Pressure::Pausing), (8, Pressure::Reclaiming)];
        marks.into_iter().find(|&(eighths, _)| self.lack(eighths) > 0).map_or(Pressure::None, |(_, level)| level)
    }

    /// How much has to be freed before held guests go on.
    fn lack_to_release(self) -> i64 {
        self.headroom * 3 / 8 - self.available
    }
}

/// What a sandbox's VM is doing, or has been told to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Starting,
    Running,
    Reclaiming,
    /// Its vCPUs are stopped.
    Held,
    /// It is to pause until a request wakes it.
    Dozing,
    /// It is to pause until there is room.
    Evicted,
    /// It is paused, and its memory comes back once that is on disk.
    Leaving,
    /// It is paused, and cannot be saved.
    Stuck,
}

/// What the decisions need to know of a sandbox.
#[derive(Debug, Clone, Copy)]
pub(super) struct Standing {
    pub(super) phase: Phase,
    pub(super) phase_since: Instant,
    /// Whether a request wakes it.
    pub(super) may_doze: bool,
    pub(super) own: i64,
    /// What a VM of its size takes to start. Below that, a reclaim would dirty more than it frees.
    pub(super) start: i64,
    /// What it had when the node last held nobody.
    pub(super) before_holding: i64,
    pub(super) worked_at: Instant,
    pub(super) reclaimed_at: Option<Instant>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Rules {
    pub(super) idle: Duration,
    /// How many reclaims, and how many pauses, may be under way.
    pub(super) at_once: usize,
}

impl Standing {
    fn is_idle(&self, rules: Rules, now: Instant) -> bool {
        now - self.worked_at >= rules.idle
    }

    /// A guest that frees memory need not have worked for it, so even an idle one has its turn again.
    fn is_due(&self, pressure: Pressure, rules: Rules, now: Instant) -> bool {
        let (quiet_enough, again_s) = match pressure {
            Pressure::None => (self.is_idle(rules, now), [0, 600]),
            Pressure::Reclaiming | Pressure::Pausing => (now - self.worked_at >= SETTLING.min(rules.idle), [10, 60]),
            Pressure::Refusing | Pressure::Holding => (true, [10, 60]),
        };
        let its_turn = |at: Instant| (now - at).as_secs() >= again_s[usize::from(self.worked_at <= at)];
        quiet_enough && self.own > self.start && self.reclaimed_at.is_none_or(its_turn)
    }

    /// Whether it runs, and will give back more if it is left alone.
    pub(super) fn is_unsettled(&self, rules: Rules, now: Instant) -> bool {
        match self.phase {
            Phase::Running => !self.is_idle(rules, now) || self.is_due(Pressure::None, rules, now),
            phase => phase != Phase::Stuck,
        }
    }

    fn was_just_reclaimed(&self, now: Instant) -> bool {
        self.reclaimed_at.is_some_and(|at| now - at < SETTLING)
    }

    fn has_a_turn(&self, now: Instant) -> bool {
        self.phase == Phase::Reclaiming && now - self.phase_since < RECLAIM_TURN
    }
}

/// Whether the pools are refilled. They stop at the headroom, and start again only well above it.
#[derive(Debug, Default)]
pub(super) struct Pools {
    pub(super) closed: bool,
    roomy_since: Option<Instant>,
}

impl Pools {
    /// Returns how much the pools have to give up. `one` is the cost of a warm VM.
    pub(super) fn follow(&mut self, room: Room, one: i64, now: Instant) -> i64 {
        self.roomy_since = (room.lack(10) + one <= 0).then(|| self.roomy_since.unwrap_or(now));
        let reopens = self.roomy_since.is_some_and(|since| now - since >= POOLS_WAIT);
        self.closed = room.lack(8) > 0 || (self.closed && !reopens);
        room.lack(8).max(0)
    }
}

/// Moves guests to the phases that they should be in.
pub(super) fn decide(room: Room, guests: &mut [Standing], rules: Rules, now: Instant) {
    hold(room, guests, now);
    reclaim(room, guests, rules, now);
    doze(room, guests, rules, now);
    evict(room, guests, now);
}

fn tell(guest: &mut Standing, phase: Phase, now: Instant) {
    (guest.phase, guest.phase_since) = (phase, now);
}

fn on_its_way_back(guests: &[Standing]) -> i64 {
    let leaves = |guest: &&Standing| matches!(guest.phase, Phase::Dozing | Phase::Evicted | Phase::Leaving);
    guests.iter().filter(leaves).map(|guest| guest.own).sum()
}

fn hold(room: Room, guests: &mut [Standing], now: Instant) {
    let holding = room.pressure() == Pressure::Holding;
    for guest in guests {
        match guest.phase {
            Phase::Held if room.lack_to_release() <= 0 => tell(guest, Phase::Running, now),
            Phase::Running | Phase::Reclaiming if holding && guest.own > guest.before_holding + SLACK => {
                tell(guest, Phase::Held, now);
            }
            _ => {}
        }
    }
}

fn reclaim(room: Room, guests: &mut [Standing], rules: Rules, now: Instant) {
    let turns = rules.at_once.saturating_sub(guests.iter().filter(|guest| guest.has_a_turn(now)).count());
    let is_due = |guest: &&mut Standing| guest.phase == Phase::Running && guest.is_due(room.pressure(), rules, now);
    let mut due: Vec<_> = guests.iter_mut().filter(is_due).collect();
    // The largest that has never had a turn goes first, and then the one that has waited longest.
    due.sort_by_key(|guest| (guest.reclaimed_at, Reverse(guest.own)));
    due.into_iter().take(turns).for_each(|guest| tell(guest, Phase::Reclaiming, now));
}

fn doze(room: Room, guests: &mut [Standing], rules: Rules, now: Instant) {
    let reclaims_may_do = guests.iter().any(|guest| guest.has_a_turn(now) || guest.was_just_reclaimed(now));
    if reclaims_may_do && room.pressure() < Pressure::Refusing {
        return;
    }
    let mut lack = room.lack(6) - on_its_way_back(guests);
    let under_way = guests.iter().filter(|guest| matches!(guest.phase, Phase::Dozing | Phase::Leaving)).count();
    let is_idle = |guest: &&mut Standing| {
        guest.phase == Phase::Running && guest.may_doze && guest.is_idle(rules, now) && !guest.was_just_reclaimed(now)
    };
    let mut idle: Vec<_> = guests.iter_mut().filter(is_idle).collect();
    idle.sort_by_key(|guest| guest.worked_at);
    for guest in idle.into_iter().take((2 * rules.at_once).saturating_sub(under_way)) {
        if lack > 0 {
            lack -= guest.own;
            tell(guest, Phase::Dozing, now);
        }
    }
}

/// A paused guest's memory is a file when it comes back, which the host can drop and read again as it needs.
fn evict(room: Room, guests: &mut [Standing], now: Instant) {
    let any = |phase| guests.iter().any(|guest| guest.phase == phase);
    let overdue = guests.iter().any(|guest| guest.phase == Phase::Held && now - guest.phase_since >= HOLD_LIMIT);
    if !overdue || any(Phase::Evicted) || on_its_way_back(guests) >= room.lack_to_release() {
        return;
    }
    // Those that grew go first, unless none of them is large enough to help. On a full disk a pause helps nobody.
    let (enough, is_futile) = (room.headroom / 4, any(Phase::Stuck));
    let candidates = guests.iter_mut().filter(|guest| match guest.phase {
        Phase::Held => true,
        Phase::Running | Phase::Reclaiming => !is_futile,
        _ => false,
    });
    if let Some(guest) = candidates.max_by_key(|guest| (guest.phase == Phase::Held && guest.own >= enough, guest.own)) {
        tell(guest, Phase::Evicted, now);
    }
}

#[cfg(test)]
mod tests;
