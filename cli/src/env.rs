//! `hotbed env`: the variables that point a client at the node in a data directory.

mod trust;

use std::{fs, io, net::IpAddr, path::Path};

use anyhow::{Context, anyhow};
use hotbed_pool_manager::API_KEY_FILE;
use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::output::quote;

/// The file of a data directory that holds the URL at which its node last listened.
pub(crate) const ENDPOINT_FILE: &str = "endpoint";
/// The file that holds a [`Secured`]. It counts only if that URL is `https`.
pub(crate) const TLS_FILE: &str = "endpoint-tls";

/// What clients need to know of an edge that serves TLS.
#[derive(Serialize, Deserialize)]
pub(crate) struct Secured {
    /// With its port, unless that is 443.
    pub(crate) domain: String,
    /// The certificate of the local CA, if the edge has one.
    pub(crate) local_ca: Option<String>,
}

/// Lines for a POSIX shell to evaluate, each with its newline.
pub(crate) fn exports(data_dir: &Path) -> anyhow::Result<String> {
    let endpoint = read(data_dir, ENDPOINT_FILE)?;
    let key = read(data_dir, API_KEY_FILE)?;
    let (mut url, mut domain) = addresses(&endpoint).with_context(|| {
        format!("{} does not hold a URL; `hotbed up` writes it again", data_dir.join(ENDPOINT_FILE).display())
    })?;
    let mut trusted = Vec::new();
    if url.starts_with("https:") {
        let secured: Secured = serde_json::from_str(&read(data_dir, TLS_FILE)?).with_context(|| {
            format!("{} is damaged; `hotbed up` writes it again", data_dir.join(TLS_FILE).display())
        })?;
        // The local CA also vouches for loopback, which needs no DNS.
        let is_loopback = ["https://127.0.0.1:", "https://[::1]:"].iter().any(|start| url.starts_with(start));
        if !is_loopback || secured.local_ca.is_none() {
            url = format!("https://api.{}", secured.domain);
        }
        domain = secured.domain;
        if let Some(ca) = secured.local_ca {
            let trust::Trust { ca, bundle } = trust::publish(data_dir, &ca)?;
            trusted = [("SSL_CERT_FILE", bundle), ("NODE_EXTRA_CA_CERTS", ca)].into();
        }
    }
    let variables =
        [("E2B_API_URL", url.clone()), ("E2B_SANDBOX_URL", url), ("E2B_API_KEY", key), ("E2B_DOMAIN", domain)];
    let trusted = trusted.into_iter().map(|(name, path)| (name, path.to_string_lossy().into_owned()));
    Ok(variables.into_iter().chain(trusted).map(|(name, value)| format!("export {name}={}\n", quote(&value))).collect())
}

fn read(data_dir: &Path, name: &str) -> anyhow::Result<String> {
    let path = data_dir.join(name);
    let (dir, file) = (quote(&data_dir.to_string_lossy()), path.display());
    match fs::read_to_string(&path) {
        Ok(text) if text.trim().is_empty() => Err(anyhow!("{file} is empty")),
        Ok(text) => Ok(text.trim().to_owned()),
        Err(error) => Err(match error.kind() {
            io::ErrorKind::NotFound if name == ENDPOINT_FILE => anyhow!(
                "no node has been started in {dir}; start one with `hotbed up`, or name another folder with --data-dir"
            ),
            io::ErrorKind::PermissionDenied => {
                anyhow!("permission denied on {file}; use sudo: eval \"$(sudo hotbed env --data-dir {dir})\"")
            }
            _ => anyhow!(error).context(format!("cannot read {file}")),
        }),
    }
}

/// The URL that a client on this host should use, and the domain under which guest ports are reached.
fn addresses(endpoint: &str) -> Option<(String, String)> {
    let url = Url::parse(endpoint).ok()?;
    let (host, port) = (url.host_str()?, url.port_or_known_default()?);
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let host = match ip {
        Some(IpAddr::V4(ip)) if ip.is_unspecified() => "127.0.0.1",
        Some(IpAddr::V6(ip)) if ip.is_unspecified() => "[::1]",
        _ => host,
    };
    // Every name under `localhost` resolves to loopback, so `{port}-{id}.localhost` needs no DNS.
    let domain = if ip.is_some_and(|ip| ip.is_loopback() || ip.is_unspecified()) { "localhost" } else { host };
    Some((format!("{}://{host}:{port}", url.scheme()), format!("{domain}:{port}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_on_loopback_or_on_every_address_is_reached_through_localhost() {
        for (endpoint, url, domain) in [
            ("http://127.0.0.1:8080", "http://127.0.0.1:8080", "localhost:8080"),
            ("http://0.0.0.0:80", "http://127.0.0.1:80", "localhost:80"),
            ("http://[::]:81", "http://[::1]:81", "localhost:81"),
            ("http://192.0.2.7:8080", "http://192.0.2.7:8080", "192.0.2.7:8080"),
        ] {
            assert_eq!(addresses(endpoint), Some((url.to_owned(), domain.to_owned())));
        }
        assert_eq!(addresses("127.0.0.1:8080"), None);
    }
}
