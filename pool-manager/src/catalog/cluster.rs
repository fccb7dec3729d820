//! Which cluster the catalog is of.

use hotbed_protocol::ClusterId;
use serde::{Deserialize, Serialize};
use sqlx::{Result, query};

use super::{Catalog, Columns, OPERATOR, to_json};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Cluster {
    pub(crate) id: ClusterId,
    pub(crate) origin: Origin,
}

/// Where a cluster's id has come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// It was made with the catalog.
    New,
    /// It was made for a catalog that had nodes already. If that is a backup, they may have another id by now.
    Upgraded,
    /// A node has found it in the repository, or the operator has set it.
    Confirmed,
}

impl Catalog {
    /// The first call makes the id.
    pub(crate) async fn cluster(&self) -> Result<Cluster> {
        if let Some(row) = query("SELECT id, origin FROM cluster").fetch_optional(&self.readers).await? {
            return Ok(Cluster { id: row.parsed("id")?, origin: row.json("origin")? });
        }
        let origin = if self.nodes().await?.is_empty() { Origin::New } else { Origin::Upgraded };
        let cluster = Cluster { id: ClusterId::random(), origin };
        self.set_cluster(&cluster).await?;
        Ok(cluster)
    }

    pub(crate) async fn set_cluster(&self, cluster: &Cluster) -> Result<()> {
        let upsert = query(
            "INSERT INTO cluster (tenant_id, id, origin) VALUES ($1, $2, $3)
             ON CONFLICT (tenant_id) DO UPDATE SET id = $2, origin = $3",
        );
        let upsert = upsert.bind(OPERATOR).bind(cluster.id.as_str()).bind(to_json(&cluster.origin)?);
        upsert.execute(&self.writer).await.map(drop)
    }
}
