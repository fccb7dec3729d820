//! A simulated runner with one pool. Like a real one, it tells of its starts and is given a size once a second.

use hotbed_sizing::{Demand, Refill, Want, share};
use serde::Serialize;

use super::arrivals::chances;

const REPORT_S: f64 = 1.0;

#[derive(Clone, Copy, Serialize)]
pub(super) struct Node {
    /// The mean. Each refill takes from half to one and a half times as long.
    pub(super) refill_s: f64,
    pub(super) lanes: u32,
    pub(super) vm_mib: u32,
    pub(super) seed: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Sizing {
    /// It is full from the beginning.
    Fixed(u32),
    /// It begins empty, and has no minimum.
    Following,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) struct Outcome {
    pub(super) hit_percent: f64,
    /// Of the size that it was told to keep, over time.
    pub(super) mean_size: f64,
    /// Of the warm VMs that were ready, over time.
    pub(super) idle_mib: f64,
}

impl Node {
    pub(super) fn serve(&self, starts: &[f64], sizing: Sizing) -> Outcome {
        let (mut size, mut next_report) = match sizing {
            Sizing::Fixed(size) => (size, f64::INFINITY),
            Sizing::Following => (0, REPORT_S),
        };
        let (mut ready, mut coming, mut demand, mut chance) =
            (size, Vec::<f64>::new(), Demand::default(), chances(self.seed + 1));
        let (mut now, mut hits, mut size_seconds, mut ready_seconds, mut next) = (0.0, 0_u32, 0.0, 0.0, 0);
        while let Some(&start) = starts.get(next) {
            let then = coming.iter().fold(start.min(next_report), |first, &end| first.min(end));
            size_seconds += f64::from(size) * (then - now);
            ready_seconds += f64::from(ready) * (then - now);
            now = then;
            if now == start {
                demand.note(now, Refill { seconds: self.refill_s, lanes: self.lanes });
                (hits, ready, next) = (hits + ready.min(1), ready.saturating_sub(1), next + 1);
            } else if now == next_report {
                let want = Want { demand: demand.size(now), mib: self.vm_mib, ..Want::default() };
                (size, next_report) = (share(u32::MAX, &[want])[0], now + REPORT_S);
            }
            ready = size.min(ready + coming.extract_if(.., |end| *end <= now).count() as u32);
            while (coming.len() as u32) < self.lanes.min(size - ready) {
                coming.push(now + self.refill_s * (0.5 + chance()));
            }
        }
        Outcome {
            hit_percent: 100.0 * f64::from(hits) / starts.len() as f64,
            mean_size: size_seconds / now,
            idle_mib: f64::from(self.vm_mib) * ready_seconds / now,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::arrivals::Pattern, *};

    const NODE: Node = Node { refill_s: 0.5, lanes: 8, vm_mib: 10, seed: 1 };

    /// With a lane for each VM, a fixed pool is Erlang's loss system.
    #[test]
    fn a_fixed_pool_misses_as_often_as_erlangs_formula_says() {
        let (starts, load, mut misses) = (Pattern::Steady(2.0).starts(1), 2.0 * NODE.refill_s, 1.0);
        for size in 1..=4 {
            misses = load * misses / (f64::from(size) + load * misses);
            let Outcome { hit_percent, idle_mib, .. } = NODE.serve(&starts, Sizing::Fixed(size));
            assert!((hit_percent - 100.0 * (1.0 - misses)).abs() < 0.5, "{size}: {hit_percent}");
            assert!((idle_mib - 10.0 * (f64::from(size) - load * (1.0 - misses))).abs() < 0.2, "{size}: {idle_mib}");
        }
    }
}
