//! A real pool manager, and its clients.

mod client;
mod runner;
mod workshop;

use std::{net::SocketAddr, ops::Deref, path::Path, sync::Arc, time::Duration};

use hotbed_protocol::{
    SandboxId, Secret,
    node::{Orders, REPORTS_PATH, Report},
};
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinHandle};
use tokio_util::sync::CancellationToken;

pub(super) use self::{client::Opened, runner::Runner};
use super::database;
use crate::{API_KEY_FILE, BuildSettings, Manager, PoolManager, Role, Settings, Setup};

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

pub(super) fn setup(dir: &Path, settings: Settings, builds: BuildSettings) -> Setup {
    let [cluster_token, secret_key] = [TOKEN, "key"].map(|text| Secret::from(text.to_owned()));
    Setup { settings, builds, data_dir: dir.into(), cluster_token, secret_key, link: Default::default() }
}

/// Its calls are the operator's.
pub(super) struct Rig {
    pub(super) manager: Arc<Manager>,
    pub(super) dir: TempDir,
    operator: User,
    stop: CancellationToken,
    serving: JoinHandle<std::io::Result<()>>,
}

impl Rig {
    pub(super) async fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap(), Settings::default()).await
    }

    pub(super) async fn open(dir: TempDir, settings: Settings) -> Self {
        Self::open_with(dir, settings, BuildSettings::default()).await
    }

    /// With these settings for builds, and a runner.
    pub(super) async fn building(builds: BuildSettings) -> (Self, Arc<Runner>) {
        let rig = Self::open_with(tempfile::tempdir().unwrap(), Settings::default(), builds).await;
        let runner = rig.runner().await;
        (rig, runner)
    }

    pub(super) async fn open_with(dir: TempDir, settings: Settings, builds: BuildSettings) -> Self {
        Self::open_on(setup(dir.path(), settings, builds), dir, database::is_postgres()).await
    }

    /// With its catalog in PostgreSQL, whichever the other tests use.
    pub(super) async fn shared(dir: TempDir) -> Self {
        Self::open_on(setup(dir.path(), Settings::default(), BuildSettings::default()), dir, true).await
    }

    async fn open_on(setup: Setup, dir: TempDir, is_postgres: bool) -> Self {
        let manager = Manager::open(&setup, database::open(dir.path(), is_postgres).await.unwrap()).await.unwrap();
        let opened = PoolManager(Role::Alone(manager.clone(), setup.link));
        let (listener, stop) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), CancellationToken::new());
        Self {
            manager,
            operator: User::operator(dir.path(), listener.local_addr().unwrap()),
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

    /// Leaves it running, and gives what stops it.
    pub(super) fn abandon(self) -> (TempDir, CancellationToken) {
        (self.dir, self.stop)
    }

    pub(super) fn with_key(&self, key: &str) -> User {
        User { key: key.into(), address: self.address, client: self.client.clone() }
    }

    /// A new tenant, with its first key.
    pub(super) async fn tenant(&self, name: &str, quotas: Value) -> User {
        assert_eq!(self.post("/tenants", json!({ "name": name, "quotas": quotas })).await.0, 201);
        self.with_key(self.post("/keys", json!({ "tenant": name })).await.1["key"].as_str().unwrap())
    }

    /// Gives all of the tenant's quotas.
    pub(super) async fn set_quotas(&self, name: &str, quotas: Value) -> Value {
        let (status, tenant) = self.call(Method::PATCH, &format!("/tenants/{name}"), json!({ "quotas": quotas })).await;
        assert_eq!(status, 200, "{tenant}");
        tenant["quotas"].clone()
    }

    /// A new runner, which has reported once.
    pub(super) async fn runner(&self) -> Arc<Runner> {
        let runner = Runner::start().await;
        self.hear(&runner.report()).await;
        runner
    }
}

impl Deref for Rig {
    type Target = User;

    fn deref(&self) -> &User {
        &self.operator
    }
}

/// A client with one key.
pub(crate) struct User {
    pub(super) key: String,
    address: SocketAddr,
    client: Client,
}

impl User {
    pub(super) fn operator(dir: &Path, address: SocketAddr) -> Self {
        let key = std::fs::read_to_string(dir.join(API_KEY_FILE)).unwrap_or_default().trim().into();
        Self { key, address, client: Client::builder().no_proxy().build().unwrap() }
    }

    pub(super) fn internal(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, path).bearer_auth(TOKEN)
    }

    pub(super) async fn hear(&self, report: &Report) -> Orders {
        let (status, body) = send(self.internal(Method::POST, REPORTS_PATH).json(report)).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_value(body).unwrap()
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address)).header("x-api-key", &self.key)
    }

    pub(super) async fn get(&self, path: &str) -> (u16, Value) {
        send(self.request(Method::GET, path)).await
    }

    pub(super) fn creating(&self) -> RequestBuilder {
        self.request(Method::POST, "/v2/sandboxes").json(&json!({ "templateID": "base" }))
    }

    pub(super) async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        self.call(Method::POST, path, body).await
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

    pub(super) async fn call(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        send(self.request(method, path).json(&body)).await
    }

    pub(super) async fn delete(&self, path: &str) -> u16 {
        send(self.request(Method::DELETE, path)).await.0
    }
}

/// Asserts that a call was refused with this status and these words.
#[track_caller]
pub(super) fn refused((status, body): (u16, Value), expected: u16, words: &str) {
    assert!(status == expected && body["message"].as_str().is_some_and(|it| it.contains(words)), "{words}: {body}");
}
