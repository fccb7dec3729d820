//! Decides from a request's head whom it is for.

use hotbed_protocol::{
    SandboxId,
    function::{HOST_PREFIX, LAMBDA_PATH, PATH_PREFIX},
    guest::ENVD_PORT,
    route::{FORWARD_PROTOCOL, INTERNAL_PREFIX},
};
use http::{
    HeaderValue, Method, Version,
    header::{ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, HOST, ORIGIN, UPGRADE},
};
use percent_encoding::percent_decode_str;
use pingora_http::RequestHeader;

use crate::{access::FILES_PATH, console::Asset, failure::Failure, measure::Kind};

/// E2B's name, and AgentENV's.
pub(crate) const SANDBOX_HEADERS: [&str; 2] = ["e2b-sandbox-id", "x-agentenv-sandbox-id"];
pub(crate) const PORT_HEADERS: [&str; 2] = ["e2b-sandbox-port", "x-agentenv-target-port"];
const PROXY_PREFIX: &str = "/proxy";
/// That of the ids that Hotbed makes.
const ID_LEN: usize = 20;
const HALF_AN_ADDRESS: &str = "send E2b-Sandbox-Id and E2b-Sandbox-Port together, \
                               or x-agentenv-sandbox-id and x-agentenv-target-port";

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Api,
    Guest(SandboxId, u16, Address),
    /// envd of a sandbox that the request does not name: a signed URL, or a browser that asks before it sends the
    /// routing headers.
    SomeEnvd,
    /// Plain TCP to a port.
    Forward(SandboxId, u16),
    Function(Called),
    /// A file of the console.
    Asset(&'static Asset),
}

impl Target {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::Api => Kind::Api,
            Self::Guest(_, ENVD_PORT, _) | Self::SomeEnvd => Kind::Envd,
            Self::Guest(..) | Self::Forward(..) => Kind::Port,
            Self::Function(_) => Kind::Function,
            Self::Asset(_) => Kind::Edge,
        }
    }
}

pub(crate) fn host(request: &RequestHeader) -> &str {
    request.uri.host().or_else(|| request.headers.get(HOST)?.to_str().ok()).unwrap_or_default()
}

/// What in a request names its function.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Called {
    /// The label of its host name, less the prefix.
    Host(String),
    /// `name` or `name.tenant` in its path, which has lost that and the prefix.
    Path(String),
    /// A name or an ARN in a call of Lambda's API, still escaped.
    Lambda(String),
}

/// What in a request names its sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Address {
    Host,
    Headers,
    Signature,
}

