//! Nodes that share nothing but a bucket and the start of their catalog.

use std::{fs, path::Path};

use tempfile::TempDir;

use crate::node::{API_KEY_FILE, Node, Nodes, Server};

pub(super) struct Heirs<'a> {
    nodes: &'a Nodes,
    /// What each new data directory starts with.
    heirlooms: TempDir,
}

impl<'a> Heirs<'a> {
    /// Ends a node, and keeps its catalog.
    pub(super) fn of(nodes: &'a Nodes, Server { process, data_dir }: Server) -> anyhow::Result<Self> {
        drop(process);
        let heirlooms = nodes.data_dir()?;
        copy(data_dir.path(), heirlooms.path()).map(|()| Self { nodes, heirlooms })
    }

    pub(super) async fn start(&self) -> anyhow::Result<Node> {
        let data_dir = self.nodes.data_dir()?;
        copy(self.heirlooms.path(), data_dir.path())?;
        self.nodes.up(data_dir).await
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
