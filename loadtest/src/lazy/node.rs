//! Nodes that share nothing but a bucket and the start of their catalog.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use hotbed_client::Client;
use tempfile::TempDir;

use super::seaweed::{BUCKET, KEY};
use crate::{
    process::{Process, command},
    runner::Runner,
};

/// The first node of a host builds the guest's kernel and `base`.
const START_LIMIT: Duration = Duration::from_secs(3600);
const API_KEY_FILE: &str = "api-key";
/// What a cache holds beside the files, so that the baseline has room for the whole template.
const SPARE_CACHE_MIB: u64 = 8192;

pub(super) struct Nodes {
    hotbed: PathBuf,
    folder: PathBuf,
    /// What each new data directory starts with.
    heirlooms: PathBuf,
    variables: Vec<(&'static str, String)>,
}

/// When it is dropped, it stops, and then its data directory goes.
pub(super) struct Node {
    process: Process,
    data_dir: TempDir,
    pub(super) url: String,
    pub(super) key: String,
    pub(super) client: Client,
    pub(super) runner: Runner,
}

impl Nodes {
    pub(super) fn new(hotbed: &Path, folder: &Path, s3: SocketAddr, files_mib: u32) -> anyhow::Result<Self> {
        let assets = std::env::var("HOTBED_GUEST_ASSETS_DIR").ok().filter(|assets| !assets.is_empty());
        let variables = vec![
            ("HOTBED_REPOSITORY_BACKEND", "s3".into()),
            ("HOTBED_REPOSITORY_ENDPOINT", format!("http://{s3}")),
            ("HOTBED_REPOSITORY_PATH_STYLE", "true".into()),
            ("HOTBED_REPOSITORY_REGION", "us-east-1".into()),
            ("HOTBED_REPOSITORY_BUCKET", BUCKET.into()),
            ("HOTBED_REPOSITORY_ACCESS_KEY_ID", KEY.into()),
            ("HOTBED_REPOSITORY_SECRET_ACCESS_KEY", KEY.into()),
            ("HOTBED_CACHE_SIZE_MIB", (2 * u64::from(files_mib) + SPARE_CACHE_MIB).to_string()),
            ("HOTBED_POOL_MANAGER_POOL_SIZE", "0".into()),
            ("HOTBED_GUEST_ASSETS_DIR", assets.unwrap_or_else(|| folder.join("guest").display().to_string())),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("NO_PROXY", s3.ip().to_string()),
        ];
        let nodes = Self { hotbed: hotbed.into(), folder: folder.into(), heirlooms: folder.join("catalog"), variables };
        fs::create_dir(&nodes.heirlooms)?;
        fs::write(folder.join("hotbed.toml"), "log = \"warn\"\n")?;
        Ok(nodes)
    }

    pub(super) async fn start(&self) -> anyhow::Result<Node> {
        let data_dir = tempfile::Builder::new().prefix("node-").tempdir_in(&self.folder)?;
        copy(&self.heirlooms, data_dir.path())?;
        let mut up = command(&self.hotbed);
        up.args(["up", "--listen", "127.0.0.1:0", "--config"]).arg(self.folder.join("hotbed.toml"));
        up.arg("--data-dir").arg(data_dir.path()).envs(self.variables.iter().cloned());
        let mut process = Process::spawn("the node", &mut up)?;

        let read = |name: &str| fs::read_to_string(data_dir.path().join(name)).map(|text| text.trim().to_owned());
        let http = reqwest::Client::builder().no_proxy().build()?;
        let is_healthy = async || {
            let url = read("endpoint").ok()?;
            http.get(format!("{url}/health")).send().await.ok()?.status().is_success().then_some(url)
        };
        let (url, key) = (process.until(START_LIMIT, is_healthy).await?, read(API_KEY_FILE)?);
        let (client, runner) = (Client::new(&url, &key)?, Runner::find(data_dir.path())?);
        Ok(Node { process, data_dir, url, key, client, runner })
    }

    /// Ends a node, and gives its catalog to all that start from now on.
    pub(super) fn inherit_from(&self, node: Node) -> anyhow::Result<()> {
        drop(node.process);
        copy(node.data_dir.path(), &self.heirlooms)
    }
}

fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        if name == API_KEY_FILE || name.to_string_lossy().starts_with("catalog.db") {
            fs::copy(from.join(&name), to.join(&name))?;
        }
    }
    Ok(())
}
