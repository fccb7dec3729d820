//! Decides from a request's head whom it is for.

use hotbed_protocol::{SandboxId, route::INTERNAL_PREFIX};
use http::{
    Method,
    header::{ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, HOST},
};
use percent_encoding::percent_decode_str;
use pingora_http::RequestHeader;

use crate::{access::FILES_PATH, failure::Failure};

pub(crate) const SANDBOX_HEADER: &str = "e2b-sandbox-id";
pub(crate) const PORT_HEADER: &str = "e2b-sandbox-port";

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Api,
    Guest(SandboxId, u16),
    /// envd of a sandbox that the request does not name: a signed URL, or a browser that asks before it sends the
    /// routing headers.
    SomeEnvd,
}

/// A host of the form `{port}-{id}` decides. On any other host the routing headers do.
pub(crate) fn target(request: &RequestHeader) -> Result<Target, Failure> {
    let header = |name| request.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let host = request.uri.host().map(Into::into).or_else(|| header(HOST.as_str())).unwrap_or_default();
    if let Some((port, id)) = split_host(&host) {
        return Ok(Target::Guest(id, parse_port(port)?));
    }
    match (header(SANDBOX_HEADER), header(PORT_HEADER)) {
        (Some(id), Some(port)) => {
            let port = parse_port(&port)?;
            Ok(Target::Guest(id.parse().map_err(|_| Failure::not_found(&id))?, port))
        }
        (None, None) => {
            let asks_to_route = |asked: std::borrow::Cow<'_, str>| asked.to_ascii_lowercase().contains(SANDBOX_HEADER);
            let path = request.uri.path();
            if path == FILES_PATH
                || is_preflight(request) && header(ACCESS_CONTROL_REQUEST_HEADERS.as_str()).is_some_and(asks_to_route)
            {
                Ok(Target::SomeEnvd)
            } else if is_internal(path) {
                Err(Failure::new(404, format!("there is no route {} {path}", request.method)))
            } else {
                Ok(Target::Api)
            }
        }
        _ => Err(Failure::new(400, "E2b-Sandbox-Id and E2b-Sandbox-Port must be sent together")),
    }
}

pub(crate) fn is_preflight(request: &RequestHeader) -> bool {
    request.method == Method::OPTIONS && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

fn split_host(host: &str) -> Option<(&str, SandboxId)> {
    let (port, id) = host.split(['.', ':']).next()?.split_once('-')?;
    let is_number = !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then_some((port, id.to_ascii_lowercase().try_into().ok()?))
}

fn parse_port(text: &str) -> Result<u16, Failure> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| Failure::new(400, "the sandbox's port must be a number from 1 to 65535"))
}

/// Whether the path is for other roles, as it stands or as a server that decodes and resolves it would read it.
fn is_internal(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let mut depth = 0usize;
    decoded.split(['/', '\\']).any(|segment| {
        let at_root = depth == 0;
        match segment {
            "" | "." => {}
            ".." => depth = depth.saturating_sub(1),
            _ => depth += 1,
        }
        at_root && segment.eq_ignore_ascii_case(INTERNAL_PREFIX.trim_matches('/'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(path: &str, headers: &[(&'static str, &str)]) -> Result<Target, u16> {
        let mut request = RequestHeader::build("GET", path.as_bytes(), None).unwrap();
        for &(name, value) in headers {
            request.insert_header(name, value).unwrap();
        }
        target(&request).map_err(|failure| failure.status)
    }

    fn guest(id: &str, port: u16) -> Result<Target, u16> {
        Ok(Target::Guest(id.parse().unwrap(), port))
    }

    #[test]
    fn a_port_and_id_host_names_a_guest_whatever_the_headers_say() {
        for host in ["3000-abc.example.test", "3000-ABC.localhost:8080", "3000-abc:8080", "3000-abc"] {
            assert_eq!(of("/", &[("host", host), (SANDBOX_HEADER, "other"), (PORT_HEADER, "1")]), guest("abc", 3000));
        }
    }

    #[test]
    fn other_hosts_are_the_api_unless_the_headers_name_a_guest() {
        for host in
            ["localhost:8080", "127.0.0.1", "[::1]:80", "my-node.test", "10-0-0-1.test", "-abc", "80-", "a.80-b"]
        {
            assert_eq!(of("/health", &[("host", host)]), Ok(Target::Api), "{host}");
            assert_eq!(of("/", &[("host", host), (SANDBOX_HEADER, "abc"), (PORT_HEADER, "80")]), guest("abc", 80));
        }
    }

    #[test]
    fn half_an_address_or_a_bad_port_is_refused() {
        assert_eq!(of("/", &[(SANDBOX_HEADER, "abc")]), Err(400));
        assert_eq!(of("/", &[(PORT_HEADER, "80")]), Err(400));
        for port in ["0", "65536"] {
            assert_eq!(of("/", &[(SANDBOX_HEADER, "abc"), (PORT_HEADER, port)]), Err(400));
            assert_eq!(of("/", &[("host", &format!("{port}-abc.test"))]), Err(400));
        }
        assert_eq!(of("/", &[(SANDBOX_HEADER, "no/id"), (PORT_HEADER, "80")]), Err(502));
    }

    #[test]
    fn no_spelling_of_an_internal_path_reaches_the_pool_manager() {
        for path in [
            "/internal/v1/reports",
            "//internal/v1/reports",
            "/%69nternal%2Fv1",
            "/INTERNAL/",
            "/./internal/x",
            "/a/b/%2e%2e/../internal/x",
            "/internal/../sandboxes",
            "http://localhost/internal/v1/reports",
        ] {
            assert_eq!(of(path, &[]), Err(404), "{path}");
        }
        assert_eq!(of("/templates/internal/tags", &[]), Ok(Target::Api));
        assert_eq!(of("/internal/x", &[("host", "80-abc.test")]), guest("abc", 80));
    }
}
