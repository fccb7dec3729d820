//! What a sandbox may reach, and how it may be reached.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Secret;

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A sandbox's own rules for its outbound traffic. They can only narrow what its node allows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Egress {
    /// What it may reach even if `deny` covers it.
    pub allow: Vec<Destination>,
    /// What it may not reach.
    pub deny: Vec<IpNet>,
    /// The resolvers that it may reach, on any port, when `allow` has a domain. The node's own answer it either way.
    pub dns_servers: Vec<SocketAddr>,
}

/// One entry of `allowOut`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Destination {
    /// A range of addresses, or a single one.
    Range(IpNet),
    /// One name, in lower case.
    Name(String),
    /// Every name below this one, at any depth, and not the name itself. Empty stands for every name.
    Below(String),
}

impl Destination {
    /// Whether it stands for this name, which is in lower case and has no dot at its end.
    pub fn covers(&self, name: &str) -> bool {
        match self {
            Self::Range(_) => false,
            Self::Name(only) => name == only,
            Self::Below(parent) => parent.is_empty() || name.strip_suffix(parent).is_some_and(|it| it.ends_with('.')),
        }
    }
}

/// Text that is not a [`Destination`] or a range.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct InvalidDestination {
    text: String,
    expected: &'static str,
}

/// Reads an address or a CIDR range.
pub fn parse_range(text: &str) -> Result<IpNet, InvalidDestination> {
    let range = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range.map(|range| range.trunc()).map_err(|_| invalid(text, "an IP address or a CIDR range"))
}

fn invalid(text: &str, expected: &'static str) -> InvalidDestination {
    InvalidDestination { text: text.chars().take(MAX_NAME).collect(), expected }
}

impl FromStr for Destination {
    type Err = InvalidDestination;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(range) = parse_range(text) {
            return Ok(Self::Range(range));
        }
        let lower = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        match lower.strip_prefix("*.") {
            _ if lower == "*" => Ok(Self::Below(String::new())),
            Some(parent) if is_name(parent) => Ok(Self::Below(parent.into())),
            None if is_name(&lower) => Ok(Self::Name(lower)),
            _ => Err(invalid(text, "an IP address, a CIDR range, a domain or *.domain")),
        }
    }
}

/// A last label of digits alone is a mistyped address.
fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=MAX_LABEL).contains(&label.len()) && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    name.len() <= MAX_NAME
        && name.split('.').all(is_label)
        && name.rsplit('.').next().is_some_and(|last| !last.bytes().all(|c| c.is_ascii_digit()))
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Name(name) => f.write_str(name),
            Self::Below(parent) if parent.is_empty() => f.write_str("*"),
            Self::Below(parent) => write!(f, "*.{parent}"),
        }
    }
}

impl TryFrom<String> for Destination {
    type Error = InvalidDestination;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        destination.to_string()
    }
}

/// How the edge treats requests to a sandbox's own ports. It never changes in a sandbox's life.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ingress {
    /// What every request must show, except one to envd.
    pub traffic_token: Option<Secret>,
    /// The `Host` that the guest is given, with `${PORT}` for the port.
    pub mask_host: Option<String>,
    /// The ports that are spoken to with TLS.
    pub https_ports: Vec<u16>,
    /// Whether servers that listen only on the guest's loopback are out of reach.
    pub hide_localhost: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_the_names_below_it_and_no_lookalike() {
        let entry: Destination = "*.Good.test.".parse().unwrap();
        assert_eq!(["a.good.test", "a.b.good.test"].map(|name| entry.covers(name)), [true; 2]);
        assert_eq!(["good.test", "notgood.test", "a.good.test.evil", ""].map(|name| entry.covers(name)), [false; 4]);
    }

    #[test]
    fn fuzzed_destinations_are_refused_or_read_back_the_same() {
        hotbed_fuzz::fuzz(&["A-b.example.", "*.a_b.test", "*", "203.0.113.9/24", "2001:db8::1"], |text| {
            let Ok(destination) = String::from_utf8_lossy(text).parse::<Destination>() else { return false };
            assert_eq!(destination.to_string().parse(), Ok(destination));
            true
        });
    }
}
