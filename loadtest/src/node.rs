//! Nodes that a benchmark starts for itself.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use hotbed_client::Client;
use tempfile::TempDir;

use crate::process::{Process, Scratch, command};

/// The first node of a host builds the guest's kernel and `base`.
pub(crate) const START_LIMIT: Duration = Duration::from_secs(3600);
pub(crate) const API_KEY_FILE: &str = "api-key";
const ASSETS: &str = "HOTBED_GUEST_ASSETS_DIR";
const CONFIG: &str = "hotbed.toml";

/// What they have in common. They read no settings file of the host's.
pub(crate) struct Nodes {
    pub(crate) hotbed: PathBuf,
    pub(crate) folder: TempDir,
    pub(crate) variables: Vec<(&'static str, String)>,
}

/// When it is dropped, it stops, and then its data directory goes.
pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) data_dir: TempDir,
}

/// `hotbed up`, once it is healthy.
pub(crate) struct Node {
    pub(crate) server: Server,
    pub(crate) client: Client,
    /// What points the `hotbed` command at it.
    pub(crate) variables: Vec<(&'static str, String)>,
}

impl Nodes {
    /// They use the guest that the node in `data_dir` has built, if it has.
    pub(crate) fn new(scratch: &Scratch, data_dir: &Path) -> anyhow::Result<Self> {
        let folder = scratch.folder()?;
        fs::write(folder.path().join(CONFIG), "log = \"warn\"\n")?;
        let built = Some(data_dir.join("guest")).filter(|guest| guest.is_dir());
        let assets = env::var_os(ASSETS).filter(|given| !given.is_empty()).map(PathBuf::from).or(built);
        let assets = assets.unwrap_or_else(|| folder.path().join("guest"));
        Ok(Self { hotbed: scratch.hotbed()?, folder, variables: vec![(ASSETS, assets.display().to_string())] })
    }

    pub(crate) fn data_dir(&self) -> anyhow::Result<TempDir> {
        Ok(tempfile::Builder::new().prefix("n").tempdir_in(&self.folder)?)
    }

    /// Starts a role, and does not wait for it.
    pub(crate) fn serve(&self, role: &'static str, listen: &str, data_dir: TempDir) -> anyhow::Result<Server> {
        let mut serve = command(&self.hotbed);
        serve.args([role, "--listen", listen, "--config"]).arg(self.folder.path().join(CONFIG));
        serve.arg("--data-dir").arg(data_dir.path()).envs(self.variables.iter().cloned());
        Ok(Server { process: Process::spawn(if role == "up" { "the node" } else { role }, &mut serve)?, data_dir })
    }

    pub(crate) async fn up(&self, data_dir: TempDir) -> anyhow::Result<Node> {
        let mut server = self.serve("up", "127.0.0.1:0", data_dir)?;
        let (url, key) = (server.read("endpoint").await?, server.read(API_KEY_FILE).await?);
        let http = reqwest::Client::builder().no_proxy().build()?;
        let is_healthy = async || http.get(format!("{url}/health")).send().await.ok()?.error_for_status().ok();
        server.process.until(START_LIMIT, is_healthy).await?;
        let client = Client::new(&url, &key)?;
        let variables = vec![("E2B_API_URL", url.clone()), ("E2B_SANDBOX_URL", url), ("E2B_API_KEY", key)];
        Ok(Node { server, client, variables })
    }
}

impl Server {
    /// Waits until it has written this file of its data directory.
    pub(crate) async fn read(&mut self, name: &str) -> anyhow::Result<String> {
        let path = self.data_dir.path().join(name);
        self.process.until(START_LIMIT, async || Some(fs::read_to_string(&path).ok()?.trim().to_owned())).await
    }
}
