//! A guest's resolver. It passes on the question alone, and notes the addresses that come back.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{DNSClass, Name, RData, RecordType},
};
use hotbed_protocol::{
    network::{Destination, Egress},
    random_bytes,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{
    datagram::Peer,
    exit::Exit,
    packet::{Head, Unreachable},
    policy::{DNS_PORT, Resolver},
};

const HOST_RESOLVERS: &str = "/etc/resolv.conf";
const MAX_QUERY: usize = 1024;
const MAX_ANSWER: usize = 16 << 10;
/// The largest datagram that is asked for or sent. It needs no fragments on any usual path.
const MAX_DATAGRAM: u16 = 1232;
const MAX_ADDRESSES: usize = 32;
/// Two attempts fit in the 5 s after which a guest gives up.
const ATTEMPT: Duration = Duration::from_secs(2);
const MAX_ATTEMPTS: usize = 3;
const TCP_IDLE: Duration = Duration::from_secs(10);
const LOOKUPS_AT_ONCE: usize = 8;

pub(super) async fn serve_datagram(
    exit: Arc<Exit>,
    resolver: Resolver,
    head: Head,
    query: Vec<u8>,
) -> Result<(), Unreachable> {
    if let Some(answer) = answer(&exit, resolver, &query, |query| query.max_payload().min(MAX_DATAGRAM)).await {
        exit.link.send(&head.answer(&answer));
    }
    Ok(())
}

pub(super) async fn serve_stream(exit: &Exit, resolver: Resolver, guest: &mut TcpStream) -> io::Result<()> {
    while let Ok(query) = timeout(TCP_IDLE, read_frame(guest, MAX_QUERY)).await? {
        exit.queries.take(1).await;
        let answer = answer(exit, resolver, &query, |_| u16::MAX).await.ok_or(io::ErrorKind::InvalidData)?;
        exit.pay(&exit.download, answer.len()).await;
        write_frame(guest, &answer).await?;
    }
    guest.shutdown().await
}

/// Looks up the names that the rules spell out, as far as time and the guest's rate of queries allow.
pub(super) async fn look_up_allowed(exit: &Exit, egress: &Egress) {
    let lookups = stream::iter(&egress.allow).for_each_concurrent(LOOKUPS_AT_ONCE, |entry| async move {
        if let Destination::Name(name) = entry
            && let Ok(name) = Name::from_ascii(format!("{name}."))
            && exit.queries.try_take(Instant::now())
        {
            let _ = resolve(exit, egress, Resolver::Node, &Query::query(name, RecordType::A)).await;
        }
    });
    let _ = timeout(ATTEMPT, lookups).await;
}

/// None if `query` is none. `room` tells how long an answer it can take.
async fn answer(exit: &Exit, resolver: Resolver, query: &[u8], room: fn(&Message) -> u16) -> Option<Vec<u8>> {
    let query = Message::from_vec(query.get(..MAX_QUERY).unwrap_or(query)).ok()?;
    if query.metadata.message_type != MessageType::Query {
        return None;
    }
    let found = match &query.queries[..] {
        [question] if query.metadata.op_code == OpCode::Query => {
            resolve(exit, &exit.rules().egress, resolver, question).await
        }
        _ => Err(ResponseCode::NotImp),
    };
    let mut answer = Message::response(query.metadata.id, query.metadata.op_code);
    answer.metadata.recursion_desired = query.metadata.recursion_desired;
    answer.metadata.recursion_available = true;
    answer.queries.extend(query.queries.first().cloned());
    answer.edns = query.edns.is_some().then(edns);
    match found {
        Ok(found) => {
            answer.metadata.response_code = found.metadata.response_code;
            (answer.answers, answer.authorities) = (found.answers, found.authorities);
        }
        Err(code) => answer.metadata.response_code = code,
    }
    let whole = answer.to_vec().ok().filter(|whole| whole.len() <= room(&query).into());
    whole.or_else(|| answer.truncate().to_vec().ok())
}

/// The resolver's response, or the code to answer with instead of one.
async fn resolve(exit: &Exit, egress: &Egress, resolver: Resolver, question: &Query) -> Result<Message, ResponseCode> {
    let name = plain_name(&question.name);
    let is_transfer = matches!(question.query_type, RecordType::AXFR | RecordType::IXFR);
    let is_denied = resolver == Resolver::Node && !exit.uplink.policy.resolves(egress, &name);
    if is_denied || is_transfer || question.query_class != DNSClass::IN {
        return Err(ResponseCode::Refused);
    }
    if question.query_type == RecordType::AAAA {
        // Guests have no IPv6, and some programs would try those addresses alone.
        return Err(ResponseCode::NoError);
    }
    let servers = match resolver {
        Resolver::Own(address) => vec![(address, DNS_PORT).into()],
        Resolver::Node if exit.uplink.settings.dns_servers.is_empty() => host_resolvers(),
        Resolver::Node => exit.uplink.settings.dns_servers.iter().map(|server| server.0).collect(),
    };
    // Even the case of its letters could carry something out.
    let mut response = ask(&servers, Query::query(question.name.to_lowercase(), question.query_type)).await?;
    if question.query_type == RecordType::A {
        let mut addresses = Vec::new();
        response.answers.retain(|record| match record.data {
            RData::A(address) => (addresses.len() < MAX_ADDRESSES).then(|| addresses.push(address.0)).is_some(),
            _ => true,
        });
        exit.names.learn(&name, &addresses, &egress.allow, Instant::now());
        // What a sandbox's own resolver says must admit nothing for another.
        if resolver == Resolver::Node {
            exit.uplink.names.learn(&name, &addresses, &egress.allow, Instant::now());
        }
    }
    Ok(response)
}

/// A name as rules spell it. One that they cannot, such as with a dot inside a label, is empty, which only `*` covers.
fn plain_name(name: &Name) -> String {
    let is_plain = |label: &[u8]| label.iter().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(c));
    let labels = name.iter().map(|label| is_plain(label).then(|| String::from_utf8_lossy(label)));
    labels.collect::<Option<Vec<_>>>().unwrap_or_default().join(".").to_ascii_lowercase()
}

