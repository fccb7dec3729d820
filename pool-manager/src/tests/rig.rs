//! A real pool manager, and runners that keep a map where a real one keeps VMs.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::put,
};
use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId, Secret, SnapshotId,
    node::{HeldSnapshot, Orders, Placed, REPORTS_PATH, Report, Resources, SetDeadline, Start, Started},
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

    pub(super) async fn create(&self) -> SandboxId {
        let (status, body) = send(self.creating()).await;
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
            refusal: Mutex::default(),
            gate: RwLock::default(),
        });
        let router = Router::new()
            .route("/v1/sandboxes/{id}", put(start).delete(kill))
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
    /// The deadline of each sandbox.
    pub(super) vms: Mutex<BTreeMap<SandboxId, Timestamp>>,
    /// While set, every call fails with it.
    pub(super) refusal: Mutex<Option<ErrorKind>>,
    /// While held for writing, a start has its VM and does not answer.
    pub(super) gate: RwLock<()>,
}

impl Runner {
    pub(super) fn report(&self) -> Report {
        let resources = Resources { vcpus: 2, memory_mib: 1024, disk_mib: 20480 };
        Report {
            node: self.id.clone(),
            address: self.address,
            vmm: "none".into(),
            emulated: true,
            max_sandboxes: 100,
            snapshots: vec![HeldSnapshot {
                id: self.snapshot.clone(),
                builtin: Some("base".into()),
                resources,
                warm: 0,
            }],
            sandboxes: self.vms.lock().keys().map(|id| Placed { id: id.clone(), epoch: 1 }).collect(),
            ended: Vec::new(),
        }
    }

    fn admit(&self) -> Reply<()> {
        self.refusal.lock().map_or(Ok(()), |kind| Err(failure(kind)))
    }
}

type Reply<T> = Result<T, (StatusCode, Json<Error>)>;
type Shared = State<Arc<Runner>>;

fn failure(kind: ErrorKind) -> (StatusCode, Json<Error>) {
    (StatusCode::from_u16(kind.status()).unwrap(), Json(Error::new(kind, "scripted")))
}

async fn start(State(runner): Shared, Path(id): Path<SandboxId>, Json(start): Json<Start>) -> Reply<Json<Started>> {
    runner.admit()?;
    runner.vms.lock().insert(id, start.deadline);
    drop(runner.gate.read().await);
    Ok(Json(Started { warm: false }))
}

async fn set_deadline(State(runner): Shared, Path(id): Path<SandboxId>, Json(set): Json<SetDeadline>) -> Reply<()> {
    runner.admit()?;
    *runner.vms.lock().get_mut(&id).ok_or_else(|| failure(ErrorKind::NotFound))? = set.deadline;
    Ok(())
}

async fn kill(State(runner): Shared, Path(id): Path<SandboxId>) -> Reply<()> {
    runner.admit()?;
    runner.vms.lock().remove(&id).map(drop).ok_or_else(|| failure(ErrorKind::NotFound))
}
