//! What changes in a head on its way through the edge. All else passes as it came.

use hotbed_protocol::envd::STREAM_CONTENT_TYPE;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version,
    header::{
        ALT_SVC, CONNECTION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, COOKIE, HOST, TRANSFER_ENCODING,
        UPGRADE, VARY, X_CONTENT_TYPE_OPTIONS,
    },
};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};

use crate::{client::Peer, target::Address};

/// The fields that are always for one connection.
pub(crate) const HOP_BY_HOP: [&str; 10] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
pub(crate) const ROUTING_HEADERS: &str =
    "e2b-sandbox-id, e2b-sandbox-port, x-agentenv-sandbox-id, x-agentenv-target-port";

/// How a request came, as far as its reply depends on it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Way {
    /// `None` for the API.
    pub(crate) address: Option<Address>,
    pub(crate) is_envd: bool,
    pub(crate) may_upgrade: bool,
}

/// Whether the request asks for an upgrade that a user's port may grant. With `h2c` the client would go on to send
/// requests that the edge cannot see, keys and all, so such a request is served as it is.
pub(crate) fn asks_upgrade(request: &RequestHeader) -> bool {
    let is_h2c = |protocol: &[u8]| protocol.eq_ignore_ascii_case(b"h2c");
    request.version == Version::HTTP_11
        && request.headers.contains_key(UPGRADE)
        && !tokens(&request.headers, UPGRADE).any(is_h2c)
}

/// Whether the body is in a transfer coding that would be lost when its chunks are read.
pub(crate) fn has_foreign_coding(headers: &HeaderMap) -> bool {
    tokens(headers, TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
}

/// The request in HTTP/1.1's form, without what concerns only the client's connection.
pub(crate) fn for_upstream(request: &RequestHeader, has_body: bool, may_upgrade: bool) -> Result<Box<RequestHeader>> {
    let mut head = Box::new(request.clone());
    for name in hop_by_hop(&request.headers).filter(|&name| !(may_upgrade && name == UPGRADE)) {
        head.remove_header(name);
    }
    if may_upgrade {
        head.insert_header(CONNECTION, "Upgrade")?;
    }
    if request.version == Version::HTTP_2 {
        if let Some(authority) = request.uri.authority() {
            head.insert_header(HOST, authority.as_str())?;
        }
        // HTTP/2 splits cookies, and many servers read only one field.
        if request.headers.get_all(COOKIE).iter().nth(1).is_some() {
            head.insert_header(COOKIE, join(request.headers.get_all(COOKIE), b"; "))?;
        }
        if !has_body && [Method::POST, Method::PUT, Method::PATCH].contains(&request.method) {
            head.insert_header(CONTENT_LENGTH, "0")?;
        }
    }
    if !head.headers.contains_key(HOST) {
        head.insert_header(HOST, "localhost")?;
    }
    if request.uri.authority().is_some() || !request.raw_path().starts_with(b"/") {
        head.set_uri(request.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from));
    }
    head.set_version(Version::HTTP_11);
    Ok(head)
}

/// Tells a user's server who asks, and gives it the host name that its sandbox was created with.
pub(crate) fn introduce(head: &mut RequestHeader, peer: &Peer, mask: Option<&str>, port: u16) -> Result<()> {
    if head.headers.contains_key(FORWARDED_FOR) {
        let chain = join(head.headers.get_all(FORWARDED_FOR).iter().chain([&peer.address]), b", ");
        head.insert_header("X-Forwarded-For", chain)?;
    } else {
        head.append_header("X-Forwarded-For", peer.address.clone())?;
    }
    tell_scheme(head, peer)?;
    if let Some((mask, host)) = mask.and_then(|mask| Some((mask, head.headers.get(HOST)?.clone()))) {
        head.insert_header("X-Forwarded-Host", host)?;
        head.insert_header(HOST, mask.replace("${PORT}", &port.to_string()))?;
    }
    Ok(())
}

/// Says by which scheme the client came, so that the server can make links that lead back.
pub(crate) fn tell_scheme(head: &mut RequestHeader, peer: &Peer) -> Result<()> {
    // Without TLS here, a balancer in front may have ended it.
    if peer.tls || !head.headers.contains_key(FORWARDED_PROTO) {
        head.insert_header("X-Forwarded-Proto", HeaderValue::from_static(peer.scheme()))?;
    }
    Ok(())
}

