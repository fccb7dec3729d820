//! Folders as tar archives. An archive that is unpacked here was made by a guest, so every part of it is hostile.

use std::{
    cell::Cell,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{FileTypeExt, OpenOptionsExt, symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use tar::{Archive, Builder, Entry, EntryType};

/// The most bytes between one entry's content and the next's. The tar crate holds long names in memory, however long.
const MAX_HEADERS: u64 = 1 << 20;

/// Why an archive was not unpacked.
#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("the sandbox sent a broken archive")]
    Malformed(#[source] io::Error),
    #[error("the sandbox sent the name {0:?}, which is not a plain path inside the folder")]
    Unsafe(PathBuf),
    #[error("cannot write {0:?}")]
    Write(PathBuf, #[source] io::Error),
}

/// The mode for a new file that has `remote` in the guest. The umask still applies.
pub(super) fn file_mode(remote: u32) -> u32 {
    remote & 0o777 | 0o600
}

/// Writes what is in `folder`, with modes, times and links. Sockets have no content, and tar has no form for them.
pub(super) fn pack(folder: &Path, writer: impl Write) -> io::Result<()> {
    let mut builder = Builder::new(io::BufWriter::with_capacity(64 << 10, writer));
    builder.follow_symlinks(false);
    builder.sparse(false);
    // The walk is done here so that an error can name its file.
    let mut pending = vec![PathBuf::new()];
    while let Some(inner) = pending.pop() {
        let named =
            |path: &Path, error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let listed = folder.join(&inner);
        for entry in fs::read_dir(&listed).map_err(|error| named(&listed, error))? {
            let entry = entry?;
            if entry.file_type()?.is_socket() {
                continue;
            }
            let name = inner.join(entry.file_name());
            builder.append_path_with_name(entry.path(), &name).map_err(|error| named(&entry.path(), error))?;
            if entry.file_type()?.is_dir() {
                pending.push(name);
            }
        }
    }
    builder.into_inner()?.flush()
}

/// Makes the folder `root` and fills it. Nothing is written outside it, and no link in it leads outside. `left_out`
/// is told of each entry that is skipped, and what it is.
pub(super) fn unpack(reader: impl Read, root: &Path, mut left_out: impl FnMut(&Path, &str)) -> Result<(), Error> {
    let root =
        fs::create_dir(root).and_then(|()| root.canonicalize()).map_err(|error| Error::Write(root.into(), error))?;
    let budget = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Budgeted { reader, budget: &budget });
    for entry in archive.entries().map_err(Error::Malformed)? {
        let mut entry = entry.map_err(Error::Malformed)?;
        budget.set(u64::MAX);
        let name = plain(&entry.path().map_err(Error::Malformed)?)?;
        if name.as_os_str().is_empty() {
            // The folder itself, which exists.
        } else if let Some(what) = place(&mut entry, &root, &name)? {
            left_out(&name, what);
        }
        budget.set(MAX_HEADERS);
    }
    // tar pads its output, and would die of a closed pipe.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(Error::Malformed)
}

/// Writes one entry, or says what kind of unwanted thing it is. Nothing that exists is opened or replaced.
fn place(entry: &mut Entry<'_, impl Read>, root: &Path, name: &Path) -> Result<Option<&'static str>, Error> {
    let path = under(root, name)?;
    let target = entry.link_name().map_err(Error::Malformed)?.unwrap_or_default().into_owned();
    let written = match entry.header().entry_type() {
        EntryType::Directory => fs::create_dir(path),
        EntryType::Regular => return write_file(entry, &path, name).map(|()| None),
        EntryType::Symlink if stays_inside(name, &target) => symlink(target, path),
        EntryType::Symlink => return Ok(Some("a link that may lead out of the folder")),
        EntryType::Link => {
            let original = under(root, &plain(&target)?)?;
            // A symbolic link that is safe at its own depth may not be at another.
            if !original.symlink_metadata().is_ok_and(|original| original.is_file()) {
                return Ok(Some("a hard link to something other than a file"));
            }
            fs::hard_link(original, path)
        }
        _ => return Ok(Some("not a file, a folder or a link")),
    };
    written.map(|()| None).map_err(|error| Error::Write(name.into(), error))
}

fn write_file(entry: &mut Entry<'_, impl Read>, path: &Path, name: &Path) -> Result<(), Error> {
    let cannot_write = |error| Error::Write(name.into(), error);
    let mode = file_mode(entry.header().mode().map_err(Error::Malformed)?);
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path).map_err(cannot_write)?;
    if io::copy(entry, &mut file).map_err(cannot_write)? != entry.size() {
        return Err(Error::Malformed(io::ErrorKind::UnexpectedEof.into()));
    }
    let modified =
        entry.header().mtime().ok().and_then(|time| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(time)));
    modified.map_or(Ok(()), |time| file.set_modified(time)).map_err(cannot_write)
}

/// The name without its dots, if it is relative and never goes up.
fn plain(name: &Path) -> Result<PathBuf, Error> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| if matches!(part, Component::Normal(_)) { Ok(part) } else { Err(Error::Unsafe(name.into())) })
        .collect()
}

