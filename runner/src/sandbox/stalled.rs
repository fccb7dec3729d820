//! What a sandbox's task does while its VMM does not answer. The VM may well be whole, so it is never given up.

use std::{pin::pin, time::Duration};

use super::task::Task;
use crate::Error;

/// How long commands wait for a VMM before they are refused.
const GRACE: Duration = Duration::from_secs(10);
const REASON: &str = "its VMM does not answer";

impl Task {
    /// Waits for work that needs the VMM, however long that takes. Gives nothing if the runner is to stop first.
    pub(super) async fn wait_for_vmm<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        if let Ok(done) = tokio::time::timeout(GRACE, &mut work).await {
            return Some(done);
        }
        self.publish_stall(Some(REASON.into()));
        let outcome = loop {
            tokio::select! {
                done = &mut work => break Some(done),
                () = self.node.stopping.cancelled() => break None,
                Some(command) = self.inbox.recv() => command.refuse(Error::Stalled(REASON.into()).into()),
            }
        };
        self.publish_stall(None);
        outcome
    }
}
