//! Lambda's `Invoke`, as AWS's SDKs call it.

use std::{io, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hotbed_protocol::{
    ErrorKind,
    function::{
        Address, Call, Caller, Credential, Deferred, Fault, MAX_EVENT, Message, Outcome, REQUEST_ID_HEADER,
        VersionRoute,
    },
};
use http::header::{CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, EXPECT, RETRY_AFTER};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use pingora_http::{RequestHeader, ResponseHeader};
use serde_json::json;

use super::{
    Edge,
    function::{hosts, pick, unless_missing, version_number},
};
use crate::{client::Client, failure::Failure, sigv4::Signature};

const MAX_ASYNCHRONOUS_EVENT: usize = 1 << 20;
const MAX_CLIENT_CONTEXT: usize = 3583;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const LATEST: &str = "$LATEST";

struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
}

impl Edge {
    pub(super) async fn answer_as_lambda(&self, client: &mut Client, name: &str) -> io::Result<()> {
        let id = uuid::Uuid::new_v4().to_string();
        let Reply { status, headers, body } = self.call(client, name, &id).await.unwrap_or_else(Reply::from);
        let head = || {
            let mut head = ResponseHeader::build(status, None)?;
            head.insert_header("x-amzn-requestid", id)?;
            head.insert_header(CONTENT_TYPE, "application/json")?;
            head.insert_header(CONTENT_SECURITY_POLICY, "sandbox")?;
            if status != 204 {
                head.insert_header(CONTENT_LENGTH, body.len())?;
            }
            headers.into_iter().try_for_each(|(name, value)| head.insert_header(name, value)).map(|()| head)
        };
        client.send(head().map(|head| (head, body))).await
    }

    async fn call(&self, client: &mut Client, name: &str, id: &str) -> Result<Reply, Failure> {
        // Nobody's body is held in memory before their key is known.
        let (caller, signature) = self.signer_of(client.session.request()).await?;
        let late = |_| Failure::new(408, format!("the body did not arrive within {BODY_TIMEOUT:?}"));
        let body = tokio::time::timeout(BODY_TIMEOUT, read(client)).await.map_err(late)??;
        let request = client.session.request();
        if let Some((signature, secret)) = signature.zip(caller.secret.as_ref()) {
            signature.check(request, &body, secret, Timestamp::now()).map_err(|problem| Failure::new(403, problem))?;
        }
        let (name, version) = qualified(name, request.uri.query().unwrap_or_default())?;
        let address = Address::Name { tenant: Some(caller.tenant.clone()), name: name.clone() };
        let route = self.open_route(&address, Some(&caller), false).await?;
        let (picked, body) = (pick(&route, version)?, if body.is_empty() { "{}".into() } else { body });
        if let Err(error) = serde_json::from_slice::<serde::de::IgnoredAny>(&body) {
            return Err(Failure::new(400, format!("the payload is not JSON: {error}")));
        }
        let message = Message { http: None, content_type: None, body };
        match request.headers.get("x-amz-invocation-type").map(|kind| kind.as_bytes()) {
            None | Some(b"RequestResponse") => {}
            Some(b"DryRun") => return Ok(Reply { status: 204, headers: Vec::new(), body: Bytes::new() }),
            Some(b"Event") => {
                return self.defer(Deferred { tenant: caller.tenant.clone(), name, version, message }).await;
            }
            Some(_) => return Err(Failure::new(400, "InvocationType is RequestResponse, Event or DryRun")),
        }

        let headers = passed_on(request, id)?;
        let outcome = self.call_any(picked, &message, &headers).await;
        if outcome != Outcome::Failed(Fault::of_a_silent_runner(true)) {
            return reply_to(outcome, picked.version);
        }
        // Its runner may have moved.
        let route = self.open_route(&address, Some(&caller), true).await?;
        let picked = pick(&route, version)?;
        reply_to(self.call_any(picked, &message, &headers).await, picked.version)
    }

    /// Tries a version's runners until a program may have had the message.
    async fn call_any(&self, version: &VersionRoute, message: &Message, headers: &[(String, String)]) -> Outcome {
        let mut outcome = Outcome::Failed(Fault::of_a_silent_runner(true));
        for (runner, plan) in hosts(version) {
            let call = Call { plan: plan.clone(), message: message.clone(), headers: headers.to_vec() };
            outcome = self.directory.call(*runner, &call).await;
            if !matches!(&outcome, Outcome::Failed(failure) if !failure.fault.may_have_run()) {
                break;
            }
        }
        outcome
    }

    /// An API key will do too, and needs no signature.
    async fn signer_of(&self, request: &RequestHeader) -> Result<(Arc<Caller>, Option<Signature>), Failure> {
        if let Some(caller) = self.key_holder(request).await? {
            return Ok((caller, None));
        }
        let unsigned = || {
            Failure::new(401, "sign the request with SigV4 for the service lambda; `hotbed fn keys create` makes a key")
        };
        let signature = Signature::of(request).ok_or_else(unsigned)?;
        let caller = self.directory.caller(&Credential::AccessKey(signature.access_key.clone())).await;
        let unknown = || Failure::new(401, "the access key is not valid");
        let caller = caller.map_err(|error| unless_missing(&error, unknown()))?;
        if caller.secret.is_some() { Ok((caller, Some(signature))) } else { Err(unknown()) }
    }

