//! What every benchmark does to its node: size the pool, make sandboxes, and leave all as it was found.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use futures_util::future::try_join_all;
use hotbed_client::{Captured, Client, Created, Filter, exit_code};
use hotbed_protocol::{
    NodeId, SandboxId, SnapshotId,
    api::{BASE_TEMPLATE, Fork, ForkResult, NewSandbox, NodeStatus, Pool, Sandbox},
    envd::process::{Config, Output, StartRequest},
    node::Resources,
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{host::Host, runner::Runner, say};

/// How long a sandbox runs, and how long its pause is kept, if this process is killed before it can tidy up.
pub(crate) const LIFETIME_S: u32 = 3600;
pub(crate) const INTERRUPTED: &str = "interrupted";
/// How long the pool may go without coming nearer to its size.
const POOL_PATIENCE: Duration = Duration::from_secs(300);
const POOL_POLL: Duration = Duration::from_millis(100);
const TRIES_FOR_EACH_NODE: usize = 8;
/// The file in a guest's RAM that [`Bench::dirty_sandbox`] fills.
pub(crate) const DIRTY_FILE: &str = "/dev/shm/dirty";

/// What every figure depends on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Conditions {
    pub(crate) vmm: String,
    pub(crate) emulated: bool,
    pub(crate) guest: Resources,
    pub(crate) host: Host,
    /// Sandboxes that the node had when the test began.
    pub(crate) other_sandboxes: usize,
    /// How many nodes take sandboxes. The rest is about the one that takes the baselines.
    #[serde(default)]
    pub(crate) nodes: usize,
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vmm, emulated, guest, host, other_sandboxes, nodes } = self;
        writeln!(f, "VMM:   {vmm}, {}", if *emulated { "emulated" } else { "on KVM" })?;
        writeln!(f, "Guest: {} vCPUs, {} MiB of RAM, {} MiB of disk", guest.vcpus, guest.memory_mib, guest.disk_mib)?;
        write!(f, "Host:  {host}, {other_sandboxes} other sandboxes")?;
        if *nodes > 1 { write!(f, "; one of {nodes} nodes") } else { Ok(()) }
    }
}

