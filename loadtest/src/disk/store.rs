//! Hotbed's store, alone, driven over its socket as a runner does.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{Server, unmount};
use crate::process::{PATIENCE, Process, command};

pub(super) struct Store {
    process: Process,
    run: PathBuf,
    size: u64,
    layers: Vec<Value>,
    export: u64,
}

impl Store {
    pub(super) fn start(hotbed: &Path, data_dir: &Path, size: u64) -> anyhow::Result<Self> {
        let process = Process::spawn("the store", command(hotbed).arg("store").arg("--data-dir").arg(data_dir))?;
        let mut store = Self { process, run: data_dir.join("run"), size, layers: Vec::new(), export: 1 };
        let run = store.run.clone();
        store.process.wait_for(|| call(&run, &json!({"op": "ping"})).ok())?;
        Ok(store)
    }
}

fn call(run: &Path, request: &Value) -> anyhow::Result<Value> {
    let (mut stream, mut line) = (UnixStream::connect(run.join("store.sock"))?, String::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{request}\n").as_bytes())?;
    BufReader::new(stream).read_line(&mut line)?;
    let reply: Value = serde_json::from_str(&line).with_context(|| format!("no answer to {}", request["op"]))?;
    ensure!(reply["failed"].is_null(), "{} failed: {}", request["op"], reply["failed"]);
    Ok(reply)
}

impl Server for Store {
    fn open(&mut self) -> anyhow::Result<PathBuf> {
        self.export += 1;
        let (export, layers, size) = (self.export, &self.layers, self.size);
        let request = json!({"op": "open_disk", "export": export, "layers": layers, "size": size, "transport": "fuse"});
        let opened = call(&self.run, &request)?["opened"].take();
        Ok(opened["path"].as_str().context("it named no file")?.into())
    }

    fn close(&mut self, seal: bool) -> anyhow::Result<()> {
        let order = |op: &str| call(&self.run, &json!({"op": op, "export": self.export}));
        if seal {
            order("cut")?;
            self.layers = serde_json::from_value(order("seal")?["sealed"].take())?;
        }
        order("close").map(drop)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        unmount(&self.run.join("exports"));
    }
}