/// They are read each time, since they change with the host's network.
fn host_resolvers() -> Vec<SocketAddr> {
    let (config, _) = resolv_conf::Config::parse_with_errors(&std::fs::read(HOST_RESOLVERS).unwrap_or_default());
    let listed = config.nameservers.iter().map(IpAddr::from);
    let addresses = listed.chain(config.nameservers.is_empty().then_some(Ipv4Addr::LOCALHOST.into()));
    addresses.map(|address| (address, DNS_PORT).into()).collect()
}

async fn ask(servers: &[SocketAddr], question: Query) -> Result<Message, ResponseCode> {
    let mut query = Message::new(u16::from_ne_bytes(random_bytes()), MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    query.add_query(question).set_edns(edns());
    for &server in servers.iter().cycle().take(servers.len().clamp(2, MAX_ATTEMPTS)) {
        match timeout(ATTEMPT, exchange(server, &query)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(response) => match response.metadata.response_code {
                ResponseCode::NoError | ResponseCode::NXDomain => return Ok(response),
                // It may be too old for EDNS.
                ResponseCode::FormErr => query.edns = None,
                code => tracing::debug!(%server, "a resolver answered {code}"),
            },
            Err(error) => tracing::debug!(%server, "a resolver did not answer: {error}"),
        }
    }
    Err(ResponseCode::ServFail)
}

async fn exchange(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let read = |bytes: Vec<u8>| {
        let answers = |it: &Message| {
            let is_about_it = it.queries == query.queries || it.metadata.response_code == ResponseCode::FormErr;
            (it.metadata.id, it.metadata.message_type) == (query.metadata.id, MessageType::Response) && is_about_it
        };
        Message::from_vec(bytes.get(..MAX_ANSWER).unwrap_or(&bytes))
            .ok()
            .filter(answers)
            .ok_or(io::Error::other("it sent something else"))
    };
    let (peer, bytes) = (Peer::udp(server)?, query.to_vec().map_err(io::Error::other)?);
    peer.send(&bytes).await?;
    let datagram = peer.receive().await?;
    // A truncated message may end in the middle of a record, so the flag is read without it.
    if datagram.get(2).is_none_or(|flags| flags & 0x02 == 0) {
        return read(datagram);
    }
    drop(peer);
    let mut stream = TcpStream::connect(server).await?;
    write_frame(&mut stream, &bytes).await?;
    read(read_frame(&mut stream, MAX_ANSWER).await?)
}

fn edns() -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_DATAGRAM);
    edns
}

async fn read_frame(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let len = Some(stream.read_u16().await?.into()).filter(|&len| len <= limit).ok_or(io::ErrorKind::InvalidData)?;
    let mut message = vec![0; len];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_frame(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dot_inside_a_label_does_not_make_a_name_look_allowed() {
        let name = |labels: &[&[u8]]| plain_name(&Name::from_labels(labels.iter().copied()).unwrap());
        assert_eq!(name(&[b"X", b"Allowed", b"test"]), "x.allowed.test");
        assert_eq!(name(&[b"x.allowed", b"test"]), "");
    }
}
