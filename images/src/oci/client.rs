//! Guarded HTTP: every request of a pull goes through here, and none can last for ever.

use std::{
    error::Error as _,
    fs, iter,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use hotbed_link::reach::{Forbidden, Reach, is_loopback};
use http::{HeaderMap, StatusCode, header};
use reqwest::{Certificate, Client, Request, Url, redirect};
use serde::Deserialize;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Error, Failure, RegistrySettings, quote, retry::asked_pause};

const MAX_REDIRECTS: usize = 10;
/// A body must grow by this much within each timeout, so one that trickles ends like one that is silent.
const LEAST_PROGRESS: usize = 64 << 10;
const MAX_ERROR_BODY: usize = 16 << 10;

/// A node's way to registries. Clones share their connections.
#[derive(Debug, Clone)]
pub struct Registries {
    shared: Arc<Shared>,
    /// Stands in for Amazon's.
    #[cfg(test)]
    pub(super) ecr_endpoint: Option<Url>,
}

#[derive(Debug)]
struct Shared {
    settings: RegistrySettings,
    certificates: Vec<Certificate>,
    /// One for each [`Route`], so that no tenant inherits the operator's connection. Most nodes never need all.
    clients: [OnceLock<Result<Client, String>>; 3],
}

#[derive(Clone, Copy)]
enum Route {
    Public,
    /// The only one that heeds the proxy variables: a proxy resolves names where the guard cannot see.
    Private,
    Loopback,
}

impl Registries {
    /// It sends nothing.
    pub fn new(settings: &RegistrySettings) -> Result<Self, Error> {
        let mut certificates = Vec::new();
        if let Some(path) = &settings.ca_file {
            let refuse = |cause| Error::Refused(format!("cannot use registries.ca_file, {}: {cause}", path.display()));
            let pem = fs::read(path).map_err(|error| refuse(error.to_string()))?;
            certificates = Certificate::from_pem_bundle(&pem).unwrap_or_default();
            if certificates.is_empty() {
                return Err(refuse("it holds no certificate in PEM".into()));
            }
        }
        Ok(Self {
            shared: Arc::new(Shared { settings: settings.clone(), certificates, clients: Default::default() }),
            #[cfg(test)]
            ecr_endpoint: None,
        })
    }

    pub(super) fn settings(&self) -> &RegistrySettings {
        &self.shared.settings
    }

    fn client(&self, reach: Reach, url: &Url) -> Result<&Client, Failure> {
        let route = match reach {
            Reach::Public => Route::Public,
            Reach::Private if is_loopback(url) => Route::Loopback,
            Reach::Private => Route::Private,
        };
        let client = self.shared.clients[route as usize].get_or_init(|| {
            let builder = Client::builder()
                .user_agent(concat!("hotbed/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                .dns_resolver(Arc::new(reach));
            let builder = if matches!(route, Route::Private) { builder } else { builder.no_proxy() };
            let builder = self.shared.certificates.iter().cloned().fold(builder, |it, ca| it.add_root_certificate(ca));
            builder.build().map_err(|error| format!("cannot set up TLS: {}", root_cause(&error)))
        });
        client.as_ref().map_err(Failure::refused)
    }

    /// Sends one request, and waits for the head of its answer.
    pub(super) async fn send(&self, reach: Reach, request: Request) -> Result<Answer, Failure> {
        let (url, patience) = (request.url().clone(), Duration::from_secs(self.settings().timeout_s.into()));
        let refuse = |it: &Forbidden| Failure::denied(it.unless("`registries.private` has the registry"));
        reach.check_literal(&url).map_err(|forbidden| refuse(&forbidden))?;
        let host = host_of(&url);
        match timeout(patience, self.client(reach, &url)?.execute(request)).await {
            Ok(Ok(response)) => Ok(Answer { response, patience, deadline: None, progress: 0 }),
            Ok(Err(error)) => {
                Err(match (Forbidden::behind(&error), root_cause(&error)) {
                    (Some(forbidden), _) => refuse(forbidden),
                    // rustls's error comes wrapped in an I/O error that hides its type.
                    (_, cause) if cause.contains("peer certificate") => {
                        Failure::denied(format!("{host} is not trusted: {cause}; see `registries.ca_file`"))
                    }
                    (_, cause) if cause.contains("InvalidContentType") => {
                        Failure::passing(format!("{host} does not speak TLS; see `registries.insecure`"))
                    }
                    (_, cause) => Failure::passing(format!("cannot reach {host}: {cause}")),
                })
            }
            Err(_) => Err(Failure::passing(format!("{host} did not answer within {} s", patience.as_secs()))),
        }
    }

    /// Gets `url`, following redirects. `Authorization` goes to the first origin alone, and TLS is never left.
    pub(super) async fn get(&self, reach: Reach, mut url: Url, mut headers: HeaderMap) -> Result<Answer, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::new(http::Method::GET, url.clone());
            *request.headers_mut() = headers.clone();
            let answer = self.send(reach, request).await?;
            let Some(location) = answer.header(header::LOCATION).filter(|_| answer.status().is_redirection()) else {
                return Ok(answer);
            };
            let next = onward(&url, location)?;
            if next.origin() != url.origin() {
                headers.remove(header::AUTHORIZATION);
            }
            url = next;
            // Read to its end, the connection can be used again.
            drop(answer.bytes(MAX_ERROR_BODY).await);
        }
        Err(Failure::refused(format!("the registry redirects more than {MAX_REDIRECTS} times")))
    }
}

