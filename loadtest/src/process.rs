//! The programs that a benchmark starts for itself, and the folder that they work in.

use std::{
    env,
    ffi::OsStr,
    fs::Permissions,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// How long a server may take to start, to answer or to stop.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

#[derive(Args, Clone)]
pub(crate) struct Scratch {
    /// Where to make the folder for the files and the servers of a benchmark's own
    #[arg(long, global = true, value_name = "DIR", env = "TMPDIR", default_value = "/var/tmp")]
    scratch: PathBuf,
    /// The hotbed binary [default: the one beside this program]
    #[arg(long, global = true, value_name = "FILE")]
    hotbed: Option<PathBuf>,
}

impl Scratch {
    pub(crate) fn folder(&self) -> anyhow::Result<TempDir> {
        // A jailed VMM is not root, and has to pass through it.
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix("hb-").permissions(Permissions::from_mode(0o755)).tempdir_in(&self.scratch);
        folder.with_context(|| format!("cannot make a folder in {}", self.scratch.display()))
    }

    pub(crate) fn hotbed(&self) -> anyhow::Result<PathBuf> {
        self.hotbed.clone().map_or_else(|| Ok(env::current_exe()?.with_file_name("hotbed")), Ok)
    }
}

/// The path that was given, or else what `scripts/fixture-{name}` has made.
pub(crate) fn fixture(given: &Option<PathBuf>, name: &str, inner: &str) -> anyhow::Result<PathBuf> {
    let usual = env::current_exe()?.with_file_name("../fixtures").join(name).join(inner);
    let path = given.as_ref().unwrap_or(&usual);
    ensure!(path.exists(), "there is no {}; scripts/fixture-{name} makes one", path.display());
    Ok(std::path::absolute(path)?)
}

/// Runs a program that must succeed.
pub(crate) async fn run(command: &mut tokio::process::Command) -> anyhow::Result<()> {
    let name = command.as_std().get_program().display().to_string();
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true).status().await;
    let status = status.with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} failed, with {status}");
    Ok(())
}

/// A program that ends with the thread that starts it. It does not get a terminal's Ctrl-C, so that it can be stopped
/// in its turn.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "TERM"]).arg(program).process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// It stops when dropped.
pub(crate) struct Process {
    name: &'static str,
    child: Child,
}

impl Process {
    pub(crate) fn spawn(name: &'static str, command: &mut Command) -> anyhow::Result<Self> {
        Ok(Self { name, child: command.spawn().with_context(|| format!("cannot start {name}"))? })
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn check(&mut self) -> anyhow::Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} has ended, with {status}", self.name),
            None => Ok(()),
        }
    }

    /// Asks until there is an answer, while the process lives.
    pub(crate) fn wait_for<T>(&mut self, mut ask: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
        let start = Instant::now();
        loop {
            if let Some(answer) = ask() {
                return Ok(answer);
            }
            self.check()?;
            ensure!(start.elapsed() < PATIENCE, "{} is still not ready after {PATIENCE:?}", self.name);
            thread::sleep(POLL);
        }
    }

    /// The same for a question that takes its time, or a server that does.
    pub(crate) async fn until<T>(&mut self, limit: Duration, ask: impl AsyncFn() -> Option<T>) -> anyhow::Result<T> {
        let name = self.name;
        let asking = async {
            loop {
                if let Some(answer) = ask().await {
                    return Ok(answer);
                }
                self.check()?;
                tokio::time::sleep(10 * POLL).await;
            }
        };
        tokio::time::timeout(limit, asking)
            .await
            .ok()
            .with_context(|| format!("{name} is still not ready after {limit:?}"))?
    }

    pub(crate) fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.check().is_ok() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.wait_for(|| None::<()>);
        }
        self.kill();
    }
}
