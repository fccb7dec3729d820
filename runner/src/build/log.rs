//! What a build tells the pool manager as it goes.

use hotbed_protocol::{LogLevel, node::BuildEvent};
use tokio::sync::mpsc;

use crate::lines::tidy;

/// How many events may wait. A step that prints faster than they are read is slowed down.
const BACKLOG: usize = 256;

#[derive(Clone)]
pub(super) struct Log(mpsc::Sender<BuildEvent>);

impl Log {
    pub(super) fn new() -> (Self, mpsc::Receiver<BuildEvent>) {
        let (sender, events) = mpsc::channel(BACKLOG);
        (Self(sender), events)
    }

    pub(super) async fn send(&self, event: BuildEvent) {
        let _ = self.0.send(event).await;
    }

    /// Waits until the pool manager has hung up.
    pub(super) async fn unheard(&self) {
        self.0.closed().await;
    }

    pub(super) async fn step(&self, step: &str) {
        self.send(BuildEvent::Step(step.into())).await;
    }

    pub(super) async fn info(&self, line: &str) {
        self.send(BuildEvent::Log { level: LogLevel::Info, message: tidy(line) }).await;
    }

    pub(super) async fn output(&self, lines: impl IntoIterator<Item = String>) {
        for message in lines {
            self.send(BuildEvent::Log { level: LogLevel::Info, message }).await;
        }
    }

    pub(super) async fn warn(&self, line: &str) {
        self.send(BuildEvent::Log { level: LogLevel::Warn, message: tidy(line) }).await;
    }

    /// One that finds no room is left out, since the next says more.
    pub(super) fn progress(&self, done: u64, total: u64) {
        let _ = self.0.try_send(BuildEvent::Progress { done, total });
    }
}
