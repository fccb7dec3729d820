//! nginx, as the upstream and as the baseline.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::{Child, Stdio},
    time::Duration,
};

use anyhow::{Context, bail};
use hotbed_protocol::guest::GUEST_ADDR;
use tokio::process::Command;

use super::stage::{Stage, output};

pub(super) const UPSTREAM_PORT: u16 = 8000;
const START_POLL: Duration = Duration::from_millis(20);
const START_POLLS: u32 = 1500;

/// It stops when dropped.
pub(super) struct Nginx {
    master: Child,
    stop: std::process::Command,
}

impl Nginx {
    /// Serves `/N` with [`content`] of N bytes, for each of `sizes`.
    pub(super) async fn upstream(stage: &Stage, program: &Path, sizes: &[usize]) -> anyhow::Result<Self> {
        for &size in sizes {
            fs::write(stage.dir.join(size.to_string()), content(size))?;
        }
        let site = format!(
            "open_file_cache max=16;
             server {{
                 listen {GUEST_ADDR}:{UPSTREAM_PORT} backlog=4096;
                 root .;
                 location = /{large} {{ sendfile on; }}
             }}",
            large = 1 << 20,
        );
        Self::start(stage, program, "upstream", 1, &site, None).await
    }

    /// Does what the edge does: keeps connections to the upstream, holds no reply back, and says who asks.
    pub(super) async fn proxy(stage: &Stage, program: &Path, workers: usize) -> anyhow::Result<(Self, SocketAddr)> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let site = format!(
            r#"upstream guest {{
                   server {GUEST_ADDR}:{UPSTREAM_PORT};
                   keepalive 256;
                   keepalive_requests 1000000000;
               }}
               server {{
                   listen {address} backlog=4096;
                   location / {{
                       proxy_pass http://guest;
                       proxy_http_version 1.1;
                       proxy_buffering off;
                       proxy_buffer_size 64k;
                       proxy_buffers 4 64k;
                       proxy_set_header Connection "";
                       proxy_set_header Host $http_host;
                       proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                       proxy_set_header X-Forwarded-Proto $scheme;
                   }}
               }}"#
        );
        Ok((Self::start(stage, program, "proxy", workers, &site, Some(listener)).await?, address))
    }

    async fn start(
        stage: &Stage,
        program: &Path,
        name: &str,
        workers: usize,
        site: &str,
        listener: Option<TcpListener>,
    ) -> anyhow::Result<Self> {
        let folders =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;"));
        let config = format!(
            "daemon off; user root; worker_processes {workers}; pid {name}.pid; error_log stderr error;
             events {{ worker_connections 1000; }}
             http {{ access_log off; keepalive_requests 1000000000; {} {site} }}",
            folders.join(" ")
        );
        let file = format!("{name}.conf");
        fs::write(stage.dir.join(&file), config)?;
        let (mut command, mut stop) = (stage.inside("taskset").into_std(), std::process::Command::new(program));
        let cores = if listener.is_some() { &stage.cores.proxy } else { &stage.cores.load };
        command.args(["--cpu-list", cores]).arg(program);
        for command in [&mut command, &mut stop] {
            command.arg("-p").arg(&stage.dir).args(["-e", "stderr", "-c", &file]).stdout(Stdio::null());
        }
        stop.args(["-s", "stop"]).stderr(Stdio::null());
        if let Some(listener) = listener {
            // That is how nginx is told of a socket that it inherits.
            command.stdin(OwnedFd::from(listener)).env("NGINX", "0;");
        }
        let mut nginx = Self { master: command.spawn().context("cannot run nsenter")?, stop };
        // It writes the file once it listens.
        for _ in 0..START_POLLS {
            if stage.dir.join(format!("{name}.pid")).exists() {
                return Ok(nginx);
            }
            if nginx.master.try_wait()?.is_some() {
                break;
            }
            tokio::time::sleep(START_POLL).await;
        }
        bail!("nginx did not start as the {name}")
    }

    pub(super) fn pid(&self) -> u32 {
        self.master.id()
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        if matches!(self.master.try_wait(), Ok(None)) && !self.stop.status().is_ok_and(|status| status.success()) {
            let _ = self.master.kill();
        }
        let _ = self.master.wait();
    }
}

pub(super) fn content(len: usize) -> Vec<u8> {
    (b'a'..=b'z').cycle().take(len).collect()
}

pub(super) fn default_program() -> PathBuf {
    let built = std::env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.join("nginx/nginx")));
    built.filter(|path| path.exists()).unwrap_or_else(|| "nginx".into())
}

pub(super) async fn version(program: &Path) -> anyhow::Result<String> {
    let said = output(Command::new(program).arg("-v")).await.context("nginx is needed; name it with --nginx")?.stderr;
    Ok(String::from_utf8_lossy(&said).trim().trim_start_matches("nginx version: ").into())
}