/// A host of the form `{port}-{id}` or `fn-{name}-{tenant}` decides. On any other host the routing headers do, and AgentENV's prefix is taken
/// off the path.
pub(crate) fn target(request: &mut RequestHeader) -> Result<Target, Failure> {
    let host = host(request);
    if let Some((port, id)) = split_host(host) {
        return Ok(Target::Guest(id, parse_port(port)?, Address::Host));
    }
    if let Some(label) = function_label(host) {
        return Ok(Target::Function(Called::Host(label)));
    }
    let address = (one_of(request, SANDBOX_HEADERS)?, one_of(request, PORT_HEADERS)?);
    if address == (None, None)
        && let Some(rest) = request.uri.path_and_query().and_then(|all| all.as_str().strip_prefix(PATH_PREFIX))
    {
        let (name, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (called, rest) =
            (Called::Path(name.to_ascii_lowercase()), format!("/{}", rest.strip_prefix('/').unwrap_or(rest)));
        return set_path(request, &rest).map(|()| Target::Function(called));
    }
    let asks_to_route = is_preflight(request)
        && request.headers.get(ACCESS_CONTROL_REQUEST_HEADERS).is_some_and(|asked| {
            let asked = text(asked).to_ascii_lowercase();
            SANDBOX_HEADERS.iter().any(|name| asked.contains(name))
        });
    if address == (None, None) && request.uri.path() == FILES_PATH && !asks_to_route {
        return Ok(Target::SomeEnvd);
    }
    if request.headers.get(ORIGIN).is_some_and(|origin| may_be_a_guest(&text(origin))) {
        return Err(Failure::new(403, "a sandbox's or a function's page cannot use the API or the routing headers"));
    }
    match address {
        (Some(id), Some(port)) => {
            let (id, port) = (text(id), parse_port(&text(port))?);
            let id = id.parse().map_err(|_| Failure::not_found(&id))?;
            // With E2B's headers a user's server gets the path as it is. envd has no such route of its own.
            if (port == ENVD_PORT || request.headers.contains_key(SANDBOX_HEADERS[1]))
                && let Some(path) = without_prefix(request)
            {
                set_path(request, &path)?;
            }
            Ok(Target::Guest(id, port, Address::Headers))
        }
        (None, None) if asks_to_route => Ok(Target::SomeEnvd),
        (None, None) if is_internal(request.uri.path()) => {
            Err(Failure::new(404, format!("there is no route {} {}", request.method, request.uri.path())))
        }
        (None, None) if without_prefix(request).is_none() => {
            forward(request).unwrap_or_else(|| Ok(lambda(request).unwrap_or(Target::Api)))
        }
        _ => Err(Failure::new(400, HALF_AN_ADDRESS)),
    }
}

fn set_path(request: &mut RequestHeader, path: &str) -> Result<(), Failure> {
    let mut parts = request.uri.clone().into_parts();
    parts.path_and_query = path.parse().ok();
    request.set_uri(parts.try_into().map_err(|_| Failure::new(400, "the path is malformed"))?);
    Ok(())
}

fn lambda(request: &RequestHeader) -> Option<Target> {
    let name = request.uri.path().strip_prefix(LAMBDA_PATH.0)?.strip_suffix(LAMBDA_PATH.1)?;
    (request.method == Method::POST).then(|| Target::Function(Called::Lambda(name.into())))
}

fn function_label(host: &str) -> Option<String> {
    let (prefix, label) = host.split(['.', ':']).next()?.split_at_checked(HOST_PREFIX.len())?;
    (prefix.eq_ignore_ascii_case(HOST_PREFIX) && label.contains('-')).then(|| label.to_ascii_lowercase())
}

/// The value of a routing header, which has two names.
fn one_of<'a>(request: &'a RequestHeader, names: [&str; 2]) -> Result<Option<&'a HeaderValue>, Failure> {
    let mut values = names.iter().flat_map(|&name| request.headers.get_all(name));
    let first = values.next();
    if values.any(|other| Some(other) != first) {
        return Err(Failure::new(400, format!("the request has differing values for {} or {}", names[0], names[1])));
    }
    Ok(first)
}

fn text(value: &HeaderValue) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(value.as_bytes())
}

/// The path and query of a request under `/proxy`.
fn without_prefix(request: &RequestHeader) -> Option<String> {
    let rest = request.uri.path_and_query()?.as_str().strip_prefix(PROXY_PREFIX)?;
    match rest.bytes().next() {
        Some(b'/') => Some(rest.into()),
        Some(b'?') | None => Some(format!("/{rest}")),
        Some(_) => None,
    }
}

fn forward(request: &RequestHeader) -> Option<Result<Target, Failure>> {
    let (id, port) = request.uri.path().strip_prefix("/sandboxes/")?.split_once("/ports/")?;
    let upgrades = request.headers.get(UPGRADE).is_some_and(|protocol| protocol == FORWARD_PROTOCOL);
    if request.method != Method::GET || request.version != Version::HTTP_11 || !upgrades {
        return Some(Err(Failure::new(400, format!("this route needs HTTP/1.1, GET and Upgrade: {FORWARD_PROTOCOL}"))));
    }
    let id = id.parse().map_err(|error| Failure::new(404, format!("there is no such sandbox: {error}")));
    Some(id.and_then(|id| Ok(Target::Forward(id, parse_port(port)?))))
}

/// Any page can make a frame whose origin is `null`.
fn may_be_a_guest(origin: &str) -> bool {
    let host = origin.split_once("://").map_or("", |(_, host)| host);
    origin == "null"
        || function_label(host).is_some()
        || split_host(host).is_some_and(|(_, id)| id.as_str().len() == ID_LEN)
}

