//! Which instances a version has, which of them gets a request, and how many more to start. It does no I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use hotbed_protocol::function::{Instances, Plan, Start};

/// Tells a service's instances apart. An older one has a smaller number.
pub(super) type Number = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Starting,
    Running,
    Paused,
    Waking,
    /// It gets no more requests, and ends with its last.
    Retiring,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Entry {
    pub(super) phase: Phase,
    pub(super) serving: u32,
    /// How many of those have just lost their connections. It may be crashing, and gets no more until that is known.
    pub(super) broken: u32,
    pub(super) has_served: bool,
    pub(super) idle_since: Instant,
    /// What the requests that wait as it begins to run have waited for.
    pub(super) start: Start,
}

#[derive(Default)]
pub(super) struct Roster {
    pub(super) entries: BTreeMap<Number, Entry>,
    next: Number,
}

impl Roster {
    pub(super) fn count(&self, phases: &[Phase]) -> u32 {
        self.entries.values().filter(|entry| phases.contains(&entry.phase)).count() as u32
    }

    pub(super) fn census(&self, queued: u32) -> Instances {
        Instances {
            starting: self.count(&[Phase::Starting]),
            running: self.count(&[Phase::Running, Phase::Waking, Phase::Retiring]),
            paused: self.count(&[Phase::Paused]),
            serving: self.entries.values().map(|entry| entry.serving).sum(),
            queued,
        }
    }

    pub(super) fn add(&mut self, now: Instant) -> Number {
        let entry = Entry {
            phase: Phase::Starting,
            serving: 0,
            broken: 0,
            has_served: false,
            idle_since: now,
            start: Start::Running,
        };
        self.next += 1;
        self.entries.insert(self.next, entry);
        self.next
    }

    /// Gives a request to the oldest instance that has room, so that the others can go idle.
    pub(super) fn seat(&mut self, plan: &Plan) -> Option<(Number, Start)> {
        let has_room =
            |entry: &Entry| entry.phase == Phase::Running && entry.serving < plan.concurrency && entry.broken == 0;
        let (&number, entry) = self.entries.iter_mut().find(|(_, entry)| has_room(entry))?;
        (entry.serving, entry.has_served) = (entry.serving + 1, true);
        if plan.isolate {
            entry.phase = Phase::Retiring;
        }
        Some((number, entry.start))
    }

    /// Retires the newest instances beyond the maximum, wakes as many as `queued` requests and the minimum need, and
    /// says how many more those need. At most `at_once` are on their way: the first to arrive may do for all.
    pub(super) fn scale(&mut self, plan: &Plan, queued: u32, at_once: u32) -> u32 {
        let most = plan.max.min(plan.seats.unwrap_or(u32::MAX));
        let staying = self.entries.values_mut().filter(|entry| entry.phase != Phase::Retiring);
        staying.skip(most as usize).for_each(|entry| entry.phase = Phase::Retiring);

        let on_their_way = self.count(&[Phase::Starting, Phase::Waking]);
        let for_requests = queued.div_ceil(plan.concurrency.max(1)).saturating_sub(on_their_way);
        let mut lack = for_requests.max(plan.min.saturating_sub(on_their_way + self.count(&[Phase::Running])));
        for entry in self.entries.values_mut().filter(|entry| entry.phase == Phase::Paused).take(lack as usize) {
            (entry.phase, lack) = (Phase::Waking, lack - 1);
        }
        let room = most.saturating_sub(self.entries.len() as u32);
        lack.min(room).min(at_once.saturating_sub(self.count(&[Phase::Starting])))
    }

    /// Pauses or retires an instance that has been idle for long enough, unless the minimum needs it.
    pub(super) fn age(&mut self, number: Number, plan: &Plan, now: Instant) {
        let is_spare = self.count(&[Phase::Running]) > plan.min;
        let Some(entry) = self.entries.get_mut(&number).filter(|entry| entry.serving == 0) else { return };
        let has_idled = |seconds: u32| now - entry.idle_since >= Duration::from_secs(seconds.into());
        entry.phase = match entry.phase {
            Phase::Running if !is_spare => Phase::Running,
            Phase::Running | Phase::Paused if has_idled(plan.drop_after_s) => Phase::Retiring,
            Phase::Running if has_idled(plan.pause_after_s) => Phase::Paused,
            other => other,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(concurrency: u32, min: u32, max: u32) -> Plan {
        Plan {
            tenant: "a".into(),
            version: 1,
            snapshot: hotbed_protocol::SnapshotId::random(),
            concurrency,
            isolate: false,
            timeout_s: 1,
            min,
            max,
            seats: None,
            queue: 100,
            queue_timeout_s: 1,
            pause_after_s: 10,
            drop_after_s: 60,
        }
    }

    fn roster(phases: &[Phase], now: Instant) -> Roster {
        let mut roster = Roster::default();
        for &phase in phases {
            let number = roster.add(now);
            roster.entries.get_mut(&number).unwrap().phase = phase;
        }
        roster
    }

    fn phases(roster: &Roster) -> Vec<Phase> {
        roster.entries.values().map(|entry| entry.phase).collect()
    }

    #[test]
    fn no_instance_gets_more_than_its_concurrency_and_an_isolated_one_gets_one_ever() {
        let mut shared = roster(&[Phase::Running, Phase::Paused, Phase::Running], Instant::now());
        let seats = Vec::from_iter(std::iter::from_fn(|| shared.seat(&plan(2, 0, 9))).map(|(number, _)| number));
        assert_eq!(seats, [1, 1, 3, 3]);
        let (mut fresh, isolated) =
            (roster(&[Phase::Running], Instant::now()), Plan { isolate: true, ..plan(1, 0, 9) });
        assert!(fresh.seat(&isolated).is_some());
        fresh.entries.get_mut(&1).unwrap().serving = 0;
        assert!(fresh.seat(&isolated).is_none());
    }

    #[test]
    fn a_queue_wakes_instances_before_it_starts_any_and_never_passes_a_limit() {
        let more = |plan: Plan, queued, at_once| {
            let mut roster = roster(&[Phase::Running, Phase::Paused, Phase::Starting, Phase::Retiring], Instant::now());
            (roster.scale(&plan, queued, at_once), phases(&roster)[1])
        };
        assert_eq!(more(plan(4, 0, 9), 4, 9), (0, Phase::Paused));
        assert_eq!(more(plan(4, 0, 9), 5, 9), (0, Phase::Waking));
        assert_eq!(more(plan(4, 0, 9), 13, 9), (2, Phase::Waking));
        assert_eq!(more(plan(4, 0, 9), 999, 9), (5, Phase::Waking));
        assert_eq!(more(plan(4, 0, 9), 999, 2), (1, Phase::Waking));
        assert_eq!(more(plan(4, 5, 9), 0, 9), (2, Phase::Waking));
        assert_eq!(more(Plan { seats: Some(1), ..plan(4, 5, 9) }, 999, 9), (0, Phase::Retiring));
    }

    #[test]
    fn idle_instances_are_paused_and_then_dropped_down_to_the_minimum() {
        let (start, plan) = (Instant::now(), plan(1, 1, 9));
        let mut roster = roster(&[Phase::Running; 2], start);
        for (seconds, expected) in
            [(9, Phase::Running), (10, Phase::Paused), (59, Phase::Paused), (60, Phase::Retiring)]
        {
            [2, 1].into_iter().for_each(|number| roster.age(number, &plan, start + Duration::from_secs(seconds)));
            assert_eq!(phases(&roster), [Phase::Running, expected]);
        }
    }
}
