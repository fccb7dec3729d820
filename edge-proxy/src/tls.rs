//! TLS towards clients, with one wildcard certificate that is replaced while the edge runs.

mod authority;
mod files;
mod guest;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

pub(crate) use self::guest::GuestTls;
use self::{authority::Authority, files::Files};
use crate::Settings;

/// Clients refuse a wildcard that stands right below a top-level name, as in `*.localhost`.
const LOCAL_DOMAIN: &str = "hotbed.localhost";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is the provider that Pingora builds")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Why TLS cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// The settings contradict each other.
    #[error("{0}")]
    Settings(&'static str),
    /// A file is out of reach.
    #[error("cannot use {}: {cause}", path.display())]
    File {
        /// Which one.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file does not hold what it should.
    #[error("{} {problem}", path.display())]
    Content {
        /// Which one.
        path: PathBuf,
        /// The rest of the sentence.
        problem: String,
    },
    /// The local CA cannot make a certificate.
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    /// The TLS library refuses.
    #[error("cannot set up TLS: {0}")]
    Library(#[from] rustls::Error),
}

impl TlsError {
    fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::File { path: path.into(), cause }
    }

    fn content(path: &Path, problem: impl Into<String>) -> Self {
        Self::Content { path: path.into(), problem: problem.into() }
    }
}

/// The edge's certificate, and where the next one comes from.
#[derive(Debug)]
pub struct Tls {
    config: Arc<ServerConfig>,
    current: Arc<Current>,
    source: Source,
    domain: String,
}

#[derive(Debug)]
enum Source {
    Files(Files),
    Local(Box<Authority>),
}

#[derive(Debug)]
struct Current(ArcSwap<CertifiedKey>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

impl Tls {
    /// `None` if the settings ask for no TLS. `domain` is the one that the node has been given, without a port. A
    /// local CA is kept in `data_dir`.
    pub fn open(settings: &Settings, data_dir: &Path, domain: Option<&str>) -> Result<Option<Self>, TlsError> {
        let now = Timestamp::now();
        let (source, certified, domain) = match (&settings.tls_certificate, &settings.tls_key, settings.local_ca) {
            (None, None, false) => return Ok(None),
            (None, None, true) => {
                let domain = domain.unwrap_or(LOCAL_DOMAIN).to_ascii_lowercase();
                let mut authority = Box::new(Authority::open(&data_dir.join("ca"), &domain, now)?);
                let certified = authority.issue(now)?;
                (Source::Local(authority), certified, domain)
            }
            (Some(certificate), Some(key), false) => {
                let (files, loaded) = Files::open(certificate, key, now)?;
                let domain = domain.map(str::to_owned).or(loaded.wildcard_of).ok_or_else(|| {
                    TlsError::content(
                        certificate,
                        "has no wildcard name; get one for *.DOMAIN, or set pool_manager.domain",
                    )
                })?;
                (Source::Files(files), loaded.certified, domain)
            }
            (_, _, true) => {
                return Err(TlsError::Settings("set either edge.local_ca, or edge.tls_certificate and edge.tls_key"));
            }
            _ => return Err(TlsError::Settings("edge.tls_certificate and edge.tls_key must be set together")),
        };
        let current = Arc::new(Current(ArcSwap::from_pointee(certified)));
        let builder = ServerConfig::builder_with_provider(provider().into());
        let mut config =
            builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(current.clone());
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        Ok(Some(Self { config: config.into(), current, source, domain }))
    }

    /// The name under which the API and guest ports are reached.
    pub fn domain(&self) -> &str {
        &self.domain
    }

    /// The local CA's certificate as PEM, if there is such a CA.
    pub fn local_ca(&self) -> Option<&str> {
        if let Source::Local(authority) = &self.source { Some(authority.certificate()) } else { None }
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.config.clone().into()
    }

    /// New connections get the next certificate as soon as there is one. Open ones are not disturbed.
    pub(crate) async fn keep_fresh(self) {
        let Self { current, mut source, .. } = self;
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            // The files may be on a file system that is slow to answer.
            let check = tokio::task::spawn_blocking(move || {
                let next = match &mut source {
                    Source::Files(files) => files.reload(Timestamp::now()),
                    Source::Local(authority) => authority.renew(Timestamp::now()),
                };
                (source, next)
            });
            let Ok((checked, next)) = check.await else { return };
            source = checked;
            match next {
                Some(Ok(certified)) => {
                    current.0.store(certified.into());
                    tracing::info!("serving a new TLS certificate");
                }
                Some(Err(error)) => tracing::warn!("keeping the old TLS certificate: {error}"),
                None => {}
            }
        }
    }
}
