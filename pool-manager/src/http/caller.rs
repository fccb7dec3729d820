//! Who makes a request. A handler takes one of these, which also counts the request against its tenant's rate.

use std::sync::Arc;

use axum::{extract::FromRequestParts, http::request::Parts};
use hotbed_protocol::api::API_KEY_HEADER;

use crate::{
    Manager,
    catalog::Key,
    error::{ApiError, Result},
    keys,
};

/// The tenant whose API key the request carries.
pub(super) struct Tenant(pub(super) Arc<str>);

/// The key itself, on the routes for tenants and keys. There an operator has no rate, so that one who has set their
/// own too low, or whose key has leaked, can still put that right.
pub(super) struct Caller(pub(super) Arc<Key>);

/// A [`Caller`] who is an operator.
pub(super) struct Operator;

impl FromRequestParts<Arc<Manager>> for Tenant {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Arc<Manager>) -> Result<Self> {
        let key = authenticate(parts, manager)?;
        charge(&key, manager).map(|()| Self(key.tenant.clone()))
    }
}

impl FromRequestParts<Arc<Manager>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Arc<Manager>) -> Result<Self> {
        let key = authenticate(parts, manager)?;
        if !key.is_operator() {
            charge(&key, manager)?;
        }
        Ok(Self(key))
    }
}

impl FromRequestParts<Arc<Manager>> for Operator {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Arc<Manager>) -> Result<Self> {
        let Caller(key) = Caller::from_request_parts(parts, manager).await?;
        if key.is_operator() { Ok(Self) } else { Err(keys::needs_operator("manage tenants and nodes")) }
    }
}

fn authenticate(parts: &Parts, manager: &Manager) -> Result<Arc<Key>> {
    let missing = || keys::unauthenticated("the API key is missing: send X-API-Key");
    manager.keys.find(parts.headers.get(API_KEY_HEADER).ok_or_else(missing)?.as_bytes()).ok_or_else(keys::not_valid)
}

fn charge(key: &Key, manager: &Manager) -> Result<()> {
    manager.tenants.get(&key.tenant).map_err(|_| keys::not_valid())?.charge()
}
