//! Carries batches of spans to their receiver.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use reqwest::redirect::Policy;

const TRACES_PATH: &str = "/v1/traces";
const TIMEOUT: Duration = Duration::from_secs(10);

/// The library calls it from a thread of its own, which has no runtime.
#[derive(Debug)]
struct Courier {
    failing: AtomicBool,
}

pub(crate) fn exporter(endpoint: &str) -> io::Result<SpanExporter> {
    let url = endpoint.trim_end_matches('/').trim_end_matches(TRACES_PATH).to_owned() + TRACES_PATH;
    let builder = SpanExporter::builder().with_http().with_http_client(Courier { failing: false.into() });
    builder.with_endpoint(url).with_timeout(TIMEOUT).build().map_err(io::Error::other)
}

#[async_trait::async_trait]
impl HttpClient for Courier {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let outcome = post(request);
        let problem = match &outcome {
            Ok(reply) => (!reply.status().is_success()).then(|| format!("it answered {}", reply.status())),
            Err(error) => {
                Some(hotbed_protocol::Error::from_cause(hotbed_protocol::ErrorKind::Internal, &**error).message)
            }
        };
        if !self.failing.swap(problem.is_some(), Ordering::Relaxed)
            && let Some(problem) = problem
        {
            tracing::warn!("cannot send traces to telemetry.otlp_endpoint, so they are dropped: {problem}");
        }
        outcome
    }
}

/// Batches are seconds apart, so nothing is kept from one to the next.
fn post(request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
    let is_secure = request.uri().scheme_str() == Some("https");
    let client = reqwest::Client::builder().no_proxy().redirect(Policy::none()).tls_built_in_root_certs(is_secure);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let reply = client.timeout(TIMEOUT).build()?.execute(request.try_into()?).await;
        Ok(Response::builder().status(reply.map_err(reqwest::Error::without_url)?.status()).body(Bytes::new())?)
    })
}
