//! Turns what a client asks of the network into settings, or says what is wrong with it.

use std::{
    fmt::Display,
    net::{Ipv4Addr, Ipv6Addr},
};

use hotbed_protocol::{
    Secret,
    api::{NewNetwork, NewSandbox, SetNetwork},
    guest::{CONTROL_PORT, ENVD_PORT, RELAY_PORT},
    network::{Destination, Egress, Ingress, parse_range},
};

use super::{Network, Outbound};
use crate::{
    admission::unsupported,
    error::{ApiError, Result},
};

/// The most entries of `allowOut`, and of `denyOut`.
const MAX_RULES: usize = 512;
const MAX_DNS_SERVERS: usize = 10;
const MAX_HTTPS_PORTS: usize = 128;
const MAX_HOST: usize = 253;
const MAX_LABEL: usize = 63;
const DNS_PORT: u16 = 53;
const EVERYWHERE: &str = "0.0.0.0/0";

impl Network {
    /// `secure` is whether the sandbox will have an envd token.
    pub(crate) fn asked(request: &NewSandbox, secure: bool) -> Result<Self> {
        let NewNetwork {
            allow_out,
            deny_out,
            dns_servers,
            rules,
            egress_proxy,
            allow_public_traffic,
            expose_localhost_ports,
            mask_request_host,
            https_ports,
        } = request.network.clone().unwrap_or_default();
        let allow_internet_access = request.allow_internet_access;
        let outbound = SetNetwork { allow_internet_access, allow_out, deny_out, dns_servers, rules, egress_proxy };
        let private = allow_public_traffic == Some(false);
        if private && !secure {
            let message = "network.allowPublicTraffic: false needs secure: true, or anyone could get in through envd";
            return Err(ApiError::invalid(message));
        }
        let mask_host = mask_request_host.filter(|mask| !mask.is_empty());
        if let Some(mask) = mask_host.as_ref().filter(|mask| !is_host(&mask.replace("${PORT}", "65535"))) {
            return Err(ApiError::invalid(format!(
                "network.maskRequestHost must be an ASCII host name of up to {MAX_HOST} bytes or an address, then \
                 optionally \":\" and a port, and may have ${{PORT}} in either; it is {mask:?}"
            )));
        }
        let https_ports = https_ports.unwrap_or_default();
        each("network.httpsPorts", &https_ports, MAX_HTTPS_PORTS, |&port| match port {
            0 => Err("a port is from 1 to 65535".to_owned()),
            ENVD_PORT | CONTROL_PORT | RELAY_PORT => Err(format!("port {port} is envd's")),
            _ => Ok(()),
        })?;
        Ok(Self {
            outbound: Outbound::asked("network.", outbound)?,
            ingress: Ingress {
                traffic_token: private.then(Secret::random),
                mask_host,
                https_ports,
                hide_localhost: expose_localhost_ports == Some(false),
            },
        })
    }
}

impl Outbound {
    /// `prefix` goes before a field's name in a message.
    pub(crate) fn asked(prefix: &str, request: SetNetwork) -> Result<Self> {
        let SetNetwork { allow_internet_access, allow_out, deny_out, dns_servers, rules, egress_proxy } = request;
        let field = |name: &str| format!("{prefix}{name}");
        if rules.is_some_and(|rules| !rules.is_empty()) {
            return Err(unsupported(&field("rules"), "Hotbed does not change outbound requests"));
        }
        if egress_proxy.is_some_and(|proxy| !proxy.is_empty()) {
            return Err(unsupported(&field("egressProxy"), "Hotbed sends no traffic through a proxy"));
        }
        let (allow_out, deny_out) = (allow_out.unwrap_or_default(), deny_out.unwrap_or_default());
        let allow = each(&field("allowOut"), &allow_out, MAX_RULES, |text| text.parse::<Destination>())?;
        let mut deny = each(&field("denyOut"), &deny_out, MAX_RULES, |text| parse_range(text))?;
        if allow_internet_access == Some(false) {
            deny.extend(parse_range(EVERYWHERE));
        }
        // Whoever lists a domain and denies nothing believes that all else is shut.
        if let Some(domain) = allow.iter().find(|entry| !matches!(entry, Destination::Range(_)))
            && deny.is_empty()
        {
            return Err(ApiError::invalid(format!(
                "{} has the domain \"{domain}\", which restricts nothing while nothing is denied; \
                 put {EVERYWHERE:?} (ALL_TRAFFIC) in denyOut",
                field("allowOut")
            )));
        }
        let dns_servers = each(&field("dnsServers"), &dns_servers.unwrap_or_default(), MAX_DNS_SERVERS, |text| {
            let is_one_host = |ip: &Ipv4Addr| !(ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast());
            text.parse().ok().filter(is_one_host).ok_or_else(|| format!("{text:?} is not a server's IPv4 address"))
        })?;
        let egress = Egress { allow, deny, dns_servers: dns_servers.iter().map(|&ip| (ip, DNS_PORT).into()).collect() };
        Ok(Self { allow_internet_access, allow_out, deny_out, dns_servers, egress })
    }
}

/// Reads each entry of a list, and names the first that is wrong.
fn each<A, T, E: Display>(field: &str, list: &[A], most: usize, read: impl Fn(&A) -> Result<T, E>) -> Result<Vec<T>> {
    if list.len() > most {
        return Err(ApiError::invalid(format!("{field}: it has {} entries, and the limit is {most}", list.len())));
    }
    let entries = list.iter().enumerate();
    entries.map(|(n, entry)| read(entry).map_err(|bad| ApiError::invalid(format!("{field}[{n}]: {bad}")))).collect()
}

/// Whether it can be the value of a `Host` header.
fn is_host(text: &str) -> bool {
    let is_port = |port: &str| port.len() <= 5 && !port.starts_with('+') && port.parse::<u16>().is_ok();
    let host = text.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(text, |(host, _)| host);
    let is_label = |label: &str| {
        (1..=MAX_LABEL).contains(&label.len()) && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.len() <= MAX_HOST && host.split('.').all(is_label),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_name_or_an_address_with_at_most_a_port() {
        for good in ["localhost", "localhost:3000", "a-b.example_c.com", "10.0.0.1:80", "[::1]", "[::1]:65535"] {
            assert!(is_host(good), "{good:?}");
        }
        let long = ["a"; 128].join(".");
        for bad in ["", ":80", "a:", "a:+1", "a:65536", "a:1:2", "::1", "[a]", "a b", "a\r\nX: y", "a/b", "u@a", &long]
        {
            assert!(!is_host(bad), "{bad:?}");
        }
        for bad in ["a..b", "é.com", "${HOST}", "http://a", &"a".repeat(64)] {
            assert!(!is_host(bad), "{bad:?}");
        }
    }
}
