//! What `upload` and `download` share: progress, the closing report, and the tools they run in the guest.

use std::{io, process::ExitCode};

use anyhow::bail;
use hotbed_client::{Envd, Process};
use hotbed_protocol::envd::process::{Output, StartRequest};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::{
    command::{self, Outcome},
    signals::{Stop, Stops},
};
use crate::output;

/// Stands for stdin or stdout.
pub(super) const STDIO: &str = "-";
/// How much of a tool's complaint is shown.
const MAX_COMPLAINT: usize = 2048;

/// How a copy ended, short of failing.
pub(super) enum Copied {
    /// The copy is at this path.
    To(String),
    ToStdout,
    Stopped(Stop),
}

/// Counts bytes, and shows them on stderr if that is a terminal.
pub(super) fn progress() -> ProgressBar {
    ProgressBar::no_length().with_style(style("{bytes}  {binary_bytes_per_sec}")).with_finish(ProgressFinish::AndClear)
}

/// Turns the count into a bar.
pub(super) fn expect(progress: &ProgressBar, bytes: u64) {
    progress.set_length(bytes);
    progress.set_style(style("{wide_bar} {bytes} of {total_bytes}  {binary_bytes_per_sec}"));
}

pub(super) fn style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are fixed")
}

pub(super) fn report(copied: Copied, progress: &ProgressBar, json: bool) -> io::Result<ExitCode> {
    let bytes = progress.position();
    progress.finish_and_clear();
    match copied {
        Copied::Stopped(stop) => return Ok(stop.exit_code().into()),
        Copied::ToStdout => {}
        Copied::To(path) if output::wants_json(json) => output::print_json(&json!({"path": path, "bytes": bytes}))?,
        Copied::To(path) => output::print(&format!("copied {} to {}\n", HumanBytes(bytes), output::harmless(&path)))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs a tool in the guest, and turns its failure into an error that quotes it. Returns what stopped it, if anything.
pub(super) async fn run_tool(
    envd: &Envd,
    start: &StartRequest,
    stops: &mut Stops,
    input: impl AsyncFnOnce(&Process) -> anyhow::Result<()>,
    mut stdout: impl AsyncFnMut(&[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<Option<Stop>> {
    let mut complaint = Vec::new();
    let input = async |process: &Process| input(process).await.map(|()| None);
    let output = async |output| match output {
        Output::Stdout(bytes) => stdout(&bytes).await,
        Output::Stderr(bytes) | Output::Pty(bytes) => {
            complaint.extend(bytes.iter().take(MAX_COMPLAINT - complaint.len()));
            Ok(())
        }
    };
    match command::run(envd, start, None, stops, input, output).await? {
        Outcome::Ended(0) => Ok(None),
        Outcome::Stopped(stop) => Ok(Some(stop)),
        outcome => bail!(
            "{} failed in the sandbox with exit code {}: {}",
            start.process.cmd,
            outcome.exit_code(),
            String::from_utf8_lossy(&complaint).trim()
        ),
    }
}
