//! One run of wrk, which sends each connection's next request as soon as the last is answered.

use std::{fs, net::SocketAddr};

use anyhow::{Context, ensure};
use hotbed_protocol::SandboxId;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::{
    Load,
    nginx::UPSTREAM_PORT,
    stage::{Stage, output},
};

/// Prints a [`Run`] as the last line.
const SCRIPT: &str = r#"
done = function(summary, latency)
    local e = summary.errors
    io.write(string.format('{"requests":%d,"errors":%d,"duration_us":%d,"p50_us":%d,"p99_us":%d}\n',
        summary.requests, e.connect + e.read + e.write + e.status + e.timeout, summary.duration,
        latency:percentile(50), latency:percentile(99)))
end
"#;

#[derive(Deserialize)]
pub(super) struct Run {
    requests: u64,
    errors: u64,
    duration_us: f64,
    p50_us: f64,
    p99_us: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) struct Figures {
    pub(super) requests_per_s: f64,
    pub(super) p50_ms: f64,
    pub(super) p99_ms: f64,
    /// Of the server that wrk talks to. For the edge that is all of `hotbed up`.
    pub(super) cpu_us_per_request: f64,
}

pub(super) async fn run(
    stage: &Stage,
    inside: bool,
    address: SocketAddr,
    sandbox: &SandboxId,
    load: Load,
    seconds: u32,
) -> anyhow::Result<Run> {
    let script = stage.dir.join("report.lua");
    fs::write(&script, SCRIPT)?;
    let mut wrk = if inside { stage.inside("taskset") } else { Command::new("taskset") };
    wrk.args(["--cpu-list", &stage.cores.load, "wrk"]);
    wrk.args(["--threads", "1", "--timeout", "30s", "--duration", &format!("{seconds}s")]);
    wrk.args(["--connections", &load.connections().to_string()]);
    if load == Load::Routed {
        wrk.args(["--header", &format!("E2b-Sandbox-Id: {sandbox}")]);
        wrk.args(["--header", &format!("E2b-Sandbox-Port: {UPSTREAM_PORT}")]);
    } else {
        wrk.args(["--header", &format!("Host: {UPSTREAM_PORT}-{sandbox}.localhost")]);
    }
    if load == Load::Fresh {
        wrk.args(["--header", "Connection: close"]);
    }
    wrk.arg("--script").arg(script).arg(format!("http://{address}/{}", load.reply_bytes()));
    let printed = String::from_utf8(output(&mut wrk).await?.stdout)?;
    let run: Run = serde_json::from_str(printed.lines().last().unwrap_or_default()).context("wrk gave no report")?;
    ensure!(run.errors == 0 && run.requests > 0, "{} requests to {address} failed:\n{printed}", run.errors);
    Ok(run)
}

impl Run {
    pub(super) fn figures(&self, cpu_seconds: f64) -> Figures {
        Figures {
            requests_per_s: self.requests as f64 * 1e6 / self.duration_us,
            p50_ms: self.p50_us / 1e3,
            p99_ms: self.p99_us / 1e3,
            cpu_us_per_request: cpu_seconds * 1e6 / self.requests as f64,
        }
    }
}

impl Figures {
    /// Of each figure alone. There must be a run.
    pub(super) fn median(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| {
            let mut values: Vec<_> = runs.iter().map(figure).collect();
            values.sort_by(f64::total_cmp);
            (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
        };
        Self {
            requests_per_s: of(|run| run.requests_per_s),
            p50_ms: of(|run| run.p50_ms),
            p99_ms: of(|run| run.p99_ms),
            cpu_us_per_request: of(|run| run.cpu_us_per_request),
        }
    }
}
