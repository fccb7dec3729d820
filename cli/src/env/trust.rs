//! Puts the local CA's certificate where clients can read it, which in the data directory they cannot.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::Context;

/// Where distributions keep the public CAs.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub(super) struct Trust {
    /// The local CA alone.
    pub(super) ca: PathBuf,
    /// With the system's CAs, for clients that take one file in place of those.
    pub(super) bundle: PathBuf,
}

/// Writes both files in `{data_dir}-trust`. If that cannot be, they go in the data directory, for root alone.
pub(super) fn publish(data_dir: &Path, ca: &str) -> anyhow::Result<Trust> {
    let mut beside = data_dir.components().as_path().as_os_str().to_owned();
    beside.push("-trust");
    write(Path::new(&beside), ca)
        .or_else(|_| write(&data_dir.join("trust"), ca))
        .with_context(|| format!("cannot write the local CA's certificate in {}", data_dir.display()))
}

fn write(dir: &Path, ca: &str) -> io::Result<Trust> {
    if fs::create_dir(dir).is_ok() {
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    }
    // In a shared folder such as /tmp, another user could have made it, and would choose whom clients trust.
    let found = dir.symlink_metadata()?;
    if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o022 != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let system = SYSTEM_BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
    let put = |name: &str, text: &[u8]| {
        let (mut file, path) = (tempfile::NamedTempFile::new_in(dir)?, dir.join(name));
        file.write_all(text)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&path)?;
        io::Result::Ok(path)
    };
    Ok(Trust { ca: put("ca.pem", ca.as_bytes())?, bundle: put("bundle.pem", &[ca.as_bytes(), &system].concat())? })
}
