//! The size that one node's pool of one snapshot needs.
//!
//! A start finds a warm VM if fewer refills are outstanding than the pool is large. So each start is put through a model
//! of the refills, and what it would have needed is counted. That one figure covers the rate, its bursts, the time of a
//! refill and the wait for a lane. The size is the one that nearly all recent starts would have found enough.

use std::collections::VecDeque;

/// The largest size that demand asks for.
pub const MAX_DEMAND: u32 = 1024;
/// The share of starts that may miss.
const MISSES: f64 = 0.003;
/// In this many seconds a start's weight falls to 1/e.
const MEMORY_S: f64 = 150.0;
/// Starts that weigh less than this together are forgotten. A single one is after five minutes.
const FORGOTTEN: f64 = 0.135;

/// How a node makes warm VMs.
#[derive(Debug, Clone, Copy, Default)]
pub struct Refill {
    /// How long one takes.
    pub seconds: f64,
    /// How many it makes at a time.
    pub lanes: u32,
}

/// What is remembered of the starts. Times are seconds from any one origin.
#[derive(Debug, Clone, Default)]
pub struct Demand {
    /// When each outstanding refill of the model will end, in order.
    refills: VecDeque<f64>,
    /// At place `n`, the weight of the starts that found `n` refills outstanding, as of `weighed_at`.
    found: Vec<f64>,
    weighed_at: f64,
    refill_s: f64,
}

impl Demand {
    /// Counts a start. One that is told out of order counts as if it came with the latest.
    pub fn note(&mut self, at: f64, refill: Refill) {
        let at = at.max(self.weighed_at);
        let left = self.left_by(at);
        self.found.iter_mut().for_each(|weight| *weight *= left);
        while self.found.pop_if(|weight| *weight < FORGOTTEN / f64::from(MAX_DEMAND)).is_some() {}
        while self.refills.pop_front_if(|end| *end <= at).is_some() {}
        (self.weighed_at, self.refill_s) = (at, refill.seconds);

        let outstanding = self.refills.len();
        self.found.resize(self.found.len().max(outstanding + 1), 0.0);
        self.found[outstanding] += 1.0;
        // A start that even the largest pool would miss orders no refill.
        if outstanding + 1 < MAX_DEMAND as usize {
            let lane_is_free = outstanding.checked_sub(refill.lanes.max(1) as usize).map_or(at, |it| self.refills[it]);
            self.refills.push_back((lane_is_free + refill.seconds).max(self.refills.back().copied().unwrap_or(at)));
        }
    }

    /// How many warm VMs to keep. Once it is 0, it stays so until the next start.
    pub fn size(&self, now: f64) -> u32 {
        let left = self.left_by(now);
        let total = left * self.found.iter().sum::<f64>();
        if total < FORGOTTEN {
            return 0;
        }
        let (allowed, mut missed) = ((total * MISSES).max(FORGOTTEN), 0.0);
        let is_needed = |weight: &f64| {
            missed += left * weight;
            missed >= allowed
        };
        let seen = self.found.iter().rposition(is_needed).map_or(1, |place| place as u32 + 1);
        // A few starts have not shown the coincidences that their rate will bring.
        seen.max(for_chance(total / MEMORY_S * self.refill_s)).min(MAX_DEMAND)
    }

    fn left_by(&self, now: f64) -> f64 {
        ((self.weighed_at - now).min(0.0) / MEMORY_S).exp()
    }
}

/// The size that independent starts need, if `load` of them come within one refill.
fn for_chance(load: f64) -> u32 {
    // Above this there are starts enough to go by, and the first term would round to nothing.
    let load = load.min(100.0);
    let (mut size, mut chance, mut served) = (0, (-load).exp(), 0.0);
    while served < 1.0 - MISSES {
        (size, served) = (size + 1, served + chance);
        chance *= load / f64::from(size);
    }
    size
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(starts: impl IntoIterator<Item = f64>, seconds: f64, lanes: u32) -> Demand {
        let mut demand = Demand::default();
        starts.into_iter().for_each(|at| demand.note(at, Refill { seconds, lanes }));
        demand
    }

    #[test]
    fn one_start_earns_one_warm_vm_for_five_minutes() {
        let demand = after([10.0], 0.2, 1);
        assert_eq!([10.0, 309.0, 312.0].map(|now| demand.size(now)), [1, 1, 0]);
        assert_eq!(Demand::default().size(0.0), 0);
    }

    #[test]
    fn the_size_grows_with_the_rate_with_bursts_and_with_slower_refills() {
        let evenly = |per_second: u32| (0..600 * per_second).map(move |n| f64::from(n) / f64::from(per_second));
        let usual = after(evenly(1), 0.1, 8).size(600.0);
        assert!(after(evenly(20), 0.1, 8).size(600.0) > usual);
        assert!(after(evenly(1), 3.0, 8).size(600.0) > usual);
        assert_eq!(after(evenly(1).map(|at| (at / 30.0).floor() * 30.0), 0.1, 8).size(600.0), 30);
    }

    #[test]
    fn starts_that_outrun_the_lanes_need_more_and_a_flood_is_bounded() {
        let batch = || (0..40).map(|n| f64::from(n) * 0.1);
        assert!(after(batch(), 0.5, 1).size(4.0) > 30 && after(batch(), 0.5, 8).size(4.0) < 8);
        let flood = after((0..20_000).map(|_| 1.0), 0.5, 1);
        assert!(flood.size(1.0) == MAX_DEMAND && flood.found.len() <= MAX_DEMAND as usize);
    }
}
