//! Describes a path to a client.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use hotbed_protocol::envd::filesystem::{Entry, FileType};
use jiff::Timestamp;

use crate::{accounts::Accounts, files::metadata, paths::name_of};

pub(super) fn describe(path: &Path, accounts: &Accounts) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let is_symlink = own.is_symlink();
    let target = is_symlink.then(|| fs::metadata(path).ok()).flatten();
    let shown = target.as_ref().unwrap_or(&own);
    let resolved = is_symlink.then(|| {
        let dangling = |_| fs::read_link(path).map(|text| path.parent().unwrap_or(path).join(text));
        fs::canonicalize(path).or_else(dangling).ok()
    });
    // Python's datetime ends at the years 1 and 9999, and one such file would fail a whole listing.
    let seconds = own.mtime().clamp(-62_135_596_800, Timestamp::MAX.as_second());
    Ok(Entry {
        name: name_of(path),
        kind: match shown.file_type() {
            kind if kind.is_file() => FileType::File,
            kind if kind.is_dir() => FileType::Directory,
            kind if kind.is_symlink() => FileType::Symlink,
            _ => FileType::Unspecified,
        },
        path: path.to_string_lossy().into_owned(),
        size: own.size().try_into().unwrap_or(i64::MAX),
        mode: shown.mode() & 0o777,
        permissions: permissions(own.mode()),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_time: Timestamp::new(seconds, own.mtime_nsec() as i32).unwrap_or_default(),
        symlink_target: resolved.flatten().map(|target| target.to_string_lossy().into_owned()),
        metadata: metadata::read(path),
        is_symlink,
    })
}

fn permissions(mode: u32) -> String {
    let kind = match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        _ => '-',
    };
    let bits =
        "rwxrwxrwx".chars().enumerate().map(|(index, letter)| if mode & (0o400 >> index) != 0 { letter } else { '-' });
    std::iter::once(kind).chain(bits).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_link_has_the_type_and_mode_of_its_target_unless_it_has_none() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        fs::write(root.join("file"), "abc").unwrap();
        fs::set_permissions(root.join("file"), fs::Permissions::from_mode(0o4751)).unwrap();
        symlink("file", root.join("link")).unwrap();
        symlink("nothing", root.join("dangling")).unwrap();
        let [file, link, dangling] =
            ["file", "link", "dangling"].map(|name| describe(&root.join(name), &Accounts::load().unwrap()).unwrap());

        assert_eq!((file.size, file.mode, file.permissions.as_str(), file.is_symlink), (3, 0o751, "-rwxr-x--x", false));
        assert_eq!((link.kind, link.mode, link.is_symlink), (FileType::File, 0o751, true));
        assert_eq!(link.symlink_target, Some(file.path));
        assert_eq!(dangling.kind, FileType::Symlink);
        assert_eq!(dangling.symlink_target.as_deref(), root.join("nothing").to_str());
    }
}
