//! The time that limits are measured in. It stands still while the users' processes are frozen.
//!
//! The kernel's monotonic clock will not do: it runs through a rehearsal, and some VMMs let it run through a pause.

use std::{ops::Add, sync::LazyLock, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

pub(crate) static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::new);

/// How long the clock has run.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(Duration);

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, more: Duration) -> Self {
        Self(self.0 + more)
    }
}

pub(crate) struct Clock(watch::Sender<Lap>);

struct Lap {
    start: Moment,
    running_since: Option<Instant>,
}

impl Clock {
    fn new() -> Self {
        Self(watch::Sender::new(Lap { start: Moment::default(), running_since: Some(Instant::now()) }))
    }

    pub(crate) fn now(&self) -> Moment {
        let lap = self.0.borrow();
        lap.start + lap.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn set_running(&self, running: bool) {
        self.0.send_replace(Lap { start: self.now(), running_since: running.then(Instant::now) });
    }

    /// Never ends while the clock stands still. A stop wakes no sleeper: each finds out when its own timer is due.
    pub(crate) async fn sleep_until(&self, deadline: Moment) {
        loop {
            drop(self.0.subscribe().wait_for(|lap| lap.running_since.is_some()).await);
            match deadline.0.saturating_sub(self.now().0) {
                Duration::ZERO => return,
                left => sleep(left).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn no_deadline_comes_nearer_or_falls_due_while_the_clock_stands_still() {
        let clock = Clock::new();
        clock.set_running(false);
        let stopped_at = clock.now();
        let mut due = pin!(clock.sleep_until(stopped_at));
        sleep(Duration::from_millis(5)).await;
        clock.set_running(false);
        assert_eq!(clock.now(), stopped_at);
        assert!(due.as_mut().now_or_never().is_none());
        clock.set_running(true);
        due.await;
        let later = stopped_at + Duration::from_millis(5);
        clock.sleep_until(later).await;
        assert!(clock.now() >= later);
    }
}
