//! Pauses, forks and snapshots.

use std::time::Duration;

use hotbed_protocol::{
    SandboxId,
    api::{
        Fork, ForkResult, MEMORY_BYTES_HEADER, NewSnapshot, Pause, Resume, Rollback, STOPPED_HEADER, SandboxDetail,
        Snapshot,
    },
    node::{Capture, Durability},
};
use reqwest::{Method, Response};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Client, Error,
    http::{json, send},
};

/// These calls may write all of a guest's memory, or start a hundred VMs.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The outcome of a fork or a snapshot.
#[derive(Debug)]
pub struct Captured<T> {
    /// What was made.
    pub made: T,
    /// What that cost the source, if the node said so.
    pub cost: Option<Capture>,
}

impl<T: DeserializeOwned> Captured<T> {
    async fn read(response: Response) -> Result<Self, Error> {
        let number = |name| response.headers().get(name)?.to_str().ok()?.parse().ok();
        let cost = number(STOPPED_HEADER).zip(number(MEMORY_BYTES_HEADER));
        let cost = cost.map(|(stopped_us, memory_bytes)| Capture { stopped_us, memory_bytes });
        Ok(Self { made: json(response).await?, cost })
    }
}

impl Client {
    pub(crate) async fn act(&self, id: &SandboxId, action: &str, body: &impl Serialize) -> Result<Response, Error> {
        send(self.call(Method::POST, &["sandboxes", id.as_str(), action]).json(body).timeout(CAPTURE_TIMEOUT)).await
    }

    /// Pauses a running sandbox.
    pub async fn pause(&self, id: &SandboxId, pause: &Pause) -> Result<(), Error> {
        self.act(id, "pause", pause).await.map(drop)
    }

    /// Describes a sandbox once its pause has reached `level`. The node answers sooner if that cannot be waited for.
    pub async fn get_at(&self, id: &SandboxId, level: Durability) -> Result<SandboxDetail, Error> {
        let request = self.call(Method::GET, &["sandboxes", id.as_str()]).query(&[("durability", level)]);
        json(send(request.timeout(CAPTURE_TIMEOUT)).await?).await
    }

    /// Resumes a paused sandbox. It is usable on return.
    pub async fn resume(&self, id: &SandboxId, resume: &Resume) -> Result<(), Error> {
        self.act(id, "resume", resume).await?.bytes().await.map(drop).map_err(Into::into)
    }

    /// Starts copies of a running sandbox. Each may fail alone.
    pub async fn fork(&self, id: &SandboxId, fork: &Fork) -> Result<Captured<Vec<ForkResult>>, Error> {
        Captured::read(self.act(id, "fork", fork).await?).await
    }

    /// Keeps a running sandbox's present state.
    pub async fn snapshot(&self, id: &SandboxId, new: &NewSnapshot) -> Result<Captured<Snapshot>, Error> {
        Captured::read(self.act(id, "snapshots", new).await?).await
    }

    /// Returns a sandbox to one of its snapshots.
    pub async fn rollback(&self, id: &SandboxId, rollback: &Rollback) -> Result<(), Error> {
        self.act(id, "rollback", rollback).await.map(drop)
    }

    /// Every snapshot, or those of one sandbox or name.
    pub async fn snapshots(&self, of: Option<&SandboxId>, name: Option<&str>) -> Result<Vec<Snapshot>, Error> {
        self.pages(&["snapshots"], &[("sandboxID", of.map(SandboxId::as_str)), ("name", name)]).await
    }

    /// The newest snapshots, from one page of up to 100.
    pub async fn newest_snapshots(&self, limit: u8) -> Result<Vec<Snapshot>, Error> {
        json(send(self.call(Method::GET, &["snapshots"]).query(&[("limit", limit)])).await?).await
    }

    /// Deletes a snapshot. Sandboxes that came from it go on.
    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["templates", snapshot])).await.map(drop)
    }
}
