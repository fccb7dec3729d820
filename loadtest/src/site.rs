//! Where benchmarks run: on a node that is up already, or each on a new one.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use hotbed_client::Client;
use tokio_util::sync::CancellationToken;

use crate::{
    bench::{Bench, INTERRUPTED},
    node::Nodes,
    process::Scratch,
};

#[derive(Args, Clone)]
pub(crate) struct Site {
    /// The data directory of the node, or of one runner of the cluster, which takes the baselines
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/hotbed")]
    data_dir: PathBuf,
    /// Start a node for each benchmark, and remove it afterwards. HOTBED_* variables go to it
    #[arg(long, global = true)]
    pub(crate) new_node: bool,
    #[command(flatten)]
    pub(crate) scratch: Scratch,
    #[arg(skip)]
    pub(crate) stop: CancellationToken,
}

impl Site {
    pub(crate) fn nodes(&self) -> anyhow::Result<Nodes> {
        Nodes::new(&self.scratch, &self.data_dir)
    }

    pub(crate) async fn bench<T>(&self, benchmark: impl AsyncFnOnce(&Bench) -> anyhow::Result<T>) -> anyhow::Result<T> {
        if self.new_node {
            return self.bench_on(&self.nodes()?, benchmark).await;
        }
        Bench::run(Client::from_env()?, Vec::new(), &self.data_dir, self.stop.clone(), benchmark).await
    }

    /// The same on a new one of `nodes`.
    pub(crate) async fn bench_on<T>(
        &self,
        nodes: &Nodes,
        benchmark: impl AsyncFnOnce(&Bench) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let node = self.unless_stopped(nodes.up(nodes.data_dir()?)).await?;
        Bench::run(
            node.client.clone(),
            node.variables.clone(),
            node.server.data_dir.path(),
            self.stop.clone(),
            benchmark,
        )
        .await
    }

    pub(crate) async fn unless_stopped<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        self.stop.run_until_cancelled(work).await.context(INTERRUPTED)?
    }
}
