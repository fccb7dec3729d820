//! Hands out links for uploads, and takes what is sent to them.

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_LENGTH, HOST},
        uri::Authority,
    },
};
use hotbed_protocol::{api::UploadLink, image::is_hash};

use super::{
    App,
    caller::Tenant,
    extract::{Pair, Params, drain},
};
use crate::{
    Manager,
    builds::Grant,
    catalog,
    error::{ApiError, Result},
};

/// The paths whose bodies are streamed.
pub(super) const PREFIX: &str = "/uploads/";
/// For how long an upload may begin.
const LINK_LIFE_S: i64 = 3600;

pub(super) async fn link(
    State(manager): App,
    Tenant(tenant): Tenant,
    Pair(name, hash): Pair,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<UploadLink>)> {
    manager.templates.shelf().own(&tenant, &name, "built")?;
    link_for(State(manager), Tenant(tenant), Pair(name, hash), headers).await
}

/// Uploads are a tenant's, so the function need not exist yet.
pub(super) async fn link_for(
    State(manager): App,
    Tenant(tenant): Tenant,
    Pair(_, hash): Pair,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<UploadLink>)> {
    let hash = hash.to_ascii_lowercase();
    if !is_hash(&hash) {
        return Err(ApiError::invalid(format!("the hash must be 64 hex digits; it is {hash:?}")));
    }
    let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = host.ok_or_else(|| ApiError::invalid("the request needs a valid Host, which the link is made from"))?;
    let is_secure = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme.as_bytes().starts_with(b"https"));
    let (scheme, expires) = (if is_secure { "https" } else { "http" }, catalog::now().as_second() + LINK_LIFE_S);
    let grant = Grant { tenant: &tenant, tenant_since: manager.tenants.get(&tenant)?.created_at, hash: &hash, expires };
    let signature = manager.builds.uploads.sign(&grant);
    let url = format!("{scheme}://{host}{PREFIX}{tenant}/{hash}?expires={expires}&signature={signature}");
    Ok((StatusCode::CREATED, Json(UploadLink { present: manager.builds.uploads.has(&tenant, &hash).await?, url })))
}

pub(super) async fn put(
    State(manager): App,
    Pair(tenant, hash): Pair,
    params: Params,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode> {
    let mut body = body.into_data_stream();
    let receive = async {
        authorise(&manager, &tenant, &hash, params)?;
        let len = headers.get(CONTENT_LENGTH).and_then(|len| len.to_str().ok()?.parse().ok());
        let open_since = || manager.templates.shelf().open_since(&tenant);
        manager.builds.uploads.receive(&tenant, &hash, len, &mut body, open_since).await
    };
    let outcome = receive.await;
    if outcome.is_err() {
        drain(body).await;
    }
    outcome.map(|()| StatusCode::OK)
}

/// Answers the same whether or not the tenant exists.
fn authorise(manager: &Manager, tenant: &str, hash: &str, mut params: Params) -> Result<()> {
    let refused = |why| ApiError::new(StatusCode::UNAUTHORIZED, format!("the upload link {why}; ask for a new one"));
    let mut signed_until = || {
        let (expires, signature) = (params.text("expires")?.parse().ok()?, params.text("signature")?);
        let grant = Grant { tenant, tenant_since: manager.tenants.get(tenant).ok()?.created_at, hash, expires };
        (blake3::Hash::from_hex(signature).ok()? == manager.builds.uploads.sign(&grant)).then_some(expires)
    };
    match signed_until() {
        None => Err(refused("is not valid")),
        Some(expires) if expires < catalog::now().as_second() => Err(refused("has expired")),
        Some(_) => Ok(()),
    }
}
