//! Requests to one base URL, and the reading of their replies.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use hotbed_protocol::{
    api::{ErrorBody, RATE_LIMITED},
    envd::RpcError,
    guest::GUEST_ADDR,
};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url, header::HeaderValue, redirect};
use serde::de::DeserializeOwned;

use crate::Error;

/// How long a call may take, unless it carries a stream.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The most bytes of a reply or a frame that are held in memory.
pub(crate) const MAX_REPLY: usize = 32 << 20;
/// How often a call waits for its tenant's rate, a second each time, before it fails.
const RATE_WAITS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A base URL, and the connections to it.
#[derive(Debug, Clone)]
pub(crate) struct Server {
    pub(crate) base: Url,
    http: reqwest::Client,
}

impl Server {
    /// `variable` is where the URL came from.
    pub(crate) fn new(variable: &str, url: &str) -> Result<Self, Error> {
        let base = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
            Error::Invalid(format!("{variable} is {url:?}, which is not a URL such as http://127.0.0.1:8080"))
        })?;
        let builder = reqwest::Client::builder()
            .user_agent(concat!("hotbed/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            // Reading the system's certificates takes longer than a warm create.
            .tls_built_in_root_certs(base.scheme() == "https");
        let is_near = is_loopback(&base) || base.host_str() == Some(&GUEST_ADDR.to_string());
        let builder = if is_near { builder.no_proxy() } else { builder };
        // Browsers and curl take these names for loopback, and the C library does not.
        let builder = match base.host_str().filter(|host| host.ends_with(".localhost")) {
            Some(host) => {
                builder.resolve_to_addrs(host, &[(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()])
            }
            None => builder,
        };
        let http = builder.build().map_err(|error| Error::Invalid(format!("cannot use {variable}: {error:?}")))?;
        Ok(Self { base, http })
    }

    /// Each element of `path` is one segment, whatever it holds.
    pub(crate) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        self.http.request(method, url)
    }

    /// For a URL that this server has given.
    pub(crate) fn request_at(&self, method: Method, url: &str) -> Result<RequestBuilder, Error> {
        Ok(self.http.request(method, Url::parse(url).map_err(Error::malformed)?))
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => ip.is_loopback() || ip.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

/// A header value that stays out of debug output. `what` names it in the error.
pub(crate) fn secret_header(what: &str, secret: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(secret)
        .map_err(|_| Error::Invalid(format!("{what} holds a character that cannot be sent in a header")))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Sends a request, and turns any status but success into the error that its body describes.
pub(crate) async fn send(request: RequestBuilder) -> Result<Response, Error> {
    send_expecting(request, StatusCode::is_success).await
}

/// The same for another kind of good status. Both wait for the tenant's rate, unless the body is a stream.
pub(crate) async fn send_expecting(
    request: RequestBuilder,
    is_good: fn(&StatusCode) -> bool,
) -> Result<Response, Error> {
    let once = async |request: RequestBuilder| {
        let response = request.send().await?;
        if is_good(&response.status()) { Ok(response) } else { Err(refusal(response).await) }
    };
    for _ in 0..RATE_WAITS {
        let Some(copy) = request.try_clone() else { break };
        match once(copy).await {
            Err(Error::TooFast(_)) => tokio::time::sleep(Duration::from_secs(1)).await,
            done => return done,
        }
    }
    once(request).await
}

pub(crate) async fn refusal(response: Response) -> Error {
    let (status, origin) = (response.status(), response.url().origin().ascii_serialization());
    let body = body(response).await.unwrap_or_default();
    if let Ok(ErrorBody { message, error_code, .. }) = serde_json::from_slice(&body) {
        match error_code.as_deref() {
            Some(RATE_LIMITED) => Error::TooFast(message),
            _ => Error::Refused { status: status.as_u16(), message },
        }
    } else if let Ok(error) = serde_json::from_slice::<RpcError>(&body) {
        error.into()
    } else {
        Error::Malformed(format!("{origin} answered {status} without a reason; is it a Hotbed node?"))
    }
}

pub(crate) async fn json<T: DeserializeOwned>(response: Response) -> Result<T, Error> {
    serde_json::from_slice(&body(response).await?).map_err(Error::malformed)
}

async fn body(mut response: Response) -> Result<Vec<u8>, Error> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > MAX_REPLY {
            return Err(Error::malformed(format_args!("it is over {} MiB", MAX_REPLY >> 20)));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment_of_the_path() {
        let server = Server::new("URL", "http://127.0.0.1:1/prefix/").unwrap();
        let request = server.request(Method::GET, &["templates", "team/a b?#%", "pool"]).build().unwrap();
        assert_eq!(request.url().as_str(), "http://127.0.0.1:1/prefix/templates/team%2Fa%20b%3F%23%25/pool");
    }

    #[test]
    fn only_this_host_counts_as_loopback() {
        let counts = |host: &str| is_loopback(&Url::parse(&format!("http://{host}:1")).unwrap());
        assert!(["127.0.0.1", "127.9.9.9", "[::1]", "0.0.0.0", "LOCALHOST", "api.localhost"].into_iter().all(counts));
        assert!(!["192.0.2.1", "localhost.example", "notlocalhost"].into_iter().any(counts));
    }
}
