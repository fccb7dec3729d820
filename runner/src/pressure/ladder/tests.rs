use Phase::*;

use super::*;

const RULES: Rules = Rules { idle: Duration::from_secs(30), at_once: 1 };

fn room(available: i64) -> Room {
    Room { available, headroom: 800, ..Room::default() }
}

/// Guests, and a clock that starts when they last worked.
struct Scene {
    guests: Vec<Standing>,
    now: Instant,
}

impl Scene {
    /// Each guest has grown to this size, from 32 MiB.
    fn new(sizes: &[i64]) -> Self {
        let now = Instant::now();
        let guest = |&own: &i64| Standing {
            phase: Running,
            phase_since: now,
            may_doze: false,
            own,
            start: 32,
            before_holding: own,
            worked_at: now,
            reclaimed_at: None,
        };
        Self { guests: sizes.iter().map(guest).collect(), now }
    }

    /// The same, with nothing to reclaim.
    fn lean(sizes: &[i64]) -> Self {
        let mut scene = Self::new(sizes);
        scene.guests.iter_mut().for_each(|guest| guest.start = i64::MAX);
        scene
    }

    fn after(&mut self, seconds: u64, available: i64) -> Vec<Phase> {
        self.now += Duration::from_secs(seconds);
        decide(room(available), &mut self.guests, RULES, self.now);
        self.guests.iter().map(|guest| guest.phase).collect()
    }

    fn finish_reclaim(&mut self, guest: usize) {
        (self.guests[guest].phase, self.guests[guest].reclaimed_at) = (Running, Some(self.now));
    }
}

#[test]
fn the_steps_come_in_order_as_memory_runs_out() {
    let levels = [800, 799, 599, 399, 199].map(|available| room(available).pressure());
    assert_eq!(
        levels,
        [Pressure::None, Pressure::Reclaiming, Pressure::Pausing, Pressure::Refusing, Pressure::Holding]
    );
}

#[test]
fn promises_and_refusals_count_as_pressure_but_stop_no_guest() {
    assert_eq!(Room { promised: 900, ..room(1000) }.pressure(), Pressure::Refusing);
    assert_eq!(Room { wanted: 450, ..room(1000) }.pressure(), Pressure::Pausing);
    assert_eq!([false, true].map(|resumes| Room { promised: 550, ..room(1000) }.spare(resumes)), [50, 150]);
}

#[test]
fn pools_grow_back_only_after_a_while_well_above_the_headroom() {
    let (mut pools, start) = (Pools::default(), Instant::now());
    let mut at =
        |second, available| (pools.follow(room(available), 80, start + Duration::from_secs(second)), pools.closed);
    assert_eq!([at(0, 800), at(1, 750)], [(0, false), (50, true)]);
    assert_eq!([at(2, 1079), at(100, 1079)], [(0, true); 2]);
    assert_eq!([at(101, 1080), at(102, 900), at(103, 1080), at(105, 1080)], [(0, true); 4]);
    assert_eq!([at(106, 1080), at(107, 800)], [(0, false); 2]);
}

#[test]
fn with_room_to_spare_a_guest_is_reclaimed_once_it_is_idle_and_then_left_alone() {
    let mut scene = Scene::new(&[100, 12]);
    assert_eq!(scene.after(29, 5000), [Running, Running]);
    assert_eq!(scene.after(1, 5000), [Reclaiming, Running]);
    scene.finish_reclaim(0);
    assert_eq!(scene.after(500, 5000), [Running, Running]);
    assert!(!scene.guests.iter().any(|guest| guest.is_unsettled(RULES, scene.now)));
    scene.guests[0].worked_at = scene.now;
    assert_eq!(scene.after(30, 5000), [Reclaiming, Running]);
}

#[test]
fn a_guest_that_drags_its_reclaim_out_loses_its_turn() {
    let mut scene = Scene::new(&[100, 500]);
    assert_eq!(scene.after(2, 700), [Running, Reclaiming]);
    assert_eq!(scene.after(2, 700), [Running, Reclaiming]);
    assert_eq!(scene.after(1, 700), [Reclaiming, Reclaiming]);
}

#[test]
fn idle_sandboxes_pause_only_after_reclaiming_and_no_more_than_is_needed() {
    let mut scene = Scene::lean(&[100; 4]);
    scene.guests[0].start = 32;
    scene.guests[1..].iter_mut().for_each(|guest| guest.may_doze = true);
    scene.guests[1].worked_at += Duration::from_secs(25);
    assert_eq!(scene.after(30, 550), [Reclaiming, Running, Running, Running]);
    scene.finish_reclaim(0);
    assert_eq!(scene.after(1, 550), [Running; 4]);
    assert_eq!(scene.after(1, 550), [Running, Running, Dozing, Running]);
    assert_eq!(scene.after(1, 550), [Running, Running, Dozing, Running]);
    assert_eq!(scene.after(1, 250), [Running, Running, Dozing, Dozing]);
}

#[test]
fn only_guests_that_grow_are_held_and_they_go_on_once_there_is_room() {
    let mut scene = Scene::lean(&[300, 300]);
    scene.guests[1].own += 10;
    assert_eq!(scene.after(0, 200), [Running, Running]);
    assert_eq!(scene.after(0, 199), [Running, Held]);
    assert_eq!(scene.after(0, 299), [Running, Held]);
    assert_eq!(scene.after(0, 300), [Running, Running]);
}

#[test]
fn a_hold_that_lasts_costs_one_pause_at_a_time() {
    for (grower, expected) in [(250, [Running, Evicted, Held]), (50, [Evicted, Held, Held])] {
        let mut scene = Scene::lean(&[900, grower, 20]);
        scene.guests[1..].iter_mut().for_each(|guest| guest.own += 10);
        assert_eq!(scene.after(0, 190), [Running, Held, Held]);
        assert_eq!(scene.after(1, 190), expected);
        assert_eq!(scene.after(5, 190), expected);
    }
}

#[test]
fn on_a_full_disk_no_bystander_is_paused() {
    let mut scene = Scene::lean(&[900, 500, 20]);
    (scene.guests[1].phase, scene.guests[2].phase) = (Stuck, Held);
    assert_eq!(scene.after(1, 190), [Running, Stuck, Evicted]);
}
