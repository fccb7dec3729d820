//! A limit on requests a second, which lets one second's worth come at once.

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

const BURST: Duration = Duration::from_secs(1);

/// When the requests so far would have ended, had they come evenly.
#[derive(Default)]
pub(super) struct Rate(Option<Instant>);

impl Rate {
    /// A request that is refused costs nothing, so there is always room again within a second.
    pub(super) fn admits(&mut self, per_second: NonZeroU32, now: Instant) -> bool {
        let due = self.0.map_or(now, |due| due.max(now)) + Duration::from_secs(1) / per_second.get();
        let fits = due <= now + BURST;
        if fits {
            self.0 = Some(due);
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_one_second_of_requests_and_idle_time_saves_up_no_more() {
        for per_second in [1, 3, 50] {
            let (mut rate, start) = (Rate::default(), Instant::now());
            let mut flood = |ms| {
                let now = start + Duration::from_millis(ms);
                (0..1000).filter(|_| rate.admits(per_second.try_into().unwrap(), now)).count() as u32
            };
            assert_eq!(flood(0), per_second);
            assert_eq!((1..=1000).map(|tick| flood(10 * tick)).sum::<u32>(), 10 * per_second);
            assert_eq!(flood(3_600_000), per_second);
        }
    }
}
