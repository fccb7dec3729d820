//! A limit on how often something may happen.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(crate) struct Rate {
    interval: Duration,
    burst: u32,
    /// When everything admitted so far would be over, had it come evenly.
    busy_until: Mutex<Instant>,
}

impl Rate {
    pub(crate) fn new(per_second: u32, burst: u32) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, burst, busy_until: Mutex::new(Instant::now()) }
    }

    pub(crate) fn admit(&self, now: Instant) -> bool {
        let mut busy_until = self.busy_until.lock();
        let then = now.max(*busy_until) + self.interval;
        let admitted = then <= now + self.interval * self.burst;
        if admitted {
            *busy_until = then;
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_admitted_and_then_only_the_rate() {
        let rate = Rate::new(10, 30);
        let start = Instant::now();
        let admitted = |seconds| (0..100).filter(|_| rate.admit(start + Duration::from_secs(seconds))).count();
        assert_eq!([0, 0, 1, 1000].map(admitted), [30, 0, 10, 30]);
    }
}
