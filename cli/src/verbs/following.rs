//! Asking again and again, across a node's restart.

use std::time::Duration;

use hotbed_client::Error;
use tokio::time::{Instant, sleep};

pub(super) const POLL: Duration = Duration::from_millis(500);
/// How long a node may be away before it is no longer followed.
const PATIENCE: Duration = Duration::from_secs(60);

/// Makes a call that changes nothing. With `follow`, it is repeated while the node is away.
pub(super) async fn patiently<T>(follow: bool, call: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    let began = Instant::now();
    loop {
        match call().await {
            Err(Error::Unreachable { .. } | Error::Broken(_) | Error::Refused { status: 502..=504, .. })
                if follow && began.elapsed() < PATIENCE =>
            {
                sleep(POLL).await;
            }
            outcome => return outcome,
        }
    }
}
