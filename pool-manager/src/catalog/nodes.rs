//! The nodes that have ever reported, and what the operator has said of each.

use std::net::SocketAddr;

use hotbed_protocol::{
    NodeId,
    node::{Labels, Placed, Report},
};
use serde::{Deserialize, Serialize};
use sqlx::{Result, Row, any::AnyRow, query};

use super::{Catalog, Columns, OPERATOR, now, to_json};

/// What a node says of itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct NodeRecord {
    pub(crate) id: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) vmm: String,
    pub(crate) emulated: bool,
    pub(crate) platform: Option<String>,
    pub(crate) labels: Labels,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Standing {
    #[default]
    Open,
    Cordoned,
    Draining,
    /// The repository keeps nothing for it any more, so it is never heard again.
    Removed,
}

impl From<&Report> for NodeRecord {
    fn from(report: &Report) -> Self {
        let Report { node, address, vmm, emulated, platform, labels, .. } = report;
        let (id, vmm, platform, labels) = (node.clone(), vmm.clone(), platform.clone(), labels.clone());
        Self { id, address: *address, vmm, emulated: *emulated, platform, labels }
    }
}

impl Catalog {
    pub(crate) async fn put_node(&self, node: &NodeRecord) -> Result<()> {
        query(
            "INSERT INTO nodes (id, tenant_id, address, vmm, emulated, created_at, platform, labels)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
             ON CONFLICT (id) DO UPDATE SET address = $3, vmm = $4, emulated = $5, platform = $7, labels = $8",
        )
        .bind(node.id.as_str())
        .bind(OPERATOR)
        .bind(node.address.to_string())
        .bind(&node.vmm)
        .bind(i64::from(node.emulated))
        .bind(now().as_microsecond())
        .bind(node.platform.as_deref())
        .bind(to_json(&node.labels)?)
        .execute(&self.writer)
        .await
        .map(drop)
    }

    pub(crate) async fn nodes(&self) -> Result<Vec<(NodeRecord, Standing)>> {
        let node = |row: &AnyRow| {
            let record = NodeRecord {
                id: row.parsed("id")?,
                address: row.parsed("address")?,
                vmm: row.try_get("vmm")?,
                emulated: row.flag("emulated")?,
                platform: row.try_get("platform")?,
                labels: row.json("labels")?,
            };
            Ok((record, row.json("standing")?))
        };
        query("SELECT * FROM nodes").fetch_all(&self.readers).await?.iter().map(node).collect()
    }

    pub(crate) async fn set_standing(&self, node: &NodeId, standing: Standing) -> Result<()> {
        let update = query("UPDATE nodes SET standing = $2 WHERE id = $1").bind(node.as_str());
        update.bind(to_json(&standing)?).execute(&self.writer).await.map(drop)
    }

    /// The placements on a node that have ended, or never began.
    pub(crate) async fn past_placements(&self, node: &NodeId) -> Result<Vec<Placed>> {
        let select = query("SELECT sandbox_id, epoch FROM placements WHERE node_id = $1 AND ended_at IS NOT NULL");
        let rows = select.bind(node.as_str()).fetch_all(&self.readers).await?;
        rows.iter().map(|row| Ok(Placed { id: row.parsed("sandbox_id")?, epoch: row.number("epoch")? })).collect()
    }
}