/// The URL that an answer from `from` points to.
pub(super) fn onward(from: &Url, location: &str) -> Result<Url, Failure> {
    match from.join(location) {
        Ok(next) if next.scheme() == "https" || next.scheme() == from.scheme() => Ok(next),
        Ok(next) => Err(Failure::refused(format!("{} points to {} without TLS", host_of(from), host_of(&next)))),
        Err(error) => Err(Failure::refused(format!("{} points to what is not a URL: {error}", host_of(from)))),
    }
}

/// All of a URL that an error may show. The rest can hold a signature.
fn host_of(url: &Url) -> String {
    let host = quote(url.host_str().unwrap_or_default());
    url.port().map_or_else(|| host.clone(), |port| format!("{host}:{port}"))
}

fn root_cause(error: &reqwest::Error) -> String {
    let root = iter::successors(error.source(), |&it| it.source()).last();
    root.map_or_else(|| "the request failed".into(), |cause| quote(&cause.to_string()))
}

/// An answer whose body is still to come.
pub(super) struct Answer {
    response: reqwest::Response,
    patience: Duration,
    deadline: Option<Instant>,
    progress: usize,
}

impl Answer {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    /// Where it came from, after any redirects.
    pub(super) fn url(&self) -> &Url {
        self.response.url()
    }

    pub(super) fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    pub(super) fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.headers().get(name)?.to_str().ok()
    }

    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + self.patience);
        let chunk = timeout_at(deadline, self.response.chunk()).await.map_err(|_| {
            let (host, seconds) = (host_of(self.url()), self.patience.as_secs());
            Failure::passing(format!("{host} is too slow: it sent under {} KiB in {seconds} s", LEAST_PROGRESS >> 10))
        })?;
        let chunk = chunk.map_err(|error| {
            Failure::passing(format!("the answer from {} was cut short: {}", host_of(self.url()), root_cause(&error)))
        })?;
        self.progress += chunk.as_ref().map_or(0, Bytes::len);
        if self.progress >= LEAST_PROGRESS {
            (self.progress, self.deadline) = (0, None);
        }
        Ok(chunk)
    }

    pub(super) async fn bytes(mut self, limit: usize) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > limit {
                return Err(Failure::refused(format!("{} sent more than {limit} bytes", host_of(self.url()))));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    /// What an answer that is no success comes to. `denied` explains a refusal to authorise.
    pub(super) async fn failure(self, denied: &str) -> Failure {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Complaint {
            message: String,
            errors: Vec<Complaint>,
        }

        let (status, host) = (self.status(), host_of(self.url()));
        let pause = self.header(header::RETRY_AFTER).and_then(|text| asked_pause(text, jiff::Timestamp::now()));
        let body = self.bytes(MAX_ERROR_BODY).await.unwrap_or_default();
        let complaint: Complaint = serde_json::from_slice(&body).unwrap_or_default();
        let said = match complaint.errors.first().unwrap_or(&complaint).message.as_str() {
            "" => format!("{host} answered {status}"),
            message => format!("{host} answered {status}: {}", quote(message)),
        };
        match status.as_u16() {
            401 | 403 => Failure::denied(format!("unauthorised: {denied} ({said})")),
            404 => Failure::refused(format!("not found ({said})")),
            408 | 429 | 500.. => Failure::Passing(said, pause),
            _ => Failure::refused(said),
        }
    }
}
