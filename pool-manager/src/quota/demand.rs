//! The warm VMs that built templates earn by being used.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use hotbed_protocol::SnapshotId;

/// Each create within this time earns a warm VM.
const RECENT: Duration = Duration::from_secs(60);
/// The last one stays this long.
const LAPSE: Duration = Duration::from_secs(300);
/// All such pools together are as large as this many full ones.
const FULL_POOLS: u32 = 2;

/// The times of the latest creates by snapshot, both newest first. It keeps only what can earn a VM.
#[derive(Default)]
pub(crate) struct Demand(VecDeque<(SnapshotId, VecDeque<Instant>)>);

impl Demand {
    /// `most` is the size of a full pool.
    pub(crate) fn note(&mut self, snapshot: &SnapshotId, most: u32, now: Instant) {
        let known = self.0.iter().position(|(id, _)| id == snapshot).and_then(|place| self.0.remove(place));
        let (id, mut times) = known.unwrap_or_else(|| (snapshot.clone(), VecDeque::new()));
        times.push_front(now);
        times.truncate(most as usize);
        self.0.push_front((id, times));
        self.0.truncate((most * FULL_POOLS) as usize);
    }

    /// The snapshots that were used last are served first.
    pub(crate) fn sizes(&self, most: u32, now: Instant) -> Vec<(SnapshotId, u32)> {
        let mut left = most * FULL_POOLS;
        let size = |(id, times): &(SnapshotId, VecDeque<Instant>)| {
            let within = |span| (0..).zip(times).take_while(|(_, at)| now.duration_since(**at) < span).last();
            let earned = within(RECENT).map(|(last, _)| last + 1).or(within(LAPSE).map(|_| 1))?;
            let size = left.min(earned);
            left -= size;
            (size > 0).then(|| (id.clone(), size))
        };
        self.0.iter().filter_map(size).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(demand: &Demand, now: Instant) -> Vec<u32> {
        demand.sizes(3, now).into_iter().map(|(_, size)| size).collect()
    }

    #[test]
    fn a_pool_grows_with_use_shrinks_to_one_and_then_lapses() {
        let (mut demand, id, start) = (Demand::default(), SnapshotId::random(), Instant::now());
        for size in [1, 2, 3, 3] {
            demand.note(&id, 3, start);
            assert_eq!(sizes(&demand, start), [size]);
        }
        assert_eq!(sizes(&demand, start + RECENT), [1]);
        assert_eq!(demand.sizes(3, start + LAPSE), []);
    }

    #[test]
    fn all_pools_share_one_bound_and_the_latest_comes_first() {
        let (mut demand, last, now) = (Demand::default(), SnapshotId::random(), Instant::now());
        (0..1000).for_each(|_| demand.note(&SnapshotId::random(), 3, now));
        (0..9).for_each(|_| demand.note(&last, 3, now));
        assert_eq!((sizes(&demand, now), &demand.sizes(3, now)[0].0), (vec![3, 1, 1, 1], &last));
        demand.note(&last, 0, now);
        assert_eq!(demand.sizes(0, now), []);
    }
}
