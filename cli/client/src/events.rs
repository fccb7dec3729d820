//! Lifecycle events, and webhooks.

use hotbed_protocol::{
    SandboxId,
    api::{Event, NewWebhook, Webhook},
};
use reqwest::{Method, RequestBuilder};

use crate::{
    Client, Error,
    http::{json, send},
};

impl Client {
    /// The last `count` events, oldest first.
    pub async fn last_events(&self, sandbox: Option<&SandboxId>, count: u16) -> Result<Vec<Event>, Error> {
        let request = self.events(sandbox).query(&[("order", "desc")]).query(&[("limit", count)]);
        json(send(request).await?).await.map(|events: Vec<Event>| events.into_iter().rev().collect())
    }

    /// Some of those that follow the one with this id, oldest first.
    pub async fn events_after(&self, sandbox: Option<&SandboxId>, id: u64) -> Result<Vec<Event>, Error> {
        json(send(self.events(sandbox).query(&[("after", id)])).await?).await
    }

    fn events(&self, sandbox: Option<&SandboxId>) -> RequestBuilder {
        self.call(Method::GET, &["events"]).query(&[("sandboxID", sandbox)])
    }

    /// The reply has its secret.
    pub async fn create_webhook(&self, new: &NewWebhook) -> Result<Webhook, Error> {
        json(send(self.call(Method::POST, &["webhooks"]).json(new)).await?).await
    }

    /// Newest first.
    pub async fn webhooks(&self) -> Result<Vec<Webhook>, Error> {
        json(send(self.call(Method::GET, &["webhooks"])).await?).await
    }

    /// Sends at once what it has not taken yet, also what was given up.
    pub async fn retry_webhook(&self, id: &str) -> Result<Webhook, Error> {
        json(send(self.call(Method::POST, &["webhooks", id, "retry"])).await?).await
    }

    /// What it has not taken yet is dropped.
    pub async fn delete_webhook(&self, id: &str) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["webhooks", id])).await.map(drop)
    }
}
