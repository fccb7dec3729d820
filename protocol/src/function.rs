//! What the roles say to each other about functions.
//!
//! Calls carry the cluster token and fail as those of [`node`](crate::node) do.
//!
//! | Served by | Route | Request | Reply |
//! |---|---|---|---|
//! | pool manager | `POST /internal/v1/functions/route` | [`Address`] | [`FunctionRoute`] |
//! | pool manager | `POST /internal/v1/functions/caller` | [`Credential`] | [`Caller`] |
//! | pool manager | `POST /internal/v1/functions/changes` | [`Watch`] | [`Changes`], once there are any |
//! | pool manager | `POST /internal/v1/functions/invocations` | [`Deferred`] | [`Invocation`](crate::api::Invocation) |
//! | pool manager | `POST /internal/v1/functions/activity` | [`Activity`] | 204 |
//! | runner | `GET /v1/functions/gate` with `Upgrade: hotbed-tunnel` | A [`Plan`] in [`PLAN_HEADER`] | 101 |
//! | runner | `POST /v1/functions/calls` | [`Call`] | [`Outcome`] |
//!
//! After the 101 the connection is a **gate**: an HTTP/1.1 server that gives each request to an instance of one version.
//! The runner starts, pauses and drops the instances by itself, within the version's plan.

mod activity;
mod program;

use std::net::SocketAddr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::{
    activity::{Activity, Instances, LATENCY_BOUNDS_MS, OutputLine, Start, Tally},
    program::{Entry, FunctionOrder, Interface, Language, Program, WarmUp},
};
use crate::{Secret, SnapshotId, envd::json::base64_bytes};

/// Where the pool manager serves edges and runners about functions.
pub const INTERNAL_PATH: &str = "/internal/v1/functions";
/// Where a runner opens a gate.
pub const GATE_PATH: &str = "/v1/functions/gate";
/// Where a runner takes a [`Call`].
pub const CALLS_PATH: &str = "/v1/functions/calls";
/// What the path of a function begins with, on the API's host.
pub const PATH_PREFIX: &str = "/fn/";
/// What the host name of a function begins with.
pub const HOST_PREFIX: &str = "fn-";
/// Where a function takes an event, as in Lambda's API: before and after its name.
pub const LAMBDA_PATH: (&str, &str) = ("/2015-03-31/functions/", "/invocations");
/// The most bytes of an event, and of its result.
pub const MAX_EVENT: usize = 6 << 20;

/// A runner removes the headers that begin so from what clients and programs send.
pub const OWN_HEADERS: &str = "hotbed-";
/// Carries the [`Plan`] of a gate, as JSON.
pub const PLAN_HEADER: &str = "hotbed-plan";
/// Names an invocation, to the program and to the client.
pub const REQUEST_ID_HEADER: &str = "hotbed-request-id";
/// Tells a program when its time is up, in Unix milliseconds.
pub const DEADLINE_HEADER: &str = "hotbed-deadline-ms";
/// Tells a program which attempt at an asynchronous invocation this is, from 1.
pub const ATTEMPT_HEADER: &str = "hotbed-attempt";
/// Tells a program that the body is an event, and that no client made the request over HTTP.
pub const EVENT_HEADER: &str = "hotbed-event";
/// Marks a request as the runner's own: [`READY_HOOK`], [`WARM_UP_HOOK`], [`SNAPSHOT_HOOK`] or [`RESTORE_HOOK`].
pub const HOOK_HEADER: &str = "hotbed-hook";
/// In a request with a key, picks a version. In a reply, names the one that served.
pub const VERSION_HEADER: &str = "hotbed-version";
/// Names the instance that served.
pub const INSTANCE_HEADER: &str = "hotbed-instance";
/// Says what the request had to wait for: a [`Start`].
pub const START_HEADER: &str = "hotbed-start";
/// Marks a reply as Hotbed's and not the program's, with the `error_code` of its body.
pub const ERROR_HEADER: &str = "hotbed-error";

/// envd answers it once the Lambda runtime waits for work.
pub const READY_HOOK: &str = "ready";
/// The request is the version's [`WarmUp`].
pub const WARM_UP_HOOK: &str = "warm-up";
/// The guest is about to be captured.
pub const SNAPSHOT_HOOK: &str = "snapshot";
/// The guest has been restored, and has had no request yet.
pub const RESTORE_HOOK: &str = "restore";

/// How one runner is to serve one version.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Plan {
    /// Whose it is.
    pub tenant: String,
    /// The version's number.
    pub version: u32,
    /// What its instances start from.
    pub snapshot: SnapshotId,
    /// How many requests an instance has at a time.
    pub concurrency: u32,
    /// Whether an instance serves only one request.
    pub isolate: bool,
    /// How long an instance has for a request.
    pub timeout_s: u32,
    /// How many instances always run on this node.
    pub min: u32,
    /// The most on this node.
    pub max: u32,
    /// The most of all the tenant's functions on this node, if it has a quota.
    pub seats: Option<u32>,
    /// How many requests may wait on this node.
    pub queue: u32,
    /// How long one may wait.
    pub queue_timeout_s: u32,
    /// How long an instance is idle before it is paused.
    pub pause_after_s: u32,
    /// And before it is dropped.
    pub drop_after_s: u32,
}

impl Plan {
    /// How long to wait for a runner that has a request. It ends the request itself before that.
    pub fn patience(&self) -> std::time::Duration {
        std::time::Duration::from_secs(3 * u64::from(self.queue_timeout_s) + u64::from(self.timeout_s) + 30)
    }
}

/// A version that a runner serves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldService {
    /// Which one.
    pub snapshot: SnapshotId,
    /// What it has at this moment.
    pub instances: Instances,
}

