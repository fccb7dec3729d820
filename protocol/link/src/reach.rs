//! The addresses that a request may reach whose URL has come from a tenant, or from a server that a tenant named.

use std::{
    error::Error,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
};

use ipnet::{Ipv4Net, Ipv6Net};
use reqwest::{
    Url,
    dns::{Addrs, Name, Resolve, Resolving},
};

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6([a, b]: [u16; 2], prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

/// This network, link-local, three clouds' metadata services outside that, and multicast.
const NEVER_V4: [Ipv4Net; 6] = [
    v4([0, 0, 0, 0], 8),
    v4([169, 254, 0, 0], 16),
    v4([100, 100, 100, 200], 32),
    v4([168, 63, 129, 16], 32),
    v4([192, 0, 0, 0], 24),
    v4([224, 0, 0, 0], 3),
];
const PRIVATE_V4: [Ipv4Net; 6] = [
    v4([127, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([172, 16, 0, 0], 12),
    v4([192, 168, 0, 0], 16),
    v4([100, 64, 0, 0], 10),
    v4([198, 18, 0, 0], 15),
];
/// Three clouds' metadata services, and Teredo and 6to4, which tunnel to any IPv4 address.
const NEVER_V6: [Ipv6Net; 5] =
    [v6([0xfd00, 0xec2], 32), v6([0xfd20, 0xce], 32), v6([0xfd00, 0xc1], 32), v6([0x2001, 0], 32), v6([0x2002, 0], 16)];
const GLOBAL_V6: Ipv6Net = v6([0x2000, 0], 3);
const NAT64: Ipv6Net = v6([0x64, 0xff9b], 96);

/// How far a request may go. Each includes the ones before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// The internet.
    Public,
    /// Also loopback, and the host's own addresses.
    Private,
}

/// An address that a request may not reach. It does not say which, since that would show tenants the host's DNS.
#[derive(Debug, thiserror::Error)]
pub enum Forbidden {
    /// One for [`Reach::Private`].
    #[error("{0} is on a private address, which only the operator may name")]
    Private(String),
    /// One for nobody.
    #[error("{0} is on a link-local, metadata or reserved address, which is never reached")]
    Never(String),
}

impl Forbidden {
    /// The one among the causes of a failure, if any is.
    pub fn behind(error: &reqwest::Error) -> Option<&Self> {
        std::iter::successors(error.source(), |&cause| cause.source()).find_map(|cause| cause.downcast_ref())
    }

    /// The message, with what would let a tenant through.
    pub fn unless(&self, exception: &str) -> String {
        if matches!(self, Self::Private(_)) { format!("{self} unless {exception}") } else { self.to_string() }
    }
}

/// The least reach that includes `address`, if any does.
fn needs(address: IpAddr) -> Option<Reach> {
    match address.to_canonical() {
        IpAddr::V4(address) if NEVER_V4.iter().any(|range| range.contains(&address)) => None,
        IpAddr::V4(address) if PRIVATE_V4.iter().any(|range| range.contains(&address)) => Some(Reach::Private),
        IpAddr::V4(_) => Some(Reach::Public),
        IpAddr::V6(address) if NAT64.contains(&address) => needs(Ipv4Addr::from_bits(address.to_bits() as u32).into()),
        IpAddr::V6(address) if NEVER_V6.iter().any(|range| range.contains(&address)) => None,
        IpAddr::V6(address) if address.is_loopback() || address.is_unique_local() => Some(Reach::Private),
        IpAddr::V6(address) => GLOBAL_V6.contains(&address).then_some(Reach::Public),
    }
}

/// Whether the host has this address now. Nothing is sent.
fn is_host(address: IpAddr) -> bool {
    // A host may let anybody bind to any address, but it routes only from its own.
    UdpSocket::bind((address, 0)).and_then(|socket| socket.connect((address, 9))).is_ok()
}

fn literal(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

/// Whether the URL plainly names this host.
pub fn is_loopback(url: &Url) -> bool {
    url.host_str() == Some("localhost") || literal(url).is_some_and(|address| address.to_canonical().is_loopback())
}

impl Reach {
    fn check(self, host: &str, address: IpAddr, is_host: impl Fn(IpAddr) -> bool) -> Result<(), Forbidden> {
        match needs(address) {
            None => Err(Forbidden::Never(host.into())),
            Some(_) if self == Self::Private => Ok(()),
            Some(Self::Public) if !is_host(address.to_canonical()) => Ok(()),
            Some(_) => Err(Forbidden::Private(host.into())),
        }
    }

    /// Checks a host that is written as an address, which never comes to the resolver.
    pub fn check_literal(self, url: &Url) -> Result<(), Forbidden> {
        literal(url).map_or(Ok(()), |address| self.check(&address.to_string(), address, is_host))
    }
}

/// The client connects to the very addresses that were checked, so a name that changes its answer gains nothing.
impl Resolve for Reach {
    fn resolve(&self, name: Name) -> Resolving {
        let reach = *self;
        Box::pin(async move {
            let (mut allowed, mut refusal) = (Vec::new(), None);
            for address in tokio::net::lookup_host((name.as_str(), 0)).await? {
                match reach.check(name.as_str(), address.ip(), is_host) {
                    Ok(()) => allowed.push(address),
                    Err(forbidden) => refusal = Some(forbidden),
                }
            }
            match refusal {
                _ if !allowed.is_empty() => Ok(Box::new(allowed.into_iter()) as Addrs),
                Some(forbidden) => Err(forbidden.into()),
                None => Err(io::Error::other("the name has no address").into()),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a tenant and the operator may reach the host of a URL, on a host whose own address is 203.0.113.7.
    fn verdicts(host: &str) -> [bool; 2] {
        let address = literal(&format!("https://{host}/").parse().unwrap()).unwrap();
        let is_host = |address| address == IpAddr::from([203, 0, 113, 7]);
        [Reach::Public, Reach::Private].map(|reach| reach.check(host, address, is_host).is_ok())
    }

    #[test]
    fn anybody_reaches_a_public_address() {
        for host in ["203.0.113.8", "172.32.0.1", "100.128.0.1", "[2001:db8::1]", "[64:ff9b::203.0.113.8]"] {
            assert_eq!(verdicts(host), [true, true], "{host}");
        }
    }

    #[test]
    fn only_the_operator_reaches_a_private_address_however_it_is_spelled() {
        let v4 = ["10.0.0.1", "172.31.255.255", "192.168.1.1", "100.64.0.1", "198.19.0.1", "127.9.9.9", "203.0.113.7"];
        let spelled = ["2130706433", "0x7f.1", "0177.0.0.1", "[::ffff:10.0.0.1]", "[::ffff:203.0.113.7]"];
        for host in v4.iter().chain(&spelled).chain(&["[::1]", "[fd12::1]", "[64:ff9b::10.0.0.1]"]) {
            assert_eq!(verdicts(host), [false, true], "{host}");
        }
    }

    #[test]
    fn nobody_reaches_a_metadata_or_reserved_address() {
        let v4 = ["169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "0.0.0.0", "255.255.255.255"];
        let v6 = ["[fe80::1]", "[fd00:ec2::254]", "[fd20:ce::254]", "[ff02::1]", "[::]", "[2002:a9fe:a9fe::]"];
        let wrapped = ["[::ffff:169.254.169.254]", "[64:ff9b::169.254.169.254]", "[::169.254.169.254]"];
        for host in v4.iter().chain(&v6).chain(&wrapped) {
            assert_eq!(verdicts(host), [false, false], "{host}");
        }
    }
}
