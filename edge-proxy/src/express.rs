//! A short cut for the commonest HTTP/1.1 exchange: a request with no body to a public port, by its host name or by
//! E2B's headers, and a reply of known length. It copies heads from buffer to buffer, without building Pingora's sessions and header maps,
//! which take more time than the system calls do.
//!
//! It decides nothing. Whatever needs a check, a rewrite, a lookup or a new connection takes the usual way, and so does
//! a reply that turns out to be slow or unusual.

use std::{cell::RefCell, io, mem::MaybeUninit, pin::Pin, time::Duration};

use bytes::{Buf, BufMut, BytesMut};
use hotbed_protocol::SandboxId;
use httparse::{Header, Status};
use pingora_core::protocols::http::date::get_cached_date;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, Sleep},
};

use crate::{
    access::HOTBEDS_HEADERS,
    client::Peer,
    console,
    headers::{HOP_BY_HOP, ROUTING_HEADERS},
    measure::{self, Kind},
    proxy::{Edge, Sent},
    socket::Socket,
    target::{self, Address, PORT_HEADERS, SANDBOX_HEADERS},
    wire::{MAX_HEAD, Wire},
};

const MAX_FIELDS: usize = 64;
/// After this the usual way takes over, which also watches for the client to leave.
const PATIENCE: Duration = Duration::from_millis(500);
/// How many pairs of buffers each thread keeps.
const MAX_SPARE: usize = 64;
/// Besides those of one hop and Hotbed's own, the fields that call for the usual way.
const UNUSUAL_IN_REQUEST: [&str; 4] = ["content-length", "expect", "x-forwarded-for", "x-forwarded-proto"];

thread_local! {
    static SPARE: RefCell<Vec<[Vec<u8>; 2]>> = const { RefCell::new(Vec::new()) };
}

pub(crate) enum Outcome {
    /// Nothing was done.
    Declined,
    /// The request was sent at that time, and is still in the client's buffer. Its reply is still to be read.
    Sent(Box<Sent>, std::time::Instant),
    /// With whether the client's connection takes another request.
    Answered(bool),
}

struct Request {
    len: usize,
    sandbox: SandboxId,
    port: u16,
    address: Address,
    keeps_alive: bool,
}

struct Reply {
    status: u16,
    len: usize,
    body_len: usize,
    keeps_alive: bool,
}

/// Answers the request at the start of `pending`, if it is of the right kind. `timer` is for any use.
pub(crate) async fn answer(
    edge: &Edge,
    client: &mut Wire,
    peer: &Peer,
    pending: &mut BytesMut,
    is_last: bool,
    mut timer: Pin<&mut Sleep>,
) -> io::Result<Outcome> {
    let mut buffers = Buffers::take();
    let [input, output] = &mut buffers.0;
    let Some(request) = rewrite_request(pending, peer, output) else { return Ok(Outcome::Declined) };
    let Some(mut sent) = edge.idle_public_port(&request.sandbox, request.port, request.address) else {
        return Ok(Outcome::Declined);
    };
    let asked_at = Instant::now();
    timer.as_mut().reset(asked_at + PATIENCE);
    // A failure shows again when the usual way reads, and is explained there.
    if sent.socket.write_all(output).await.is_ok() && sent.socket.flush().await.is_ok() {
        tokio::select! {
            biased;
            _ = sent.socket.read_buf(input) => {}
            () = timer => {}
        }
    }
    let keeps_alive = request.keeps_alive && !is_last;
    let Some(reply) = rewrite_reply(input, keeps_alive, request.address, output) else {
        sent.socket.unread(input);
        return Ok(Outcome::Sent(Box::new(sent), asked_at.into_std()));
    };
    pending.advance(request.len);
    measure::replied(Kind::Port, reply.status, asked_at.into_std());

    let arrived = &input[reply.len..];
    let (is_exact, mut left) = (arrived.len() <= reply.body_len, reply.body_len.saturating_sub(arrived.len()));
    output.extend_from_slice(&arrived[..reply.body_len - left]);
    client.send_directly(output).await?;
    while left > 0 {
        input.clear();
        left -= read_body(&mut sent.socket, &mut input.limit(left), client, pending).await?;
        client.send_directly(input).await?;
    }
    if is_exact && reply.keeps_alive {
        edge.keep(sent);
    }
    Ok(Outcome::Answered(keeps_alive))
}

/// Reads some of a body that has not ended, unless the client leaves first.
async fn read_body(
    guest: &mut Socket,
    into: &mut impl BufMut,
    client: &mut Wire,
    pending: &mut BytesMut,
) -> io::Result<usize> {
    let read = loop {
        tokio::select! {
            biased;
            read = guest.read_buf(into) => break read?,
            read = client.read_buf(pending), if pending.is_empty() => if read? == 0 {
                break 0;
            },
        }
    };
    if read == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(read) }
}

