//! A CA for development. It can vouch only for its node's domain and for loopback, so trusting it risks nothing else.

use std::{
    fs::{self, DirBuilder},
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr},
    os::unix::fs::DirBuilderExt,
    path::Path,
    time::Duration,
};

use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::{pki_types::PrivateKeyDer, sign::CertifiedKey};

use super::{TlsError, provider};

const DAY: Duration = Duration::from_secs(86_400);
const CA_DAYS: u32 = 3650;
const LEAF_DAYS: u32 = 30;
const RENEW_AFTER_DAYS: u32 = 15;
const CERTIFICATE_BEGINS: &str = "-----BEGIN CERTIFICATE-----";

#[derive(Debug)]
pub(super) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    domain: String,
    /// When the last certificate was issued.
    issued: Timestamp,
}

impl Authority {
    /// Each domain has a CA of its own, as one file with the key and then the certificate.
    pub(super) fn open(dir: &Path, domain: &str, now: Timestamp) -> Result<Self, TlsError> {
        let path = dir.join(format!("{domain}.key"));
        if !path.exists() {
            keep(dir, &path, &create(domain, now)?).map_err(TlsError::file(&path))?;
        }
        let text = fs::read_to_string(&path).map_err(TlsError::file(&path))?;
        let unusable = || TlsError::content(&path, "is damaged or has expired; remove it, and a new CA is made");
        let (key, certificate) = text.split_at(text.find(CERTIFICATE_BEGINS).ok_or_else(unusable)?);
        let issuer = KeyPair::from_pem(key).and_then(|key| Issuer::from_ca_cert_pem(certificate, key));
        let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).map_err(|_| unusable())?;
        if !pem.parse_x509().is_ok_and(|parsed| now.as_second() < parsed.validity().not_after.timestamp()) {
            return Err(unusable());
        }
        let issuer = issuer.map_err(|_| unusable())?;
        Ok(Self { issuer, certificate: certificate.into(), domain: domain.into(), issued: now })
    }

    pub(super) fn certificate(&self) -> &str {
        &self.certificate
    }

    /// The edge's certificate. Its key never leaves memory.
    pub(super) fn issue(&mut self, now: Timestamp) -> Result<CertifiedKey, TlsError> {
        self.issued = now;
        let names = [&format!("*.{}", self.domain), &self.domain, "localhost", "127.0.0.1", "::1"];
        let mut params = CertificateParams::new(names.map(str::to_owned))?;
        describe(&mut params, "Hotbed edge", now, LEAF_DAYS);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        Ok(CertifiedKey::from_der(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()), &provider())?)
    }

    /// A new certificate, if the last is half used up or the clock has gone back to before it.
    pub(super) fn renew(&mut self, now: Timestamp) -> Option<Result<CertifiedKey, TlsError>> {
        let is_fresh = (self.issued - DAY..self.issued + DAY * RENEW_AFTER_DAYS).contains(&now);
        (!is_fresh).then(|| self.issue(now))
    }
}

fn create(domain: &str, now: Timestamp) -> Result<String, rcgen::Error> {
    let (key, mut params) = (KeyPair::generate()?, CertificateParams::default());
    // Clients find an issuer by its name, so each CA needs its own.
    let tag = u32::from_be_bytes(hotbed_protocol::random_bytes());
    describe(&mut params, &format!("Hotbed local CA {tag:08x}"), now, CA_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let permitted_subtrees = vec![
        GeneralSubtree::DnsName(domain.into()),
        GeneralSubtree::DnsName("localhost".into()),
        GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(Ipv4Addr::LOCALHOST.into(), 32)),
        GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(Ipv6Addr::LOCALHOST.into(), 128)),
    ];
    params.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    Ok(key.serialize_pem() + &params.self_signed(&key)?.pem())
}

/// It is valid from a day ago, for clients whose clocks are behind.
fn describe(params: &mut CertificateParams, name: &str, now: Timestamp, days: u32) {
    let now = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.as_second().unsigned_abs());
    (params.not_before, params.not_after) = (now - DAY, now + DAY * days);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
}

/// Writes a file that only its owner can read, whole or not at all. If another process was quicker, its file stands.
fn keep(dir: &Path, path: &Path, text: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
        _ => fs::File::open(dir)?.sync_all(),
    }
}

#[cfg(test)]
mod tests {
    use rustls::{
        RootCertStore,
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::{CertificateDer, UnixTime, pem::PemObject},
    };

    use super::*;

    fn is_trusted(ca: &str, leaf: &CertifiedKey, name: &'static str, at: Timestamp) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(ca.as_bytes()).unwrap()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().into());
        let at = UnixTime::since_unix_epoch(Duration::from_secs(at.as_second().unsigned_abs()));
        verifier.build().unwrap().verify_server_cert(&leaf.cert[0], &[], &name.try_into().unwrap(), &[], at).is_ok()
    }

    #[test]
    fn the_ca_lasts_across_starts_and_renews_its_certificate_long_before_that_expires() {
        let (dir, start) = (tempfile::tempdir().unwrap(), Timestamp::now());
        let ca = Authority::open(dir.path(), "dev.test", start).unwrap().certificate;
        let mut authority = Authority::open(dir.path(), "dev.test", start).unwrap();
        let (mut leaf, mut renewals) = (authority.issue(start).unwrap(), 0);
        assert!(!is_trusted(&ca, &leaf, "80-a.dev.test", start + DAY * (LEAF_DAYS + 1)));
        for now in (0..100).map(|day| start + DAY * day) {
            if let Some(next) = authority.renew(now) {
                (leaf, renewals) = (next.unwrap(), renewals + 1);
            }
            assert!(is_trusted(&ca, &leaf, "80-a.dev.test", now + DAY * 7) && is_trusted(&ca, &leaf, "::1", now));
        }
        assert_eq!(renewals, 99 / RENEW_AFTER_DAYS);
        assert!(Authority::open(dir.path(), "dev.test", start + DAY * (CA_DAYS + 1)).is_err());
    }

    #[test]
    fn the_ca_cannot_vouch_for_another_domain() {
        let (dir, now) = (tempfile::tempdir().unwrap(), Timestamp::now());
        let mut authority = Authority::open(dir.path(), "dev.test", now).unwrap();
        for (domain, name, trusted) in [("a.dev.test", "x.a.dev.test", true), ("bank.test", "www.bank.test", false)] {
            authority.domain = domain.into();
            let leaf = authority.issue(now).unwrap();
            assert_eq!(is_trusted(authority.certificate(), &leaf, name, now), trusted, "{name}");
        }
    }
}
