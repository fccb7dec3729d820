//! Sharing a node's memory for warm VMs among its pools.

use std::{cmp::Reverse, collections::BinaryHeap};

/// What one pool would like on one node.
#[derive(Debug, Clone, Copy, Default)]
pub struct Want {
    /// What it gets whatever the budget is.
    pub minimum: u32,
    /// What callers have asked for beside that.
    pub reserved: u32,
    /// What its demand needs in all.
    pub demand: u32,
    /// The memory of one warm VM.
    pub mib: u32,
}

/// The size of each pool. Reservations are served before demand, and within each the pool that has the least memory.
pub fn share(budget_mib: u32, wants: &[Want]) -> Vec<u32> {
    let mut sizes = Vec::from_iter(wants.iter().map(|want| want.minimum));
    let taken = |place: usize, size: u32| u64::from(size) * u64::from(wants[place].mib.max(1));
    let mut left =
        (0..wants.len()).fold(budget_mib.into(), |left: u64, place| left.saturating_sub(taken(place, sizes[place])));
    let goals: [fn(&Want) -> u32; 2] = [|want| want.minimum.saturating_add(want.reserved), |want| want.demand];
    for goal in goals {
        let mut poorest =
            BinaryHeap::from_iter((0..wants.len()).map(|place| Reverse((taken(place, sizes[place]), place))));
        while let Some(Reverse((_, place))) = poorest.pop() {
            if let Some(rest) = left.checked_sub(taken(place, 1)).filter(|_| sizes[place] < goal(&wants[place])) {
                (left, sizes[place]) = (rest, sizes[place] + 1);
                poorest.push(Reverse((taken(place, sizes[place]), place)));
            }
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn want(minimum: u32, reserved: u32, demand: u32, mib: u32) -> Want {
        Want { minimum, reserved, demand, mib }
    }

    #[test]
    fn minimums_always_hold_and_reservations_come_before_demand() {
        let wants = [want(4, 0, 6, 10), want(1, 5, 2, 10), want(0, 0, 3, 10)];
        assert_eq!([0, 80, 110, 999].map(|budget| share(budget, &wants)), [[4, 1, 0], [4, 4, 0], [4, 6, 1], [6, 6, 3]]);
    }

    #[test]
    fn a_short_budget_is_shared_evenly_by_memory() {
        assert_eq!(share(210, &[want(0, 0, 1000, 10), want(0, 0, 1000, 50), want(0, 0, 1, 10)]), [10, 2, 1]);
    }
}