fn rewrite_request(text: &[u8], peer: &Peer, output: &mut Vec<u8>) -> Option<Request> {
    let (mut fields, mut head) = ([const { MaybeUninit::uninit() }; MAX_FIELDS], httparse::Request::new(&mut []));
    let Ok(Status::Complete(len @ ..=MAX_HEAD)) = head.parse_with_uninit_headers(text, &mut fields) else {
        return None;
    };
    let (method, path) = (head.method?, head.path?);
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"#<>`".contains(&byte);
    if head.version != Some(1) || method != "GET" || !path.starts_with('/') || !path.bytes().all(is_plain) {
        return None;
    }
    put(output, &[b"GET ", path.as_bytes(), b" HTTP/1.1\r\n"]);
    let (mut host, mut connection, mut routing, mut has_origin) = (None, None, [None; 2], false);
    for field in &*head.headers {
        if is(field, &["connection"]) {
            set_once(&mut connection, keeps_alive(field)?)?;
            continue;
        } else if let Some(which) = [SANDBOX_HEADERS[0], PORT_HEADERS[0]].iter().position(|&name| is(field, &[name])) {
            set_once(&mut routing[which], str::from_utf8(field.value).ok()?)?;
            continue;
        } else if is(field, &["host"]) {
            set_once(&mut host, field.value)?;
        } else if is(field, &["origin"]) {
            has_origin = true;
        } else if is(field, &HOP_BY_HOP) || is(field, &HOTBEDS_HEADERS) || is(field, &UNUSUAL_IN_REQUEST) {
            return None;
        }
        put(output, &[field.name.as_bytes(), b": ", field.value, b"\r\n"]);
    }
    let host = host.filter(|host| host.iter().all(|&byte| byte.is_ascii_graphic() && byte != b'@'))?;
    let host = str::from_utf8(host).ok()?;
    let ((sandbox, port), address) = match routing {
        [None, None] => (target::by_host(host)?, Address::Host),
        [Some(id), Some(port)] if !has_origin && !console::is_host(host) => {
            (target::by_headers(host, id, port)?, Address::Headers)
        }
        _ => return None,
    };
    put(output, &[b"X-Forwarded-For: ", peer.address.as_bytes(), b"\r\n"]);
    put(output, &[b"X-Forwarded-Proto: ", peer.scheme().as_bytes(), b"\r\n\r\n"]);
    Some(Request { len, sandbox, port, address, keeps_alive: connection.unwrap_or(true) })
}

fn rewrite_reply(text: &[u8], keeps_client: bool, address: Address, output: &mut Vec<u8>) -> Option<Reply> {
    let (mut fields, mut head) = ([const { MaybeUninit::uninit() }; MAX_FIELDS], httparse::Response::new(&mut []));
    let parsed = httparse::ParserConfig::default().parse_response_with_uninit_headers(&mut head, text, &mut fields);
    let Ok(Status::Complete(len)) = parsed else { return None };
    let status = http::StatusCode::from_u16(head.code?).ok()?;
    if head.version != Some(1) || status.is_informational() {
        return None;
    }
    output.clear();
    put(output, &[b"HTTP/1.1 ", status.as_str().as_bytes(), b" ", head.reason?.as_bytes(), b"\r\n"]);
    let (mut body_len, mut connection) = (None, None);
    for field in &*head.headers {
        if is(field, &["connection"]) {
            set_once(&mut connection, keeps_alive(field)?)?;
            continue;
        } else if is(field, &["date", "keep-alive", "alt-svc"]) {
            continue;
        } else if is(field, &["content-length"]) {
            let digits = str::from_utf8(field.value).ok().filter(|digits| !digits.starts_with('+'))?;
            set_once(&mut body_len, digits.parse().ok()?)?;
        } else if is(field, &HOP_BY_HOP) {
            return None;
        }
        put(output, &[field.name.as_bytes(), b": ", field.value, b"\r\n"]);
    }
    if address == Address::Headers {
        put(output, &[b"Vary: ", ROUTING_HEADERS.as_bytes(), b"\r\n"]);
    }
    let ending: &[u8] = if keeps_client { b"keep-alive\r\n\r\n" } else { b"close\r\n\r\n" };
    put(output, &[b"Date: ", get_cached_date().as_bytes(), b"\r\nConnection: ", ending]);
    let body_len = if matches!(status.as_u16(), 204 | 304) { 0 } else { body_len? };
    Some(Reply { status: status.as_u16(), len, body_len, keeps_alive: connection.unwrap_or(true) })
}

fn is(field: &Header<'_>, names: &[&str]) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(field.name))
}

/// What a `Connection` field says, if it says no more than that.
fn keeps_alive(field: &Header<'_>) -> Option<bool> {
    let keeps = field.value.eq_ignore_ascii_case(b"keep-alive");
    (keeps || field.value.eq_ignore_ascii_case(b"close")).then_some(keeps)
}

fn set_once<T>(place: &mut Option<T>, value: T) -> Option<()> {
    place.replace(value).is_none().then_some(())
}

fn put(output: &mut Vec<u8>, parts: &[&[u8]]) {
    parts.iter().for_each(|part| output.extend_from_slice(part));
}

/// One to read into and one to write from. They return to the thread when dropped.
struct Buffers([Vec<u8>; 2]);

impl Buffers {
    fn take() -> Self {
        Self(SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| [Vec::with_capacity(MAX_HEAD), Vec::new()]))
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(Vec::clear);
        SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < MAX_SPARE).then(|| std::mem::take(&mut self.0))));
    }
}

#[cfg(test)]
mod tests;
