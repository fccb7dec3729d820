//! For how long the holder of the lease can be sure of it. Outside that time it answers nothing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json,
    extract::{Request, State},
    http::{StatusCode, header::RETRY_AFTER},
    middleware::Next,
    response::{IntoResponse, Response},
};
use hotbed_protocol::{ErrorKind, api::SHOULD_RETRY_HEADER, node::REPORTS_PATH};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{Manager, catalog::Lease};

/// How often the lease is renewed within its length.
const RENEWALS: u32 = 6;
/// How long a call waits for a lease that has lapsed.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Tenure {
    length: Duration,
    /// When the last renewal was sent that worked. No other member takes the lease within its length of that.
    renewed_at: watch::Sender<Instant>,
}

impl Tenure {
    pub(super) fn new(length: Duration, taken_at: Instant) -> Self {
        Self { length, renewed_at: watch::Sender::new(taken_at) }
    }

    /// Renews the lease until another member has it.
    pub(super) async fn keep(&self, lease: &Lease, term: i64) {
        let mut failing = false;
        loop {
            let sent_at = Instant::now();
            match timeout(self.length / 2, lease.renew(term)).await.unwrap_or(Err(sqlx::Error::PoolTimedOut)) {
                Ok(false) => return,
                Ok(true) => {
                    self.renewed_at.send_replace(sent_at);
                    failing = false;
                }
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    tracing::warn!("cannot renew the lease, and will keep trying: {error}");
                }
                Err(_) => {}
            }
            sleep((self.length / RENEWALS).saturating_sub(sent_at.elapsed())).await;
        }
    }

    async fn holds(&self) -> bool {
        let is_fresh = |renewed_at: &Instant| renewed_at.elapsed() < self.length;
        if is_fresh(&self.renewed_at.borrow()) {
            return true;
        }
        matches!(timeout(PATIENCE, self.renewed_at.subscribe().wait_for(is_fresh)).await, Ok(Ok(_)))
    }
}

/// A call that outlasts the lease is not acknowledged, since the next holder may have undone it.
pub(super) async fn gate(
    State((manager, tenure)): State<(Arc<Manager>, Arc<Tenure>)>,
    request: Request,
    next: Next,
) -> Response {
    // A report is a heartbeat whatever becomes of it, and what it writes is fenced.
    let is_report = request.uri().path() == REPORTS_PATH;
    if !is_report && !tenure.holds().await {
        let message = "the pool manager cannot renew its lease; PostgreSQL may be out of reach";
        let body = Json(json!({ "code": 503, "kind": ErrorKind::Unavailable, "message": message }));
        return (StatusCode::SERVICE_UNAVAILABLE, [(SHOULD_RETRY_HEADER, "true")], [(RETRY_AFTER, "1")], body)
            .into_response();
    }
    if !is_report {
        manager.roster.first_round().await;
    }
    let response = next.run(request).await;
    if tenure.holds().await {
        return response;
    }
    let message = "the pool manager lost its lease; the call may or may not have run";
    let body = Json(json!({ "code": 502, "kind": ErrorKind::Internal, "message": message }));
    (StatusCode::BAD_GATEWAY, [(SHOULD_RETRY_HEADER, "false")], body).into_response()
}
