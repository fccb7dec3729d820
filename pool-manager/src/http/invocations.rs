//! The routes of asynchronous invocations.

use axum::{
    Json,
    body::Bytes,
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    },
    response::IntoResponse,
};
use hotbed_protocol::{
    api::{IDEMPOTENCY_KEY_HEADER, Invocation},
    function::{Deferred, Outcome},
};

use super::{
    App, detached,
    extract::{Pair, Params},
    functions::Own,
    openapi::Raw,
    page::{Page, Paging},
};
use crate::{
    catalog::Position,
    error::{ApiError, Result},
    functions,
};

/// The body is the invocation's own.
pub(super) async fn create(
    State(manager): App,
    Own(function): Own,
    mut params: Params,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(StatusCode, Json<Invocation>)> {
    let header = |name: &str| {
        let text = headers.get(name).map(|value| value.to_str().map(ToOwned::to_owned));
        text.transpose().map_err(|_| ApiError::invalid(format!("{name} must be ASCII")))
    };
    let message = functions::message(params.text("method"), params.text("path"), header(CONTENT_TYPE.as_str())?, body)?;
    let (version, key) = (params.parsed("version")?, header(IDEMPOTENCY_KEY_HEADER)?);
    params.finish()?;
    let asked = Deferred { tenant: function.tenant.clone(), name: function.name.clone(), version, message };
    let invocation = detached(&manager, |manager| async move { manager.defer(&asked, key.as_deref()).await }).await?;
    Ok((StatusCode::ACCEPTED, Json(invocation)))
}

pub(super) async fn list(State(manager): App, Own(function): Own, mut params: Params) -> Result<Page<Invocation>> {
    let (Paging { limit, after }, status) = (Paging::take(&mut params)?, params.word("status")?);
    params.finish()?;
    let entries = manager.catalog.invocations(&function.id, status, after.as_ref(), u32::from(limit) + 1).await?;
    Ok(Page::cut(entries, limit, |it| Position(it.created_at, it.invocation_id.clone())))
}

pub(super) async fn get(State(manager): App, Own(function): Own, Pair(_, id): Pair) -> Result<Json<Invocation>> {
    manager.invocation(&function, &id).await.map(Json)
}

/// The body of the program's last reply. It must not run as a page of the API's host.
pub(super) async fn result(State(manager): App, Own(function): Own, Pair(_, id): Pair) -> Result<Raw> {
    let Some(Outcome::Answered { content_type, body, .. }) = manager.catalog.result(&function.id, &id).await? else {
        manager.invocation(&function, &id).await?;
        return Err(
            ApiError::new(StatusCode::CONFLICT, "the program has not answered this invocation").coded("no_result")
        );
    };
    let kind = [(CONTENT_TYPE, content_type.unwrap_or_else(|| "application/octet-stream".into()))];
    Ok(Raw((kind, [(CONTENT_SECURITY_POLICY, "sandbox"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], body).into_response()))
}

pub(super) async fn retry(State(manager): App, Own(function): Own, Pair(_, id): Pair) -> Result<Json<Invocation>> {
    manager.retry_invocation(&function, &id).await.map(Json)
}

pub(super) async fn delete(State(manager): App, Own(function): Own, Pair(_, id): Pair) -> Result<StatusCode> {
    manager.delete_invocation(&function, &id).await.map(|()| StatusCode::NO_CONTENT)
}
