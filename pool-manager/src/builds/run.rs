//! Takes a build through the queue and follows it on its runner.

use std::time::Duration;

use hotbed_protocol::{
    Error, ErrorKind, LogLevel, NodeId,
    node::{BUILD_PULSE, BuildEvent, BuildOrder, Built},
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{jobs::Job, queue::Request};
use crate::{
    Manager,
    error::catalog_failed,
    placement::{Needs, Wanted},
    templates::Found,
};

/// A runner that has missed this many pulses is taken for dead.
const MISSED_PULSES: u32 = 6;
const STORE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a template's build may wait for its turn.
const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);

/// An order, and what the pool manager alone knows about it.
pub(super) struct Errand<'a> {
    pub(super) job: &'a Job,
    pub(super) order: &'a BuildOrder,
    pub(super) parent: Option<&'a Found>,
    /// The template that it is for, whose last build's node has its steps cached.
    pub(super) template_id: &'a str,
    /// Its row in the catalog. A derived build has none until it is ready.
    pub(super) build_id: Option<&'a str>,
}

impl Manager {
    /// Gives nothing if the order's `unless` holds. The caller holds the snapshot's lock until it has published it.
    pub(super) async fn run(&self, errand: &Errand<'_>) -> Result<Option<Built>, Error> {
        let Errand { job, order, template_id, .. } = *errand;
        let limit = Duration::from_secs(self.builds.settings.timeout_s.into());
        let (mut place, patience) = (self.enqueue(self.request(errand)), if job.is_urgent { limit } else { MAX_WAIT });
        let no_turn = || Error::new(ErrorKind::Unavailable, format!("no node took it within {} s", patience.as_secs()));
        let node = match place.turn.try_recv() {
            Ok(node) => node,
            Err(_) => {
                job.journal.lock().write(LogLevel::Info, "Waiting for its turn on a node".into());
                tokio::select! {
                    biased;
                    reason = job.cancellation() => return Err(reason),
                    node = &mut place.turn => node.map_err(|_| no_turn())?,
                    () = sleep(patience) => return Err(no_turn()),
                }
            }
        };
        self.catalog.reserve_snapshot(&order.snapshot, &order.tenant, &node, None).await.map_err(catalog_failed)?;
        if let Some(id) = errand.build_id {
            self.templates.run_build(template_id, id).await.map_err(catalog_failed)?;
        }
        self.attend(errand, &node, limit).await
    }

    fn request(&self, errand: &Errand<'_>) -> Request {
        let template = self.templates.shelf().get(errand.template_id);
        let last = template.as_ref().and_then(|template| Some(template.builds.first()?.node.clone()));
        let (mut prefers, mut insists) = (Vec::new(), false);
        if let Some(wanted) = errand.parent.map(Found::wanted) {
            prefers = self.fleet.holders(wanted);
            match wanted {
                Wanted::Builtin(_) => prefers.clear(),
                Wanted::Held(_) => insists = !prefers.is_empty(),
                Wanted::Stored { maker, committed, .. } => {
                    prefers.push(maker.clone());
                    insists = !committed;
                }
            }
        }
        // The node of the last build comes first if it has the parent too.
        match prefers.iter().position(|node| Some(node) == last.as_ref()) {
            Some(place) => prefers[..=place].rotate_right(1),
            None => prefers.extend(last.filter(|_| !insists)),
        }
        // Its memory has to be captured where its sandboxes may run.
        let labels = template.iter().chain(errand.parent.map(|parent| &parent.template)).map(|it| &it.node_labels);
        if let Some(labels) = labels.into_iter().find(|labels| !labels.is_empty()) {
            let fit = self.fleet.builders(Needs { platform: None, labels });
            prefers.retain(|node| fit.contains(node));
            prefers.extend(fit.into_iter().filter(|_| !insists));
            insists = true;
        }
        Request { tenant: errand.job.tenant.clone(), is_urgent: errand.job.is_urgent, prefers, insists }
    }

    /// Returning hangs up, which calls the build off.
    async fn attend(&self, errand: &Errand<'_>, node: &NodeId, limit: Duration) -> Result<Option<Built>, Error> {
        let Errand { job, order, build_id, .. } = *errand;
        let (deadline, silence) = (Instant::now() + limit, MISSED_PULSES * BUILD_PULSE);
        let late = || {
            let message = format!("it ran for more than {} s (builds.timeout_s)", limit.as_secs());
            Error::new(ErrorKind::Invalid, message)
        };
        let silent =
            || Error::new(ErrorKind::Unavailable, format!("node {node} was silent for {} s", silence.as_secs()));
        let address = self.fleet.address(node)?;
        let mut events = tokio::select! {
            biased;
            reason = job.cancellation() => return Err(reason),
            events = self.runners.build(address, order, limit) => events?,
            () = sleep_until(deadline) => return Err(late()),
            () = sleep(silence) => return Err(silent()),
        };
        let (mut heard_at, mut store_at) = (Instant::now(), Instant::now() + STORE_INTERVAL);
        loop {
            if let Some(id) = build_id.filter(|_| store_at <= Instant::now()) {
                self.store_log(id, job).await;
                store_at = Instant::now() + STORE_INTERVAL;
            }
            let event = tokio::select! {
                biased;
                reason = job.cancellation() => return Err(reason),
                () = sleep_until(deadline) => return Err(late()),
                event = events.next() => event?,
                () = sleep_until(heard_at + silence) => return Err(silent()),
                () = sleep_until(store_at), if build_id.is_some() => continue,
            };
            heard_at = Instant::now();
            let mut journal = job.journal.lock();
            match event {
                BuildEvent::Step(step) => {
                    journal.enter(step);
                    // After a crash, the catalog names the step.
                    store_at = heard_at;
                }
                BuildEvent::Log { level, message } => journal.write(level, message),
                BuildEvent::Progress { done, total } => {
                    (journal.progress.downloaded_bytes, journal.progress.total_bytes) = (done, total);
                }
                BuildEvent::Pulse => {}
                BuildEvent::Built(built) => return Ok(Some(built)),
                BuildEvent::Unchanged => return Ok(None),
                BuildEvent::Failed(error) => return Err(error),
            }
        }
    }

    /// After a failure the next batch has these entries too.
    async fn store_log(&self, id: &str, job: &Job) {
        let Some(batch) = Some(job.journal.lock()).filter(|log| log.has_news()).map(|log| log.unstored()) else {
            return;
        };
        match self.catalog.store_log(id, &batch).await {
            Ok(()) => job.journal.lock().note_stored(batch),
            Err(error) => tracing::warn!("cannot store the log of build {id}: {error}"),
        }
    }
}
