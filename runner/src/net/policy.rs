//! Who may reach what. These are plain decisions, with no I/O.

use std::{
    cmp::Reverse,
    net::{IpAddr, Ipv4Addr},
};

use hotbed_protocol::{
    guest::HOST_ADDR,
    network::{Destination, Egress},
};
use ipnet::Ipv4Net;

use super::NetworkSettings;

pub(super) const DNS_PORT: u16 = 53;
pub(super) const HTTP_PORT: u16 = 80;
pub(super) const HTTPS_PORT: u16 = 443;
/// The resolver of E2B's guests. Rules that were written for those give or take DNS by this address.
const E2B_RESOLVER: Ipv4Addr = Ipv4Addr::new(8, 8, 8, 8);

const fn range([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

/// What nobody can open.
pub(super) const NEVER: [(Ipv4Net, &str); 8] = [
    (range([0, 0, 0, 0], 8), "this network"),
    (range([127, 0, 0, 0], 8), "loopback"),
    (range([169, 254, 0, 0], 16), "link-local and cloud metadata"),
    (range([100, 100, 100, 200], 32), "cloud metadata"),
    (range([168, 63, 129, 16], 32), "cloud metadata"),
    (range([192, 0, 0, 0], 24), "protocol assignments and cloud metadata"),
    (range([198, 18, 0, 0], 30), "the guest's link"),
    (range([224, 0, 0, 0], 3), "multicast, reserved and broadcast"),
];

/// What only the operator can open.
const PRIVATE: [(Ipv4Net, &str); 5] = [
    (range([10, 0, 0, 0], 8), "private"),
    (range([172, 16, 0, 0], 12), "private"),
    (range([192, 168, 0, 0], 16), "private"),
    (range([100, 64, 0, 0], 10), "carrier-grade NAT"),
    (range([198, 18, 0, 0], 15), "benchmarking"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Protocol {
    Tcp,
    Udp,
    Ping,
}

/// Where a guest wants to go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Target {
    pub(super) protocol: Protocol,
    pub(super) address: Ipv4Addr,
    /// 0 for a ping.
    pub(super) port: u16,
}

/// How a flow may go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    /// With whatever it carries.
    Free,
    /// If the address is that of an allowed name, and the guest asks it for no other.
    Named,
    /// As DNS queries, which the runner puts to this resolver.
    Dns(Resolver),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Resolver {
    Node,
    /// One that the guest may reach anyway. The runner only needs to see its answers.
    Own(Ipv4Addr),
}

/// One line of a node's policy.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) range: Ipv4Net,
    pub(super) port: Option<u16>,
    pub(super) allows: bool,
    pub(super) name: String,
}

/// What holds for every guest of a node.
#[derive(Debug)]
pub(super) struct NodePolicy {
    /// The first that matches decides. What none matches is the internet.
    pub(super) entries: Vec<Entry>,
    dns_names: Vec<Destination>,
}

impl NodePolicy {
    pub(super) fn new(settings: &NetworkSettings) -> Self {
        let denial = |(range, name): (Ipv4Net, &str)| Entry { range, port: None, allows: false, name: name.into() };
        let mut operators: Vec<_> = settings.deny.iter().map(|range| denial((range.0, "network.deny"))).collect();
        for allowed in &settings.allow {
            let ports = allowed.ports.iter().copied().map(Some).chain(allowed.ports.is_empty().then_some(None));
            for port in ports {
                let entry = |range| Entry { range, port, allows: true, name: allowed.name.clone() };
                operators.extend(allowed.ranges.iter().map(|range| entry(range.0)));
            }
        }
        operators.sort_by_key(|entry| (Reverse(entry.range.prefix_len()), entry.allows, entry.port.is_none()));
        let entries = NEVER.map(denial).into_iter().chain(operators).chain(PRIVATE.map(denial)).collect();
        Self { entries, dns_names: settings.dns_names.clone() }
    }

    /// How a guest with these rules may reach `target`, if at all. `is_host` tells the host's own addresses.
    pub(super) fn decide(&self, egress: &Egress, target: Target, is_host: impl Fn(Ipv4Addr) -> bool) -> Option<Pass> {
        let Target { protocol, address, port } = target;
        let (is_dns, by_name, by_address) = (port == DNS_PORT, has_domains(egress), admits(egress, address));
        let stands_in = address == E2B_RESOLVER && by_name && !by_address && egress.dns_servers.is_empty();
        if is_dns && (address == HOST_ADDR || stands_in) {
            Some(Pass::Dns(Resolver::Node))
        } else if !self.admits(target, is_host) {
            None
        } else if by_address {
            Some(if is_dns && by_name { Pass::Dns(Resolver::Own(address)) } else { Pass::Free })
        } else {
            // A resolver would answer for every name, and QUIC hides the one that it asks for.
            (by_name && !is_dns && (protocol, port) != (Protocol::Udp, HTTPS_PORT)).then_some(Pass::Named)
        }
    }

    fn admits(&self, Target { address, port, .. }: Target, is_host: impl Fn(Ipv4Addr) -> bool) -> bool {
        let matches = |entry: &&Entry| entry.range.contains(&address) && entry.port.is_none_or(|only| only == port);
        match self.entries.iter().find(matches) {
            Some(Entry { allows: false, .. }) => false,
            Some(Entry { port: Some(_), .. }) => true,
            // A range that happens to hold the host must not open Hotbed's own services.
            _ => !is_host(address),
        }
    }

    /// Whether the node's resolvers may be asked about `name` for a guest with these rules.
    pub(super) fn resolves(&self, egress: &Egress, name: &str) -> bool {
        self.dns_names.iter().any(|entry| entry.covers(name))
            && (admits(egress, E2B_RESOLVER) || allows_name(egress, name))
    }
}

pub(super) fn allows_name(egress: &Egress, name: &str) -> bool {
    egress.allow.iter().any(|entry| entry.covers(name))
}

fn has_domains(egress: &Egress) -> bool {
    egress.allow.iter().any(|entry| !matches!(entry, Destination::Range(_)))
}

/// Whether a sandbox's own rules admit an address whatever its name.
fn admits(egress: &Egress, address: Ipv4Addr) -> bool {
    let address = IpAddr::V4(address);
    !egress.deny.iter().any(|range| range.contains(&address))
        || egress.allow.iter().any(|entry| matches!(entry, Destination::Range(range) if range.contains(&address)))
        || (egress.dns_servers.iter().any(|server| server.ip() == address) && has_domains(egress))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Protocol::*, *};

    const ALL: &str = "0.0.0.0/0";
    const HOSTS: [&str; 2] = ["203.0.113.9", "10.0.0.9"];

    fn node(settings: Value) -> NodePolicy {
        NodePolicy::new(&serde_json::from_value(settings).unwrap())
    }

    fn rules(allow: &[&str], deny: &[&str]) -> Egress {
        serde_json::from_value(json!({"allow": allow, "deny": deny})).unwrap()
    }

    fn decide(node: &NodePolicy, egress: &Egress, protocol: Protocol, address: &str, port: u16) -> Option<Pass> {
        let target = Target { protocol, address: address.parse().unwrap(), port };
        node.decide(egress, target, |address| HOSTS.contains(&&*address.to_string()))
    }

    #[test]
    fn no_rule_of_a_sandbox_opens_the_host_or_a_special_range() {
        let node = node(json!({}));
        let special = "0.1.2.3 10.255.0.1 100.64.0.1 100.127.255.255 127.0.0.1 169.254.0.1 172.16.0.1 172.31.255.255 \
                       192.168.1.1 198.18.0.1 198.18.0.2 198.19.0.1 224.0.0.251 240.0.0.1 255.255.255.255";
        for address in special.split(' ').chain(HOSTS) {
            let mut naming = rules(&[address, ALL, "*"], &[ALL]);
            naming.dns_servers.push((address.parse::<IpAddr>().unwrap(), DNS_PORT).into());
            for egress in [Egress::default(), naming] {
                for (protocol, port) in [(Tcp, 80), (Udp, 123), (Ping, 0)] {
                    assert_eq!(decide(&node, &egress, protocol, address, port), None, "{address}");
                }
            }
        }
        for address in "9.255.255.255 11.0.0.0 100.128.0.0 172.32.0.0 198.20.0.0 223.255.255.255".split(' ') {
            assert_eq!(decide(&node, &Egress::default(), Tcp, address, 80), Some(Pass::Free), "{address}");
        }
    }

    #[test]
    fn not_even_the_operator_opens_cloud_metadata() {
        let node =
            node(json!({"allow": [{"name": "all", "ranges": [ALL]}, {"name": "web", "ranges": [ALL], "ports": [80]}]}));
        for address in ["169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192"] {
            assert_eq!(decide(&node, &rules(&[address], &[]), Tcp, address, 80), None, "{address}");
        }
        assert_eq!(decide(&node, &Egress::default(), Tcp, "100.100.100.201", 80), Some(Pass::Free));
    }

    #[test]
    fn the_operators_narrowest_range_decides_and_only_a_named_port_opens_the_host() {
        let node = node(json!({
            "deny": [ALL, "10.1.0.0/16", "10.2.0.0/16"],
            "allow": [
                {"name": "office", "ranges": ["10.0.0.0/8", "10.2.0.0/16"]},
                {"name": "mirror", "ranges": ["10.1.0.7", "10.0.0.9"], "ports": [3141]},
            ],
        }));
        let open = |address, port| decide(&node, &Egress::default(), Tcp, address, port).is_some();
        assert!(open("10.0.0.1", 22) && open("10.1.0.7", 3141) && open("10.0.0.9", 3141));
        assert!(!open("203.0.113.1", 80) && !open("10.1.0.7", 22) && !open("10.2.0.1", 22) && !open("10.0.0.9", 8080));
        assert_eq!(decide(&node, &rules(&[], &[ALL]), Tcp, "10.1.0.7", 3141), None);
    }

    #[test]
    fn allow_beats_deny_and_a_domain_admits_only_by_name() {
        let (node, egress) = (node(json!({})), rules(&["198.51.100.0/25", "a.test"], &[ALL, "198.51.100.1/32"]));
        assert_eq!(decide(&node, &egress, Tcp, "198.51.100.1", 22), Some(Pass::Free));
        for (protocol, port, pass) in
            [(Tcp, 443, Some(Pass::Named)), (Udp, 443, None), (Udp, 53, None), (Tcp, 53, None)]
        {
            assert_eq!(decide(&node, &egress, protocol, "198.51.100.200", port), pass);
        }
        assert_eq!(decide(&node, &rules(&[], &[ALL]), Tcp, "198.51.100.200", 443), None);
    }

    #[test]
    fn names_resolve_as_far_as_the_rules_reach() {
        let open = node(json!({}));
        let resolves = |allow: &[&str], deny: &[&str], name| open.resolves(&rules(allow, deny), name);
        assert!(resolves(&[], &[], "a.test") && resolves(&["8.8.8.8"], &[ALL], "a.test"));
        assert!(
            !resolves(&[], &[ALL], "a.test") && !resolves(&["198.51.100.1"], &["0.0.0.0/1", "128.0.0.0/1"], "a.test")
        );
        assert!(resolves(&["a.test"], &[ALL], "a.test") && !resolves(&["a.test"], &[ALL], "x.a.test"));
        let closed = node(json!({"dns_names": ["*.corp.test"]}));
        assert!(
            closed.resolves(&Egress::default(), "pip.corp.test") && !closed.resolves(&rules(&["*"], &[]), "a.test")
        );
    }

    #[test]
    fn a_domain_entry_admits_the_dns_servers_or_else_stands_in_for_the_default_one() {
        let (node, mut egress) = (node(json!({})), rules(&["a.test"], &[ALL]));
        assert_eq!(decide(&node, &egress, Udp, "8.8.8.8", 53), Some(Pass::Dns(Resolver::Node)));
        egress.dns_servers.push("198.51.100.53:53".parse().unwrap());
        assert_eq!(decide(&node, &egress, Udp, "8.8.8.8", 53), None);
        let own = Resolver::Own(Ipv4Addr::new(198, 51, 100, 53));
        assert_eq!(decide(&node, &egress, Udp, "198.51.100.53", 53), Some(Pass::Dns(own)));
        assert_eq!(decide(&node, &egress, Tcp, "198.51.100.53", 853), Some(Pass::Free));
        egress.allow.clear();
        assert_eq!(decide(&node, &egress, Udp, "198.51.100.53", 53), None);
    }
}
