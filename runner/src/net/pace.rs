//! A limit on a rate.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A token bucket, kept as the time at which it will be full again.
pub(super) struct Pace {
    /// 0 is no limit.
    per_second: u64,
    /// The bucket holds the tokens of this long.
    burst: Duration,
    full_at: Mutex<Instant>,
}

impl Pace {
    pub(super) fn new(per_second: u64, burst: Duration) -> Self {
        Self { per_second, burst, full_at: Mutex::new(Instant::now()) }
    }

    /// Takes tokens, and waits until they have been earned. Callers are served in their order.
    pub(super) async fn take(&self, tokens: usize) {
        let wait = self.borrow(tokens, Instant::now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    /// Takes one token if there is one.
    pub(super) fn try_take(&self, now: Instant) -> bool {
        let mut full_at = self.full_at.lock();
        let later = now.max(*full_at) + self.cost(1);
        let is_there = later <= now + self.burst;
        if is_there {
            *full_at = later;
        }
        is_there
    }

    fn borrow(&self, tokens: usize, now: Instant) -> Duration {
        let mut full_at = self.full_at.lock();
        *full_at = now.max(*full_at) + self.cost(tokens);
        full_at.saturating_duration_since(now + self.burst)
    }

    fn cost(&self, tokens: usize) -> Duration {
        Duration::from_nanos((tokens as u64 * 1_000_000_000).checked_div(self.per_second).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_burst_passes_and_then_only_the_rate_however_long_it_was_idle() {
        let (pace, start) = (Pace::new(10, 2 * SECOND), Instant::now());
        let passed = |at| (0..100).filter(|_| pace.try_take(start + at * SECOND)).count();
        assert_eq!([passed(0), passed(0), passed(1), passed(3600)], [20, 0, 10, 20]);
    }

    #[test]
    fn what_is_borrowed_is_waited_for_unless_there_is_no_limit() {
        let (pace, now) = (Pace::new(1000, SECOND), Instant::now());
        assert_eq!([1000, 2000, 1000].map(|tokens| pace.borrow(tokens, now)), [Duration::ZERO, 2 * SECOND, 3 * SECOND]);
        assert_eq!(Pace::new(0, SECOND).borrow(1 << 30, now), Duration::ZERO);
    }
}
