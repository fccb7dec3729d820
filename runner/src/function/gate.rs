//! The two ways in: a gate for an edge's requests, and a call whose request and reply are whole.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, Request, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use hotbed_protocol::{
    Error, ErrorKind,
    api::{ErrorBody, SHOULD_RETRY_HEADER},
    function::{
        CALLS_PATH, Call, ERROR_HEADER, Failure, Fault, GATE_PATH, MAX_EVENT, Outcome, PLAN_HEADER, Plan,
        REQUEST_ID_HEADER, VERSION_HEADER,
    },
    route::TUNNEL_PROTOCOL,
};
use http::{
    HeaderName, HeaderValue, StatusCode,
    header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, UPGRADE},
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};

use super::{
    exchange::{invoke, strip_own},
    link,
};
use crate::{
    api::{self, Answer, Shared},
    node::Node,
};

pub(crate) fn routes() -> Router<Arc<Node>> {
    Router::new().route(GATE_PATH, get(open)).route(CALLS_PATH, post(call).layer(DefaultBodyLimit::max(2 * MAX_EVENT)))
}

async fn open(State(node): Shared, request: Request) -> Result<Response, api::Failure> {
    let plan = request.headers().get(PLAN_HEADER).and_then(|plan| serde_json::from_slice::<Plan>(plan.as_bytes()).ok());
    let plan =
        Arc::new(plan.ok_or_else(|| Error::new(ErrorKind::Invalid, format!("a gate needs a plan in {PLAN_HEADER}")))?);
    tokio::spawn(async move {
        let service = service_fn(|request| serve(node.clone(), plan.clone(), request));
        let mut server = http1::Builder::new();
        let server = server.preserve_header_case(true);
        server.serve_connection(hyper::upgrade::on(request).await?, service).with_upgrades().await
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, TUNNEL_PROTOCOL)]).into_response())
}

async fn serve(node: Arc<Node>, plan: Arc<Plan>, request: http::Request<Incoming>) -> Result<Response, Infallible> {
    let mut request = request.map(Body::new);
    strip_own(request.headers_mut());
    let id = link::name(&mut request);
    Ok(invoke(&node, &plan, request).await.unwrap_or_else(|Failure { fault, message }| {
        let (code, error_code) = fault.reported();
        let body = Json(ErrorBody { code, message, error_code: Some(error_code.into()) });
        let marks =
            [(ERROR_HEADER, error_code), (SHOULD_RETRY_HEADER, if fault.may_have_run() { "false" } else { "true" })];
        let wait = (!fault.may_have_run()).then_some([(RETRY_AFTER, "1")]);
        let names = [(REQUEST_ID_HEADER, id), (VERSION_HEADER, plan.version.into())];
        (StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_GATEWAY), marks, wait, names, body).into_response()
    }))
}

async fn call(State(node): Shared, Json(Call { plan, message, headers }): Json<Call>) -> Answer<Outcome> {
    let invalid = |error: http::Error| Error::new(ErrorKind::Invalid, format!("the call is no HTTP request: {error}"));
    let mut request = link::request_of(message).map_err(invalid)?;
    for (name, value) in headers {
        let name = HeaderName::try_from(name).map_err(|error| invalid(error.into()))?;
        request.headers_mut().insert(name, HeaderValue::try_from(value).map_err(|error| invalid(error.into()))?);
    }
    let whole = async {
        let (head, body) = invoke(&node, &Arc::new(plan), request).await?.into_parts();
        let cut =
            |_| Fault::Broke.because(format!("the reply broke off, took too long, or has more than {MAX_EVENT} bytes"));
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).map(Into::into);
        let body = axum::body::to_bytes(body, MAX_EVENT).await.map_err(cut)?;
        Ok(Outcome::Answered { status: head.status.as_u16(), content_type, body })
    };
    Ok(Json(whole.await.unwrap_or_else(Outcome::Failed)))
}