/// One run against a node or a cluster. Calls that change the node are never cut off, since one could land after the tidying up.
#[derive(Clone)]
pub(crate) struct Bench {
    pub(crate) client: Client,
    pub(crate) runner: Runner,
    /// What points the `hotbed` command at it, beyond this process's own variables.
    pub(crate) variables: Vec<(&'static str, String)>,
    /// The runner's.
    pub(crate) data_dir: PathBuf,
    pub(crate) node: NodeId,
    pub(crate) conditions: Conditions,
    pub(crate) base: SnapshotId,
    pub(crate) stop: CancellationToken,
    /// Labels this run's sandboxes and names its snapshots, so that one whose call seemed to fail is found too.
    pub(crate) name: String,
}

impl Bench {
    /// Runs `benchmark` with an empty pool, and tidies up however it ends.
    pub(crate) async fn run<T>(
        client: Client,
        variables: Vec<(&'static str, String)>,
        data_dir: &Path,
        stop: CancellationToken,
        benchmark: impl AsyncFnOnce(&Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let runner = Runner::find(data_dir)?;
        let node = runner.report().await?;
        let base = node.snapshots.into_iter().find(|snapshot| snapshot.builtin.as_deref() == Some(BASE_TEMPLATE));
        let base = base.context("the node has not made `base` yet; wait until GET /health succeeds")?;
        let conditions = Conditions {
            vmm: node.vmm,
            emulated: node.emulated,
            guest: base.resources,
            host: Host::this(),
            other_sandboxes: node.sandboxes.len(),
            nodes: client.nodes().await?.iter().filter(|node| node.status == NodeStatus::Ready).count(),
        };
        let size_before = minimum(client.pool(BASE_TEMPLATE).await?);
        let name = format!("loadtest-{}", SandboxId::random());
        let bench = Self {
            client,
            runner,
            variables,
            data_dir: data_dir.into(),
            node: node.node,
            conditions,
            base: base.id,
            stop,
            name,
        };

        let outcome = match bench.settle_pool(0).await {
            Ok(()) => benchmark(&bench).await,
            Err(error) => Err(error),
        };
        let tidied = [
            bench.kill_all().await.context("cannot kill the test's sandboxes"),
            bench.delete_snapshots().await.context("cannot delete the test's snapshots"),
            bench.restore_pool(size_before).await.context("cannot put the pool's size back"),
        ];
        for error in tidied.iter().filter_map(|tidied| tidied.as_ref().err()) {
            say(format_args!("hotbed-loadtest: {error:#}"));
        }
        let outcome = outcome?;
        ensure!(tidied.iter().all(Result::is_ok), "the node was not left as it was found");
        Ok(outcome)
    }

    /// Waits for something that may be cut off.
    pub(crate) async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        self.stop.run_until_cancelled(work).await.context(INTERRUPTED)
    }

    fn labels(&self) -> BTreeMap<String, String> {
        [("hotbed-loadtest".to_owned(), self.name.clone())].into()
    }

    pub(crate) async fn create(&self) -> anyhow::Result<Created> {
        self.create_of(BASE_TEMPLATE).await
    }

    pub(crate) async fn create_of(&self, template: &str) -> anyhow::Result<Created> {
        let new = NewSandbox {
            template_id: template.to_owned(),
            timeout: Some(LIFETIME_S),
            metadata: Some(self.labels()),
            auto_pause: Some(false),
            paused_retention_seconds: Some(Some(LIFETIME_S.into())),
            ..NewSandbox::default()
        };
        self.client.create(&new).await.context("a create failed")
    }

    /// A new sandbox on this host. Those that land elsewhere stay meanwhile, since placement follows headroom.
    pub(crate) async fn create_here(&self) -> anyhow::Result<Sandbox> {
        let mut elsewhere: Vec<SandboxId> = Vec::new();
        for _ in 0..TRIES_FOR_EACH_NODE * self.conditions.nodes.max(1) {
            let sandbox = self.create().await?.sandbox;
            if sandbox.client_id == self.node.as_str() {
                try_join_all(elsewhere.iter().map(|id| self.client.kill(id))).await?;
                return Ok(sandbox);
            }
            elsewhere.push(sandbox.sandbox_id);
        }
        bail!("no create goes to node {}, which takes the baselines; uncordon it, or use one with more room", self.node)
    }

    /// Every child must start.
    pub(crate) async fn fork(&self, source: &Sandbox, count: u32) -> anyhow::Result<Captured<Vec<Sandbox>>> {
        let fork = Fork { timeout: Some(LIFETIME_S), count: Some(count) };
        let Captured { made, cost } = self.client.fork(&source.sandbox_id, &fork).await.context("a fork failed")?;
        let started = |ForkResult { sandbox, error }| {
            sandbox
                .with_context(|| format!("a child did not start: {}", error.map(|it| it.message).unwrap_or_default()))
        };
        Ok(Captured { made: made.into_iter().map(started).collect::<anyhow::Result<_>>()?, cost })
    }

    /// The network namespace of a sandbox on this host.
    pub(crate) fn namespace_of(&self, sandbox: &SandboxId) -> anyhow::Result<File> {
        let mut folders = fs::read_dir(self.data_dir.join("run/vms"))?.flatten().map(|entry| entry.path());
        let is_its = |folder: &PathBuf| {
            fs::read_to_string(folder.join("sandbox.json")).is_ok_and(|it| it.contains(sandbox.as_str()))
        };
        let folder = folders.find(is_its).context("the data directory has no VM for the new sandbox")?;
        let pid: u32 = fs::read_to_string(folder.join("pid"))?.split_whitespace().next().unwrap_or_default().parse()?;
        let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
        let is_own = namespace.metadata()?.ino() == fs::metadata("/proc/self/ns/net")?.ino();
        ensure!(!is_own, "the sandbox's VMM has no network namespace of its own");
        Ok(namespace)
    }

    /// A new sandbox on this host that has written `disk_mib` with direct I/O, and then `memory_mib` to its RAM. Neither is zeros,
    /// which would take no space.
    pub(crate) async fn dirty_sandbox(&self, memory_mib: u32, disk_mib: u32) -> anyhow::Result<Sandbox> {
        let sandbox = self.create_here().await?;
        let dd = "dd bs=1M iflag=fullblock status=none";
        let mut script = format!("{dd} if=/dev/urandom of={DIRTY_FILE} count={memory_mib}");
        if let Some(rest) = disk_mib.checked_sub(1) {
            // Each MiB is a copy of the one before, so that an emulated guest need not touch the bytes.
            let to_disk = format!("{dd} of=written oflag=direct");
            let grow = format!("{to_disk} if=written iflag=direct conv=notrunc seek=1 count={rest}");
            script = format!("{to_disk} if=/dev/urandom count=1 && {grow} && {script}");
        }
        self.shell(&sandbox, &script).await?;
        Ok(sandbox)
    }

    /// As [`shell`], unless the run is stopped.
    pub(crate) async fn shell(&self, sandbox: &Sandbox, script: &str) -> anyhow::Result<String> {
        self.unless_stopped(shell(&self.client, sandbox, script)).await?
    }

    /// Sets the pool's size, and waits until it holds exactly that many.
    pub(crate) async fn settle_pool(&self, size: u32) -> anyhow::Result<()> {
        let mut pool = self.client.set_pool(BASE_TEMPLATE, Some(size)).await?;
        let (mut nearest, mut since) = (u32::MAX, Instant::now());
        while pool.warm != size {
            if pool.warm.abs_diff(size) < nearest {
                (nearest, since) = (pool.warm.abs_diff(size), Instant::now());
            }
            ensure!(
                since.elapsed() < POOL_PATIENCE,
                "the pool stays at {} of {size} VMs; see the node's log",
                pool.warm
            );
            self.unless_stopped(sleep(POOL_POLL)).await?;
            pool = self.client.pool(BASE_TEMPLATE).await?;
        }
        Ok(())
    }

    /// Kills this run's sandboxes. Forks have their parent's labels.
    pub(crate) async fn kill_all(&self) -> Result<(), hotbed_client::Error> {
        let mut outcome = Ok(());
        for left in self.client.list(&Filter { metadata: self.labels(), ..Filter::default() }).await? {
            match self.client.kill(&left.sandbox.sandbox_id).await {
                Err(error) if !error.is_not_found() => outcome = Err(error),
                _ => {}
            }
        }
        outcome
    }

    /// Deletes the snapshots whose names begin with this run's.
    pub(crate) async fn delete_snapshots(&self) -> Result<(), hotbed_client::Error> {
        for snapshot in self.client.snapshots(None, None).await? {
            if snapshot.snapshot_id.contains(&format!("/{}", self.name)) {
                self.client.delete_snapshot(&snapshot.snapshot_id).await?;
            }
        }
        Ok(())
    }

    /// A size that came from the node's settings is not pinned, so that it still follows them.
    async fn restore_pool(&self, size: u32) -> Result<(), hotbed_client::Error> {
        if minimum(self.client.set_pool(BASE_TEMPLATE, None).await?) != size {
            self.client.set_pool(BASE_TEMPLATE, Some(size)).await?;
        }
        Ok(())
    }
}

fn minimum(pool: Pool) -> u32 {
    pool.minimum.unwrap_or(pool.size)
}

/// A script that commits real source files to a new repository in `made`, and ends there. It needs no network.
pub(crate) fn make_repository(files: u32) -> String {
    format!(
        "git init -q -b main made && cd made && \
         find /usr/lib/python3* -type f -name '*.py' | sort | head -n {files} | xargs cp --parents -t . && \
         git add . && git -c user.name=loadtest -c user.email=loadtest@localhost commit -q -m Start"
    )
}

/// Runs a script that must succeed, and returns what it printed.
pub(crate) async fn shell(client: &Client, sandbox: &Sandbox, script: &str) -> anyhow::Result<String> {
    let process = Config { cmd: "/bin/sh".to_owned(), args: vec!["-c".into(), script.into()], ..Config::default() };
    let start = StartRequest { process, stdin: Some(false), ..StartRequest::default() };
    let run = async {
        let (_, mut events) = client.envd(sandbox)?.start(&start, None).await?;
        let mut printed = String::new();
        while let Some(Output::Stdout(bytes) | Output::Stderr(bytes)) = events.output().await? {
            printed.push_str(&String::from_utf8_lossy(&bytes));
        }
        ensure!(exit_code(&events.end().await?) == 0, "{}", printed.trim().escape_debug());
        Ok(printed)
    };
    run.await.with_context(|| format!("`{script}` failed in a guest"))
}
