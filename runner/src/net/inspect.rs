//! Finds the names that a guest asks a server for: the SNI of TLS, and the `Host` of each HTTP/1 request.
//!
//! One address can serve many sites, so being that of an allowed name is not enough.

use std::ops::RangeInclusive;

use hotbed_protocol::network::Destination;
use rustls::server::Acceptor;

use super::policy::{HTTP_PORT, HTTPS_PORT};

const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
/// The first two bytes of a TLS record. A server may skip other records before the hello, so all kinds count.
const TLS_KINDS: RangeInclusive<u8> = 0x14..=0x18;
const TLS_VERSION: u8 = 3;
const H2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";

/// What to do with the bytes that were just read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    /// They ask for no other name. An HTTP server acts on no head before its end, so the start of one is clear too.
    Clear,
    /// They are part of a TLS hello, and have to wait for the rest.
    Undecided,
    Forbidden,
}

/// Reads what a guest sends on one connection.
pub(super) struct Inspector {
    port: u16,
    state: State,
    /// The head or the line so far.
    text: Vec<u8>,
    /// The last name that was asked for.
    name: Option<String>,
    /// Whether something other than HTTP may come next.
    takes_other: bool,
}

enum State {
    Start,
    /// After a first byte that may be that of TLS.
    Record(u8),
    Hello(Box<Acceptor>, usize),
    Method,
    RequestLine,
    Headers,
    /// This many bytes are left of a body, or of a chunk of one.
    Body(u64),
    Chunk(u64),
    ChunkSize,
    ChunkEnd,
    Trailers,
    /// There is no more to see.
    Opaque,
    /// It cannot be told which name is asked for, or that one is forbidden.
    Lost,
}

impl Inspector {
    pub(super) fn new(port: u16) -> Self {
        Self { port, state: State::Start, text: Vec::new(), name: None, takes_other: !is_web(port) }
    }

    /// Whether the connection so far keeps to the names that `allows` accepts.
    pub(super) fn is_within(&self, allows: impl Fn(&str) -> bool) -> bool {
        !matches!(self.state, State::Lost) && self.name.as_deref().is_none_or(allows)
    }

    pub(super) fn read(&mut self, mut bytes: &[u8], allows: impl Fn(&str) -> bool) -> Finding {
        while !bytes.is_empty() {
            let state = std::mem::replace(&mut self.state, State::Lost);
            let Some(next) = self.step(state, &mut bytes, &allows) else {
                self.text = Vec::new();
                break;
            };
            self.state = next;
        }
        match self.state {
            State::Lost => Finding::Forbidden,
            State::Record(_) | State::Hello(..) => Finding::Undecided,
            _ => Finding::Clear,
        }
    }

