//! TLS towards a guest's `httpsPorts`. Nothing is verified: the link is private, and the guest chooses its own key.

use std::{io, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::provider;
use crate::socket::Socket;

pub(crate) struct GuestTls {
    h1: TlsConnector,
    h2_or_h1: TlsConnector,
}

impl GuestTls {
    pub(crate) fn new() -> Result<Self, Error> {
        let builder = ClientConfig::builder_with_provider(provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.dangerous();
        let mut config = builder.with_custom_certificate_verifier(Arc::new(Anyone)).with_no_client_auth();
        // Every guest has the same name, so one would be offered the session of another.
        config.resumption = Resumption::disabled();
        let offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self { h1: offering(&[b"http/1.1"]), h2_or_h1: offering(&[b"h2", b"http/1.1"]) })
    }

    pub(crate) async fn connect(&self, socket: Socket, offers_h2: bool) -> io::Result<TlsStream<Socket>> {
        let connector = if offers_h2 { &self.h2_or_h1 } else { &self.h1 };
        connector.connect(ServerName::try_from("localhost").map_err(io::Error::other)?, socket).await
    }
}

#[derive(Debug)]
struct Anyone;

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
