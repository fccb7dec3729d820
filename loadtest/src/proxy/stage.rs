//! Where the proxy benchmark runs: one sandbox's network namespace, and a folder for the servers' files.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File},
    os::{fd::AsRawFd, unix::fs::DirBuilderExt},
    path::{Path, PathBuf},
    process::{Output, Stdio},
};

use anyhow::{Context, ensure};
use hotbed_protocol::{guest::GUEST_ADDR, route::lender_name};
use tokio::{net::UnixStream, process::Command};

use super::cores::Cores;

/// The unit of the times in `/proc/PID/stat`.
const TICKS_PER_SECOND: f64 = 100.0;

pub(super) struct Stage {
    namespace: File,
    pub(super) dir: PathBuf,
    pub(super) cores: Cores,
}

impl Stage {
    /// Gives the guest's address to the loopback of its namespace. The sandbox is good only for killing afterwards.
    pub(super) async fn set(namespace: File, name: &str, cores: Cores) -> anyhow::Result<Self> {
        let dir = std::env::temp_dir().join(name);
        DirBuilder::new().mode(0o700).create(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let stage = Self { namespace, dir, cores };
        // The runner's rules and routes would refuse the proxies' packets, or send them to the guest.
        output(stage.inside("ip").args(["route", "flush", "table", "local", "proto", "static"])).await?;
        output(stage.inside("nft").args(["flush", "ruleset"])).await?;
        output(stage.inside("ip").args(["link", "set", "lo", "up"])).await?;
        output(stage.inside("ip").args(["address", "add", &format!("{GUEST_ADDR}/32"), "dev", "lo"])).await?;
        Ok(stage)
    }

    /// A program that runs in the namespace, and ends with this process.
    pub(super) fn inside(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd()));
        command.args(["setpriv", "--pdeathsig", "TERM"]).arg(program).stdin(Stdio::null());
        command
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}

/// Runs a program that must succeed.
pub(super) async fn output(command: &mut Command) -> anyhow::Result<Output> {
    let shown = format!("{:?}", command.as_std());
    let output = command.kill_on_drop(true).output().await.with_context(|| format!("cannot run {shown}"))?;
    ensure!(output.status.success(), "{shown} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output)
}

/// The process of `hotbed up`, which is the one that listens where its runner lends sockets.
pub(super) async fn node_pid(data_dir: &Path) -> anyhow::Result<u32> {
    let runner = fs::read_to_string(data_dir.join("runner-address"))?.trim().parse()?;
    let lender = UnixStream::connect(format!("\0{}", lender_name(runner))).await;
    Ok(lender?.peer_cred()?.pid().context("cannot find the node's process")?.unsigned_abs())
}

/// The CPU time, in user and kernel mode, that a process has used, or else that its children have.
pub(super) fn cpu_seconds(pid: u32, of_children: bool) -> anyhow::Result<f64> {
    let mut ticks = 0;
    for entry in fs::read_dir("/proc")?.flatten() {
        let Some(this) = entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok()) else { continue };
        let stat = fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        let fields: Vec<u64> = fields.map(|field| field.parse().unwrap_or(0)).collect();
        if let [_, parent, _, _, _, _, _, _, _, _, _, user, kernel, ..] = fields[..]
            && u64::from(pid) == if of_children { parent } else { this.into() }
        {
            ticks += user + kernel;
        }
    }
    Ok(ticks as f64 / TICKS_PER_SECOND)
}