    async fn defer(&self, asked: Deferred) -> Result<Reply, Failure> {
        if asked.message.body.len() > MAX_ASYNCHRONOUS_EVENT {
            return Err(Failure::new(413, format!("an asynchronous payload may have {MAX_ASYNCHRONOUS_EVENT} bytes")));
        }
        match self.directory.defer(&asked).await {
            Ok(stored) => {
                Ok(Reply { status: 202, headers: vec![("x-amzn-requestid", stored.invocation_id)], body: Bytes::new() })
            }
            Err(error) if error.kind == ErrorKind::Unauthenticated => Err(Failure::new(500, error.message)),
            Err(error) => Err(Failure::new(error.kind.status(), error.message)),
        }
    }
}

/// A failure after which the program may have run is a function's error, since the SDKs repeat a call that gets a 5xx.
fn reply_to(outcome: Outcome, version: u32) -> Result<Reply, Failure> {
    let (has_failed, body) = match outcome {
        Outcome::Answered { status, body, .. } => (status >= 400, body),
        Outcome::Failed(failure) if failure.fault.may_have_run() => {
            let kind = if failure.fault == Fault::TimedOut { "Sandbox.Timedout" } else { "Runtime.ExitError" };
            (true, json!({"errorType": kind, "errorMessage": failure.message}).to_string().into())
        }
        Outcome::Failed(failure) => return Err(failure.into()),
    };
    let mut headers = vec![("x-amz-executed-version", version.to_string())];
    headers.extend(has_failed.then(|| ("x-amz-function-error", "Unhandled".into())));
    Ok(Reply { status: 200, headers, body })
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        let (status, kind) = match failure.status {
            400 | 408 => (failure.status, "InvalidRequestContentException"),
            401 => (403, "UnrecognizedClientException"),
            403 => (403, "InvalidSignatureException"),
            404 => (404, "ResourceNotFoundException"),
            409 => (409, "ResourceConflictException"),
            413 => (413, "RequestTooLargeException"),
            429 => (429, "TooManyRequestsException"),
            other => (other, "ServiceException"),
        };
        let mut headers = vec![("x-amzn-errortype", kind.into())];
        headers.extend(matches!(status, 429 | 503).then(|| (RETRY_AFTER.as_str(), "1".into())));
        let side = if status < 500 { "User" } else { "Service" };
        Self {
            status,
            headers,
            body: json!({"Type": side, "code": status, "message": failure.message()}).to_string().into(),
        }
    }
}

async fn read(client: &mut Client) -> Result<Bytes, Failure> {
    if client.session.request().headers.contains_key(EXPECT) {
        client.reply(Box::new(ResponseHeader::build(100, None)?), false).await?;
        client.outlet.send().await.map_err(|_| Failure::new(400, "the client has left"))?;
    }
    let mut body = Vec::new();
    while !client.session.is_body_done()
        && let Some(piece) = client.session.read(true).await?
    {
        body.extend(piece);
        if body.len() > MAX_EVENT {
            return Err(Failure::new(413, format!("a payload may have {MAX_EVENT} bytes")));
        }
    }
    Ok(body.into())
}

/// The name and the version in a name or an ARN, and in the query's `Qualifier`.
fn qualified(escaped: &str, query: &str) -> Result<(String, Option<u32>), Failure> {
    let full = percent_decode_str(escaped).decode_utf8_lossy();
    let short = full.split_once(":function:").map_or(&*full, |(_, short)| short);
    let (name, own) = short.split_once(':').map_or((short, None), |(name, qualifier)| (name, Some(qualifier)));
    let asked = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "Qualifier").map(|(_, value)| value);
    if own.zip(asked.as_deref()).is_some_and(|(own, asked)| own != asked) {
        return Err(Failure::new(400, "the name and Qualifier give different versions"));
    }
    let version = own.or(asked.as_deref()).filter(|qualifier| *qualifier != LATEST).map(version_number).transpose();
    let no_alias = |_| Failure::new(404, "there are no aliases; a qualifier is a version's number or $LATEST");
    Ok((name.to_ascii_lowercase(), version.map_err(no_alias)?))
}

fn passed_on(request: &RequestHeader, id: &str) -> Result<Vec<(String, String)>, Failure> {
    let mut headers = vec![(REQUEST_ID_HEADER.to_owned(), id.to_owned())];
    let trace = request.headers.get("x-amzn-trace-id").and_then(|trace| trace.to_str().ok());
    headers.extend(trace.map(|trace| ("x-amzn-trace-id".into(), trace.into())));
    if let Some(encoded) = request.headers.get("x-amz-client-context") {
        let decoded = STANDARD.decode(encoded).ok().filter(|_| encoded.len() <= MAX_CLIENT_CONTEXT);
        let context = decoded.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok());
        let wrong =
            || Failure::new(400, format!("ClientContext is JSON in base64, of at most {MAX_CLIENT_CONTEXT} bytes"));
        headers.push(("hotbed-client-context".into(), context.ok_or_else(wrong)?.to_string()));
    }
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_named_alone_or_in_an_arn_with_or_without_its_version() {
        let read = |name, query| qualified(name, query).map_err(|failure| failure.status);
        assert_eq!(read("My-Fn", "Qualifier=%24LATEST"), Ok(("my-fn".into(), None)));
        assert_eq!(
            read("arn%3Aaws%3Alambda%3Aus-east-1%3A1%3Afunction%3Af%3A7", "Qualifier=7"),
            Ok(("f".into(), Some(7)))
        );
        assert_eq!([read("f%3A7", "Qualifier=8"), read("f", "Qualifier=prod")], [Err(400), Err(404)]);
    }
}
