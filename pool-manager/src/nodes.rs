//! What an operator does to nodes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use hotbed_protocol::{
    NodeId,
    api::{self, NodeStatus},
    node::Remains,
};

use crate::{
    Manager,
    catalog::Standing,
    error::{ApiError, Result},
    evacuation::Uncommitted,
};

/// How many pauses a runner is asked to remove in one call.
const PAUSES_AT_ONCE: usize = 1000;

impl Manager {
    pub(crate) fn nodes(&self) -> Vec<api::Node> {
        let lost_after = self.catalog.is_shared().then(|| Duration::from_secs(self.settings.lost_after_s.into()));
        self.roster.show(lost_after, Instant::now())
    }

    pub(crate) async fn node(&self, id: &str) -> Result<api::Node> {
        let missing = || ApiError::not_found(format!("node {id:?} was not found; GET /nodes lists those that exist"));
        let mut node = self.nodes().into_iter().find(|node| node.node_id.as_str() == id).ok_or_else(missing)?;
        // Its last report may be older than its last sandbox.
        if node.status == NodeStatus::Drained && !self.catalog.placements_on(&node.node_id).await?.is_empty() {
            node.status = NodeStatus::Draining;
        }
        Ok(node)
    }

    /// Whether a node has been silent for `lost_after_s`.
    pub(crate) fn is_lost(&self, id: &NodeId) -> bool {
        self.nodes().iter().any(|node| node.node_id == *id && node.status == NodeStatus::Lost)
    }

    /// The error for a template that no node can start.
    pub(crate) fn not_ready(&self, template: &str) -> ApiError {
        let cause =
            self.membership.refusal().or_else(|| self.roster.mismatch()).unwrap_or_else(|| self.fleet.why_not());
        ApiError::unavailable(format!("template {template:?} is not ready: {cause}"))
    }

    pub(crate) async fn set_standing(&self, id: &str, standing: Standing) -> Result<api::Node> {
        let _administering = self.administering.lock().await;
        self.stand(&self.node(id).await?.node_id, standing).await?;
        self.node(id).await
    }

    /// Gives up a node that has stopped for good, and frees what the repository keeps for it.
    pub(crate) async fn remove_node(self: &Arc<Self>, id: &str) -> Result<()> {
        let api::Node { node_id: node, status, .. } = self.node(id).await?;
        let conflict = |message: String| Err(ApiError::new(StatusCode::CONFLICT, message));
        if !matches!(status, NodeStatus::Silent | NodeStatus::Lost) || self.roster.is_expected(&node) {
            return conflict(format!(
                "node {id} has not been silent for long; drain it, stop its runner, and try again"
            ));
        }
        let Some(helper) = self.fleet.reporting().into_iter().find(|other| *other != node) else {
            return conflict("no other runner is reporting, and one has to clear the repository".into());
        };
        let helper = self.fleet.address(&helper)?;
        if let Err(error) = self.give_up(&node, Uncommitted::End).await {
            return conflict(format!("node {id} still has a sandbox, which must move or be deleted first: {error}"));
        }
        for pauses in self.catalog.past_placements(&node).await?.chunks(PAUSES_AT_ONCE) {
            self.runners.clear_remains(helper, &Remains { pauses: pauses.to_vec(), holds_of: None }).await?;
        }
        // In this order, since a node whose holds have gone could commit a snapshot that lacks a layer.
        let administering = self.administering.lock().await;
        self.stand(&node, Standing::Removed).await?;
        drop(administering);
        self.stored.forget_node(&node);
        Ok(self.runners.clear_remains(helper, &Remains { pauses: Vec::new(), holds_of: Some(node) }).await?)
    }

    async fn stand(&self, node: &NodeId, standing: Standing) -> sqlx::Result<()> {
        self.catalog.set_standing(node, standing).await?;
        self.roster.set_standing(node, standing);
        self.fleet.set_open(node, standing == Standing::Open);
        self.functions.changes.note(None);
        Ok(())
    }
}
