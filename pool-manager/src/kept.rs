//! Secrets that the first role to start makes, and that the data directory keeps.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use hotbed_protocol::Secret;

use crate::OpenError;

/// The file in the data directory that holds `secret_key`, unless that is set.
pub const SECRET_KEY_FILE: &str = "secret-key";

/// The secret in the file `name` of `dir`. A missing one is made.
pub fn kept_secret(dir: &Path, name: &str) -> Result<Secret, OpenError> {
    let path = dir.join(name);
    let failed = |source| OpenError::File { path: path.clone(), source };
    if !path.exists() {
        make(dir, &path).map_err(failed)?;
    }
    match fs::read_to_string(&path).map_err(failed)?.trim() {
        "" => Err(OpenError::EmptySecret(path)),
        text => Ok(text.to_owned().into()),
    }
}

fn make(dir: &Path, path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let file = tempfile::NamedTempFile::new_in(dir)?;
    fs::write(&file, Secret::random().expose())?;
    file.as_file().sync_all()?;
    // If another role was quicker, its secret stands.
    let _ = file.persist_noclobber(path);
    File::open(dir)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::{PoolManager, Settings};

    #[tokio::test]
    async fn a_pool_manager_that_is_given_no_key_keeps_one_for_its_owner_alone() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join(SECRET_KEY_FILE);
        PoolManager::open(Settings::default(), dir.path(), Secret::random()).await.unwrap();
        let made = fs::read_to_string(&file).unwrap();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(kept_secret(dir.path(), SECRET_KEY_FILE).unwrap().matches(made));

        fs::write(&file, "\n").unwrap();
        assert!(matches!(kept_secret(dir.path(), SECRET_KEY_FILE), Err(OpenError::EmptySecret(_))));
    }
}
