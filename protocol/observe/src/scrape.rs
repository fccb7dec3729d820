//! Serves the metrics, and the probes of a service manager. A role sets its gauges only when they are asked for.

use std::{io, time::Duration};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use parking_lot::Mutex;
use tokio::{
    net::TcpListener,
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::names;

const BUCKETS_S: [f64; 16] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
/// How long a scrape waits for the roles' gauges.
const PATIENCE: Duration = Duration::from_secs(3);
/// A gauge that has not been set for this long is left out, such as those of a pool manager that has lost the lease.
const STALE: Duration = Duration::from_secs(5);
/// How often the timings are sorted into their buckets. They take memory until then.
const UPKEEP: Duration = Duration::from_secs(1);

/// Dropping it lets the scrape go on.
type Scrape = mpsc::Sender<()>;

/// There is one recorder in a process, and so one list of those who feed it.
static MEASURERS: Mutex<Vec<(Role, mpsc::Sender<Scrape>)>> = Mutex::new(Vec::new());

/// A part of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Takes the clients' traffic.
    Edge,
    /// Serves the API.
    PoolManager,
    /// Owns the VMs.
    Runner,
}

impl Role {
    /// As in a label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Edge => "edge",
            Self::PoolManager => "pool-manager",
            Self::Runner => "runner",
        }
    }
}

/// The scrapes that a role is asked to set its gauges for. The role counts as ready while it has one of these.
#[derive(Debug)]
pub struct Scrapes {
    coming: mpsc::Receiver<Scrape>,
    current: Option<Scrape>,
}

impl Scrapes {
    /// From now on.
    pub fn of(role: Role) -> Self {
        let ((sender, coming), mut all) = (mpsc::channel(4), MEASURERS.lock());
        all.retain(|(_, sender)| !sender.is_closed());
        all.push((role, sender));
        Self { coming, current: None }
    }

    /// Lets the last scrape go on, and waits for another.
    pub async fn next(&mut self) {
        self.current = None;
        self.current = self.coming.recv().await;
    }
}

/// The process's metrics.
#[derive(Debug, Clone)]
pub struct Scraper {
    recorder: PrometheusHandle,
    roles: &'static [Role],
}

impl Scraper {
    /// Starts to keep metrics, for a process that runs `roles`. It needs a runtime.
    pub fn install(roles: &'static [Role]) -> io::Result<Self> {
        let builder = PrometheusBuilder::new().idle_timeout(MetricKindMask::GAUGE, Some(STALE)).set_buckets(&BUCKETS_S);
        let recorder = builder.and_then(PrometheusBuilder::install_recorder).map_err(io::Error::other)?;
        names::describe();
        let kept = recorder.clone();
        tokio::spawn(async move {
            loop {
                sleep(UPKEEP).await;
                kept.run_upkeep();
            }
        });
        Ok(Self { recorder, roles })
    }

    /// Serves for as long as it is polled.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let roles = self.roles;
        let ready = async move || match roles.iter().find(|role| !is_ready(**role)) {
            Some(role) => (StatusCode::SERVICE_UNAVAILABLE, format!("the {} is not serving\n", role.name())),
            None => (StatusCode::OK, "ready\n".into()),
        };
        let metrics = move || async move { ([(CONTENT_TYPE, "text/plain; version=0.0.4")], self.render().await) };
        let router = Router::new().route("/metrics", get(metrics)).route("/ready", get(ready));
        axum::serve(listener, router.route("/live", get(async || "live\n"))).await
    }

    async fn render(&self) -> String {
        let (scrape, mut done) = mpsc::channel(1);
        MEASURERS.lock().iter().for_each(|(_, role)| drop(role.try_send(scrape.clone())));
        drop(scrape);
        let _ = timeout(PATIENCE, done.recv()).await;
        for &role in self.roles {
            let labels = [("role", role.name()), ("version", env!("CARGO_PKG_VERSION"))];
            metrics::gauge!(names::READY, &labels).set(u8::from(is_ready(role)));
        }
        self.recorder.render()
    }
}

fn is_ready(role: Role) -> bool {
    MEASURERS.lock().iter().any(|(measurer, sender)| *measurer == role && !sender.is_closed())
}