pub(crate) fn is_preflight(request: &RequestHeader) -> bool {
    request.method == Method::OPTIONS && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// The sandbox and the port that a host names, if it is a good name of that form.
pub(crate) fn by_host(host: &str) -> Option<(SandboxId, u16)> {
    split_host(host).and_then(|(port, id)| Some((id, parse_port(port).ok()?)))
}

/// The same for the values of E2B's routing headers, unless the host decides.
pub(crate) fn by_headers(host: &str, id: &str, port: &str) -> Option<(SandboxId, u16)> {
    let is_plain = split_host(host).is_none() && function_label(host).is_none();
    is_plain.then_some((id.parse().ok()?, parse_port(port).ok()?))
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

    const SANDBOX: &str = SANDBOX_HEADERS[0];
    const PORT: &str = PORT_HEADERS[0];

    fn of(path: &str, headers: &[(&'static str, &str)]) -> Result<Target, u16> {
        let mut request = RequestHeader::build("GET", path.as_bytes(), None).unwrap();
        for &(name, value) in headers {
            request.insert_header(name, value).unwrap();
        }
        target(&mut request).map_err(|failure| failure.status)
    }

    fn guest(id: &str, port: u16, address: Address) -> Result<Target, u16> {
        Ok(Target::Guest(id.parse().unwrap(), port, address))
    }

    #[test]
    fn a_port_and_id_host_names_a_guest_whatever_the_headers_say() {
        for host in ["3000-abc.example.test", "3000-ABC.localhost:8080", "3000-abc:8080", "3000-abc"] {
            assert_eq!(of("/", &[("host", host), (SANDBOX, "other"), (PORT, "1")]), guest("abc", 3000, Address::Host));
        }
    }

    #[test]
    fn other_hosts_are_the_api_unless_the_headers_name_a_guest() {
        for host in
            ["localhost:8080", "127.0.0.1", "[::1]:80", "my-node.test", "10-0-0-1.test", "-abc", "80-", "a.80-b"]
        {
            assert_eq!(of("/health", &[("host", host)]), Ok(Target::Api), "{host}");
            assert_eq!(of("/", &[("host", host), (SANDBOX, "abc"), (PORT, "80")]), guest("abc", 80, Address::Headers));
        }
    }

    #[test]
    fn half_an_address_or_a_bad_port_is_refused() {
        assert_eq!(of("/", &[(SANDBOX, "abc")]), Err(400));
        assert_eq!(of("/", &[(PORT, "80")]), Err(400));
        for port in ["0", "65536"] {
            assert_eq!(of("/", &[(SANDBOX, "abc"), (PORT, port)]), Err(400));
            assert_eq!(of("/", &[("host", &format!("{port}-abc.test"))]), Err(400));
        }
        assert_eq!(of("/", &[(SANDBOX, "no/id"), (PORT, "80")]), Err(502));
    }

    #[test]
    fn only_agentenvs_way_of_naming_a_port_loses_the_proxy_prefix() {
        let path_for = |path: &str, headers: [(&'static str, &str); 2]| {
            let mut request = RequestHeader::build("GET", path.as_bytes(), None).unwrap();
            headers.into_iter().for_each(|(name, value)| request.insert_header(name, value).unwrap());
            target(&mut request).unwrap();
            request.uri.to_string()
        };
        let agentenv = [(SANDBOX_HEADERS[1], "abc"), (PORT_HEADERS[1], "80")];
        for (sent, arrives) in [
            ("/proxy", "/"),
            ("/proxy?a=%7e", "/?a=%7e"),
            ("/proxy//a%2Fb/../proxy?", "//a%2Fb/../proxy?"),
            ("/proxying", "/proxying"),
            ("/other", "/other"),
        ] {
            assert_eq!(path_for(sent, agentenv), arrives);
            assert_eq!(path_for(sent, [(SANDBOX, "abc"), (PORT, "80")]), sent);
            assert_eq!(path_for(sent, [(SANDBOX, "abc"), (PORT, "49983")]), arrives);
        }
        assert_eq!(of("/proxy/a", &[]), Err(400));
        assert_eq!(of("/", &[agentenv[0], agentenv[1], (SANDBOX, "other")]), Err(400));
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
        assert_eq!(of("/internal/x", &[("host", "80-abc.test")]), guest("abc", 80, Address::Host));
    }

    #[test]
    fn fuzzed_host_names_and_paths_never_lead_to_an_internal_route_or_out_of_an_id() {
        let seeds = ["80-abc.test:1 /a", "FN-a-b.test /", "api /fn/a.b/c?d", "api /a/%2e./b", "[::1]:80 /files?a"];
        hotbed_fuzz::fuzz(&seeds, |text| {
            let text = String::from_utf8_lossy(text);
            let Some((name, path)) = text.split_once(' ') else { return false };
            let Ok(mut request) = RequestHeader::build("GET", path.as_bytes(), None) else { return false };
            let found = request.insert_header(HOST, name).ok().and_then(|()| target(&mut request).ok());
            match &found {
                Some(Target::Api) => assert!(!request.uri.path().starts_with(INTERNAL_PREFIX)),
                Some(Target::Guest(id, port, _)) => {
                    assert!(*port != 0 && id.as_str().bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'));
                }
                _ => {}
            }
            found.is_some()
        });
    }
}
