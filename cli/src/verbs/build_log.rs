//! Following a build: its log as it grows, and a bar for its downloads and steps.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, anyhow};
use hotbed_client::{Client, Error};
use hotbed_protocol::{
    LogLevel,
    api::{BuildInfo, BuildLogEntry, BuildStatus},
    node::{BASE_STEP, FINAL_STEP},
};
use indicatif::{ProgressBar, ProgressFinish};
use tokio::time::{Instant, sleep};

use super::transfer::style;
use crate::output;

const POLL: Duration = Duration::from_millis(250);
/// How long a node may be away, as when it restarts, before its build is no longer waited for.
const PATIENCE: Duration = Duration::from_secs(30);

/// A line on stderr, if that is a terminal, that shows what goes on.
pub(super) fn spinner(message: impl Into<String>) -> ProgressBar {
    let bar = ProgressBar::no_length().with_style(style("{spinner} {msg}  {elapsed}"));
    let bar = bar.with_message(message.into()).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

#[derive(Clone, Copy)]
pub(super) enum Followed<'a> {
    Build { template: &'a str, build: &'a str },
    Deploy { function: &'a str, version: u32 },
}

pub(super) struct Follower<'a> {
    pub(super) client: &'a Client,
    pub(super) followed: Followed<'a>,
    /// Whether to go on until the build has ended.
    pub(super) waits: bool,
    pub(super) bar: ProgressBar,
}

impl Follower<'_> {
    /// Gives `show` each entry once, and returns the last that was heard of the build.
    pub(super) async fn run(&self, show: impl Fn(&BuildLogEntry) -> io::Result<()>) -> anyhow::Result<BuildInfo> {
        let mut seen = 0;
        loop {
            let info = self.status(seen).await?;
            seen += info.log_entries.len();
            if !info.log_entries.is_empty() {
                self.bar.suspend(|| info.log_entries.iter().try_for_each(&show))?;
            }
            self.draw(&info);
            let has_ended = matches!(info.status, BuildStatus::Ready | BuildStatus::Error);
            match (info.log_entries.is_empty(), has_ended || !self.waits) {
                (true, true) => return Ok(info),
                (true, false) => sleep(POLL).await,
                (false, _) => {}
            }
        }
    }

    async fn status(&self, seen: usize) -> anyhow::Result<BuildInfo> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let (status, name) = match self.followed {
                Followed::Build { template, build } => {
                    (self.client.build_status(template, build, seen).await, format!("build {build}"))
                }
                Followed::Deploy { function, version } => (
                    self.client.deploy_status(function, version, seen).await,
                    format!("the deploy of version {version}"),
                ),
            };
            match status {
                Err(Error::Unreachable { .. } | Error::Broken(_) | Error::Refused { status: 502..=504, .. })
                    if self.waits && Instant::now() < deadline =>
                {
                    sleep(4 * POLL).await;
                }
                outcome => return outcome.with_context(|| format!("cannot follow {name}")),
            }
        }
    }

    fn draw(&self, info: &BuildInfo) {
        let Some(progress) = info.progress.as_ref().filter(|_| info.status == BuildStatus::Building) else { return };
        let (template, done, total) = if progress.downloaded_bytes < progress.total_bytes {
            let template = "{spinner} downloading {wide_bar} {bytes} of {total_bytes}  {elapsed}";
            (template, progress.downloaded_bytes, progress.total_bytes)
        } else {
            let (done, message) = match progress.step.parse::<u32>() {
                Ok(number) => (number, format!("step {number} of {}", progress.steps)),
                Err(_) if progress.step == FINAL_STEP => (progress.steps.saturating_add(1), "finishing".into()),
                Err(_) => (0, "preparing".into()),
            };
            self.bar.set_message(message);
            ("{spinner} {msg} {wide_bar} {elapsed}", done.into(), u64::from(progress.steps) + 2)
        };
        self.bar.set_style(style(template));
        self.bar.set_length(total);
        self.bar.set_position(done);
    }
}

/// An entry as harmless lines.
pub(super) fn text(entry: &BuildLogEntry) -> String {
    let mark = if entry.level == LogLevel::Warn { "warning: " } else { "" };
    let message = format!("{mark}{}", entry.message.replace('\t', "    "));
    message.split('\n').map(|line| output::harmless(line) + "\n").collect()
}

/// Leaves out the entry that says why the build failed, since the command ends by saying that.
pub(super) fn to_stderr(entry: &BuildLogEntry) -> io::Result<()> {
    if entry.level == LogLevel::Error {
        return Ok(());
    }
    io::stderr().write_all(text(entry).as_bytes()).map_err(output::write_failed)
}

/// Why a build failed, if it did. `place` says where the step with a number was written.
pub(super) fn failure(info: &BuildInfo, place: impl Fn(usize) -> Option<String>) -> Option<anyhow::Error> {
    let reason = info.reason.as_ref();
    let step = reason.and_then(|reason| reason.step.as_deref()).unwrap_or(BASE_STEP);
    let place = step.parse().ok().and_then(place).map(|place| format!("{place}: ")).unwrap_or_default();
    let message = reason.map_or("the build failed, and the node gave no reason", |reason| &reason.message);
    (info.status == BuildStatus::Error).then(|| anyhow!("{place}{message}"))
}
