//! A certificate and its key in files that something else renews.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::extensions::GeneralName;

use super::{TlsError, provider};

const MAX_FILE: u64 = 1 << 20;

pub(super) struct Files {
    certificate: PathBuf,
    key: PathBuf,
    /// What the files held at the last look, and what the certificate in use came from.
    seen: Option<Texts>,
    serving: Texts,
    complaint: Option<String>,
}

/// The certificate's, and the key's.
type Texts = [Vec<u8>; 2];

pub(super) struct Loaded {
    pub(super) certified: CertifiedKey,
    /// `example.com`, for `*.example.com`.
    pub(super) wildcard_of: Option<String>,
}

impl std::fmt::Debug for Files {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Files").field("certificate", &self.certificate).finish_non_exhaustive()
    }
}

impl Files {
    pub(super) fn open(certificate: &Path, key: &Path, now: Timestamp) -> Result<(Self, Loaded), TlsError> {
        let serving = [read(certificate)?, read(key)?];
        let files = Self { certificate: certificate.into(), key: key.into(), seen: None, serving, complaint: None };
        let loaded = files.parse(&files.serving, now)?;
        Ok((files, loaded))
    }

    /// Gives a new pair once it has stayed the same for two looks, or a problem that has not been given yet.
    pub(super) fn reload(&mut self, now: Timestamp) -> Option<Result<CertifiedKey, TlsError>> {
        let problem = match read(&self.certificate).and_then(|certificate| Ok([certificate, read(&self.key)?])) {
            Ok(texts) if texts == self.serving => {
                self.complaint = None;
                return None;
            }
            Ok(texts) if self.seen.as_ref() != Some(&texts) => {
                self.seen = Some(texts);
                return None;
            }
            Ok(texts) => match self.parse(&texts, now) {
                Ok(loaded) => {
                    self.serving = texts;
                    return Some(Ok(loaded.certified));
                }
                Err(problem) => problem,
            },
            Err(problem) => problem,
        };
        let complaint = Some(problem.to_string());
        (std::mem::replace(&mut self.complaint, complaint) != self.complaint).then_some(Err(problem))
    }

    fn parse(&self, [chain, key]: &Texts, now: Timestamp) -> Result<Loaded, TlsError> {
        let bad_certificate = |problem: &str| TlsError::content(&self.certificate, problem);
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>();
        let chain = chain.map_err(|_| bad_certificate("is cut short, or is not PEM"))?;
        let first = chain.first().ok_or_else(|| bad_certificate("holds no PEM certificate"))?;
        let (_, leaf) = x509_parser::parse_x509_certificate(first).map_err(|_| bad_certificate("is not X.509"))?;
        let validity = leaf.validity();
        if !(validity.not_before.timestamp()..=validity.not_after.timestamp()).contains(&now.as_second()) {
            return Err(bad_certificate(&format!(
                "is valid only from {} to {}",
                validity.not_before, validity.not_after
            )));
        }
        let names = leaf.subject_alternative_name().ok().flatten().map(|names| names.value.general_names.iter());
        let wildcard_of = names.into_iter().flatten().find_map(|name| match name {
            GeneralName::DNSName(name) => name.strip_prefix("*.").map(str::to_owned),
            _ => None,
        });
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| TlsError::content(&self.key, "holds no whole PEM private key that is not encrypted"))?;
        let certified = CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                TlsError::content(&self.key, format!("is not the key of {}", self.certificate.display()))
            }
            _ => TlsError::content(&self.key, format!("cannot be used with its certificate: {error}")),
        })?;
        Ok(Loaded { certified, wildcard_of })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, TlsError> {
    let mut text = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut text)).map_err(TlsError::file(path))?;
    if text.len() as u64 > MAX_FILE { Err(TlsError::content(path, "is over the limit of 1 MiB")) } else { Ok(text) }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rcgen::{CertificateParams, KeyPair, date_time_ymd};

    use super::*;

    /// Valid through the year 2030.
    fn pair() -> [String; 2] {
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::new(["*.a.test".into()]).unwrap());
        (params.not_before, params.not_after) = (date_time_ymd(2030, 1, 1), date_time_ymd(2031, 1, 1));
        [params.self_signed(&key).unwrap().pem(), key.serialize_pem()]
    }

    #[test]
    fn only_a_whole_matching_and_current_pair_replaces_the_old_one_and_each_problem_is_told_once() {
        let dir = tempfile::tempdir().unwrap();
        let paths = ["certificate", "key"].map(|name| dir.path().join(name));
        let write = |texts: [&str; 2]| paths.iter().zip(texts).for_each(|(path, text)| fs::write(path, text).unwrap());
        let at = |year: &str| format!("{year}-06-01T00:00:00Z").parse().unwrap();
        let ([old, old_key], [new, new_key]) = (pair(), pair());
        write([&old, &old_key]);
        let (mut files, loaded) = Files::open(&paths[0], &paths[1], at("2030")).unwrap();
        assert_eq!(loaded.wildcard_of.as_deref(), Some("a.test"));

        let mut told = |texts: [&str; 2], year| {
            write(texts);
            let told = (0..4).filter_map(|_| files.reload(at(year)));
            told.map(|told| told.map_or_else(|error| error.to_string(), |_| "loaded".into())).collect::<Vec<_>>()
        };
        assert!(told([&old, &old_key], "2030").is_empty());
        for (texts, year, expected) in [
            ([&new[..], &old_key], "2030", "is not the key of"),
            ([&new[..new.len() / 2], &new_key], "2030", "cut short"),
            (["", &new_key], "2030", "no PEM certificate"),
            ([&new, &new_key[..50]], "2030", "no whole PEM private key"),
            ([&new, &new_key], "2029", "valid only from"),
            ([&new, &new_key], "2030", "loaded"),
        ] {
            let told = told(texts, year);
            assert!(matches!(&told[..], [one] if one.contains(expected)), "{told:?} for {expected:?}");
        }
    }
}