/// The place of a plain name, if the way there is made of real folders.
fn under(root: &Path, name: &Path) -> Result<PathBuf, Error> {
    let path = root.join(name);
    let direct = path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent));
    if direct { Ok(path) } else { Err(Error::Unsafe(name.into())) }
}

/// Whether a link goes up only at its start, and not above the root. Going up later could undo a step through
/// another link; without that, a chain of such links stays inside too.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let parts = target.components().filter(|part| *part != Component::CurDir);
    let ups = parts.clone().take_while(|part| *part == Component::ParentDir).count();
    ups < link.components().count() && parts.skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

/// A reader that fails once it has given as many bytes as its budget holds.
struct Budgeted<'a, R> {
    reader: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for Budgeted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        let left = self.budget.get().checked_sub(len as u64);
        self.budget.set(left.ok_or_else(|| io::Error::other("an entry's headers are over 1 MiB"))?);
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use tar::Header;
    use tempfile::TempDir;

    use super::*;
    use EntryType::{Char, Directory, GNULongName, Link, Regular, Symlink};

    /// Entries as (type, name, link target or content), written without the tar crate's own checks.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for &(kind, name, rest) in entries {
            let (target, content) = if matches!(kind, Link | Symlink) { (rest, "") } else { ("", rest) };
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o6755);
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    /// Unpacks into `tree`, beside a file that must survive. Returns the names that were left out.
    fn unpacked(archive: &[u8]) -> (TempDir, Result<Vec<String>, Error>) {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("outside"), "mine").unwrap();
        let mut left_out = Vec::new();
        let outcome = unpack(archive, &dir.path().join("tree"), |name, _| left_out.push(name.display().to_string()));
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
        assert_eq!(fs::read_to_string(dir.path().join("outside")).unwrap(), "mine");
        assert_eq!(fs::metadata(dir.path().join("outside")).unwrap().nlink(), 1);
        (dir, outcome.map(|()| left_out))
    }

    #[test]
    fn a_packed_folder_unpacks_with_its_modes_links_and_long_names() {
        let (source, long) = (TempDir::new().unwrap(), "n".repeat(200));
        fs::create_dir_all(source.path().join("a/empty")).unwrap();
        fs::write(source.path().join(&long), "text").unwrap();
        fs::set_permissions(source.path().join(&long), fs::Permissions::from_mode(0o700)).unwrap();
        symlink(format!("../{long}"), source.path().join("a/link")).unwrap();
        std::os::unix::net::UnixListener::bind(source.path().join("socket")).unwrap();
        let mut packed = Vec::new();
        pack(source.path(), &mut packed).unwrap();

        let (dir, left_out) = unpacked(&packed);
        let link = dir.path().join("tree/a/link");
        assert_eq!(left_out.unwrap(), [""; 0]);
        assert!(link.is_symlink() && dir.path().join("tree/a/empty").is_dir());
        assert_eq!(fs::read_to_string(&link).unwrap(), "text");
        assert_eq!(fs::metadata(&link).unwrap().mode() & 0o7777, 0o700);
    }

    #[test]
    fn a_name_that_goes_up_or_through_a_link_is_refused() {
        for entries in [
            &[(Regular, "../outside", "theirs")][..],
            &[(Directory, "a", ""), (Regular, "a/../../new", "theirs")],
            &[(Link, "hard", "../outside")],
            &[(Symlink, "up", ".."), (Regular, "up/new", "theirs")],
            &[(Symlink, "here", "."), (Symlink, "here/up", "..")],
        ] {
            assert!(matches!(unpacked(&archive(entries)).1, Err(Error::Unsafe(_))), "{entries:?}");
        }
        assert!(matches!(plain(Path::new("/absolute")), Err(Error::Unsafe(_))));
    }

    #[test]
    fn devices_and_links_that_could_lead_out_are_left_out_and_named() {
        let (dir, left_out) = unpacked(&archive(&[
            (Directory, "./", ""),
            (Directory, "./a", ""),
            (Symlink, "./a/top", ".."),
            (Symlink, "chain", "a/top/.."),
            (Symlink, "absolute", "/"),
            (Symlink, "a/high", "../../outside"),
            (Link, "moved", "a/top"),
            (Char, "device", ""),
            (Regular, "setuid", "x"),
        ]));
        assert_eq!(left_out.unwrap(), ["chain", "absolute", "a/high", "moved", "device"]);
        assert_eq!(fs::read_dir(dir.path().join("tree")).unwrap().count(), 2);
        assert_eq!(fs::metadata(dir.path().join("tree/setuid")).unwrap().mode() & 0o7100, 0o100);
    }

    #[test]
    fn a_name_of_endless_length_or_a_cut_archive_is_refused() {
        let endless = archive(&[(GNULongName, "././@LongLink", &"n".repeat(2 << 20)), (Regular, "n", "")]);
        assert!(matches!(unpacked(&endless).1, Err(Error::Malformed(_))));
        assert!(matches!(unpacked(&archive(&[(Regular, "a", "content")])[..515]).1, Err(Error::Malformed(_))));
    }
}
