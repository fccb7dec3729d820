//! Makes the events that the catalog has noted visible, and tells those who follow them.

use std::{collections::HashMap, time::Duration};

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    Manager,
    error::{ApiError, Result},
};

/// How long events gather. Numbering them is a commit, which a create may have to wait for.
const GATHERING: Duration = Duration::from_millis(200);
/// How soon those are found whose commit came after their notice.
const SECOND_LOOK: Duration = Duration::from_secs(2);
const MAX_STREAMS_OF_A_TENANT: usize = 64;

#[derive(Default)]
pub(crate) struct Events {
    numbering: tokio::sync::Mutex<()>,
    followers: Mutex<HashMap<String, watch::Sender<()>>>,
}

impl Events {
    /// Changes whenever the tenant may have new events.
    pub(crate) fn follow(&self, tenant: &str) -> Result<watch::Receiver<()>> {
        let mut followers = self.followers.lock();
        followers.retain(|_, news| news.receiver_count() > 0);
        let news = followers.entry(tenant.into()).or_default();
        if news.receiver_count() >= MAX_STREAMS_OF_A_TENANT {
            let message =
                format!("tenant {tenant:?} has {MAX_STREAMS_OF_A_TENANT} streams of events, which is the limit");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        Ok(news.subscribe())
    }
}

impl Manager {
    pub(crate) async fn keep_publishing(&self) {
        let mut failing = false;
        loop {
            let published = self.publish_events().await;
            if let Err(error) = &published
                && !failing
            {
                tracing::warn!("cannot number the new events, and will keep trying: {error}");
            }
            failing = published.is_err();
            if !matches!(published, Ok(true)) {
                let _ = timeout(SECOND_LOOK, self.catalog.noted()).await;
            }
            sleep(GATHERING).await;
        }
    }

    /// Says whether any have to wait: a sandbox's row comes before its VM, and goes again if that does not start.
    pub(crate) async fn publish_events(&self) -> sqlx::Result<bool> {
        let _numbering = self.events.numbering.lock().await;
        let (tenants, has_left) = self.catalog.number_events(|id| self.starting.is_locked(id)).await?;
        let followers = self.events.followers.lock();
        tenants.iter().filter_map(|tenant| followers.get(tenant)).for_each(|news| news.send_replace(()));
        if !tenants.is_empty() {
            self.webhooks.due.notify_one();
        }
        Ok(has_left)
    }
}
