//! Follows a request through the roles. A span names a route and a sandbox, and never has a caller's own text.

use std::time::Instant;

use axum::{
    extract::{MatchedPath, Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode},
    middleware::Next,
    response::Response,
};
use hotbed_protocol::{SandboxId, route::INTERNAL_PREFIX};
use opentelemetry::{
    Context,
    propagation::TextMapPropagator,
    trace::{Status, TraceContextExt},
};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Instrument, Span, field::Empty, info_span, instrument::Instrumented};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{Role, names};

/// The reply header with the id of a call's trace and of its lines in the logs.
pub const REQUEST_ID_HEADER: &str = "x-request-id";
/// The target of the one span of a request whose fields stand in the log, and of those that are only traced.
pub(crate) const LOGGED: &str = "hotbed::request";
pub(crate) const TRACED: &str = "hotbed::trace";
const REQUEST_ID: HeaderName = HeaderName::from_static(REQUEST_ID_HEADER);
const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

fn known(method: &Method) -> &'static str {
    METHODS.into_iter().find(|known| *known == method.as_str()).unwrap_or("OTHER")
}

fn sent_by(headers: &HeaderMap) -> Option<Context> {
    let context = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
    let is_valid = context.span().span_context().is_valid();
    is_valid.then_some(context)
}

/// Begins the span of a request that a role serves. A client is not trusted with the trace's id, so at the edge the
/// trace that it names is only linked.
pub fn enter(role: Role, method: &Method, route: &str, headers: &HeaderMap) -> Span {
    let span = info_span!(target: LOGGED, parent: None, "request", id = Empty, sandbox = Empty);
    match sent_by(headers) {
        Some(client) if role == Role::Edge => span.add_link(client.span().span_context().clone()),
        Some(caller) => drop(span.set_parent(caller)),
        None => {}
    }
    let context = span.context();
    let traced = context.span();
    span.record("id", tracing::field::display(traced.span_context().trace_id()));
    if traced.is_recording() {
        traced.update_name(format!("{} {} {route}", role.name(), known(method)));
        span.set_attribute("http.request.method", known(method));
        span.set_attribute("http.route", route.to_owned());
    }
    span
}

/// Notes how the request of `span` was answered.
pub fn finish(span: &Span, status: StatusCode) {
    span.set_attribute("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.set_status(Status::error(status.as_str().to_owned()));
    }
}

/// Says which sandbox the current request is about.
pub fn about_sandbox(id: &SandboxId) {
    Span::current().record("sandbox", id.as_str());
}

/// The headers that make a call to another role a part of the current request.
pub fn carried() -> HeaderMap {
    let mut headers = HeaderMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut HeaderInjector(&mut headers));
    headers.remove("tracestate");
    headers
}

/// Times one step of the work. It is a span too if a request waits for it.
pub async fn phase<T>(name: &'static str, work: impl Future<Output = T>) -> T {
    let (began, cause) = (Instant::now(), if Span::current().is_none() { "background" } else { "request" });
    let outcome = call(name, work).await;
    metrics::histogram!(names::PHASE_SECONDS, "phase" => name, "cause" => cause).record(began.elapsed());
    outcome
}

/// Only a span, for what is too fine or too varied to be a label.
pub fn call<F: Future>(name: &str, work: F) -> Instrumented<F> {
    let is_awaited = !Span::current().is_none();
    work.instrument(if is_awaited { info_span!(target: TRACED, "step", otel.name = name) } else { Span::none() })
}

/// The middleware of the pool manager's and the runner's routes.
pub async fn observed(State(role): State<Role>, request: Request, next: Next) -> Response {
    let (matched, began) = (request.extensions().get::<MatchedPath>().cloned(), Instant::now());
    let (route, method) = (matched.as_ref().map_or("unknown", MatchedPath::as_str), known(request.method()));
    // What roles ask of each other unbidden would drown the traces of requests.
    let is_chore = role == Role::Runner
        || route == "/health"
        || route.split('/').nth(1) == Some(INTERNAL_PREFIX.trim_matches('/'));
    let is_traced = !is_chore || request.headers().contains_key("traceparent");
    let span = if is_traced { enter(role, request.method(), route, request.headers()) } else { Span::none() };
    let mut segments =
        route.split('/').zip(request.uri().path().split('/')).skip_while(|(part, _)| *part != "sandboxes");
    if let Some(("{id}", id)) = segments.nth(1)
        && id.parse::<SandboxId>().is_ok()
    {
        span.record("sandbox", id);
    }
    let mut response = next.run(request).instrument(span.clone()).await;
    let (status, took) = (response.status(), began.elapsed());
    let labels = [("role", role.name()), ("method", method), ("route", route), ("status", status.as_str())];
    metrics::histogram!(names::REQUEST_SECONDS, &labels.map(|(name, value)| (name, value.to_owned()))).record(took);
    if is_traced {
        finish(&span, status);
        span.in_scope(|| tracing::debug!(method, route, status = status.as_u16(), ?took, "answered"));
        let id = span.context().span().span_context().trace_id();
        if id != opentelemetry::TraceId::INVALID {
            response.headers_mut().extend(HeaderValue::try_from(id.to_string()).map(|id| (REQUEST_ID, id)));
        }
    }
    response
}
