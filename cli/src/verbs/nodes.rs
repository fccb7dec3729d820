//! `node ls`, `node cordon`, `node uncordon`, `node drain` and `node rm`.

use std::{
    io,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::bail;
use clap::{Args, Subcommand};
use hotbed_client::Client;
use hotbed_protocol::{
    NodeId,
    api::{Node, NodeStatus},
};

use super::{
    args::{seconds, span},
    build_log::spinner,
    report::{Format, print_ids, remove_each},
};
use crate::output;

const POLL: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
enum Action {
    /// List the nodes, with what each has
    Ls(Format),
    /// Give a node nothing new. It keeps what it has
    Cordon(One),
    /// Let a node take sandboxes again. This also ends a drain
    Uncordon(One),
    /// Move every sandbox off a node, with its processes, id and tokens, and wait for that
    Drain {
        #[command(flatten)]
        node: One,
        /// How long to wait: seconds, or a time such as 15m. The drain goes on after that, and after Ctrl-C
        #[arg(short, long, value_name = "TIME", value_parser = seconds, default_value = "1h")]
        timeout: u32,
    },
    /// Give up nodes that have stopped for good. Their data directories can never join again
    Rm {
        /// Their ids
        #[arg(required = true, value_name = "ID")]
        ids: Vec<NodeId>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
struct One {
    /// The node's id
    id: NodeId,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[command(after_help = "These need an operator's key.")]
pub(crate) struct Nodes {
    #[command(subcommand)]
    action: Action,
}

impl Nodes {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self.action {
            Action::Ls(format) => print(&format, &client.nodes().await?)?,
            Action::Cordon(One { id, format }) => format.one(client.cordon(&id).await?, print)?,
            Action::Uncordon(One { id, format }) => format.one(client.uncordon(&id).await?, print)?,
            Action::Drain { node: One { id, format }, timeout } => {
                format.one(drain(client, &id, timeout).await?, print)?;
            }
            Action::Rm { ids, json } => {
                return remove_each(&ids, "nodeID", json, async |id| client.remove_node(id).await).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn drain(client: &Client, id: &NodeId, timeout_s: u32) -> anyhow::Result<Node> {
    let (began, mut node, bar) = (Instant::now(), client.drain(id).await?, spinner("draining"));
    loop {
        let left = format!("{} running, {} paused, {} instances", node.running, node.paused, node.instances);
        let left = node.problem.iter().fold(left, |left, problem| format!("{left}; {}", output::harmless(problem)));
        match node.status {
            NodeStatus::Drained => return Ok(node),
            NodeStatus::Ready | NodeStatus::Cordoned => bail!("the drain of node {id} was ended by another call"),
            NodeStatus::Lost => bail!("node {id} is lost, so it cannot be drained; `hotbed node rm` gives it up"),
            _ if began.elapsed().as_secs() >= timeout_s.into() => {
                bail!("node {id} is still draining after {}: {left}", span(timeout_s.into()))
            }
            NodeStatus::Draining | NodeStatus::Silent => bar.set_message(left),
        }
        tokio::time::sleep(POLL).await;
        node = client.node(id).await?;
    }
}

fn print(format: &Format, nodes: &[Node]) -> io::Result<()> {
    let row = |node: &Node| {
        let silence = span(node.silent_seconds as i64);
        let status = match node.status {
            NodeStatus::Ready => "ready".into(),
            NodeStatus::Cordoned => "cordoned".into(),
            NodeStatus::Draining => "draining".into(),
            NodeStatus::Drained => "drained".into(),
            NodeStatus::Silent => format!("silent for {silence}"),
            NodeStatus::Lost => format!("lost, silent for {silence}"),
        };
        [
            node.node_id.to_string(),
            node.address.to_string(),
            status,
            if node.emulated { format!("{} (emulated)", node.vmm) } else { node.vmm.clone() },
            format!("{} of {}", node.running, node.max_sandboxes),
            node.paused.to_string(),
            node.warm.to_string(),
            Vec::from_iter(node.labels.iter().map(|(name, value)| format!("{name}={value}"))).join(" "),
        ]
    };
    if format.quiet {
        print_ids(nodes.iter().map(|node| &node.node_id))
    } else if format.wants_json() {
        output::print_json(&nodes)
    } else {
        let header = ["ID", "ADDRESS", "STATUS", "VMM", "RUNNING", "PAUSED", "WARM", "LABELS"];
        output::print_table(header, nodes.iter().map(row))
    }
}
