//! A simulated runner: it listens and reports as a real one does, and keeps a list where that keeps VMs.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, State},
    routing::put,
    serve::ListenerExt,
};
use hotbed_protocol::{
    NodeId, SandboxId, SnapshotId,
    api::BASE_TEMPLATE,
    node::{
        self, Durability, HeldSandbox, HeldSnapshot, PoolUse, Pools, REPORT_INTERVAL, REPORTS_PATH, Report, Resources,
        Start, Started, Status, egress_digest,
    },
};
use parking_lot::Mutex;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;
use tokio::net::TcpListener;

const WARM: u32 = 4;

pub(super) struct Runner {
    /// With no sandboxes and no starts.
    report: Report,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    /// As JSON, since writing it anew for each report would take the cores from what is measured.
    sandboxes: String,
    count: u32,
    untold_starts: u32,
    is_heard: bool,
    answers: u32,
}

impl Runner {
    /// Gives it with the future that serves for it.
    pub(super) async fn bind(max_sandboxes: u32) -> anyhow::Result<(Arc<Self>, impl Future<Output = ()>)> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let base = HeldSnapshot {
            id: SnapshotId::random(),
            builtin: Some(BASE_TEMPLATE.into()),
            resources: Resources { vcpus: 2, memory_mib: 1024, disk_mib: 20480 },
            warm: WARM,
            durability: Durability::Local,
            stored_bytes: 0,
        };
        let report = serde_json::from_value(json!({
            "node": NodeId::random(), "address": listener.local_addr()?, "vmm": "simulated", "emulated": true,
            "max_sandboxes": max_sandboxes, "snapshots": [base], "sandboxes": [], "ended": [], "platform": "simulated",
        }))?;
        let runner = Arc::new(Self { report, held: Mutex::default() });
        let router = Router::new().route("/v1/sandboxes/{id}", put(start).get(status)).with_state(runner.clone());
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        Ok((runner, async move { drop(axum::serve(listener, router).await) }))
    }

    pub(super) fn count(&self) -> u32 {
        self.held.lock().count
    }

    pub(super) fn is_heard(&self) -> bool {
        self.held.lock().is_heard
    }

    pub(super) fn answers(&self) -> u32 {
        self.held.lock().answers
    }

    pub(super) async fn keep_reporting(self: Arc<Self>, client: reqwest::Client, to: SocketAddr, delay: Duration) {
        tokio::time::sleep(delay).await;
        loop {
            let request = client.post(format!("http://{to}{REPORTS_PATH}")).bearer_auth(super::TOKEN);
            let answer = async {
                request
                    .header(CONTENT_TYPE, "application/json")
                    .body(self.body())
                    .send()
                    .await?
                    .error_for_status()?
                    .bytes()
                    .await
            };
            let is_heard = answer.await.is_ok();
            self.held.lock().is_heard = is_heard;
            self.held.lock().answers += u32::from(is_heard);
            tokio::time::sleep(REPORT_INTERVAL).await;
        }
    }

    fn body(&self) -> String {
        let (mut held, snapshot) = (self.held.lock(), self.report.snapshots[0].id.clone());
        let starts_ms_ago = vec![0; std::mem::take(&mut held.untold_starts) as usize];
        let used = vec![PoolUse { snapshot, starts_ms_ago, refill_ms: 50, warm_mib: 10 }];
        let report = Report { pools: Pools { budget_mib: 4096, lanes: 8, used }, ..self.report.clone() };
        let sandboxes = format!(r#""sandboxes":[{}]"#, held.sandboxes.trim_end_matches(','));
        json!(report).to_string().replace(r#""sandboxes":[]"#, &sandboxes)
    }
}

async fn start(
    State(runner): State<Arc<Runner>>,
    Path(id): Path<SandboxId>,
    Json(start): Json<Start>,
) -> Json<Started> {
    let status = Status::new(1, node::State::Running { deadline: start.deadline });
    let new =
        HeldSandbox { id, epoch: start.epoch, status, stored_bytes: 0, egress_digest: egress_digest(&start.egress) };
    let mut held = runner.held.lock();
    held.sandboxes += &format!("{},", json!(new));
    (held.count, held.untold_starts) = (held.count + 1, held.untold_starts + 1);
    Json(Started { warm: held.untold_starts <= WARM })
}

/// It is asked about a sandbox that is newer than its report.
async fn status(State(runner): State<Arc<Runner>>, Path(id): Path<SandboxId>) -> Json<Option<Status>> {
    let all = format!("[{}]", runner.held.lock().sandboxes.trim_end_matches(','));
    let all: Vec<HeldSandbox> = serde_json::from_str(&all).unwrap_or_default();
    Json(all.into_iter().find(|held| held.id == id).map(|held| held.status))
}
