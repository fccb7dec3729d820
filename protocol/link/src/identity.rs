//! The one key that every member derives from the cluster token, and that each demands of the other end.

use std::sync::Arc;

use hotbed_protocol::Secret;
use ring::hkdf::{HKDF_SHA256, Salt};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, ServerConfig,
    SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};

/// What stands before the seed in an Ed25519 key's PKCS #8 form (RFC 8410).
const PKCS8_HEAD: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
}

/// Admits the raw public key (RFC 7250) that this end has itself.
#[derive(Debug)]
struct SameKey {
    key: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Identity {
    pub(crate) fn of(token: &Secret) -> Result<Self, Error> {
        let (root, mut seed) = (Salt::new(HKDF_SHA256, b"hotbed").extract(token.expose().as_bytes()), [0; 32]);
        let derived = root.expand(&[b"link"], HKDF_SHA256).and_then(|key| key.fill(&mut seed));
        derived.map_err(|_| Error::General("cannot derive a key".into()))?;
        #[expect(deprecated, reason = "it is the one provider that is built")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let pkcs8 = PrivateKeyDer::Pkcs8([&PKCS8_HEAD[..], &seed].concat().into());
        let private = provider.key_provider.load_private_key(pkcs8)?;
        let key = private.public_key().ok_or(Error::General("the key has no public half".into()))?.into_owned();
        let own = Arc::new(CertifiedKey::new(vec![key.to_vec().into()], private));
        let verifier = Arc::new(SameKey { key, algorithms: provider.signature_verification_algorithms });
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own.clone())));
        let server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }
}

impl SameKey {
    fn admit(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        if presented[..] == self.key[..] { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// The methods that both of rustls's verifiers have.
macro_rules! checks_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.admit(presented).map(|()| ServerCertVerified::assertion())
    }

    checks_signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.admit(presented).map(|()| ClientCertVerified::assertion())
    }

    checks_signatures!();
}
