//! A sandbox's network settings, as clients ask for them and are shown them.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The `network` field of a create.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewNetwork {
    /// Addresses, ranges, domains and `*.domain` that it may reach even if they are denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    /// Addresses and ranges that it may not reach.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// The IPv4 addresses of resolvers that it may reach when `allow_out` has a domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    /// Headers to add to its outbound requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Map<String, Value>>,
    /// A SOCKS5 proxy for its outbound traffic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<Map<String, Value>>,
    /// Whether its ports answer without the traffic token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    /// Whether servers that listen only on its loopback can be reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    /// The `Host` that its servers are given, with `${PORT}` for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// The ports that are spoken to with TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
}

/// The body of `PUT /sandboxes/{id}/network`. It replaces every outbound setting, so a field that is left out is cleared.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetNetwork {
    /// With false, every address is denied.
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// As [`NewNetwork::allow_out`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    /// As [`NewNetwork::deny_out`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// As [`NewNetwork::dns_servers`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    /// As [`NewNetwork::rules`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Map<String, Value>>,
    /// As [`NewNetwork::egress_proxy`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<Map<String, Value>>,
}

/// The settings that a sandbox has. The fields mean what those of [`NewNetwork`] do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Network {
    /// As it was written.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_out: Vec<String>,
    /// As it was written.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deny_out: Vec<String>,
    /// Resolvers that it may reach besides the node's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schema(value_type = Vec<String>))]
    pub dns_servers: Vec<Ipv4Addr>,
    /// Whether its ports answer without the traffic token.
    pub allow_public_traffic: bool,
    /// Whether servers on its loopback can be reached.
    pub expose_localhost_ports: bool,
    /// The `Host` that its servers are given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// The ports that are spoken to with TLS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
}
