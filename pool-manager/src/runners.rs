//! Calls to runners, over connections that are kept open.

use std::{
    collections::VecDeque,
    convert::identity,
    fmt::Display,
    net::SocketAddr,
    time::{Duration, Instant},
};

use hotbed_link::Link;
use hotbed_protocol::{
    Error, ErrorKind, LogEntry, Metric, NodeId, SandboxId, Secret, SnapshotId,
    function::{CALLS_PATH, Call, Fault, Outcome},
    network::Egress,
    node::{
        Arrive, BUILDS_PATH, BuildEvent, BuildOrder, Epoch, Fork, Forked, KeptRecord, Pause, Remains, Resume, Resumed,
        Rollback, SetDeadline, SetEgress, SnapshotTaken, Start, Started, Status, TakeSnapshot, Wait,
    },
};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};

use crate::{fleet::Fleet, roster::Roster};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for a hundred forks, to save a large guest or to fetch one, on a host that is emulated and busy.
const CALL_TIMEOUT: Duration = Duration::from_secs(900);
/// A status is read without the guest's help, and a report may be waiting for the answer.
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(120);
/// A node may report, and yet take no call.
const RESTART_TIMEOUT: Duration = Duration::from_secs(20);
const RESTART_POLL: Duration = Duration::from_millis(50);
const MAX_EVENT_BYTES: usize = 1 << 20;

pub(crate) struct Runners {
    client: Client,
    link: Link,
    cluster_token: Secret,
}

/// One sandbox on one runner. A runner that does not answer reads as `Unavailable`.
pub(crate) struct Remote<'a> {
    runners: &'a Runners,
    target: Target<'a>,
    id: &'a SandboxId,
    epoch: Epoch,
}

/// Which runner a call goes to.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    /// The call is tried once.
    Address(SocketAddr),
    /// The call waits for a runner that is restarting, until its node counts as silent.
    Node { id: &'a NodeId, fleet: &'a Fleet, roster: &'a Roster },
}

impl Target<'_> {
    /// Waits for a node that has yet to report to this pool manager.
    pub(crate) async fn address(self) -> Result<SocketAddr, Error> {
        let (id, fleet, roster) = match self {
            Self::Address(address) => return Ok(address),
            Self::Node { id, fleet, roster } => (id, fleet, roster),
        };
        while roster.is_expected(id) {
            tokio::time::sleep(RESTART_POLL).await;
        }
        fleet.address(id)
    }

    /// Fails if its node is silent.
    pub(crate) fn check(self) -> Result<(), Error> {
        if let Self::Node { id, roster, .. } = self
            && let Some(silence) = roster.silence_of(id)
        {
            let message = format!("its node {id} has not reported for {} s", silence.as_secs());
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }
}

/// The news of a build. Dropping it calls the build off.
pub(crate) struct Events {
    address: SocketAddr,
    response: Response,
    unread: VecDeque<u8>,
}

impl Runners {
    pub(crate) fn new(cluster_token: Secret, link: Link) -> reqwest::Result<Self> {
        let client = link.client().pool_idle_timeout(None).pool_max_idle_per_host(32);
        Ok(Self { client: client.connect_timeout(CONNECT_TIMEOUT).timeout(CALL_TIMEOUT).build()?, link, cluster_token })
    }

    pub(crate) fn at<'a>(&'a self, target: Target<'a>, id: &'a SandboxId, epoch: Epoch) -> Remote<'a> {
        Remote { runners: self, target, id, epoch }
    }

    pub(crate) async fn delete_snapshot(&self, address: SocketAddr, id: &SnapshotId) -> Result<(), Error> {
        let request = self.request(Method::DELETE, address, &format!("/v1/snapshots/{id}"));
        send(address, request.timeout(REMOVAL_TIMEOUT)).await.map(drop)
    }

    pub(crate) async fn clear_remains(&self, address: SocketAddr, remains: &Remains) -> Result<(), Error> {
        let request = self.request(Method::POST, address, "/v1/remains").json(remains);
        send(address, request.timeout(REMOVAL_TIMEOUT)).await.map(drop)
    }

    /// The caller ends the build after `limit`.
    pub(crate) async fn build(
        &self,
        address: SocketAddr,
        order: &BuildOrder,
        limit: Duration,
    ) -> Result<Events, Error> {
        let request = self.request(Method::POST, address, BUILDS_PATH).json(order);
        let response = send(address, request.timeout(limit + CALL_TIMEOUT)).await?;
        Ok(Events { address, response, unread: VecDeque::new() })
    }

    pub(crate) async fn call(&self, address: SocketAddr, call: &Call) -> Outcome {
        let request = self.request(Method::POST, address, CALLS_PATH).json(call);
        let outcome = async { request.timeout(call.plan.patience()).send().await?.error_for_status()?.json().await };
        outcome.await.unwrap_or_else(|error: reqwest::Error| {
            let is_unsent = error.is_connect() || error.is_status();
            Outcome::Failed(Fault::of_a_silent_runner(is_unsent))
        })
    }

    fn request(&self, method: Method, address: SocketAddr, path: &str) -> RequestBuilder {
        let request = self.client.request(method, self.link.origin(address) + path);
        request.headers(hotbed_observe::carried()).bearer_auth(self.cluster_token.expose())
    }
}