    /// Takes some of `bytes`, which is not empty.
    fn step(&mut self, state: State, bytes: &mut &[u8], allows: &dyn Fn(&str) -> bool) -> Option<State> {
        let mut skip =
            |left: u64| left - bytes.split_off(..left.min(bytes.len() as u64) as usize).map_or(0, <[u8]>::len) as u64;
        Some(match state {
            State::Lost => return None,
            State::Opaque => {
                skip(u64::MAX);
                State::Opaque
            }
            State::Body(0) => State::Method,
            State::Body(left) => State::Body(skip(left)),
            State::Chunk(0) => State::ChunkEnd,
            State::Chunk(left) => State::Chunk(skip(left)),
            State::Start if TLS_KINDS.contains(&bytes[0]) => State::Record(*bytes.split_off_first()?),
            State::Start => State::Method,
            State::Record(kind) if bytes[0] == TLS_VERSION => {
                let mut acceptor = Box::<Acceptor>::default();
                let seen = acceptor.read_tls(&mut &[kind][..]).ok()?;
                State::Hello(acceptor, seen)
            }
            State::Record(_) => self.other()?,
            State::Hello(mut acceptor, before) => {
                let seen = before + acceptor.read_tls(bytes).ok().filter(|&read| read > 0)?;
                match acceptor.accept() {
                    Ok(Some(hello)) => {
                        self.ask_for(hello.client_hello().server_name()?, allows).map(|()| State::Opaque)?
                    }
                    Ok(None) if seen <= MAX_HEAD => State::Hello(acceptor, seen),
                    _ => return None,
                }
            }
            State::Method => {
                let byte = *bytes.split_off_first()?;
                match (byte, self.text.is_empty()) {
                    // Servers skip blank lines before a request.
                    (b'\r' | b'\n' | b' ' | b'\t', true) => State::Method,
                    (b' ' | b'\t', false) => self.keep(&[byte]).map(|()| State::RequestLine)?,
                    _ if byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte) => {
                        self.keep(&[byte]).map(|()| State::Method).or_else(|| self.other())?
                    }
                    _ => self.other()?,
                }
            }
            state => {
                let end = bytes.iter().position(|&byte| byte == b'\n');
                self.keep(bytes.split_off(..end.map_or(bytes.len(), |end| end + 1))?)?;
                if end.is_some() { self.end_line(state, allows)? } else { state }
            }
        })
    }

    fn keep(&mut self, bytes: &[u8]) -> Option<()> {
        (self.text.len() + bytes.len() <= MAX_HEAD).then(|| self.text.extend(bytes))
    }

    fn end_line(&mut self, state: State, allows: &dyn Fn(&str) -> bool) -> Option<State> {
        match state {
            State::RequestLine => {
                let is_http = self.text.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/"));
                if is_http && self.text != H2_PREFACE { Some(State::Headers) } else { self.other() }
            }
            State::Headers if self.text.ends_with(b"\n\r\n") || self.text.ends_with(b"\n\n") => self.end_head(allows),
            State::Headers => Some(State::Headers),
            _ => match (state, &std::mem::take(&mut self.text)[..]) {
                (State::ChunkSize, line) => match httparse::parse_chunk_size(line).ok()? {
                    httparse::Status::Complete((_, 0)) => Some(State::Trailers),
                    httparse::Status::Complete((_, size)) => Some(State::Chunk(size)),
                    httparse::Status::Partial => None,
                },
                (State::ChunkEnd, b"\r\n") => Some(State::ChunkSize),
                (State::Trailers, b"\r\n") => Some(State::Method),
                (State::Trailers, [.., b'\r', b'\n']) => Some(State::Trailers),
                _ => None,
            },
        }
    }

    /// A head that two servers could read differently is refused.
    fn end_head(&mut self, allows: &dyn Fn(&str) -> bool) -> Option<State> {
        let (head, mut headers) = (std::mem::take(&mut self.text), [httparse::EMPTY_HEADER; MAX_HEADERS]);
        let mut request = httparse::Request::new(&mut headers);
        request.parse(&head).ok().filter(httparse::Status::is_complete)?;
        let values = |name: &str| -> Vec<_> {
            let named = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            named.map(|header| String::from_utf8_lossy(header.value).to_ascii_lowercase()).collect()
        };

        let [host] = &values("host")[..] else { return None };
        let target = request.path?;
        if !target.starts_with('/') && target != "*" {
            self.ask_for(target.parse::<http::Uri>().ok()?.host()?, allows)?;
        }
        let without_port = host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|c| c.is_ascii_digit()));
        self.ask_for(without_port.map_or(host, |(name, _)| name), allows)?;
        self.takes_other = values("upgrade").iter().any(|protocol| protocol == "websocket" || !is_web(self.port));
        match (&values("transfer-encoding")[..], &values("content-length")[..]) {
            ([], []) => Some(State::Method),
            ([], [len]) if !len.starts_with('+') => len.parse().ok().map(State::Body),
            ([coding], []) if coding == "chunked" => Some(State::ChunkSize),
            _ => None,
        }
    }

    fn ask_for(&mut self, name: &str, allows: &dyn Fn(&str) -> bool) -> Option<()> {
        let Ok(Destination::Name(name)) = name.parse() else { return None };
        allows(self.name.insert(name)).then_some(())
    }

    /// It is neither TLS nor HTTP/1. A TLS server makes nothing of SSH, which some hosts offer on its port.
    fn other(&mut self) -> Option<State> {
        let is_ssh = self.port == HTTPS_PORT && self.name.is_none() && self.text.starts_with(b"SSH-");
        self.text = Vec::new();
        (self.takes_other || is_ssh).then_some(State::Opaque)
    }
}

