//! The function that is measured.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use hotbed_client::Invoke;
use hotbed_protocol::{
    api::{BuildStatus, ChangeFunction, Deploy, Function},
    function::{START_HEADER, Start, VERSION_HEADER},
    node::REPORT_INTERVAL,
};
use reqwest::Method;
use tokio::{process::Command, time::sleep};

use super::{NEVER_S, Options};
use crate::{
    bench::Bench,
    process::{PATIENCE, Scratch, fixture, run},
};

const POLL: Duration = Duration::from_millis(100);
/// The lines of a deploy's log between which the guest boots, and the program starts and answers its warm-up request.
const BOOT_LINES: [&str; 2] = ["Booting with", "The program is ready"];
const DOCKERFILE: &str = "FROM template:base\nCOPY site /app\nCOPY app.py /app/\nWORKDIR /app\n";

/// It has the run's name.
pub(super) struct Subject<'a>(pub(super) &'a Bench);

pub(super) struct Answer {
    pub(super) took: Duration,
    pub(super) start: String,
    pub(super) version: u32,
}

impl Subject<'_> {
    /// Deploys it as a user would, with `hotbed fn deploy`.
    pub(super) async fn deploy(
        &self,
        Options { imports, site, .. }: &Options,
        scratch: &Scratch,
    ) -> anyhow::Result<()> {
        let (folder, site) = (scratch.folder()?, fixture(site, "functions", "site")?);
        let handler = format!("import {imports}\n\ndef handler(event, context):\n    return event['rawPath']\n");
        fs::write(folder.path().join("app.py"), handler)?;
        fs::write(folder.path().join("Dockerfile"), DOCKERFILE)?;
        run(Command::new("cp").args(["-R", "-H"]).arg(site).arg(folder.path().join("site"))).await?;
        run(Command::new("chmod").args(["-R", "a+rX"]).arg(folder.path())).await?;
        let mut deploy = Command::new(scratch.hotbed()?);
        deploy.envs(self.0.variables.iter().cloned());
        deploy.args(["fn", "deploy", &self.0.name]).arg(folder.path());
        run(deploy.args(["--quiet", "--handler", "app.handler", "--warm-up", "/warm", "--max-warm", "0"])).await
    }

    /// Makes a version of the first one's files, and says how long it took to boot and initialise.
    pub(super) async fn redeploy(&self, traffic: u32) -> anyhow::Result<Duration> {
        let (Bench { client, name, .. }, mut log) = (self.0, Vec::new());
        let deploy = Deploy { from_version: Some(1), traffic: Some(traffic), ..Deploy::default() };
        let version = client.deploy(name, &deploy).await?.version;
        loop {
            let info = client.deploy_status(name, version, log.len()).await?;
            match info.status {
                BuildStatus::Error => bail!("a deploy failed: {:?}", info.reason),
                BuildStatus::Ready if info.log_entries.is_empty() => break,
                _ => log.extend(info.log_entries),
            }
            sleep(5 * POLL).await;
        }
        let [began, ended] = BOOT_LINES.map(|line| log.iter().find(|entry| entry.message.starts_with(line)));
        let (began, ended) = began.zip(ended).context("the deploy's log does not say when it booted")?;
        Ok(ended.timestamp.duration_since(began.timestamp).try_into()?)
    }

    pub(super) async fn change(&self, change: ChangeFunction) -> anyhow::Result<()> {
        Ok(self.0.client.change_function(&self.0.name, &change).await.map(drop)?)
    }

    /// Returns once the next request will wait for `start`, and the node has nothing else to do.
    pub(super) async fn prepare(&self, start: Start) -> anyhow::Result<()> {
        // One for each node, since any of them may be the one that serves.
        let warm = if start == Start::Pool { self.0.conditions.nodes as u32 } else { 0 };
        let keeps = matches!(start, Start::Paused | Start::Running);
        let pause_after = Some(if start == Start::Running { NEVER_S } else { 1 });
        let drop_after = Some(if keeps { NEVER_S } else { 1 });
        self.change(ChangeFunction { min_warm: Some(warm), pause_after, drop_after, ..Default::default() }).await?;
        if keeps {
            self.call(Instant::now()).await?;
        }
        let begun = Instant::now();
        // Its counts are from the runners' last reports.
        sleep(REPORT_INTERVAL + 5 * POLL).await;
        loop {
            let Function { instances, warm: ready, .. } = self.0.client.function(&self.0.name).await?;
            let have = [instances.total(), instances.paused];
            if (have, ready) == ([keeps, start == Start::Paused].map(u32::from), warm) {
                return Ok(());
            }
            ensure!(
                begun.elapsed() < 5 * PATIENCE,
                "the function does not get ready for a start of {:?}",
                start.name()
            );
            sleep(POLL).await;
        }
    }

    pub(super) async fn call(&self, due: Instant) -> anyhow::Result<Answer> {
        let request = Invoke { http: Some((Method::GET, "/echo".into())), ..Invoke::default() };
        let response = self.0.client.invoke(&self.0.name, request).await?;
        let [start, version] = [START_HEADER, VERSION_HEADER]
            .map(|name| response.headers().get(name).and_then(|it| it.to_str().ok()).unwrap_or_default().to_owned());
        let body = response.text().await?;
        ensure!(body.trim_matches('"') == "/echo", "the function answered {body:?}");
        Ok(Answer { took: due.elapsed(), start, version: version.parse()? })
    }

    pub(super) async fn delete(&self) -> anyhow::Result<()> {
        match self.0.client.delete_function(&self.0.name).await {
            Err(error) if !error.is_not_found() => Err(error).context("cannot delete the test's function"),
            _ => Ok(()),
        }
    }
}