impl Events {
    /// It can be cancelled. A build's last event is the last to ask for.
    pub(crate) async fn next(&mut self) -> Result<BuildEvent, Error> {
        let failed = |kind, what: &str| Error::new(kind, format!("the runner at {} {what}", self.address));
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let event = serde_json::from_slice(&Vec::from_iter(self.unread.drain(..=end)));
                return event.map_err(|error| failed(ErrorKind::Internal, &format!("sent a bad event: {error}")));
            }
            if self.unread.len() > MAX_EVENT_BYTES {
                return Err(failed(ErrorKind::Internal, &format!("sent an event of over {MAX_EVENT_BYTES} bytes")));
            }
            match self.response.chunk().await {
                Ok(Some(piece)) => self.unread.extend(piece.iter()),
                Ok(None) | Err(_) => return Err(failed(ErrorKind::Unavailable, "went away")),
            }
        }
    }
}

impl Remote<'_> {
    pub(crate) async fn start(&self, start: &Start) -> Result<Started, Error> {
        read(self.send(Method::PUT, "", |request| request.json(start)).await?).await
    }

    pub(crate) async fn status(&self) -> Result<Status, Error> {
        self.look("").await
    }

    pub(crate) async fn record(&self) -> Result<Option<KeptRecord>, Error> {
        self.look("/record").await
    }

    pub(crate) async fn kill(&self) -> Result<(), Error> {
        self.send(Method::DELETE, &format!("?epoch={}", self.epoch), identity).await.map(drop)
    }

    pub(crate) async fn set_deadline(&self, deadline: SetDeadline) -> Result<Status, Error> {
        read(self.send(Method::PUT, "/deadline", |request| request.json(&deadline)).await?).await
    }

    pub(crate) async fn set_egress(&self, egress: &Egress, record: Option<String>) -> Result<(), Error> {
        let change = SetEgress { epoch: self.epoch, egress: egress.clone(), record };
        self.send(Method::PUT, "/egress", |request| request.json(&change)).await.map(drop)
    }

    pub(crate) async fn pause(&self, pause: Pause) -> Result<Status, Error> {
        self.post("/pause", &pause).await
    }

    pub(crate) async fn wait(&self, wait: Wait) -> Result<Status, Error> {
        self.post("/wait", &wait).await
    }

    pub(crate) async fn resume(&self, resume: Resume) -> Result<Resumed, Error> {
        self.post("/resume", &resume).await
    }

    pub(crate) async fn fork(&self, fork: &Fork) -> Result<Forked, Error> {
        self.post("/fork", fork).await
    }

    pub(crate) async fn take_snapshot(&self, take: &TakeSnapshot) -> Result<SnapshotTaken, Error> {
        self.post("/snapshots", take).await
    }

    pub(crate) async fn rollback(&self, rollback: &Rollback) -> Result<Status, Error> {
        self.post("/rollback", rollback).await
    }

    pub(crate) async fn arrive(&self, arrive: Arrive) -> Result<Status, Error> {
        self.post("/arrival", &arrive).await
    }

    pub(crate) async fn metrics(&self) -> Result<Vec<Metric>, Error> {
        read(self.send(Method::GET, "/metrics", identity).await?).await
    }

    pub(crate) async fn logs(&self) -> Result<Vec<LogEntry>, Error> {
        read(self.send(Method::GET, "/logs", identity).await?).await
    }

    async fn look<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        let rest = format!("{path}?epoch={}", self.epoch);
        read(self.send(Method::GET, &rest, |request| request.timeout(STATUS_TIMEOUT)).await?).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: &(impl Serialize + Sync)) -> Result<T, Error> {
        read(self.send(Method::POST, path, |request| request.json(body)).await?).await
    }

    async fn send(
        &self,
        method: Method,
        rest: &str,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Error> {
        let path = format!("/v1/sandboxes/{}{rest}", self.id);
        let (began, is_patient) = (Instant::now(), matches!(self.target, Target::Node { .. }));
        loop {
            let address = self.target.address().await?;
            self.target.check()?;
            match attempt(address, complete(self.runners.request(method.clone(), address, &path))).await {
                Err(error)
                    if error.kind == ErrorKind::Restarting && is_patient && began.elapsed() < RESTART_TIMEOUT =>
                {
                    tokio::time::sleep(RESTART_POLL).await;
                }
                outcome => return outcome.map_err(without_retry),
            }
        }
    }
}

async fn read<T: DeserializeOwned>(response: Response) -> Result<T, Error> {
    let url = response.url().authority().to_owned();
    response.json().await.map_err(|error| no_answer(url, error))
}

async fn send(address: SocketAddr, request: RequestBuilder) -> Result<Response, Error> {
    attempt(address, request).await.map_err(without_retry)
}

fn without_retry(error: Error) -> Error {
    if error.kind == ErrorKind::Restarting { Error::new(ErrorKind::Unavailable, error.message) } else { error }
}

/// Fails with `Restarting` if the runner has done nothing, and the next one may.
async fn attempt(address: SocketAddr, request: RequestBuilder) -> Result<Response, Error> {
    let response = request.send().await.map_err(|error| {
        let kind = if error.is_connect() { ErrorKind::Restarting } else { ErrorKind::Unavailable };
        Error::new(kind, no_answer(address, error).message)
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let unreadable = |_| Error::new(ErrorKind::Internal, format!("the runner at {address} answered {status}"));
    Err(response.json().await.unwrap_or_else(unreadable))
}

fn no_answer(address: impl Display, error: reqwest::Error) -> Error {
    let cause = Error::from_cause(ErrorKind::Unavailable, &error.without_url());
    Error::new(cause.kind, format!("the runner at {address} did not answer: {cause}"))
}
