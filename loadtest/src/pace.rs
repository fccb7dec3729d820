//! Open-loop load: calls are made on schedule whether or not earlier ones are done, and are timed from when they were
//! due. So a server that falls behind cannot slow the test down and hide it.

use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{bench::INTERRUPTED, stats::Summary};

/// tokio's timers are up to 2 ms late, which would count against the server. A thread sleeps for this last stretch.
const PRECISE_SLEEP: Duration = Duration::from_millis(5);

/// Reads a flag's value in calls a second.
pub(crate) fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.01..=10_000.0).contains(rate)).ok_or("expected a number from 0.01 to 10000")
}

/// Makes `count` calls at `rate` a second, or fewer after a `stop`. Each is told when it was due. None is cut off,
/// since one that changes the node could then land after the tidying up.
pub(crate) async fn open_loop<T>(
    rate: f64,
    count: u32,
    stop: &CancellationToken,
    call: impl AsyncFn(Instant) -> T,
) -> Vec<T> {
    let began = Instant::now();
    let schedule = stream::iter(0..count).then(async |index| {
        let due = began + Duration::from_secs_f64(f64::from(index) / rate);
        sleep_until(due).await;
        due
    });
    schedule.take_until(stop.cancelled()).map(|due| call(due)).buffer_unordered(usize::MAX).collect().await
}

/// The same for calls that must all succeed.
pub(crate) async fn all<T>(
    rate: f64,
    count: u32,
    stop: &CancellationToken,
    call: impl AsyncFn(Instant) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<T>> {
    let failed = stop.child_token();
    let outcomes = open_loop(rate, count, &failed, async |due| call(due).await.inspect_err(|_| failed.cancel())).await;
    anyhow::ensure!(!stop.is_cancelled(), INTERRUPTED);
    outcomes.into_iter().collect()
}

/// The same, when all that matters is how long they took.
pub(crate) async fn time(
    rate: f64,
    count: u32,
    stop: &CancellationToken,
    call: impl AsyncFn() -> anyhow::Result<()>,
) -> anyhow::Result<Summary> {
    let times = all(rate, count, stop, async |due| call().await.map(|()| due.elapsed())).await?;
    Summary::of(times).context("nothing was timed")
}

async fn sleep_until(due: Instant) {
    let left = move || due.saturating_duration_since(Instant::now());
    if left() > PRECISE_SLEEP {
        sleep(left().saturating_sub(PRECISE_SLEEP)).await;
    }
    if !left().is_zero() {
        tokio::task::spawn_blocking(move || std::thread::sleep(left())).await.expect("sleeping cannot panic");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_call_that_has_not_ended_holds_back_no_later_one() {
        let all_have_begun = tokio::sync::Barrier::new(20);
        let call = async |due| (all_have_begun.wait().await, due).1;
        let mut due = open_loop(1000.0, 20, &CancellationToken::new(), call).await;
        due.sort();
        assert_eq!((due.len(), (due[19] - due[0]).as_secs_f32()), (20, 0.019));
    }

    #[tokio::test]
    async fn a_failure_ends_the_schedule() {
        let outcome = time(1.0, u32::MAX, &CancellationToken::new(), async || anyhow::bail!("refused")).await;
        assert_eq!(outcome.unwrap_err().to_string(), "refused");
    }
}
