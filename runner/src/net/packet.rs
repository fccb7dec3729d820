//! The few IPv4 packets that the runner reads and writes itself.

use std::net::Ipv4Addr;

use hotbed_protocol::guest::GUEST_ADDR;

use super::policy::{Protocol, Target};

pub(super) const ICMP: u8 = 1;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
pub(super) const ECHO_REPLY: u8 = 0;
pub(super) const ECHO_REQUEST: u8 = 8;
pub(super) const TCP_SYN: u8 = 0x02;
pub(super) const TCP_ACK: u8 = 0x10;
const TCP_RST: u8 = 0x04;
const UNREACHABLE: u8 = 3;
/// IPv4, with no options.
const PLAIN: u8 = 0x45;
const IP_HEADER: usize = 20;
/// The IP header and the 8 bytes after it, by which an ICMP error names a packet.
const QUOTE: usize = IP_HEADER + 8;
/// What fits in the link's MTU of 1500.
const FRAGMENT: usize = 1480;
const MORE_FRAGMENTS: u16 = 0x2000;

/// The codes of ICMP's "destination unreachable".
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Unreachable {
    Host = 1,
    Port = 3,
    Prohibited = 13,
}

/// What tells one flow of a guest from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FlowKey {
    /// The guest's port, or the id of its ping.
    pub(super) port: u16,
    pub(super) target: Target,
}

/// The start of a packet from the guest, which is all that it takes to answer it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Head {
    pub(super) key: FlowKey,
    quote: [u8; QUOTE],
}

/// A packet for the guest, without its IP header.
pub(super) struct Reply {
    from: Ipv4Addr,
    protocol: u8,
    body: Vec<u8>,
}

impl Head {
    /// Splits a packet into its head and what it carries: a datagram's data, or a ping's sequence number and data.
    pub(super) fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let quote: [u8; QUOTE] = *packet.first_chunk()?;
        let word = |at: usize| u16::from_be_bytes([quote[at], quote[at + 1]]);
        let address = |at: usize| Ipv4Addr::new(quote[at], quote[at + 1], quote[at + 2], quote[at + 3]);
        let is_whole = word(6) & 0x3fff == 0 && usize::from(word(2)) == packet.len();
        if quote[0] != PLAIN || !is_whole || address(12) != GUEST_ADDR {
            return None;
        }
        let (protocol, port, to_port, data) = match quote[9] {
            TCP => (Protocol::Tcp, word(20), word(22), &[][..]),
            UDP => (Protocol::Udp, word(20), word(22), packet.get(QUOTE..IP_HEADER + usize::from(word(24)))?),
            ICMP if quote[20] == ECHO_REQUEST => (Protocol::Ping, word(24), 0, &packet[26..]),
            _ => return None,
        };
        let target = Target { protocol, address: address(16), port: to_port };
        Some((Self { key: FlowKey { port, target }, quote }, data))
    }

    /// The answer to a datagram or a ping, which carries `data` as [`Self::parse`] gives it.
    pub(super) fn answer(&self, data: &[u8]) -> Reply {
        match self.key.target.protocol {
            Protocol::Ping => self.reply(ICMP, echo(ECHO_REPLY, self.key.port, data)),
            // A checksum of 0 is none, and the link damages nothing.
            _ => self.reply(UDP, [&self.ports()[..], &(8 + data.len() as u16).to_be_bytes(), &[0; 2], data].concat()),
        }
    }

    /// What makes the guest's call fail at once.
    pub(super) fn refusal(&self, why: Unreachable) -> Reply {
        if self.key.target.protocol != Protocol::Tcp || why == Unreachable::Host {
            return self.reply(ICMP, icmp([&[UNREACHABLE, why as u8, 0, 0, 0, 0, 0, 0], &self.quote[..]].concat()));
        }
        let [.., a, b, c, d] = self.quote;
        let acknowledged = u32::from_be_bytes([a, b, c, d]).wrapping_add(1).to_be_bytes();
        let mut reset = [self.ports(), [0; 4], acknowledged, [5 << 4, TCP_RST | TCP_ACK, 0, 0], [0; 4]].concat();
        let sum = checksum(&[&self.quote[12..20], &[0, TCP, 0, reset.len() as u8], &reset].concat());
        reset[16..18].copy_from_slice(&sum);
        self.reply(TCP, reset)
    }

    fn ports(&self) -> [u8; 4] {
        (u32::from(self.key.target.port) << 16 | u32::from(self.key.port)).to_be_bytes()
    }

    fn reply(&self, protocol: u8, body: Vec<u8>) -> Reply {
        Reply { from: self.key.target.address, protocol, body }
    }
}

impl Reply {
    /// The kernel fills in each one's length and checksum.
    pub(super) fn fragments(&self, id: u16) -> impl Iterator<Item = Vec<u8>> {
        self.body.chunks(FRAGMENT).enumerate().map(move |(index, piece)| {
            let offset = index * FRAGMENT;
            let place = (offset / 8) as u16 | if offset + piece.len() < self.body.len() { MORE_FRAGMENTS } else { 0 };
            let (id, place, from) = (id.to_be_bytes(), place.to_be_bytes(), self.from.octets());
            [&[PLAIN, 0, 0, 0][..], &id, &place, &[64, self.protocol, 0, 0], &from, &GUEST_ADDR.octets(), piece]
                .concat()
        })
    }
}

/// An ICMP echo message. `data` starts with its sequence number.
pub(super) fn echo(kind: u8, id: u16, data: &[u8]) -> Vec<u8> {
    icmp([&[kind, 0, 0, 0][..], &id.to_be_bytes(), data].concat())
}

fn icmp(mut message: Vec<u8>) -> Vec<u8> {
    let sum = checksum(&message);
    message[2..4].copy_from_slice(&sum);
    message
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
    let mut sum: u64 = bytes.chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!(sum as u16)).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATAGRAM: [u8; 30] =
        [0x45, 0, 0, 30, 0, 0, 0x40, 0, 64, UDP, 0, 0, 198, 18, 0, 2, 203, 0, 113, 1, 4, 0, 0, 7, 0, 10, 0, 0, 1, 2];

    #[test]
    fn only_a_whole_packet_from_the_guests_address_is_read() {
        let (head, data) = Head::parse(&DATAGRAM).unwrap();
        assert_eq!((head.key.port, head.key.target.port, data), (1024, 7, &[1, 2][..]));
        for (at, byte) in [(0, 0x46), (3, 31), (6, 0x20), (7, 1), (9, 47), (15, 3), (25, 7), (25, 11)] {
            let mut changed = DATAGRAM;
            changed[at] = byte;
            assert!(Head::parse(&changed).is_none(), "byte {at}");
        }
        assert!((0..DATAGRAM.len()).all(|len| Head::parse(&DATAGRAM[..len]).is_none()));
    }

    #[test]
    fn fuzzed_packets_are_refused_or_are_answered_to_the_guest_alone() {
        let of = |protocol| [&DATAGRAM[..9], &[protocol], &DATAGRAM[10..20], &[ECHO_REQUEST], &DATAGRAM[21..]].concat();
        hotbed_fuzz::fuzz(&[UDP, TCP, ICMP].map(of), |packet| {
            let Some((head, data)) = Head::parse(packet) else { return false };
            for reply in [head.answer(data), head.refusal(Unreachable::Port), head.refusal(Unreachable::Host)] {
                assert!(
                    reply.fragments(1).all(|it| it.len() <= IP_HEADER + FRAGMENT && it[16..20] == GUEST_ADDR.octets())
                );
            }
            true
        });
    }
}
