//! Who calls a function: the holder of an API key, or of a key for Lambda's signatures.

use axum::http::StatusCode;
use hotbed_protocol::{
    Error, ErrorKind, Secret,
    api::AccessKey,
    function::{Caller, Credential},
    random_bytes,
};

use crate::{
    Manager, catalog,
    error::{ApiError, Result, catalog_failed},
    keys,
};

const MAX_KEYS_OF_A_TENANT: u32 = 100;

impl Manager {
    pub(crate) async fn create_access_key(&self, tenant: &str, name: String) -> Result<AccessKey> {
        keys::check_name(&name)?;
        let (id, secret) = (format!("HB{}", hex::encode_upper(random_bytes::<9>())), Secret::random());
        let sealed = self.functions.sealer.seal(&label(&id, tenant), &secret);
        let key = AccessKey { access_key_id: id, secret_access_key: Some(secret), name, created_at: catalog::now() };
        if !self.catalog.add_access_key(tenant, &key, &sealed, MAX_KEYS_OF_A_TENANT).await? {
            let message =
                format!("tenant {tenant:?} has {MAX_KEYS_OF_A_TENANT} access keys, which is the limit; revoke one");
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        Ok(key)
    }

    pub(crate) async fn revoke_access_key(&self, tenant: &str, id: &str) -> Result<()> {
        if !self.catalog.delete_access_key(tenant, id).await? {
            // The text is not quoted, since it may be the secret.
            return Err(ApiError::not_found("no access key has that id; GET /access-keys lists them"));
        }
        self.functions.changes.announce(tenant).await;
        Ok(())
    }

    pub(crate) async fn caller(&self, credential: &Credential) -> Result<Caller, Error> {
        let caller = match credential {
            Credential::KeyHash(hash) => {
                self.keys.with_hash(hash).map(|key| Caller { tenant: key.tenant.to_string(), secret: None })
            }
            Credential::AccessKey(id) => {
                self.catalog.access_key(id).await.map_err(catalog_failed)?.and_then(|(tenant, sealed)| {
                    Some(Caller { secret: Some(self.functions.sealer.unseal(&label(id, &tenant), &sealed)?), tenant })
                })
            }
        };
        caller.ok_or_else(|| Error::new(ErrorKind::NotFound, "there is no such key"))
    }
}

fn label(id: &str, tenant: &str) -> String {
    format!("access-keys/{id}/{tenant}")
}