fn is_web(port: u16) -> bool {
    matches!(port, HTTP_PORT | HTTPS_PORT)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    const GOOD: &str = "GET / HTTP/1.1\r\nHost: good.test\r\n\r\n";
    const EVIL: &str = "GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n";

    /// Whether all of `bytes` is let through, which must not depend on how it is cut into pieces.
    fn passes(port: u16, bytes: impl AsRef<[u8]>) -> bool {
        let outcomes = [1, 2, 7, usize::MAX].map(|size| {
            let mut inspector = Inspector::new(port);
            let findings = bytes.as_ref().chunks(size).map(|piece| inspector.read(piece, |name| name == "good.test"));
            findings.last() == Some(Finding::Clear)
        });
        assert_eq!(outcomes, [outcomes[0]; 4]);
        outcomes[0]
    }

    fn hello(name: &str) -> Vec<u8> {
        #[allow(deprecated, reason = "it is the one provider that is built")]
        let config = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        let mut client = rustls::ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn tls_passes_on_any_port_only_with_an_allowed_name_and_only_once_that_is_known() {
        for port in [443, 8443] {
            assert!(passes(port, [hello("good.test"), EVIL.into()].concat()));
            assert!(!passes(port, hello("evil.test")) && !passes(port, hello("203.0.113.1")));
            assert!(!passes(port, [b"\x15\x03\x01\0\x02\x01\x5a".to_vec(), hello("evil.test")].concat()));
        }
        let bytes = hello("good.test");
        assert_eq!(Inspector::new(443).read(&bytes[..bytes.len() - 1], |_| true), Finding::Undecided);
    }

    #[test]
    fn every_request_of_a_connection_is_checked_and_no_body_is() {
        let post = "POST / HTTP/1.1\r\nHOST: Good.Test.:8080\r\n";
        let sized = format!("{post}Content-Length: {}\r\n\r\n{EVIL}", EVIL.len());
        let chunked =
            format!("{post}Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{EVIL}\r\n0\r\nA: b\r\n\r\n", EVIL.len());
        let upgrade = "GET / HTTP/1.1\r\nHost: good.test\r\nUpgrade: websocket\r\n\r\n";
        for port in [80, 8080] {
            for before in ["", "\r\n", GOOD, &sized, &chunked, upgrade] {
                assert!(passes(port, format!("{before}{GOOD}")), "{before}");
                assert!(!passes(port, format!("{before}{EVIL}")), "{before}");
            }
            assert!(passes(port, [upgrade.as_bytes(), b"\x81\x80"].concat()));
            assert!(!passes(port, [GOOD.as_bytes(), b"\x81\x80"].concat()));
        }
    }

    #[test]
    fn a_request_that_could_be_read_in_two_ways_is_refused() {
        assert!(passes(8080, "GET http://good.test/ HTTP/1.1\nHost: good.test\n\n"));
        for head in [
            "GET / HTTP/1.0",
            "GET / HTTP/1.1\r\nHost: good.test\r\nHost: evil.test",
            "GET / HTTP/1.1\r\nHost: good.test\r\n evil.test",
            "GET / HTTP/1.1\r\nHost: good.test:1@evil.test",
            "GET http://evil.test/ HTTP/1.1\r\nHost: good.test",
            "CONNECT evil.test:443 HTTP/1.1\r\nHost: good.test",
            "GET\t/\x01 http/1.1\r\nHost: evil.test",
            "POST / HTTP/1.1\r\nHost: good.test\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
            "POST / HTTP/1.1\r\nHost: good.test\r\nContent-Length: 1\r\nContent-Length: 2",
            &format!("GET /{} HTTP/1.1\r\nHost: good.test", "a".repeat(MAX_HEAD)),
        ] {
            assert!(!passes(8080, format!("{head}\r\n\r\n")), "{head:.80}");
        }
    }

    #[test]
    fn other_protocols_pass_at_once_except_on_the_webs_ports() {
        for greeting in [&b"SSH-2.0-OpenSSH_10.0 Debian\r\n"[..], b"\x16\0\0\0", b"EHLO a.test\r\n", H2_PREFACE] {
            assert!(passes(2222, greeting) && !passes(80, greeting));
            assert_eq!(passes(443, greeting), greeting.starts_with(b"SSH"));
        }
        assert!(passes(2222, "ping"));
    }

    #[test]
    fn fuzzed_connections_of_a_guest_get_one_verdict_however_they_are_cut() {
        let post = "POST http://good.test/ HTTP/1.1\r\nHost: good.test:80\r\n";
        let sized = format!("{post}Content-Length: 2\r\n\r\nab{GOOD}");
        let chunked = format!("{post}Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nA: b\r\n\r\n{GOOD}");
        hotbed_fuzz::fuzz(&[sized.into_bytes(), chunked.into_bytes(), hello("good.test")], |bytes| passes(443, bytes));
    }
}
