//! Takes the sandboxes off the nodes that are draining, and the committed pauses off those that are lost.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId,
    api::NodeStatus,
    node::{EndReason, Pause, State},
};
use tokio::task::{JoinHandle, JoinSet};

use crate::{
    Manager,
    catalog::{self, Standing},
    error::catalog_failed,
    lifecycle::is_gone,
    moves::no_other_node,
    pause::Resumption,
};

const TICK: Duration = Duration::from_millis(500);
/// How many sandboxes leave one node at a time. A running one stands still while it does.
const DRAINED_AT_ONCE: usize = 4;
const RESCUED_AT_ONCE: usize = 16;
/// How long a node is left alone after a failure, and one that is lost after each look.
const REST: Duration = Duration::from_secs(15);

/// What becomes of a silent node's sandboxes of which the repository lacks the latest state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Uncommitted {
    /// They come back with their node.
    Wait,
    /// The operator says that it never will.
    End,
}

impl Manager {
    pub(crate) async fn keep_clearing(self: &Arc<Self>) {
        let (mut passes, mut busy) = (JoinSet::new(), HashMap::<(NodeId, bool), tokio::task::AbortHandle>::new());
        let mut ready = BTreeSet::new();
        loop {
            tokio::time::sleep(TICK).await;
            while passes.try_join_next().is_some() {}
            busy.retain(|_, pass| !pass.is_finished());
            let nodes = self.nodes();
            let now_ready =
                nodes.iter().filter(|node| node.status == NodeStatus::Ready).map(|node| node.node_id.clone());
            // Edges remember which nodes serve each function.
            if !std::mem::replace(&mut ready, now_ready.collect()).is_subset(&ready) {
                self.functions.changes.note(None);
            }
            for node in nodes.into_iter().filter(|node| matches!(node.status, NodeStatus::Draining | NodeStatus::Lost))
            {
                let (id, is_lost) = (node.node_id, node.status == NodeStatus::Lost);
                busy.entry((id.clone(), is_lost)).or_insert_with(|| passes.spawn(self.clone().clear(id, is_lost)));
            }
        }
    }

    async fn clear(self: Arc<Self>, node: NodeId, is_lost: bool) {
        let problem =
            if is_lost { self.give_up(&node, Uncommitted::Wait).await } else { self.drain(&node).await }.err();
        if let Some(problem) = &problem {
            tracing::warn!("node {node} cannot be cleared yet: {problem}");
        }
        let must_rest = is_lost || problem.is_some();
        self.roster.set_problem(&node, problem.map(|problem| problem.message));
        if must_rest {
            tokio::time::sleep(REST).await;
        }
    }

    async fn drain(self: &Arc<Self>, node: &NodeId) -> Result<(), Error> {
        self.with_each(node, DRAINED_AT_ONCE, |manager, node, id| async move { manager.move_away(&node, &id).await })
            .await
    }

    /// Moves the sandboxes of a silent node that have not run since their last commit.
    pub(crate) async fn give_up(self: &Arc<Self>, node: &NodeId, others: Uncommitted) -> Result<(), Error> {
        let rescue = |manager: Arc<Self>, node, id| async move { manager.rescue(&node, &id, others).await };
        self.with_each(node, RESCUED_AT_ONCE, rescue).await
    }

    /// Each change runs to its end, also if this is dropped. Gives the first failure.
    async fn with_each<F: Future<Output = Result<(), Error>> + Send + 'static>(
        self: &Arc<Self>,
        node: &NodeId,
        at_once: usize,
        change: impl Fn(Arc<Self>, NodeId, SandboxId) -> F,
    ) -> Result<(), Error> {
        let ids =
            Vec::from_iter(self.catalog.placements_on(node).await.map_err(catalog_failed)?.into_iter().map(|it| it.id));
        let outcomes = stream::iter(ids).map(|id| {
            let task: JoinHandle<_> = self.tasks.spawn(change(self.clone(), node.clone(), id.clone()));
            async move {
                match task.await.unwrap_or_else(|error| Err(Error::from_cause(ErrorKind::Internal, &error))) {
                    Err(error) if !is_gone(&error) => Err(Error::new(error.kind, format!("sandbox {id}: {error}"))),
                    _ => Ok(()),
                }
            }
        });
        outcomes.buffer_unordered(at_once).collect::<Vec<_>>().await.into_iter().collect()
    }

    async fn rescue(&self, node: &NodeId, id: &SandboxId, others: Uncommitted) -> Result<(), Error> {
        let _changing = self.changing.lock(id).await;
        let sandbox = self.catalog.sandbox(id).await.map_err(catalog_failed)?;
        let Some(sandbox) = sandbox.filter(|it| it.node == *node && self.roster.silence_of(node).is_some()) else {
            return Ok(());
        };
        let reason = match sandbox.gone(catalog::now()) {
            None if sandbox.is_all_committed() => return self.relocate(&sandbox).await.map(drop),
            _ if others == Uncommitted::Wait => return Ok(()),
            Some(reason) => reason,
            None => {
                let how = match sandbox.pause() {
                    None => "while it ran",
                    Some(_) if sandbox.policy.stirred => "as it was being resumed",
                    Some(_) => "before its pause was committed",
                };
                tracing::warn!(sandbox = %id, "lost with node {node}");
                EndReason::Lost(format!("its node {node} stopped reporting {how}"))
            }
        };
        self.catalog.end(&[sandbox.ended(reason)], catalog::now()).await.map_err(catalog_failed)
    }

    /// One that runs goes on running: there, or after a failure here.
    async fn move_away(&self, node: &NodeId, id: &SandboxId) -> Result<(), Error> {
        let must_stay = |at: &NodeId| at != node || self.roster.standing(node) != Some(Standing::Draining);
        let before = self.routable(id).await?;
        if must_stay(&before.node) {
            return Ok(());
        }
        // While the guest still runs, this uploads most of what its pause will need, and shows that the repository works.
        let _ahead = match before.pause() {
            Some(_) => None,
            None if !self.has_room_elsewhere(&before) => return Err(no_other_node()),
            None => match self.commit_copy(&before).await {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                copy => copy.ok(),
            },
        };

        let _changing = self.changing.lock(id).await;
        let sandbox = self.refreshed(self.routable(id).await?).await?;
        let deadline = match sandbox.status.state {
            _ if must_stay(&sandbox.node) => return Ok(()),
            State::Paused(_) => return self.commit_and_relocate(&sandbox).await.map(drop),
            State::Running { deadline } => deadline,
        };
        let placed = [(id, sandbox.epoch)];
        let marked =
            self.catalog.update(&placed, |row| row.policy.moving = Some(deadline)).await.map_err(catalog_failed)?;
        let Some(sandbox) = marked.into_iter().next() else { return Ok(()) };
        let moved = async {
            self.runner_of(&sandbox)?.pause(Pause { epoch: sandbox.epoch, memory: true, strict: false }).await?;
            self.commit_and_relocate(&sandbox).await
        };
        match moved.await {
            Ok(moved) => self.resume(moved, Resumption::until(deadline)).await.map(drop),
            // Its deadline, or its node, has just paused it for a reason of their own.
            Err(error) if error.kind == ErrorKind::Paused => {
                self.catalog.update(&placed, |row| row.policy.moving = None).await.map(drop).map_err(catalog_failed)
            }
            // The catalog says where it is, since a commit that failed may have been made.
            Err(error) => self.resume(self.routable(id).await?, Resumption::until(deadline)).await.and(Err(error)),
        }
    }
}
