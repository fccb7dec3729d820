//! Taking asynchronous invocations, and what clients may do with them.

use axum::http::StatusCode;
use hotbed_protocol::{
    api::Invocation,
    function::{Deferred, Message},
};
use jiff::SignedDuration;

use crate::{
    Manager,
    catalog::{self, Function, NewInvocation, Stored},
    error::{ApiError, Result},
};

/// How many of a function's invocations may wait or run.
const MAX_PENDING: u32 = 10_000;
/// For how long one goes on being offered to a function that has no room.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(6);
const MAX_KEY_BYTES: usize = 256;

pub(super) fn new_invocation<'a>(function: &'a Function, message: &'a Message) -> NewInvocation<'a> {
    NewInvocation {
        function_id: &function.id,
        version: None,
        schedule: None,
        idempotency_key: None,
        message,
        attempts: function.settings.retries + 1,
        expires_at: catalog::now() + MAX_AGE,
        most_pending: MAX_PENDING,
    }
}

impl Manager {
    /// Answers once the catalog has it.
    pub(crate) async fn defer(&self, asked: &Deferred, idempotency_key: Option<&str>) -> Result<Invocation> {
        let function = self.functions.named(&asked.tenant, &asked.name)?;
        match asked.version {
            Some(number) => self.ready_version(&function, number),
            None => self.main_pool(&function),
        }?;
        if idempotency_key.is_some_and(|key| !(1..=MAX_KEY_BYTES).contains(&key.len())) {
            return Err(ApiError::invalid(format!("Idempotency-Key must have 1 to {MAX_KEY_BYTES} bytes")));
        }
        let new =
            NewInvocation { version: asked.version, idempotency_key, ..new_invocation(&function, &asked.message) };
        match self.catalog.add_invocation(&new).await? {
            Stored::As(invocation) => {
                self.functions.due.notify_one();
                Ok(invocation)
            }
            Stored::Mismatch => {
                let message = "this Idempotency-Key was used for another invocation; use a new key";
                Err(ApiError::new(StatusCode::CONFLICT, message).coded("idempotency_request_mismatch"))
            }
            Stored::Full => {
                let message =
                    format!("{MAX_PENDING} invocations of {:?} wait or run, which is the limit", function.name);
                Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("function_throttled"))
            }
        }
    }

    pub(crate) async fn invocation(&self, function: &Function, id: &str) -> Result<Invocation> {
        let missing = || ApiError::not_found(format!("function {:?} has no invocation {id:?}", function.name));
        self.catalog.invocation(&function.id, id).await?.ok_or_else(missing)
    }

    pub(crate) async fn retry_invocation(&self, function: &Function, id: &str) -> Result<Invocation> {
        if !self.catalog.requeue(&function.id, id, function.settings.retries + 1, catalog::now() + MAX_AGE).await? {
            self.invocation(function, id).await?;
            return Err(ApiError::new(StatusCode::CONFLICT, "only an invocation that has failed can be tried again"));
        }
        self.functions.due.notify_one();
        self.invocation(function, id).await
    }

    pub(crate) async fn delete_invocation(&self, function: &Function, id: &str) -> Result<()> {
        if !self.catalog.delete_invocation(&function.id, id).await? {
            self.invocation(function, id).await?;
            return Err(ApiError::new(StatusCode::CONFLICT, "an attempt at it is under way").worth_a_retry());
        }
        Ok(())
    }
}
