//! Which nodes belong with this catalog.
//!
//! A catalog that is empty by mistake, or another cluster's, must not give orders to a node. So a report names the node's
//! cluster, and is refused unless that is the catalog's.

use std::time::Instant;

use hotbed_protocol::{
    ClusterId, Error, ErrorKind, NodeId,
    node::{Invitation, Report},
};
use parking_lot::Mutex;

use crate::{
    catalog::{Catalog, Cluster, Origin},
    error::catalog_failed,
    placement::SILENCE,
    roster::Roster,
};

pub(crate) struct Membership {
    catalog: Catalog,
    cluster: tokio::sync::Mutex<Cluster>,
    /// The one node that may initialize the repository, and since when. Two might each initialize a folder of their own.
    founder: Mutex<Option<(NodeId, Instant)>>,
    /// Why a report was last refused, and when.
    refusal: Mutex<Option<(String, Instant)>>,
}

impl Membership {
    /// `chosen` is the operator's `cluster_id`, which replaces the catalog's.
    pub(crate) async fn open(catalog: Catalog, chosen: Option<&ClusterId>) -> sqlx::Result<Self> {
        let mut cluster = catalog.cluster().await?;
        if let Some(id) = chosen.filter(|&id| *id != cluster.id) {
            cluster = Cluster { id: id.clone(), origin: Origin::Confirmed };
            catalog.set_cluster(&cluster).await?;
        }
        Ok(Self { catalog, cluster: cluster.into(), founder: Mutex::default(), refusal: Mutex::default() })
    }

    /// Fails for a node of another cluster. One that is joining gets an invitation.
    pub(crate) async fn admit(&self, report: &Report, roster: &Roster) -> Result<Option<Invitation>, Error> {
        let (mut cluster, node) = (self.cluster.lock().await, &report.node);
        if let Some(theirs) = &report.membership.cluster {
            let is_known = roster.standing(node).is_some();
            if *theirs != cluster.id && !(cluster.origin == Origin::Upgraded && is_known) {
                return Err(self.refuse(node, theirs, &cluster.id));
            }
            if cluster.origin != Origin::Confirmed && !report.membership.is_joining {
                let confirmed = Cluster { id: theirs.clone(), origin: Origin::Confirmed };
                self.catalog.set_cluster(&confirmed).await.map_err(catalog_failed)?;
                *cluster = confirmed;
            }
        }
        if !report.membership.is_joining {
            return Ok(None);
        }
        let may_initialize = match cluster.origin {
            // The operator may give the only node another repository.
            Origin::Confirmed => roster.is_only(node),
            Origin::New | Origin::Upgraded => self.is_founder(node),
        };
        let cluster = report.membership.cluster.clone().unwrap_or_else(|| cluster.id.clone());
        Ok(Some(Invitation { cluster, may_initialize }))
    }

    /// Why a node is being refused, if one is.
    pub(crate) fn refusal(&self) -> Option<String> {
        self.refusal.lock().clone().filter(|(_, at)| at.elapsed() < SILENCE).map(|(message, _)| message)
    }

    fn refuse(&self, node: &NodeId, theirs: &ClusterId, ours: &ClusterId) -> Error {
        let message = format!(
            "node {node} or its repository belongs to cluster {theirs}, and the catalog is that of cluster {ours}; check \
             pool_manager.database_url, the data directory and the [repository] settings. If the cluster's catalog is lost \
             for good, set pool_manager.cluster_id to \"{theirs}\""
        );
        *self.refusal.lock() = Some((message.clone(), Instant::now()));
        Error::new(ErrorKind::Conflict, message)
    }

    fn is_founder(&self, node: &NodeId) -> bool {
        let mut founder = self.founder.lock();
        founder.take_if(|(_, since)| since.elapsed() >= SILENCE);
        founder.get_or_insert_with(|| (node.clone(), Instant::now())).0 == *node
    }
}
