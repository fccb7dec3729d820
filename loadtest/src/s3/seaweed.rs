//! SeaweedFS as the S3 server, on loopback, with one bucket.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
};

use anyhow::Context;
use serde_json::json;

use crate::process::{PATIENCE, Process, command};

pub(super) const BUCKET: &str = "loadtest";
/// The id of the key, and the key.
pub(super) const KEY: &str = "loadtest";
const SERVICES: [&str; 4] = ["s3", "filer", "master", "volume"];

pub(super) struct Seaweed {
    process: Process,
    pub(super) address: SocketAddr,
}

impl Seaweed {
    pub(super) async fn start(weed: &Path, folder: &Path) -> anyhow::Result<Self> {
        fs::create_dir(folder)?;
        let credentials = [json!({"accessKey": KEY, "secretKey": KEY})];
        let identity = json!({"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]});
        fs::write(folder.join("s3.json"), json!({"identities": [identity]}).to_string())?;

        let mut server = command(weed);
        server.args(["-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false"]);
        server.args(["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=1000", "-filer"]);
        server.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"]);
        server.arg("-filer.localSocket=filer.sock").current_dir(folder).stderr(File::create(folder.join("log"))?);
        // All are held until all are chosen, so that no two are the same.
        let (mut held, mut addresses) = (Vec::new(), Vec::new());
        for flag in ["port", "port.grpc"].iter().flat_map(|kind| SERVICES.map(|name| format!("-{name}.{kind}"))) {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            server.arg(format!("{flag}={}", listener.local_addr()?.port()));
            addresses.push(listener.local_addr()?);
            held.push(listener);
        }
        drop(held);

        let mut seaweed = Self { process: Process::spawn("SeaweedFS", &mut server)?, address: addresses[0] };
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
        // To the filer, a bucket is a folder, which a file in it makes. That file also shows that a volume takes data.
        let (probe, status) =
            (format!("http://{}/buckets/{BUCKET}/probe", addresses[1]), format!("http://{}/status", addresses[0]));
        let is_ready = async || {
            http.get(&status).send().await.ok()?;
            http.put(&probe).body(vec![0; 64 << 10]).send().await.ok()?.error_for_status().ok()
        };
        seaweed.process.until(PATIENCE, is_ready).await.with_context(|| {
            let log = fs::read_to_string(folder.join("log")).unwrap_or_default();
            format!("SeaweedFS did not start; it last said {:?}", log.lines().last().unwrap_or_default())
        })?;
        Ok(seaweed)
    }
}

impl Drop for Seaweed {
    /// Its data is not needed, and an orderly stop takes many seconds.
    fn drop(&mut self) {
        self.process.kill();
    }
}
