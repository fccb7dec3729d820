//! A real pool manager, and runners that keep a map where a real one keeps VMs.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{delete, post, put},
};
use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId, Secret, SnapshotId,
    node::{
        Capture, Durability, Fork, Forked, HeldSandbox, HeldSnapshot, Orders, PauseCause, Paused, REPORTS_PATH, Report,
        Resources, Resume, Resumed, SetDeadline, SnapshotTaken, Start, Started, State as Doing, Status, TakeSnapshot,
    },
};
use jiff::Timestamp;
use parking_lot::Mutex;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::RwLock, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::{API_KEY_FILE, Manager, PoolManager, Settings};

const TOKEN: &str = "cluster";

pub(super) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect("the condition never held");
}

/// A reply's status and body.
pub(super) async fn send(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap_or_default())
}

pub(super) struct Rig {
    pub(super) manager: Arc<Manager>,
    pub(super) dir: TempDir,
    pub(super) key: String,
    address: SocketAddr,
    client: Client,
    stop: CancellationToken,
    serving: JoinHandle<std::io::Result<()>>,
}

impl Rig {
    pub(super) async fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap(), Settings::default()).await
    }

    pub(super) async fn open(dir: TempDir, settings: Settings) -> Self {
        let opened = PoolManager::open(settings, dir.path(), Secret::from(TOKEN.to_owned())).await.unwrap();
        let (listener, stop) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), CancellationToken::new());
        Self {
            manager: opened.0.clone(),
            key: std::fs::read_to_string(dir.path().join(API_KEY_FILE)).unwrap_or_default().trim().into(),
            address: listener.local_addr().unwrap(),
            client: Client::builder().no_proxy().build().unwrap(),
            serving: tokio::spawn(opened.serve(listener, stop.clone())),
            stop,
            dir,
        }
    }

    pub(super) async fn stop(self) -> TempDir {
        self.stop.cancel();
        self.serving.await.unwrap().unwrap();
        self.dir
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address)).header("x-api-key", &self.key)
    }

    pub(super) fn internal(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, path).bearer_auth(TOKEN)
    }

    pub(super) async fn get(&self, path: &str) -> (u16, Value) {
        send(self.request(Method::GET, path)).await
    }

    pub(super) fn creating(&self) -> RequestBuilder {
        self.request(Method::POST, "/v2/sandboxes").json(&json!({ "templateID": "base" }))
    }

    pub(super) async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        send(self.request(Method::POST, path).json(&body)).await
    }

    pub(super) async fn create(&self) -> SandboxId {
        self.create_with(json!({})).await
    }

    pub(super) async fn create_with(&self, mut fields: Value) -> SandboxId {
        fields["templateID"] = json!("base");
        let (status, body) = self.post("/v2/sandboxes", fields).await;
        assert_eq!(status, 201, "{body}");
        body["sandboxID"].as_str().unwrap().parse().unwrap()
    }

    pub(super) async fn hear(&self, report: &Report) -> Orders {
        let (status, body) = send(self.internal(Method::POST, REPORTS_PATH).json(report)).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_value(body).unwrap()
    }

    /// A new runner, which has reported once.
    pub(super) async fn runner(&self) -> Arc<Runner> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let runner = Arc::new(Runner {
            id: NodeId::random(),
            address: listener.local_addr().unwrap(),
            snapshot: SnapshotId::random(),
            vms: Mutex::default(),
            taken: Mutex::default(),
            refusal: Mutex::default(),
            gate: RwLock::default(),
        });
        let router = Router::new()
            .route("/v1/sandboxes/{id}", put(start).get(status).delete(kill))
            .route("/v1/sandboxes/{id}/pause", post(pause))
            .route("/v1/sandboxes/{id}/resume", post(resume))
            .route("/v1/sandboxes/{id}/fork", post(fork))
            .route("/v1/sandboxes/{id}/snapshots", post(take_snapshot))
            .route("/v1/snapshots/{id}", delete(delete_snapshot))
            .route("/v1/sandboxes/{id}/deadline", put(set_deadline));
        tokio::spawn(axum::serve(listener, router.with_state(runner.clone())).into_future());
        self.hear(&runner.report()).await;
        runner
    }
}

pub(super) struct Runner {
    pub(super) id: NodeId,
    address: SocketAddr,
    pub(super) snapshot: SnapshotId,
    pub(super) vms: Mutex<BTreeMap<SandboxId, Status>>,
    pub(super) taken: Mutex<Vec<SnapshotId>>,
    /// While set, every call fails with it.
    pub(super) refusal: Mutex<Option<ErrorKind>>,
    /// While held for writing, a start, fork or snapshot has done its work and does not answer.
    pub(super) gate: RwLock<()>,
}

