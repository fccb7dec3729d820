//! A sandbox as the catalog knows it, and the rules for when it is gone.

use std::collections::BTreeMap;

use hotbed_protocol::{
    NodeId, SandboxId, Secret, SnapshotId,
    node::{Durability, EndReason, Ended, Epoch, Labels, OnDeadline, PauseCause, Paused, Resources, State, Status},
};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{admission, catalog, doze::Amendment, network::Network};

/// A sandbox and its newest placement. Its runner keeps it as JSON, so a new field needs a default.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Sandbox {
    pub(crate) id: SandboxId,
    pub(crate) tenant: String,
    pub(crate) template_id: String,
    pub(crate) build_id: String,
    pub(crate) parent: Option<SandboxId>,
    pub(crate) snapshot: SnapshotId,
    pub(crate) node: NodeId,
    /// What its node must have.
    pub(crate) node_labels: Labels,
    pub(crate) epoch: Epoch,
    pub(crate) resources: Resources,
    pub(crate) default_user: String,
    pub(crate) default_workdir: Option<String>,
    pub(crate) envd_token: Option<Secret>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) network: Network,
    pub(crate) policy: Policy,
    pub(crate) started_at: Timestamp,
    /// The newest that its runner has told.
    pub(crate) status: Status,
    pub(crate) end_reason: Option<EndReason>,
}

/// What becomes of a sandbox that nobody tends. It is stored as JSON, so a new field needs a default.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub(crate) on_deadline: OnDeadline,
    pub(crate) auto_resume: bool,
    /// The timeout that it was created with.
    pub(crate) timeout_s: u32,
    pub(crate) retention: Retention,
    /// When a client last asked for its pause to be kept.
    pub(crate) kept_at: Option<Timestamp>,
    pub(crate) doze: Option<Amendment>,
    /// Whether it may have run since its status was stored.
    #[serde(default)]
    pub(crate) stirred: bool,
    /// Set while it is paused only to move: the deadline with which it is to run again.
    #[serde(default)]
    pub(crate) moving: Option<Timestamp>,
}

impl Policy {
    pub(crate) fn new(on_deadline: OnDeadline, auto_resume: bool, timeout_s: u32, retention: Retention) -> Self {
        Self { on_deadline, auto_resume, timeout_s, retention, kept_at: None, doze: None, stirred: false, moving: None }
    }

    pub(crate) fn is_unsettled(&self) -> bool {
        self.stirred || self.moving.is_some()
    }
}

/// How long a pause is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Retention {
    UntilDeleted,
    Seconds(u64),
    /// Nobody asked for its deadline to pause it, and the operator keeps such a pause for this many seconds. Any other is
    /// kept until it is deleted.
    UnaskedSeconds(u64),
}

impl Sandbox {
    pub(crate) fn pause(&self) -> Option<&Paused> {
        match &self.status.state {
            State::Paused(pause) => Some(pause),
            State::Running { .. } => None,
        }
    }

    /// To its owner, a sandbox that moves is running.
    pub(crate) fn shown_pause(&self) -> Option<&Paused> {
        self.pause().filter(|_| self.policy.moving.is_none())
    }

    /// Whether the repository has all that it has ever done, and its node will not run it unasked.
    pub(crate) fn is_all_committed(&self) -> bool {
        let is_safe = |pause: &Paused| pause.durability == Durability::Committed && !is_resumed_by_its_node(pause);
        !self.policy.stirred && self.pause().is_some_and(is_safe)
    }

    /// A copy on its node, with its template, size, labels, policy and network, and with tokens of its own.
    pub(crate) fn child(&self, id: SandboxId, timeout_s: u32, status: Status, started_at: Timestamp) -> Self {
        let Policy { on_deadline, auto_resume, retention, .. } = self.policy;
        Self {
            id,
            parent: Some(self.id.clone()),
            epoch: 1,
            envd_token: self.envd_token.as_ref().map(|_| Secret::random()),
            network: self.network.for_a_fork(),
            policy: Policy::new(on_deadline, auto_resume, timeout_s, retention),
            status,
            started_at,
            end_reason: None,
            ..self.clone()
        }
    }

    /// Its deadline, or when it was paused.
    pub(crate) fn end_at(&self) -> Timestamp {
        match &self.status.state {
            State::Running { deadline } => *deadline,
            State::Paused(pause) => self.policy.moving.or(self.doze_deadline()).unwrap_or(pause.at),
        }
    }

    /// When its pause is deleted.
    pub(crate) fn expires_at(&self) -> Option<Timestamp> {
        let pause = self.shown_pause().filter(|pause| !is_resumed_by_its_node(pause))?;
        let (since, unasked) = match self.doze_deadline() {
            Some(deadline) if self.policy.on_deadline == OnDeadline::Kill => return Some(deadline),
            Some(deadline) => (deadline, true),
            None => (pause.at, pause.cause == PauseCause::Deadline),
        };
        let kept_at = self.policy.kept_at.filter(|&kept_at| kept_at >= since);
        let seconds = match self.policy.retention {
            Retention::Seconds(seconds) => seconds,
            Retention::UnaskedSeconds(seconds) if unasked && kept_at.is_none() => seconds,
            Retention::UnaskedSeconds(_) | Retention::UntilDeleted => return None,
        };
        let span = SignedDuration::from_secs(seconds.try_into().ok()?);
        Some(admission::deadline(catalog::stored(kept_at.unwrap_or(since)), span))
    }

    /// Until when it counts against its tenant's quota. One that will run again without a client's asking keeps its seat.
    pub(crate) fn seated_until(&self) -> Option<Timestamp> {
        match self.shown_pause() {
            Some(pause) if !is_resumed_by_its_node(pause) => self.doze_deadline(),
            _ => Some(self.gone_at().unwrap_or(Timestamp::MAX)),
        }
    }

    /// When it will be gone if nothing is done. A deadline that pauses is no such time.
    pub(crate) fn gone_at(&self) -> Option<Timestamp> {
        match self.status.state {
            State::Running { deadline } => (self.policy.on_deadline == OnDeadline::Kill).then_some(deadline),
            State::Paused(_) => self.expires_at(),
        }
    }

    /// Why it is gone, if it is. It is from [`Sandbox::gone_at`] on, even before its runner has said so.
    pub(crate) fn gone(&self, now: Timestamp) -> Option<EndReason> {
        self.end_reason.clone().or_else(|| self.gone_at().filter(|&at| at <= now).map(|_| EndReason::Expired))
    }

    pub(crate) fn ended(&self, reason: EndReason) -> Ended {
        Ended { id: self.id.clone(), epoch: self.epoch, reason }
    }

    /// Takes on a status, unless it has a later one.
    pub(crate) fn follow(&mut self, status: &Status) {
        if status.revision >= self.status.revision {
            self.status = status.clone();
        }
    }
}

/// Such a pause is waiting for its node, and is never deleted meanwhile.
fn is_resumed_by_its_node(pause: &Paused) -> bool {
    matches!(pause.cause, PauseCause::NodeStop | PauseCause::MemoryExhausted)
}

/// Whether a status is worth a commit. A new revision alone is not, or each create would cost two.
pub(crate) fn is_news(status: &Status, known: &Status) -> bool {
    status.revision >= known.revision && (status.state != known.state || status.stalled != known.stalled)
}
