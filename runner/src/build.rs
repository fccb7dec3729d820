//! Builds: from an image or a snapshot, through cached steps in a builder VM, to a snapshot that has booted.
//!
//! The host only downloads, decompresses and hashes. Whatever reads a tar or a filesystem runs in a guest.

mod builder;
mod expand;
mod finish;
mod function;
mod guest;
mod job;
mod log;
mod origin;
mod recapture;
mod source;
mod steps;
mod unpack;
mod workshop;

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use futures_util::stream;
use hotbed_images::snapshot::hash;
use hotbed_protocol::node::{BASE_STEP, BUILD_PULSE, BUILDS_PATH, BuildEvent, BuildOrder, Built, FINAL_STEP};

use self::{job::Job, log::Log, origin::Origin};
pub(crate) use self::{
    job::Works,
    recapture::{make_runnable, recapture_recent},
};
use crate::{Error, api::Shared, node::Node};

const MAX_ORDER: usize = 16 << 20;

pub(crate) fn routes() -> Router<Arc<Node>> {
    Router::new().route(BUILDS_PATH, post(begin).layer(DefaultBodyLimit::max(MAX_ORDER)))
}

async fn begin(State(node): Shared, Json(order): Json<BuildOrder>) -> Body {
    let (log, events) = Log::new();
    node.tasks.clone().spawn(async move {
        let job = Job { node, log, order };
        let outcome = tokio::select! {
            outcome = build(&job) => outcome,
            () = job.node.stopping.cancelled() => Err(Error::Stopping),
            () = job.log.unheard() => return,
        };
        let last = outcome.unwrap_or_else(|error| BuildEvent::Failed(error.into()));
        // A stop must not wait for a pool manager that reads nothing.
        let _ = tokio::time::timeout(BUILD_PULSE, job.log.send(last)).await;
    });
    Body::from_stream(stream::unfold(events, |mut events| async {
        let event = tokio::time::timeout(BUILD_PULSE, events.recv()).await.unwrap_or(Some(BuildEvent::Pulse))?;
        Some((Ok::<_, Infallible>(format!("{}\n", serde_json::json!(event))), events))
    }))
}

async fn build(job: &Job) -> Result<BuildEvent, Error> {
    let order = &job.order;
    job.log.step(BASE_STEP).await;
    let origin = Origin::open(job).await?;
    let mut drives = Vec::new();
    for drive in &order.drives {
        drives.push((drive, source::open(job, &drive.source).await?));
    }
    let digests: Vec<_> = drives.iter().map(|(_, image)| &image.digest).collect();
    let fingerprint = hash(serde_json::json!((origin.fingerprint(), digests)).to_string());
    if order.unless.as_ref() == Some(&fingerprint) {
        return Ok(BuildEvent::Unchanged);
    }

    let mut new_drives = Vec::new();
    for (drive, image) in drives {
        new_drives.push(unpack::drive(job, drive, image).await?);
    }
    let (mut workshop, mut draft) = origin.lay_out(job).await?;
    draft.add_drives(new_drives)?;
    for (number, step) in (1..).zip(&order.steps) {
        job.log.step(&format!("{number}")).await;
        steps::take(job, &mut workshop, &mut draft, number, step).await?;
    }

    job.log.step(FINAL_STEP).await;
    workshop.make_room(order.min_free_disk_mib).await?;
    let resources = workshop.resources();
    finish::capture(job, resources, workshop.finish(None), &draft).await?;
    let context = draft.context;
    Ok(BuildEvent::Built(Built {
        resources,
        default_user: context.user,
        default_workdir: context.workdir,
        fingerprint,
    }))
}
