//! The edge's port: binding it or taking it over, its TLS, and the files that tell clients where it is.

use anyhow::Context;
use hotbed_edge_proxy::{Door, Handover, Tls};
use hotbed_images::files;

use super::bind;
use crate::{
    env::{self, Secured},
    settings::Settings,
};

/// The edge's TLS, if it has any.
pub(crate) fn tls(settings: &Settings) -> anyhow::Result<Option<Tls>> {
    let domain = settings.pool_manager.domain.as_deref().and_then(|domain| domain.split(':').next());
    Ok(Tls::open(&settings.edge, &settings.data_dir, domain)?)
}

/// For `hotbed up`, whose edge cannot outlive the rest.
pub(super) fn open(settings: &Settings) -> anyhow::Result<Door> {
    Ok(Door { listener: bind(settings.edge.listen)?, tls: tls(settings)?, handover: None })
}

/// For an edge of its own, which another can follow.
pub(super) fn open_alone(settings: &Settings, take_over: bool) -> anyhow::Result<Door> {
    let (address, tls) = (settings.edge.listen, tls(settings)?);
    if take_over
        && let Some((listener, handover)) =
            Handover::take(address).with_context(|| format!("cannot take over from the edge on {address}"))?
    {
        return Ok(Door { listener, tls, handover: Some(handover) });
    }
    let listener = bind(address)?;
    let handover = Handover::offer(&listener)
        .inspect_err(|error| tracing::warn!("no other edge will be able to take over from this one: {error}"));
    Ok(Door { listener, tls, handover: handover.ok() })
}

pub(super) fn url(door: &Door) -> anyhow::Result<String> {
    Ok(format!("{}://{}", if door.tls.is_some() { "https" } else { "http" }, door.listener.local_addr()?))
}

/// Where a browser on this host finds the console, if that is known.
pub(super) fn console_url(door: &Door, settings: &Settings) -> anyhow::Result<Option<String>> {
    let address = door.listener.local_addr()?;
    let url = match (&door.tls, &settings.pool_manager.domain) {
        (Some(_), Some(domain)) => Some(format!("https://console.{domain}")),
        (Some(tls), None) => Some(format!("https://console.{}:{}", tls.domain(), address.port())),
        (None, _) if address.ip().is_loopback() || address.ip().is_unspecified() => {
            Some(format!("http://console.localhost:{}", address.port()))
        }
        (None, _) => None,
    };
    Ok(url.filter(|_| settings.edge.console))
}

/// Leaves in the data directory what `hotbed env` needs.
pub(super) fn publish(door: &Door, settings: &Settings) -> anyhow::Result<()> {
    if let Some(tls) = &door.tls {
        let domain = match (&settings.pool_manager.domain, door.listener.local_addr()?.port()) {
            (Some(given), _) => given.clone(),
            (None, 443) => tls.domain().into(),
            (None, port) => format!("{}:{port}", tls.domain()),
        };
        let secured = Secured { domain, local_ca: tls.local_ca().map(str::to_owned) };
        files::write_durably(&settings.data_dir, env::TLS_FILE, &serde_json::to_vec(&secured)?)?;
    }
    Ok(files::write_durably(&settings.data_dir, env::ENDPOINT_FILE, format!("{}\n", url(door)?).as_bytes())?)
}
