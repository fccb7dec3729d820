//! Making and removing webhooks. They are signed as the Standard Webhooks specification says.

mod deliver;

use std::sync::OnceLock;

use axum::http::StatusCode;
use base64::{Engine, engine::general_purpose::STANDARD};
use hotbed_link::reach::{Forbidden, Reach};
use hotbed_protocol::{
    Cipher, Secret,
    api::{NewWebhook, Webhook},
    random_bytes,
};
use reqwest::{Client, Url};
use tokio::sync::Notify;

use crate::{
    Manager,
    catalog::{self, OPERATOR},
    error::{ApiError, Result},
};

const MAX_OF_A_TENANT: u32 = 16;
const MAX_URL_BYTES: usize = 2048;
const SECRET_PREFIX: &str = "whsec_";

pub(crate) struct Webhooks {
    secret_key: Secret,
    /// For public addresses, and for private ones too. Each is made at its first use, since it reads the certificates.
    clients: [OnceLock<Result<Client, String>>; 2],
    /// Told when there may be an event to send.
    pub(crate) due: Notify,
}

impl Webhooks {
    pub(crate) fn new(secret_key: Secret) -> Self {
        Self { secret_key, clients: Default::default(), due: Notify::new() }
    }

    fn cipher(&self, id: &str, tenant: &str) -> Cipher {
        Cipher::new(&self.secret_key, &format!("webhooks/{id}/{tenant}"))
    }
}

fn explain(forbidden: &Forbidden) -> String {
    forbidden.unless("pool_manager.private_webhooks is set")
}

fn not_found(id: &str) -> ApiError {
    ApiError::not_found(format!("webhook {id:?} was not found; GET /webhooks lists those that exist"))
}

impl Manager {
    fn reach_of(&self, tenant: &str) -> Reach {
        if tenant == OPERATOR || self.settings.private_webhooks { Reach::Private } else { Reach::Public }
    }

    /// It gets the events from now on.
    pub(crate) async fn create_webhook(
        &self,
        tenant: &str,
        NewWebhook { url, events: asked }: NewWebhook,
    ) -> Result<Webhook> {
        let url =
            check_url(&url, self.reach_of(tenant)).map_err(|problem| ApiError::invalid(format!("url: {problem}")))?;
        let mut events = Vec::new();
        for kind in asked {
            events.extend((!events.contains(&kind)).then_some(kind));
        }
        let (webhook_id, key) = (hex::encode(random_bytes::<10>()), random_bytes::<32>());
        let sealed = STANDARD.encode(self.webhooks.cipher(&webhook_id, tenant).seal(&key));
        let (secret, created_at) = (Some(format!("{SECRET_PREFIX}{}", STANDARD.encode(key)).into()), catalog::now());
        let new =
            Webhook { webhook_id, url: url.into(), events, secret, pending: 0, failed: 0, error: None, created_at };
        if !self.catalog.add_webhook(tenant, &new, &sealed, MAX_OF_A_TENANT).await? {
            let message = format!("tenant {tenant:?} has {MAX_OF_A_TENANT} webhooks, which is the limit; delete one");
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        Ok(new)
    }

    pub(crate) async fn delete_webhook(&self, tenant: &str, id: &str) -> Result<()> {
        self.catalog.delete_webhook(tenant, id).await?.then_some(()).ok_or_else(|| not_found(id))
    }

    /// Sends at once what it has not taken yet, also what was given up.
    pub(crate) async fn retry_webhook(&self, tenant: &str, id: &str) -> Result<Webhook> {
        self.catalog.retry_deliveries(tenant, id, catalog::now()).await?;
        let webhook = self.catalog.webhooks(tenant).await?.into_iter().find(|webhook| webhook.webhook_id == id);
        self.webhooks.due.notify_one();
        webhook.ok_or_else(|| not_found(id))
    }
}

/// A name is judged at each connection, by the addresses that it has then.
fn check_url(text: &str, reach: Reach) -> Result<Url, String> {
    if text.len() > MAX_URL_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_URL_BYTES}", text.len()));
    }
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("it must be a URL such as https://example.com/hook")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("it must not hold a user or a password; check the signature instead".into());
    }
    reach.check_literal(&url).map(|()| url).map_err(|forbidden| explain(&forbidden))
}