/// What in a request names a function.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    /// What follows [`HOST_PREFIX`] in the first label of its host name.
    Label(String),
    /// Its name.
    Name {
        /// Unset, the operator.
        tenant: Option<String>,
        /// In lowercase.
        name: String,
    },
}

/// Where a function's requests go, and who may make them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionRoute {
    /// Whose it is.
    pub tenant: String,
    /// Its name.
    pub name: String,
    /// Whether a request needs no key.
    pub public: bool,
    /// Those that are ready.
    pub versions: Vec<VersionRoute>,
}

/// Where one version's requests go.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionRoute {
    /// Its number.
    pub version: u32,
    /// Its share of the requests that name no version, in percent.
    pub weight: u32,
    /// The runners that serve it, each with its part of the limits.
    pub hosts: Vec<(SocketAddr, Plan)>,
}

impl FunctionRoute {
    /// The version that is named, or else the one whose share of the traffic `lot` falls in.
    pub fn pick(&self, named: Option<u32>, lot: u32) -> Option<&VersionRoute> {
        let mut left = lot.checked_rem(self.versions.iter().map(|route| route.weight).sum());
        self.versions.iter().find(|route| match (named, &mut left) {
            (Some(version), _) => route.version == version,
            (None, Some(left)) => std::mem::replace(left, left.saturating_sub(route.weight)) < route.weight,
            (None, None) => false,
        })
    }
}

/// What a request shows to prove whose it is.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    /// The SHA-256 of an API key, in hex.
    KeyHash(String),
    /// The id of a SigV4 key.
    AccessKey(String),
}

impl Credential {
    /// That of an API key.
    pub fn of_key(key: &[u8]) -> Self {
        Self::KeyHash(hex::encode(<sha2::Sha256 as sha2::Digest>::digest(key)))
    }
}

/// Whose a [`Credential`] is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Caller {
    /// The tenant.
    pub tenant: String,
    /// The secret of a SigV4 key.
    pub secret: Option<Secret>,
}

/// An edge asks what it has to forget, and so confirms that it has forgotten what it was told before.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    /// Tells one edge from another.
    pub edge: u64,
    /// The last [`Changes::cursor`] that it was given.
    pub after: Option<u64>,
}

/// What an edge has to look up again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// For the next [`Watch`].
    pub cursor: u64,
    /// The functions and keys of these tenants. Unset, everyone's.
    pub tenants: Option<Vec<String>>,
}

/// An invocation whose request and reply are held whole.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// The method, and the path with its query. Unset, the body is an event.
    pub http: Option<(String, String)>,
    /// The type of the body.
    pub content_type: Option<String>,
    /// At most [`MAX_EVENT`] bytes.
    #[serde(with = "base64_bytes")]
    pub body: Bytes,
}

/// Has a runner invoke a version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// Which version, and how to serve it if the runner does not yet.
    pub plan: Plan,
    /// What to send.
    pub message: Message,
    /// More headers for the program, which may be Hotbed's own.
    pub headers: Vec<(String, String)>,
}

/// How a [`Call`] ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The program answered.
    Answered {
        /// With this status.
        status: u16,
        /// The type of the body.
        content_type: Option<String>,
        /// At most [`MAX_EVENT`] bytes.
        #[serde(with = "base64_bytes")]
        body: Bytes,
    },
    /// It did not.
    Failed(Failure),
}

/// Why a request has no reply from its program.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What happened.
    pub fault: Fault,
    /// The cause.
    pub message: String,
}

/// A kind of [`Failure`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// The queue was full, or the request waited in it for too long.
    Throttled,
    /// No instance could be had.
    Unavailable,
    /// The program was sent the request, and crashed, hung up or answered nonsense.
    Broke,
    /// The program was sent the request, and took too long.
    TimedOut,
}

impl Fault {
    /// Whether the program may have acted on the request.
    pub fn may_have_run(self) -> bool {
        matches!(self, Self::Broke | Self::TimedOut)
    }

    /// The HTTP status and the `error_code` that report it.
    pub fn reported(self) -> (u16, &'static str) {
        match self {
            Self::Throttled => (429, "function_throttled"),
            Self::Unavailable => (503, "function_unavailable"),
            Self::Broke => (502, "function_broke"),
            Self::TimedOut => (504, "function_timed_out"),
        }
    }

    /// The failure of a request that a runner has not answered.
    pub fn of_a_silent_runner(is_unsent: bool) -> Failure {
        match is_unsent {
            true => Self::Unavailable.because("the function's runner cannot be reached"),
            false => Self::Broke.because("the connection to the function's runner broke; the request may have run"),
        }
    }

    /// A failure of this kind.
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { fault: self, message: message.into() }
    }
}

/// An asynchronous invocation that an edge has admitted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deferred {
    /// Whose function it is.
    pub tenant: String,
    /// Its name.
    pub name: String,
    /// Unset, whichever has the traffic at each attempt.
    pub version: Option<u32>,
    /// What to send.
    pub message: Message,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_gets_its_weight_of_the_lots_and_a_named_one_needs_none() {
        let route = |weights: &[u32]| FunctionRoute {
            tenant: "a".into(),
            name: "f".into(),
            public: false,
            versions: (1..)
                .zip(weights)
                .map(|(version, &weight)| VersionRoute { version, weight, hosts: vec![] })
                .collect(),
        };
        let split = route(&[0, 90, 0, 10]);
        let share = |version| (0..200).filter(|&lot| split.pick(None, lot).unwrap().version == version).count();
        assert_eq!([1, 2, 3, 4].map(share), [0, 180, 0, 20]);
        assert_eq!((split.pick(Some(3), 0).unwrap().version, split.pick(Some(5), 0)), (3, None));
        assert_eq!(route(&[0]).pick(None, 7), None);
    }
}
