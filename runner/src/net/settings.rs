//! The `[network]` section of the settings.

use std::net::{IpAddr, SocketAddr};

use hotbed_protocol::network::{Destination, parse_range};
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use super::policy::{DNS_PORT, NEVER};

/// Each one is a rule in every VM's namespace.
const MAX_RULES: usize = 256;
const MAX_NAME: usize = 64;

/// What guests can reach from this node.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkSettings {
    /// Ranges that guests may reach although they are private, or denied by a wider range.
    pub(super) allow: Vec<Allowed>,
    /// More ranges that no guest may reach.
    pub(super) deny: Vec<Range>,
    /// Who answers the guests' DNS queries. With none, the host's resolvers do.
    pub(super) dns_servers: Vec<Server>,
    /// The names that those may be asked about.
    pub(super) dns_names: Vec<Destination>,
    /// What a VM may send, in Mbit/s. 0 is no limit.
    pub(super) upload_mbit: u32,
    /// What a VM may receive, in Mbit/s. 0 is no limit.
    pub(super) download_mbit: u32,
    /// The connections, UDP flows, pings and DNS queries that a VM may have at one time.
    pub(super) max_flows: u32,
    /// The same for all VMs together, beyond the few that each can always have.
    pub(super) max_node_flows: u32,
    /// How many flows a VM may begin in a second.
    pub(super) flows_per_s: u32,
    /// How many DNS queries a VM may make in a second.
    pub(super) dns_queries_per_s: u32,
}

impl Default for NetworkSettings {
    fn default() -> Self {
        Self {
            allow: Vec::new(),
            deny: Vec::new(),
            dns_servers: Vec::new(),
            dns_names: vec![Destination::Below(String::new())],
            upload_mbit: 1000,
            download_mbit: 1000,
            max_flows: 512,
            max_node_flows: 16_384,
            flows_per_s: 200,
            dns_queries_per_s: 200,
        }
    }
}

impl NetworkSettings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        for (key, value, most) in [
            ("max_flows", self.max_flows, 16_384),
            ("max_node_flows", self.max_node_flows, 1_000_000),
            ("flows_per_s", self.flows_per_s, 10_000),
            ("dns_queries_per_s", self.dns_queries_per_s, 10_000),
        ] {
            if !(1..=most).contains(&value) {
                return Err(format!("network.{key} is {value}, and must be from 1 to {most}"));
            }
        }
        if let Some(range) = self.dns_names.iter().find(|entry| matches!(entry, Destination::Range(_))) {
            return Err(format!("network.dns_names takes domains, *.domain and *, and {range} is none of those"));
        }
        let allowed = self.allow.iter().map(|entry| entry.ranges.len() * entry.ports.len().max(1)).sum();
        if let Some((key, count)) = [("allow", allowed), ("deny", self.deny.len())].iter().find(|it| it.1 > MAX_RULES) {
            return Err(format!(
                "network.{key} has {count} ranges, counting each once for each port, and the limit is {MAX_RULES}"
            ));
        }
        self.allow.iter().try_for_each(|entry| {
            let name: String = entry.name.chars().take(MAX_NAME).collect();
            entry.check().map_err(|problem| format!("network.allow: the entry {name:?} {problem}"))
        })
    }
}

/// One entry of `allow`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Allowed {
    pub(super) name: String,
    pub(super) ranges: Vec<Range>,
    /// With none, every port and ping.
    #[serde(default)]
    pub(super) ports: Vec<u16>,
}

impl Allowed {
    fn check(&self) -> Result<(), String> {
        let closed = |Range(range): &Range| Some((*range, NEVER.iter().find(|never| never.0.contains(range))?.1));
        if !(1..=MAX_NAME).contains(&self.name.len()) || self.name.contains(|c: char| c.is_control() || c == '"') {
            Err(format!("needs a name of 1 to {MAX_NAME} bytes, on one line and without quotes"))
        } else if self.ranges.is_empty() {
            Err("has no ranges".into())
        } else if self.ports.contains(&0) {
            Err("has the port 0; leave ports out to allow all of them".into())
        } else if let Some((range, what)) = self.ranges.iter().find_map(closed) {
            Err(format!("has {range}, which can never be allowed ({what})"))
        } else {
            Ok(())
        }
    }
}

/// An IPv4 address or CIDR range.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Range(pub(super) Ipv4Net);

impl TryFrom<String> for Range {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match parse_range(text.trim()).map_err(|error| error.to_string())? {
            IpNet::V4(range) => Ok(Self(range)),
            IpNet::V6(range) => Err(format!("{range} is IPv6, which guests do not have")),
        }
    }
}

/// A resolver's address, whose port may be left out.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Server(pub(super) SocketAddr);

impl TryFrom<String> for Server {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let server = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(|ip| (ip, DNS_PORT).into()));
        server.map(Self).map_err(|_| format!("{text:?} is not an IP address, with or without a port"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(section: Value) -> Result<(), String> {
        serde_json::from_value::<NetworkSettings>(section).map_err(|error| error.to_string())?.check()
    }

    #[test]
    fn a_wrong_value_is_refused_with_its_cause() {
        let allow = |name: &str, ranges: Value, ports: Value| json!({"allow": [{"name": name, "ranges": ranges, "ports": ports}]});
        read(allow("mirror", json!(["10.0.0.7", "10.1.0.0/16"]), json!([443]))).unwrap();
        read(json!({"dns_servers": ["10.0.0.2", "[::1]:5353"], "dns_names": ["*.corp.test"]})).unwrap();
        for (section, cause) in [
            (allow("mirror", json!(["mirror.test"]), json!([])), "not an IP address or a CIDR range"),
            (allow("mirror", json!(["fd00::/8"]), json!([])), "is IPv6"),
            (allow("mirror", json!([]), json!([])), "\"mirror\" has no ranges"),
            (allow("mirror", json!(["10.0.0.7"]), json!([0])), "the port 0"),
            (allow("mirror", json!(["169.254.169.254"]), json!([80])), "can never be allowed"),
            (allow("", json!(["10.0.0.7"]), json!([])), "needs a name"),
            (allow("mirror", json!(["10.0.0.7"]), json!(Vec::from_iter(1..=257))), "the limit is 256"),
            (json!({"dns_servers": ["dns.test"]}), "not an IP address"),
            (json!({"dns_names": ["10.0.0.0/8"]}), "takes domains"),
            (json!({"max_flows": 0}), "network.max_flows is 0"),
        ] {
            let message = read(section).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
