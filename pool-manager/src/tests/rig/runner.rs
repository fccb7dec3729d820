//! A runner that keeps a map where a real one keeps VMs.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::StatusCode,
    middleware,
    routing::{delete, get, post, put},
};
use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId, SnapshotId,
    function::{CALLS_PATH, Call, Outcome},
    network::Egress,
    node::{
        Arrive, Capture, Durability, Epoch, Fork, Forked, HeldSandbox, HeldSnapshot, KeptRecord, Labels, OnDeadline,
        PauseCause, Paused, PoolUse, Pools, Report, Resources, Resume, Resumed, Rollback, SetDeadline, SetEgress,
        SnapshotTaken, Start, Started, State as Doing, Status, TakeSnapshot, Wait, egress_digest,
    },
};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::RwLock};

use super::workshop::{self, Workshop};

pub(crate) struct Runner {
    pub(crate) id: NodeId,
    address: SocketAddr,
    pub(crate) snapshot: SnapshotId,
    pub(crate) vms: Mutex<BTreeMap<SandboxId, Status>>,
    /// Of those that have come from another node.
    epochs: Mutex<BTreeMap<SandboxId, Epoch>>,
    records: Mutex<BTreeMap<SandboxId, KeptRecord>>,
    /// Whether a pause is committed for one who waits for that.
    pub(crate) commits: Mutex<bool>,
    pub(crate) labels: Mutex<Labels>,
    pub(crate) platform: Mutex<Option<String>>,
    pub(crate) taken: Mutex<Vec<SnapshotId>>,
    pub(crate) rules: Mutex<BTreeMap<SandboxId, Egress>>,
    /// How many children of each fork start.
    pub(crate) room_for_children: Mutex<usize>,
    /// What each pause and each snapshot stores.
    pub(crate) bytes_of_each: Mutex<u64>,
    /// How many resumes discarded the memory.
    pub(crate) boots: Mutex<usize>,
    /// Every snapshot that it was asked to start.
    pub(crate) started: Mutex<Vec<SnapshotId>>,
    /// How many of those it has reported.
    told_starts: Mutex<usize>,
    /// Those that it answers are nowhere to be found.
    pub(crate) lost: Mutex<Vec<SnapshotId>>,
    /// Those that it has removed.
    pub(crate) removed: Mutex<Vec<SnapshotId>>,
    pub(crate) workshop: Workshop,
    /// Every call that a function has had.
    pub(crate) invoked: Mutex<Vec<Call>>,
    calls: Mutex<usize>,
    /// While set, every call fails with it.
    pub(crate) refusal: Mutex<Option<ErrorKind>>,
    /// While set, a resume does its work and its answer is lost.
    pub(crate) resumes_unheard: Mutex<bool>,
    /// While held for writing, a start, fork, snapshot, wait or call has done its work and does not answer.
    pub(crate) gate: RwLock<()>,
}

