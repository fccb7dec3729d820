//! The routes for events and webhooks.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{ACCEPT, CACHE_CONTROL},
    },
    response::{IntoResponse, Sse, sse},
};
use futures_util::{Stream, StreamExt, stream};
use hotbed_protocol::api::{API_KEY_HEADER, Event, NewWebhook, Webhook};
use tokio::sync::watch;

use super::{
    App,
    caller::Tenant,
    detached,
    extract::{Name, Object, Params, bad_param},
    list::Order,
    openapi::Reply,
};
use crate::{
    Manager,
    catalog::EventFilter,
    error::{ApiError, Result},
};

pub(super) const STREAM_TYPE: &str = "text/event-stream";
const LAST_ID_HEADER: &str = "last-event-id";
const MAX_PAGE: u16 = 1000;
/// How often a quiet stream shows that it is open, and has its key checked.
const KEEPALIVE: Duration = Duration::from_secs(10);

/// Every change that has been answered is in the list.
pub(super) async fn list(
    State(manager): App,
    Tenant(tenant): Tenant,
    headers: HeaderMap,
    mut params: Params,
) -> Result<Reply<Vec<Event>>> {
    let (after, limit) = (params.parsed("after")?, params.limit(MAX_PAGE)?);
    let (sandbox, newest_first) = (params.parsed("sandboxID")?, params.word("order")? == Some(Order::Desc));
    params.finish()?;
    detached(&manager, |manager| async move { Ok(manager.publish_events().await?) }).await?;
    let mut filter = EventFilter { after: after.unwrap_or(0), sandbox, newest_first };
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    if !text(ACCEPT.as_str()).is_some_and(|accepted| accepted.contains(STREAM_TYPE)) {
        return Ok(Reply::new((), manager.catalog.events(&tenant, &filter, limit).await?));
    }
    if newest_first {
        return Err(ApiError::invalid("a stream cannot have order=desc"));
    }
    let news = manager.events.follow(&tenant)?;
    filter.after = match (text(LAST_ID_HEADER), after) {
        (Some(id), _) => id.parse().map_err(|error| bad_param("Last-Event-ID", &id, error))?,
        (None, Some(after)) => after,
        (None, None) => {
            let newest = EventFilter { newest_first: true, ..EventFilter::default() };
            manager.catalog.events(&tenant, &newest, 1).await?.first().map_or(0, |event| event.id)
        }
    };
    // A client that is cut off before the first event still knows where to go on.
    let start = stream::iter([Ok(sse::Event::default().id(filter.after.to_string()))]);
    let key = text(API_KEY_HEADER).unwrap_or_default().into_owned();
    let events = Follower { manager, tenant, key, filter, news, unsent: VecDeque::new() }.into_stream();
    Ok(Reply::otherwise(([(CACHE_CONTROL, "no-store")], Sse::new(start.chain(events))).into_response()))
}

struct Follower {
    manager: Arc<Manager>,
    tenant: Arc<str>,
    key: String,
    filter: EventFilter,
    news: watch::Receiver<()>,
    unsent: VecDeque<Event>,
}

impl Follower {
    fn into_stream(self) -> impl Stream<Item = Result<sse::Event, axum::Error>> {
        stream::unfold(self, |mut follower| async move { Some((follower.next().await?, follower)) })
    }

    /// Nothing once the key is revoked, the catalog fails or the pool manager stops.
    async fn next(&mut self) -> Option<Result<sse::Event, axum::Error>> {
        loop {
            self.manager.keys.find(self.key.as_bytes())?;
            if let Some(event) = self.unsent.pop_front() {
                self.filter.after = event.id;
                return Some(sse::Event::default().id(event.id.to_string()).json_data(event));
            }
            self.unsent = self.manager.catalog.events(&self.tenant, &self.filter, MAX_PAGE).await.ok()?.into();
            if self.unsent.is_empty() {
                let news = tokio::time::timeout(KEEPALIVE, self.news.changed());
                if self.manager.functions.stopping.run_until_cancelled(news).await?.is_err() {
                    return Some(Ok(sse::Event::default().comment("")));
                }
            }
        }
    }
}

pub(super) async fn webhooks(State(manager): App, Tenant(tenant): Tenant) -> Result<Json<Vec<Webhook>>> {
    Ok(Json(manager.catalog.webhooks(&tenant).await?))
}

pub(super) async fn create_webhook(
    State(manager): App,
    Tenant(tenant): Tenant,
    Object(new): Object<NewWebhook>,
) -> Result<(StatusCode, Json<Webhook>)> {
    Ok((StatusCode::CREATED, Json(manager.create_webhook(&tenant, new).await?)))
}

pub(super) async fn delete_webhook(State(manager): App, Tenant(tenant): Tenant, Name(id): Name) -> Result<StatusCode> {
    manager.delete_webhook(&tenant, &id).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn retry_webhook(
    State(manager): App,
    Tenant(tenant): Tenant,
    Name(id): Name,
) -> Result<Json<Webhook>> {
    manager.retry_webhook(&tenant, &id).await.map(Json)
}
