//! Sends each event to its webhooks at least once. A delivery is forgotten only after its receiver has taken it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures_util::future::join_all;
use hotbed_link::reach::{Forbidden, Reach};
use hotbed_observe::names::WEBHOOK_ATTEMPTS;
use hotbed_protocol::api::Event;
use jiff::SignedDuration;
use reqwest::{Client, header::CONTENT_TYPE, redirect};
use ring::hmac;
use tokio::{task::JoinSet, time::sleep};

use super::{check_url, explain};
use crate::{
    Manager,
    catalog::{self, Attempted, Receiver},
};

const TICK: Duration = Duration::from_secs(1);
const AFTER_A_FAULT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The seconds between attempts. They add up to less than the time for which events are kept.
const WAITS_S: [i64; 11] = [1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400, 14_400, 14_400];
/// How many webhooks are served at a time, and how many events each.
const MAX_RECEIVERS: usize = 64;
const MAX_EVENTS: u16 = 16;

impl Manager {
    pub(crate) async fn keep_delivering(self: &Arc<Self>) {
        let (mut rounds, mut busy) = (JoinSet::new(), HashMap::new());
        loop {
            tokio::select! {
                Some(ended) = rounds.join_next_with_id() => {
                    busy.remove(&ended.map_or_else(|panic| panic.id(), |(task, ())| task));
                }
                () = self.webhooks.due.notified() => {}
                () = sleep(TICK) => {}
            }
            // The publisher of events says so if the catalog is away.
            for receiver in self.catalog.receivers_with_work(catalog::now()).await.unwrap_or_default() {
                if busy.len() < MAX_RECEIVERS && !busy.values().any(|id| *id == receiver.id) {
                    let (manager, id) = (self.clone(), receiver.id.clone());
                    let round = async move {
                        if let Err(error) = manager.deliver(&receiver).await {
                            tracing::warn!(webhook = receiver.id, "cannot store its deliveries: {error}");
                            sleep(AFTER_A_FAULT).await;
                        }
                    };
                    busy.insert(rounds.spawn(round).id(), id);
                }
            }
        }
    }

    async fn deliver(&self, receiver: &Receiver) -> sqlx::Result<()> {
        let due = self.catalog.due_events(&receiver.id, catalog::now(), MAX_EVENTS).await?;
        let attempts =
            join_all(due.iter().map(|(event, earlier)| self.attempt_delivery(receiver, event, *earlier))).await;
        self.catalog.conclude_deliveries(&receiver.id, &attempts).await
    }

    async fn attempt_delivery(&self, receiver: &Receiver, event: &Event, earlier: usize) -> Attempted {
        let next = || WAITS_S.get(earlier).map(|&wait| catalog::now() + SignedDuration::from_secs(wait));
        let failure = self.post(receiver, event).await.err().map(|why| (why, next()));
        let outcome = match &failure {
            None => "delivered",
            Some((_, Some(_))) => "failed",
            Some((_, None)) => "abandoned",
        };
        metrics::counter!(WEBHOOK_ATTEMPTS, "outcome" => outcome).increment(1);
        Attempted { event: event.id, failure }
    }

    /// The reply's body is not read, and a failure does not quote the URL, which may hold a token.
    async fn post(&self, receiver: &Receiver, event: &Event) -> Result<(), String> {
        let (reach, cipher) = (self.reach_of(&receiver.tenant), self.webhooks.cipher(&receiver.id, &receiver.tenant));
        let key = STANDARD.decode(&receiver.sealed_secret).ok().and_then(|sealed| cipher.open(&sealed));
        let key = key.ok_or("its secret was stored under another secret_key; make the webhook anew")?;
        let (body, now) = (serde_json::json!(event).to_string(), catalog::now().as_second());
        let signature =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), format!("{}.{now}.{body}", event.id).as_bytes());

        let client = self.webhooks.clients[usize::from(reach == Reach::Private)].get_or_init(|| client(reach));
        let request = client.as_ref()?.post(check_url(&receiver.url, reach)?).header(CONTENT_TYPE, "application/json");
        let request = request.header("webhook-id", event.id).header("webhook-timestamp", now);
        match request.header("webhook-signature", format!("v1,{}", STANDARD.encode(signature))).body(body).send().await
        {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) => Err(format!("it answered {}", reply.status().as_u16())),
            Err(error) if error.is_timeout() => Err(format!("it did not answer within {} s", TIMEOUT.as_secs())),
            Err(error) => Err(Forbidden::behind(&error).map(explain).unwrap_or_else(|| {
                hotbed_protocol::Error::from_cause(hotbed_protocol::ErrorKind::Unavailable, &error.without_url())
                    .message
            })),
        }
    }
}

/// A proxy or a redirect would lead to an address that has not been checked.
fn client(reach: Reach) -> Result<Client, String> {
    let builder = Client::builder().no_proxy().redirect(redirect::Policy::none()).dns_resolver(Arc::new(reach));
    let builder =
        builder.timeout(TIMEOUT).pool_idle_timeout(TICK).user_agent(concat!("hotbed/", env!("CARGO_PKG_VERSION")));
    builder.build().map_err(|error| format!("cannot make an HTTP client: {error}"))
}