/// Puts the edge's trace in the place of the client's.
pub(crate) fn tell_trace(head: &mut RequestHeader) -> Result<()> {
    head.remove_header("traceparent");
    head.remove_header("tracestate");
    hotbed_observe::carried().iter().try_for_each(|(name, value)| head.insert_header(name, value))
}

/// Readies a reply for the client, or says why it cannot be passed on.
pub(crate) fn for_client(head: &mut ResponseHeader, way: &Way) -> Result<(), &'static str> {
    let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgrade && !way.may_upgrade {
        return Err("it switches protocols unasked");
    }
    if has_foreign_coding(&head.headers) {
        return Err("its transfer coding is not chunked");
    }
    // A guest's other addresses mean nothing beyond the edge.
    let dropped = hop_by_hop(&head.headers).chain(head.headers.keys().filter(|&name| name == ALT_SVC));
    for name in dropped.filter(|&name| !(is_upgrade && name == UPGRADE)).cloned().collect::<Vec<_>>() {
        head.remove_header(&name);
    }
    // A reply on the API's own host must not be cached as that host's, nor run as a page of it.
    let added: &[_] = match way.address {
        _ if is_upgrade => &[(CONNECTION, "Upgrade")],
        Some(Address::Headers) => &[(VARY, ROUTING_HEADERS)],
        Some(Address::Signature) => &[(CONTENT_SECURITY_POLICY, "sandbox"), (X_CONTENT_TYPE_OPTIONS, "nosniff")],
        Some(Address::Host) | None => &[],
    };
    for (name, value) in added {
        head.append_header(name, HeaderValue::from_static(value)).map_err(|_| "its head has too many fields")?;
    }
    Ok(())
}

pub(crate) fn is_connect_stream(head: &ResponseHeader) -> bool {
    head.status == StatusCode::OK
        && head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == STREAM_CONTENT_TYPE)
        && !head.headers.contains_key(CONTENT_LENGTH)
}

/// The fields that are for one connection: by the standard, or because `Connection` names them. It cannot name those
/// that frame or address a message.
fn hop_by_hop(headers: &HeaderMap) -> impl Iterator<Item = &HeaderName> {
    let names_any = headers.contains_key(CONNECTION);
    let is_named = move |name: &HeaderName| {
        names_any && tokens(headers, CONNECTION).any(|named| named.eq_ignore_ascii_case(name.as_ref()))
    };
    headers.keys().filter(move |&name| {
        HOP_BY_HOP.contains(&name.as_str()) || name != CONTENT_LENGTH && name != HOST && is_named(name)
    })
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

fn join<'a>(values: impl IntoIterator<Item = &'a HeaderValue>, separator: &[u8]) -> Vec<u8> {
    values.into_iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(fields: &[(&'static str, &str)]) -> RequestHeader {
        let mut request = RequestHeader::build("POST", b"/", None).unwrap();
        for &(name, value) in fields {
            request.append_header(name, value).unwrap();
        }
        request
    }

    #[test]
    fn connection_drops_the_fields_that_it_names_but_never_the_framing() {
        let fields = [("Host", "a"), ("Content-Length", "1"), ("Mine", "x"), ("Kept", "y"), ("Keep-Alive", "z")];
        let request = request(&[&fields[..], &[("Connection", "mine, Content-Length,host")]].concat());
        let head = for_upstream(&request, true, false).unwrap();
        let mut names: Vec<_> = head.headers.keys().map(HeaderName::as_str).collect();
        names.sort_unstable();
        assert_eq!(names, ["content-length", "host", "kept"]);
    }

    #[test]
    fn any_upgrade_but_one_to_h2c_is_passed_on() {
        for (protocol, passed) in [("websocket", true), ("SPDY/3.1", true), ("h2c", false), ("websocket, H2C", false)] {
            assert_eq!(asks_upgrade(&request(&[("Upgrade", protocol)])), passed, "{protocol}");
        }
    }
}