impl Runner {
    pub(crate) async fn start() -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let runner = Arc::new(Self {
            id: NodeId::random(),
            address: listener.local_addr().unwrap(),
            snapshot: SnapshotId::random(),
            vms: Mutex::default(),
            epochs: Mutex::default(),
            records: Mutex::default(),
            commits: Mutex::default(),
            labels: Mutex::default(),
            platform: Mutex::default(),
            taken: Mutex::default(),
            rules: Mutex::default(),
            room_for_children: Mutex::new(1),
            bytes_of_each: Mutex::default(),
            boots: Mutex::default(),
            started: Mutex::default(),
            told_starts: Mutex::default(),
            lost: Mutex::default(),
            removed: Mutex::default(),
            workshop: Workshop::default(),
            invoked: Mutex::default(),
            calls: Mutex::default(),
            refusal: Mutex::default(),
            resumes_unheard: Mutex::default(),
            gate: RwLock::default(),
        });
        let router = Router::new()
            .route("/v1/sandboxes/{id}", put(start).get(status).delete(kill))
            .route("/v1/sandboxes/{id}/deadline", put(set_deadline))
            .route("/v1/sandboxes/{id}/egress", put(set_egress))
            .route("/v1/sandboxes/{id}/pause", post(pause))
            .route("/v1/sandboxes/{id}/wait", post(wait))
            .route("/v1/sandboxes/{id}/arrival", post(arrive))
            .route("/v1/sandboxes/{id}/record", get(record))
            .route("/v1/remains", post(async || ()))
            .route("/v1/sandboxes/{id}/resume", post(resume))
            .route("/v1/sandboxes/{id}/rollback", post(rollback))
            .route("/v1/sandboxes/{id}/fork", post(fork))
            .route("/v1/sandboxes/{id}/snapshots", post(take_snapshot))
            .route("/v1/sandboxes/{id}/metrics", get(metrics))
            .route("/v1/sandboxes/{id}/logs", get(logs))
            .route("/v1/builds", post(workshop::build))
            .route(CALLS_PATH, post(call))
            .layer(middleware::map_request_with_state(runner.clone(), count))
            .route("/v1/snapshots/{id}", delete(delete_snapshot));
        tokio::spawn(axum::serve(listener, router.with_state(runner.clone())).into_future());
        runner
    }

    /// How many calls it has had, but for removals, which come at any time.
    pub(crate) fn calls(&self) -> usize {
        *self.calls.lock()
    }

    /// How many of its sandboxes run.
    pub(crate) fn running(&self) -> usize {
        self.vms.lock().values().filter(|status| running_until(&status.state).is_ok()).count()
    }

    pub(crate) fn report(&self) -> Report {
        let resources = Resources { vcpus: 2, memory_mib: 1024, disk_mib: 20480 };
        let snapshot = |id: &SnapshotId| {
            let builtin = (id == &self.snapshot).then(|| "base".into());
            HeldSnapshot {
                id: id.clone(),
                builtin,
                resources,
                warm: 0,
                durability: Durability::Committed,
                stored_bytes: *self.bytes_of_each.lock(),
            }
        };
        let sandbox = |(id, status): (&SandboxId, &Status)| HeldSandbox {
            id: id.clone(),
            epoch: self.epochs.lock().get(id).copied().unwrap_or(1),
            status: status.clone(),
            stored_bytes: running_until(&status.state).map_or(*self.bytes_of_each.lock(), |_| 0),
            egress_digest: self.rules.lock().get(id).map_or(0, egress_digest),
        };
        let start = |snapshot: &SnapshotId| PoolUse {
            snapshot: snapshot.clone(),
            starts_ms_ago: vec![0],
            refill_ms: 0,
            warm_mib: 64,
        };
        let started = self.started.lock();
        let used =
            started[std::mem::replace(&mut *self.told_starts.lock(), started.len())..].iter().map(start).collect();
        Report {
            node: self.id.clone(),
            address: self.address,
            vmm: "none".into(),
            emulated: true,
            max_sandboxes: 100,
            snapshots: std::iter::once(&self.snapshot).chain(self.taken.lock().iter()).map(snapshot).collect(),
            sandboxes: self.vms.lock().iter().map(sandbox).collect(),
            ended: Vec::new(),
            pools: Pools { budget_mib: 4096, lanes: 1, used },
            services: Vec::new(),
            platform: self.platform.lock().clone(),
            labels: self.labels.lock().clone(),
            peers: None,
            memory: None,
            membership: Default::default(),
        }
    }

    /// Takes a sandbox from another runner under the next epoch, as in a move of which the catalog knows nothing.
    pub(crate) fn take_from(&self, other: &Self, id: &SandboxId) {
        self.vms.lock().extend(other.vms.lock().remove_entry(id));
        self.records.lock().extend(other.records.lock().remove_entry(id));
        self.epochs.lock().insert(id.clone(), other.epochs.lock().remove(id).unwrap_or(1) + 1);
    }

    /// Pauses a sandbox as of `at`, without telling anyone.
    pub(crate) fn pause(&self, id: &SandboxId, cause: PauseCause, at: Timestamp) -> Reply<Json<Status>> {
        let durability = Durability::Resident;
        let pause = |left| Paused { at, cause, memory: true, unresponsive: false, left, durability, failure: None };
        self.change(id, |state| running_until(state).map(|deadline| Doing::Paused(pause(at.duration_until(deadline)))))
    }

    fn change(&self, id: &SandboxId, change: impl FnOnce(&Doing) -> Reply<Doing>) -> Reply<Json<Status>> {
        self.admit()?;
        let mut vms = self.vms.lock();
        let status = vms.get_mut(id).ok_or_else(|| failure(ErrorKind::NotFound))?;
        *status = Status::new(status.revision + 1, change(&status.state)?);
        Ok(Json(status.clone()))
    }

    fn keep_record(&self, id: &SandboxId, record: Option<String>, on_deadline: OnDeadline) {
        self.records.lock().insert(id.clone(), KeptRecord { record: record.unwrap(), on_deadline });
    }

    fn require_running(&self, id: &SandboxId) -> Reply<()> {
        running_until(&self.vms.lock().get(id).ok_or_else(|| failure(ErrorKind::NotFound))?.state).map(drop)
    }

    fn admit(&self) -> Reply<()> {
        self.refusal.lock().map_or(Ok(()), |kind| Err(failure(kind)))
    }
}

