//! The fake runner's builds. They succeed at once, unless a test takes them in hand.

use std::{convert::Infallible, sync::Arc};

use axum::{Json, body::Body, extract::State};
use hotbed_protocol::{
    Error, ErrorKind, LogLevel,
    node::{BuildEvent, BuildOrder, BuildOrigin, Built, Resources},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Runner, until};

#[derive(Default)]
pub(crate) struct Workshop {
    /// Every build that it was asked for.
    pub(crate) jobs: Mutex<Vec<Job>>,
    /// While set, a build waits for the test.
    pub(crate) by_hand: Mutex<bool>,
    /// What the images are now.
    pub(crate) fingerprint: Mutex<String>,
    /// While set, a build fails with it.
    pub(crate) failure: Mutex<Option<ErrorKind>>,
}

#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) order: BuildOrder,
    /// Nothing stands for the end of the connection.
    events: mpsc::UnboundedSender<Option<BuildEvent>>,
}

impl Workshop {
    /// Waits for the build with this place among all, from 0.
    pub(crate) async fn job(&self, place: usize) -> Job {
        until(async || self.count() > place).await;
        self.jobs.lock()[place].clone()
    }

    pub(crate) fn count(&self) -> usize {
        self.jobs.lock().len()
    }

    pub(crate) fn last(&self) -> BuildOrder {
        self.jobs.lock().last().unwrap().order.clone()
    }
}

impl Job {
    pub(crate) fn send(&self, event: BuildEvent) {
        let _ = self.events.send(Some(event));
    }

    pub(crate) fn step(&self, step: &str) {
        self.send(BuildEvent::Step(step.into()));
    }

    pub(crate) fn log(&self, level: LogLevel, line: impl ToString) {
        self.send(BuildEvent::Log { level, message: line.to_string() });
    }

    pub(crate) fn fail(&self, kind: ErrorKind) {
        self.send(BuildEvent::Failed(Error::new(kind, "scripted")));
    }

    pub(crate) fn vanish(&self) {
        self.events.send(None).unwrap();
    }

    pub(crate) async fn called_off(&self) {
        until(async || self.events.is_closed()).await;
    }

    pub(crate) fn succeed(&self, runner: &Runner) {
        let BuildOrder { snapshot, vcpus, memory_mib, disk_mib, from, .. } = self.order.clone();
        let (BuildOrigin::Image { user, .. } | BuildOrigin::Snapshot { user, .. }) = from;
        runner.taken.lock().push(snapshot);
        self.send(BuildEvent::Built(Built {
            resources: Resources {
                vcpus: vcpus.unwrap_or(2),
                memory_mib: memory_mib.unwrap_or(1024),
                disk_mib: disk_mib.unwrap_or(20480),
            },
            default_user: user,
            default_workdir: None,
            fingerprint: runner.workshop.fingerprint.lock().clone(),
        }));
    }
}

pub(super) async fn build(State(runner): State<Arc<Runner>>, Json(order): Json<BuildOrder>) -> Body {
    let ((events, sent), workshop) = (mpsc::unbounded_channel(), &runner.workshop);
    let job = Job { order, events };
    let is_unchanged = job.order.unless.as_ref() == Some(&workshop.fingerprint.lock());
    workshop.jobs.lock().push(job.clone());
    job.step("base");
    match *workshop.failure.lock() {
        _ if *workshop.by_hand.lock() => {}
        Some(kind) => job.fail(kind),
        None if is_unchanged => job.send(BuildEvent::Unchanged),
        None => job.succeed(&runner),
    }
    Body::from_stream(futures_util::stream::unfold(sent, |mut sent| async {
        let event = sent.recv().await.flatten()?;
        Some((Ok::<_, Infallible>(format!("{}\n", serde_json::json!(event))), sent))
    }))
}
