//! Whom a request acts for, and what its paths mean.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, lchown},
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use hotbed_protocol::envd::{Code, RpcError};

use crate::{
    accounts::{Accounts, User},
    guest::Life,
};

/// The user of a request. File operations run as root all the same: the user gives the home and the owner.
pub(crate) struct Caller {
    pub(crate) user: User,
    pub(crate) accounts: Accounts,
    pub(crate) life: Arc<Life>,
}

impl Caller {
    /// Reads the disk.
    pub(crate) fn find(life: Arc<Life>, name: Option<&str>) -> Result<Self, RpcError> {
        let accounts = Accounts::load()?;
        let user = accounts.user(name.filter(|name| !name.is_empty()).unwrap_or(&life.default_user))?;
        Ok(Self { user, accounts, life })
    }

    pub(crate) fn resolve(&self, path: &str) -> Result<PathBuf, RpcError> {
        resolve(path, &self.user.home, self.life.default_workdir.as_deref())
    }

    /// Makes `dir` and its missing parents, all owned by the user.
    pub(crate) fn make_dirs(&self, dir: &Path) -> io::Result<()> {
        let missing: Vec<_> = dir.ancestors().take_while(|dir| fs::metadata(dir).is_err()).collect();
        for dir in missing.into_iter().rev() {
            match DirBuilder::new().mode(0o755).create(dir) {
                Ok(()) => allow_fixed_owner(lchown(dir, Some(self.user.uid), Some(self.user.gid)))?,
                // Another request made it meanwhile.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists && dir.is_dir() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(crate) fn make_parents(&self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), |parent| self.make_dirs(parent))
    }
}

/// Some file systems, such as `/proc`, have owners that cannot be changed. Writing there is still of use.
pub(crate) fn allow_fixed_owner(changed: io::Result<()>) -> io::Result<()> {
    match changed {
        Err(error) if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported) => Ok(()),
        changed => changed,
    }
}

fn resolve(path: &str, home: &Path, workdir: Option<&str>) -> Result<PathBuf, RpcError> {
    let path = if path.is_empty() { workdir.unwrap_or("") } else { path };
    if path.len() >= libc::PATH_MAX as usize {
        return Err(RpcError::new(Code::InvalidArgument, format!("a path of {} bytes is too long", path.len())));
    }
    if path.contains('\0') {
        return Err(RpcError::new(Code::InvalidArgument, format!("the path {path:?} holds a NUL character")));
    }
    let path = Path::new(path);
    if path.is_absolute() {
        return Ok(path.components().collect());
    }
    let mut resolved: PathBuf = home.components().collect();
    for component in path.strip_prefix("~").unwrap_or(path).components() {
        match component {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir => drop(resolved.pop()),
            _ => {}
        }
    }
    Ok(resolved)
}

/// The last component, as clients show it.
pub(crate) fn name_of(path: &Path) -> String {
    path.components().next_back().map_or_else(String::new, |name| name.as_os_str().to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(path: &str, workdir: Option<&str>) -> String {
        resolve(path, Path::new("/home/user/"), workdir).unwrap().display().to_string()
    }

    #[test]
    fn only_an_empty_path_means_the_workdir() {
        assert_eq!(resolved("", Some("/code")), "/code");
        assert_eq!(resolved("", Some("project")), "/home/user/project");
        assert_eq!(resolved("", None), "/home/user");
        assert_eq!(resolved(".", Some("/code")), "/home/user");
    }

    #[test]
    fn relative_paths_start_at_home() {
        for (path, expected) in [
            ("~", "/home/user"),
            ("~//a/", "/home/user/a"),
            ("./a/../b", "/home/user/b"),
            ("~other", "/home/user/~other"),
            ("../../../../etc", "/etc"),
            ("/a//b/./c/", "/a/b/c"),
        ] {
            assert_eq!(resolved(path, Some("/code")), expected, "{path}");
        }
    }

    #[test]
    fn text_that_no_file_can_be_named_by_is_refused() {
        for path in ["a\0b", &"a/".repeat(3000)] {
            assert_eq!(resolve(path, Path::new("/"), None).unwrap_err().code, Code::InvalidArgument);
        }
    }
}