const CAPTURE: Capture = Capture { stopped_us: 1, memory_bytes: 2 };

type Reply<T> = Result<T, (StatusCode, Json<Error>)>;
type Shared = State<Arc<Runner>>;

fn failure(kind: ErrorKind) -> (StatusCode, Json<Error>) {
    (StatusCode::from_u16(kind.status()).unwrap(), Json(Error::new(kind, "scripted")))
}

async fn count(State(runner): Shared, request: Request) -> Request {
    *runner.calls.lock() += 1;
    request
}

async fn start(State(runner): Shared, Path(id): Path<SandboxId>, Json(start): Json<Start>) -> Reply<Json<Started>> {
    runner.admit()?;
    if runner.lost.lock().contains(&start.snapshot) {
        return Err(failure(ErrorKind::NotFound));
    }
    runner.started.lock().push(start.snapshot);
    runner.keep_record(&id, start.record, start.on_deadline);
    runner.rules.lock().insert(id.clone(), start.egress);
    runner.vms.lock().insert(id, running(start.deadline));
    drop(runner.gate.read().await);
    Ok(Json(Started { warm: false }))
}

fn running(deadline: Timestamp) -> Status {
    Status::new(1, Doing::Running { deadline })
}

fn running_until(state: &Doing) -> Reply<Timestamp> {
    if let Doing::Running { deadline } = state { Ok(*deadline) } else { Err(failure(ErrorKind::Paused)) }
}

async fn status(State(runner): Shared, Path(id): Path<SandboxId>) -> Reply<Json<Status>> {
    runner.admit()?;
    runner.vms.lock().get(&id).cloned().map(Json).ok_or_else(|| failure(ErrorKind::NotFound))
}

async fn record(State(runner): Shared, Path(id): Path<SandboxId>) -> Json<Option<KeptRecord>> {
    Json(runner.records.lock().get(&id).cloned())
}

async fn wait(State(runner): Shared, Path(id): Path<SandboxId>, Json(wait): Json<Wait>) -> Reply<Json<Status>> {
    if let Some(Status { revision, state: Doing::Paused(pause), .. }) = runner.vms.lock().get_mut(&id)
        && (wait.durability < Durability::Committed || *runner.commits.lock())
    {
        (*revision, pause.durability) = (*revision + 1, pause.durability.max(wait.durability));
    }
    drop(runner.gate.read().await);
    status(State(runner), Path(id)).await
}

async fn arrive(State(runner): Shared, Path(id): Path<SandboxId>, Json(arrive): Json<Arrive>) -> Reply<Json<Status>> {
    runner.admit()?;
    let (at, cause, durability, left) =
        (arrive.paused_at, PauseCause::Requested, Durability::Committed, Default::default());
    let pause = Paused { at, cause, memory: true, unresponsive: false, left, durability, failure: None };
    runner.epochs.lock().insert(id.clone(), arrive.epoch);
    runner.vms.lock().insert(id.clone(), Status::new(1, Doing::Paused(pause)));
    status(State(runner), Path(id)).await
}

async fn set_deadline(
    State(runner): Shared,
    Path(id): Path<SandboxId>,
    Json(set): Json<SetDeadline>,
) -> Reply<Json<Status>> {
    runner.change(&id, |state| running_until(state).map(|_| Doing::Running { deadline: set.deadline }))
}

/// A refusal comes too late, as when a reply is lost.
async fn set_egress(State(runner): Shared, Path(id): Path<SandboxId>, Json(set): Json<SetEgress>) -> Reply<()> {
    runner.require_running(&id)?;
    runner.rules.lock().insert(id, set.egress);
    runner.admit()
}