impl Runner {
    pub(super) fn report(&self) -> Report {
        let resources = Resources { vcpus: 2, memory_mib: 1024, disk_mib: 20480 };
        let snapshot = |id: &SnapshotId| {
            let builtin = (id == &self.snapshot).then(|| "base".into());
            HeldSnapshot {
                id: id.clone(),
                builtin,
                resources,
                warm: 0,
                durability: Durability::Committed,
                stored_bytes: 0,
            }
        };
        let sandbox = |(id, status): (&SandboxId, &Status)| HeldSandbox {
            id: id.clone(),
            epoch: 1,
            status: status.clone(),
            stored_bytes: 0,
        };
        Report {
            node: self.id.clone(),
            address: self.address,
            vmm: "none".into(),
            emulated: true,
            max_sandboxes: 100,
            snapshots: std::iter::once(&self.snapshot).chain(self.taken.lock().iter()).map(snapshot).collect(),
            sandboxes: self.vms.lock().iter().map(sandbox).collect(),
            ended: Vec::new(),
        }
    }

    /// Pauses a sandbox as of `at`, without telling anyone.
    pub(super) fn pause(&self, id: &SandboxId, cause: PauseCause, at: Timestamp) -> Reply<Json<Status>> {
        let durability = Durability::Resident;
        let pause = Paused { at, cause, memory: true, unresponsive: false, durability, failure: None };
        self.change(id, |state| running_until(state).map(|_| Doing::Paused(pause)))
    }

    fn change(&self, id: &SandboxId, change: impl FnOnce(&Doing) -> Reply<Doing>) -> Reply<Json<Status>> {
        self.admit()?;
        let mut vms = self.vms.lock();
        let status = vms.get_mut(id).ok_or_else(|| failure(ErrorKind::NotFound))?;
        *status = Status { state: change(&status.state)?, revision: status.revision + 1 };
        Ok(Json(status.clone()))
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

async fn start(State(runner): Shared, Path(id): Path<SandboxId>, Json(start): Json<Start>) -> Reply<Json<Started>> {
    runner.admit()?;
    runner.vms.lock().insert(id, running(start.deadline));
    drop(runner.gate.read().await);
    Ok(Json(Started { warm: false }))
}

fn running(deadline: Timestamp) -> Status {
    Status { revision: 1, state: Doing::Running { deadline } }
}

fn running_until(state: &Doing) -> Reply<Timestamp> {
    if let Doing::Running { deadline } = state { Ok(*deadline) } else { Err(failure(ErrorKind::Paused)) }
}

async fn status(State(runner): Shared, Path(id): Path<SandboxId>) -> Reply<Json<Status>> {
    runner.admit()?;
    runner.vms.lock().get(&id).cloned().map(Json).ok_or_else(|| failure(ErrorKind::NotFound))
}

async fn set_deadline(
    State(runner): Shared,
    Path(id): Path<SandboxId>,
    Json(set): Json<SetDeadline>,
) -> Reply<Json<Status>> {
    runner.change(&id, |state| running_until(state).map(|_| Doing::Running { deadline: set.deadline }))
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
    Ok(Json(Resumed { was_paused: before.is_none(), status }))
}

/// Has room for the first child only.
async fn fork(State(runner): Shared, Json(fork): Json<Fork>) -> Json<Forked> {
    let status = running(Timestamp::MAX);
    runner.vms.lock().insert(fork.children[0].id.clone(), status.clone());
    drop(runner.gate.read().await);
    let refused = fork.children[1..].iter().map(|_| Err(Error::new(ErrorKind::Full, "scripted")));
    Json(Forked { capture: CAPTURE, children: std::iter::once(Ok(status)).chain(refused).collect() })
}

/// A refusal comes too late, as when a reply is lost.
async fn take_snapshot(State(runner): Shared, Json(take): Json<TakeSnapshot>) -> Reply<Json<SnapshotTaken>> {
    runner.taken.lock().push(take.snapshot);
    drop(runner.gate.read().await);
    runner.admit().map(|()| Json(SnapshotTaken { capture: CAPTURE, durability: take.durability }))
}

async fn delete_snapshot(State(runner): Shared, Path(id): Path<SnapshotId>) -> Reply<()> {
    runner.admit().map(|()| runner.taken.lock().retain(|taken| *taken != id))
}

async fn kill(State(runner): Shared, Path(id): Path<SandboxId>) -> Reply<()> {
    runner.admit()?;
    runner.vms.lock().remove(&id).map(drop).ok_or_else(|| failure(ErrorKind::NotFound))
}
