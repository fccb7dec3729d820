//! The clients' port: connections, routes and CORS. Tokens and signatures are checked before a request gets here.

use std::{convert::Infallible, sync::Arc};

use hotbed_protocol::envd::{Code, RpcError};
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::BodyExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;

use crate::{
    body::{self, PIECE_LEN, Request, Response},
    files::{self, RestError},
    filesystem,
    guest::Guest,
    link::{Io, Link},
    process,
    relay::Relay,
    rpc,
};

pub(crate) const MAX_CONNECTIONS: usize = 1024;
/// How many connections over the limit are told why they are turned away. Any more are closed unread.
const MAX_REFUSALS: usize = 64;

pub(crate) async fn serve(guest: Arc<Guest>, relay: Arc<Relay>) {
    loop {
        let link = guest.clients.accept().await;
        let open = guest.clients.len().saturating_sub(relay.len());
        if open >= MAX_CONNECTIONS + MAX_REFUSALS {
            continue;
        }
        let admitted = open < MAX_CONNECTIONS;
        let served = (guest.clone(), link.clone());
        let service = service_fn(move |request| {
            let (guest, link) = served.clone();
            link.begin_request();
            // Boxed, since hyper would otherwise keep room for the largest call in every idle connection.
            Box::pin(async move { Ok::<_, Infallible>(respond(guest, link, request, admitted).await) })
        });
        let connection = http1::Builder::new()
            .auto_date_header(false)
            .keep_alive(admitted)
            .max_buf_size(PIECE_LEN)
            .serve_connection(TokioIo::new(Io(link)), service);
        // A connection that fails has nobody left to tell.
        guest.clients.spawn(async move { drop(connection.await) });
    }
}

async fn respond(guest: Arc<Guest>, link: Arc<Link>, request: Request, admitted: bool) -> Response {
    let call = guest.calls.clone();
    let from_browser = request.headers().contains_key(header::ORIGIN);
    let mut response = if admitted { route(guest, link, request).await } else { refuse(&request) };
    if from_browser {
        let anything = HeaderValue::from_static("*");
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, anything.clone());
        response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, anything);
    }
    response.map(|body| {
        let count = move |error| {
            let _until_the_body_is_dropped = &call;
            error
        };
        body.map_err(count).boxed_unsync()
    })
}

async fn route(guest: Arc<Guest>, link: Arc<Link>, request: Request) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    if method == Method::POST {
        if let Some(name) = uri.path().strip_prefix("/process.Process/") {
            return process::call(guest, link, name, request).await;
        }
        if let Some(name) = uri.path().strip_prefix("/filesystem.Filesystem/") {
            return filesystem::call(guest, name, request).await;
        }
    }
    let result = match (method, uri.path()) {
        (Method::OPTIONS, _) => Ok(preflight(&request)),
        (Method::GET | Method::HEAD, "/health") => Ok(no_content()),
        (Method::GET | Method::HEAD, "/files") => files::download(guest.life(), request).await,
        (Method::POST, "/files") => files::upload(guest.life(), request).await,
        (Method::POST, "/files/compose") => files::compose(guest.life(), request).await,
        (Method::GET, "/envs") => Ok(body::json(200, &guest.life().env)),
        (Method::GET, "/metrics") => metrics(&guest),
        (method, path @ ("/health" | "/files" | "/files/compose" | "/envs" | "/metrics")) => {
            Err(RestError::new(405, format!("{path} does not take {method}")))
        }
        (method, path) => Err(RestError::new(404, format!("envd has no route {method} {path}"))),
    };
    result.unwrap_or_else(RestError::into_response)
}

pub(crate) fn no_such_method(name: &str) -> Response {
    rpc::failure(&RpcError::new(Code::Unimplemented, format!("envd has no method {name:?}")))
}

fn refuse(request: &Request) -> Response {
    let message = format!("the sandbox has reached its limit of {MAX_CONNECTIONS} open requests");
    if request.uri().path().contains('.') {
        rpc::failure(&rpc::exhausted(message))
    } else {
        RestError::new(429, message).into_response()
    }
}

fn no_content() -> Response {
    let mut response = Response::new(body::whole(""));
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

fn preflight(request: &Request) -> Response {
    let mut response = no_content();
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200"));
    // They are named one by one, since a wildcard does not cover Authorization.
    if let Some(asked) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
    }
    response
}

fn metrics(guest: &Guest) -> Result<Response, RestError> {
    let now =
        guest.metrics.lock().measure().map_err(|error| RestError::new(500, format!("cannot measure: {error}")))?;
    let metrics = serde_json::json!({
        "ts": now.timestamp_unix,
        "cpu_count": now.cpu_count,
        "cpu_used_pct": now.cpu_used_pct,
        "mem_total": now.mem_total,
        "mem_used": now.mem_used,
        "mem_cache": now.mem_cache,
        "disk_used": now.disk_used,
        "disk_total": now.disk_total,
    });
    Ok(body::json(200, &metrics))
}