async fn pause(State(runner): Shared, Path(id): Path<SandboxId>) -> Reply<Json<Status>> {
    runner.pause(&id, PauseCause::Requested, Timestamp::now())
}

async fn resume(State(runner): Shared, Path(id): Path<SandboxId>, Json(resume): Json<Resume>) -> Reply<Json<Resumed>> {
    let mut before = None;
    let Json(status) = runner.change(&id, |state| {
        before = running_until(state).ok();
        Ok(Doing::Running { deadline: before.map_or(resume.deadline, |before| before.max(resume.deadline)) })
    })?;
    *runner.boots.lock() += usize::from(before.is_none() && !resume.memory);
    if *runner.resumes_unheard.lock() {
        return Err(failure(ErrorKind::Unavailable));
    }
    Ok(Json(Resumed { was_paused: before.is_none(), status }))
}

async fn rollback(State(runner): Shared, Path(id): Path<SandboxId>, Json(to): Json<Rollback>) -> Reply<Json<Status>> {
    runner.change(&id, |state| Ok(Doing::Running { deadline: running_until(state).unwrap_or(to.deadline) }))
}

/// The children get the rules that their parent has once the gate is open.
async fn fork(State(runner): Shared, Path(id): Path<SandboxId>, Json(fork): Json<Fork>) -> Reply<Json<Forked>> {
    runner.require_running(&id)?;
    let (started, refused) = fork.children.split_at(fork.children.len().min(*runner.room_for_children.lock()));
    if fork.whole && !refused.is_empty() {
        return Err(failure(ErrorKind::Full));
    }
    runner.vms.lock().extend(started.iter().map(|child| (child.id.clone(), running(Timestamp::MAX))));
    started.iter().for_each(|child| runner.keep_record(&child.id, child.record.clone(), child.on_deadline));
    drop(runner.gate.read().await);
    let rules = runner.rules.lock()[&id].clone();
    runner.rules.lock().extend(started.iter().map(|child| (child.id.clone(), rules.clone())));
    let refused = refused.iter().map(|_| Err(Error::new(ErrorKind::Full, "scripted")));
    let children = started.iter().map(|_| Ok(running(Timestamp::MAX))).chain(refused).collect();
    Ok(Json(Forked { capture: CAPTURE, children }))
}

/// Each program answers with the status that it is sent.
async fn call(State(runner): Shared, Json(call): Json<Call>) -> Json<Outcome> {
    let body = call.message.body.clone();
    runner.invoked.lock().push(call);
    drop(runner.gate.read().await);
    Json(Outcome::Answered { status: serde_json::from_slice(&body).unwrap_or(200), content_type: None, body })
}

async fn metrics() -> Json<Value> {
    Json(json!([{
        "timestamp": Timestamp::UNIX_EPOCH, "timestampUnix": 0, "cpuCount": 2, "cpuUsedPct": 1.0, "memUsed": 1,
        "memTotal": 2, "memCache": 0, "diskUsed": 1, "diskTotal": 2,
    }]))
}

async fn logs(State(runner): Shared, Path(id): Path<SandboxId>) -> Reply<Json<Value>> {
    runner.require_running(&id)?;
    Ok(Json(json!([{ "timestamp": Timestamp::UNIX_EPOCH, "level": "info", "message": id, "fields": {} }])))
}

/// A refusal comes too late, as when a reply is lost.
async fn take_snapshot(
    State(runner): Shared,
    Path(id): Path<SandboxId>,
    Json(take): Json<TakeSnapshot>,
) -> Reply<Json<SnapshotTaken>> {
    runner.require_running(&id)?;
    runner.taken.lock().push(take.snapshot);
    drop(runner.gate.read().await);
    runner.admit().map(|()| Json(SnapshotTaken { capture: CAPTURE, durability: take.durability }))
}

async fn delete_snapshot(State(runner): Shared, Path(id): Path<SnapshotId>) -> Reply<()> {
    runner.admit()?;
    runner.taken.lock().retain(|taken| *taken != id);
    runner.removed.lock().push(id);
    Ok(())
}

async fn kill(State(runner): Shared, Path(id): Path<SandboxId>) -> Reply<()> {
    runner.admit()?;
    runner.vms.lock().remove(&id).map(drop).ok_or_else(|| failure(ErrorKind::NotFound))
}
