//! The baseline: `qemu-storage-daemon`, which makes a chain of qcow2 files and serves it, driven over QMP.
//!
//! It gets the settings that suit it best here: subclusters of 4 KiB, so that a small write copies nothing, no flushes,
//! and io_uring, which reads cached pages without a second thread.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::{Server, unmount};
use crate::process::{PATIENCE, Process, command};

const PROGRAM: &str = "qemu-storage-daemon";
/// A cluster has 32 subclusters.
const CLUSTER: u32 = 128 << 10;
const NODE: &str = "top";
const EXPORT: &str = "export";

pub(super) struct Daemon {
    process: Process,
    monitor: Monitor,
    folder: PathBuf,
    size: u64,
    aio: String,
    version: String,
    sealed: usize,
}

struct Monitor(BufReader<UnixStream>);

impl Monitor {
    fn read(&mut self) -> anyhow::Result<Value> {
        let mut line = String::new();
        ensure!(self.0.read_line(&mut line)? > 0, "it has closed its monitor");
        Ok(serde_json::from_str(&line)?)
    }

    /// Events that come in between are passed over.
    fn call(&mut self, command: &str, arguments: Value) -> anyhow::Result<Value> {
        self.0.get_mut().write_all(json!({"execute": command, "arguments": arguments}).to_string().as_bytes())?;
        loop {
            match self.read()? {
                mut reply if reply.get("return").is_some() => return Ok(reply["return"].take()),
                reply if reply.get("error").is_some() => bail!("{command} failed: {}", reply["error"]["desc"]),
                _ => {}
            }
        }
    }
}

impl Daemon {
    pub(super) fn start(folder: &Path, size: u64, aio: Option<&str>) -> anyhow::Result<Self> {
        fs::create_dir(folder)?;
        File::create(folder.join(EXPORT))?;
        let flags = ["--chardev", "socket,id=qmp,path=qmp.sock,server=on,wait=off", "--monitor", "chardev=qmp"];
        let mut process = Process::spawn(PROGRAM, command(PROGRAM).args(flags).current_dir(folder))?;
        let stream = process.wait_for(|| UnixStream::connect(folder.join("qmp.sock")).ok())?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut monitor = Monitor(BufReader::new(stream));
        let version = monitor.read()?["QMP"]["version"]["qemu"].take();
        let version = format!("{}.{}.{}", version["major"], version["minor"], version["micro"]);
        monitor.call("qmp_capabilities", json!({}))?;

        let probe = json!({"driver": "file", "node-name": "probe", "filename": EXPORT, "aio": "io_uring"});
        let has_ring = monitor.call("blockdev-add", probe).is_ok();
        if has_ring {
            monitor.call("blockdev-del", json!({"node-name": "probe"}))?;
        }
        let aio = aio.unwrap_or(if has_ring { "io_uring" } else { "threads" }).into();
        Ok(Self { process, monitor, folder: folder.into(), size, aio, version, sealed: 0 })
    }

    pub(super) fn description(&self) -> String {
        format!("{PROGRAM} {}, qcow2 with subclusters of 4 KiB, aio={}", self.version, self.aio)
    }

    fn file(&self, layer: usize) -> Value {
        json!({"driver": "file", "filename": name(layer), "aio": self.aio, "cache": {"no-flush": true}})
    }

    /// Asks until the list that `query` gives is as wanted, and returns it.
    fn poll(&mut self, query: &str, is_done: impl Fn(&Value) -> bool) -> anyhow::Result<Value> {
        let monitor = &mut self.monitor;
        self.process
            .wait_for(|| Some(monitor.call(query, json!({}))).filter(|it| it.as_ref().map_or(true, &is_done)))?
    }
}

fn name(layer: usize) -> String {
    format!("{layer}.qcow2")
}

impl Server for Daemon {
    fn open(&mut self) -> anyhow::Result<PathBuf> {
        File::create(self.folder.join(name(self.sealed)))?;
        let mut options = json!({"driver": "qcow2", "file": self.file(self.sealed), "size": self.size});
        (options["cluster-size"], options["extended-l2"]) = (CLUSTER.into(), true.into());
        self.monitor.call("blockdev-create", json!({"job-id": "create", "options": options}))?;
        let jobs = self.poll("query-jobs", |jobs| jobs[0]["status"] == "concluded")?;
        ensure!(jobs[0]["error"].is_null(), "cannot make a qcow2 file: {}", jobs[0]["error"]);
        self.monitor.call("job-dismiss", json!({"id": "create"}))?;

        let mut chain = Value::Null;
        for layer in 0..=self.sealed {
            chain = json!({"driver": "qcow2", "file": self.file(layer), "backing": chain, "cache": {"no-flush": true}});
        }
        chain["node-name"] = NODE.into();
        self.monitor.call("blockdev-add", chain)?;
        let path = self.folder.join(EXPORT);
        let export = json!({"type": "fuse", "id": EXPORT, "node-name": NODE, "mountpoint": path, "writable": true});
        self.monitor.call("block-export-add", export)?;
        Ok(path)
    }

    fn close(&mut self, seal: bool) -> anyhow::Result<()> {
        self.monitor.call("block-export-del", json!({"id": EXPORT}))?;
        self.poll("query-block-exports", |exports| exports[0].is_null())?;
        self.monitor.call("blockdev-del", json!({"node-name": NODE}))?;
        if seal {
            self.sealed += 1;
            return Ok(());
        }
        fs::remove_file(self.folder.join(name(self.sealed))).context("cannot remove its writable layer")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        unmount(&self.folder.join(EXPORT));
    }
}
