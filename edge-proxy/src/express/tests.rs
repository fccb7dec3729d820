//! Whatever the short cut takes, it must pass on as the usual way would.

use std::{io::Cursor, sync::Arc};

use http::HeaderValue;
use pingora_core::protocols::http::v1;

use super::*;
use crate::{
    access,
    client::Client,
    headers::{self, Way},
    target::{Address, Target},
};

const GET: &str = "GET / HTTP/1.1\r\nHost: 80-abc.test\r\n\r\n";
const ROUTED: &str = "GET /proxy/a HTTP/1.1\r\nE2b-Sandbox-Id: abc\r\ne2b-sandbox-port: 80\r\n";
const FIELDS: [&str; 27] = [
    "Origin: null",
    "E2b-Sandbox-Port: 81",
    "Vary: cookie",
    "Accept: */*",
    "cookie:a=1",
    "Cookie: b=2 ",
    "Empty:",
    "Host: 81-other.test",
    "Connection: close",
    "Connection: Keep-Alive",
    "Connection: cookie",
    "Keep-Alive: timeout=5",
    "Content-Length: 0",
    "Content-Length: 2",
    "Content-Length: +2",
    "Transfer-Encoding: chunked",
    "Upgrade: websocket",
    "Proxy-Authorization: a",
    "Expect: 100-continue",
    "X-API-KEY: a",
    "E2b-Traffic-Access-Token: a",
    "x-agentenv-sandbox-id: a",
    "X-Forwarded-For: 192.0.2.1",
    "X-Forwarded-Proto: https",
    "Alt-Svc: h3=\":1\"",
    "Date: yesterday",
    "Folded: a\r\n b",
];

/// Each of `starts` with each pair of [`FIELDS`].
fn heads(starts: &[&str]) -> Vec<String> {
    let pairs = FIELDS.iter().flat_map(|first| FIELDS.map(|second| format!("{first}\r\n{second}")));
    pairs.flat_map(|pair| starts.iter().map(move |start| format!("{start}\r\n{pair}\r\n\r\n"))).collect()
}

/// Without their order, and without the date, which may tick between the two ways.
fn lines(head: &[u8]) -> Vec<String> {
    let lines = String::from_utf8_lossy(head).into_owned();
    let mut lines: Vec<_> = lines.lines().filter(|it| !it.ends_with(" GMT")).map(str::to_ascii_lowercase).collect();
    lines.sort();
    lines
}

fn peer() -> Peer {
    Peer { address: HeaderValue::from_static("192.0.2.7"), tls: false }
}

fn reading(text: &[u8]) -> Box<Wire> {
    Box::new(Wire::new(Box::new(Cursor::new(text.to_vec()))))
}

/// Whether the short cut takes a request.
async fn is_taken(text: &[u8]) -> bool {
    let (mut output, shown) = (Vec::new(), text.escape_ascii());
    let Some(request) = rewrite_request(text, &peer(), &mut output) else { return false };
    let mut session = v1::server::HttpSession::new(reading(text));
    assert_eq!(session.read_request().await.unwrap(), Some(request.len), "{shown}");
    assert!(session.is_body_empty() && session.will_keepalive() == request.keeps_alive, "{shown}");
    // Requests to envd never find an idle connection of the short cut's.
    if request.port != hotbed_protocol::guest::ENVD_PORT {
        assert!(!console::is_asked(session.req_header()), "{shown}");
        let target = target::target(session.req_header_mut()).unwrap();
        assert_eq!(target, Target::Guest(request.sandbox, request.port, request.address));
        let mut head = headers::for_upstream(session.req_header(), false, false).unwrap();
        access::strip(&mut head, None).unwrap();
        headers::introduce(&mut head, &peer(), None, request.port).unwrap();
        assert_eq!(lines(&output), lines(&v1::client::http_req_header_to_wire(&head).unwrap()), "{shown}");
    }
    true
}

#[tokio::test]
async fn a_request_is_declined_or_rewritten_as_the_usual_way_would() {
    let paths = ["/a%2f/../b?{c}", "/é", "/a#b", "/?\"", "http://80-abc.test/"];
    let named = paths.map(|path| format!("GET {path} HTTP/1.1\r\nHost: 80-ABC.test:1"));
    let routed = ["api", "81-other.test", "fn-a-b.test", "console.test"].map(|host| format!("{ROUTED}Host: {host}"));
    let others =
        ["GET / HTTP/1.0\r\nHost: 80-abc", "GET / HTTP/1.1\r\nHost: 80-abc.a@b", "GET / HTTP/1.1\r\nHost: api"];
    for (starts, least) in [(&named[..], 50), (&routed, 50), (&others.map(String::from), 0)] {
        let mut taken = 0;
        for text in heads(&Vec::from_iter(starts.iter().map(String::as_str))) {
            taken += usize::from(is_taken(text.as_bytes()).await);
        }
        assert!(taken >= least, "{taken}");
    }
}

#[test]
fn fuzzed_requests_are_declined_or_rewritten_as_the_usual_way_would() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let routed = format!("{ROUTED}Host: api:1\r\nConnection: close\r\nAccept: a\r\n\r\n");
    hotbed_fuzz::fuzz(&[GET, &routed], |text| runtime.block_on(is_taken(text)));
}

#[tokio::test]
async fn a_reply_is_declined_or_rewritten_as_the_usual_way_would() {
    let mut taken = 0;
    let texts = heads(&["HTTP/1.1 200 Fine", "HTTP/1.1 304 Same", "HTTP/1.1 103 Hints", "HTTP/1.0 200 OK"]);
    for (text, address) in texts.iter().flat_map(|text| [(text, Address::Host), (text, Address::Headers)]) {
        let (mut output, whole) = (Vec::new(), format!("{text}ab"));
        let Some(reply) = rewrite_reply(whole.as_bytes(), true, address, &mut output) else { continue };
        taken += 1;
        let mut guest = v1::client::HttpSession::new(reading(whole.as_bytes()));
        assert_eq!(guest.read_response().await.unwrap(), reply.len, "{text}");
        let mut head = Box::new(guest.resp_header().unwrap().clone());
        assert_eq!(guest.read_body_ref().await.unwrap().unwrap_or_default().len(), reply.body_len, "{text}");
        headers::for_client(&mut head, &Way { address: Some(address), ..Way::default() }).unwrap();

        let (near, mut far) = tokio::io::duplex(4096);
        far.write_all(GET.as_bytes()).await.unwrap();
        let (wire, mut sent) = (Wire::new(Box::new(near)), Vec::with_capacity(4096));
        let mut session = Box::new(v1::server::HttpSession::new(Box::new(wire.clone())));
        session.read_request().await.unwrap();
        Client::h1(session, wire.clone(), Arc::new(peer())).reply(head, reply.body_len > 0).await.unwrap();
        wire.send().await.unwrap();
        far.read_buf(&mut sent).await.unwrap();
        assert_eq!(lines(&output), lines(&sent), "{text}");
    }
    assert!(taken >= 100, "{taken}");
}
