//! Writes an archive's entries into the image, with few system calls for each. An entry's last part is never followed.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::{
    fs::{
        AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid, XattrFlags, chmodat,
        chownat, fchmod, fchown, fgetxattr, flistxattr, fremovexattr, fsetxattr, fstat, futimens, linkat, lsetxattr,
        mkdirat, mknodat, openat, openat2, statat, symlinkat, unlinkat, utimensat,
    },
    io::Errno,
    process::umask,
};

use super::{
    Failure,
    archive::{Archive, Entry, Kind},
    root::{InTheWay, Owner, ROOT, make_folders},
};

/// As deep as a path can reach.
const MAX_DEPTH: usize = 2048;
/// As many bytes as the kernel lists.
const MAX_XATTR_NAMES: usize = 64 << 10;
const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub(super) struct Folder {
    pub(super) fd: OwnedFd,
    pub(super) inode: u64,
    /// Whether what is made in it gets its group, or its default permissions.
    passes_rights_on: bool,
}

pub(super) struct Tree {
    /// Of the parents that have to be made.
    owner: Owner,
    /// What becomes of a file where a folder goes, and the reverse.
    other_kind: InTheWay,
    /// Most entries share their folder with the one before.
    last: Option<(PathBuf, Rc<Folder>)>,
    /// Writing in a folder changes its time, so these are set at the end.
    times: Vec<(PathBuf, Timespec)>,
}

/// The absolute path that an archive's name stands for.
pub(super) fn path_of(name: &[u8]) -> io::Result<PathBuf> {
    let mut path = PathBuf::from("/");
    for part in name.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." if path.pop() => {}
            b".." => return Err(io::Error::other("the name leads out of the image")),
            _ => path.push(OsStr::from_bytes(part)),
        }
    }
    Ok(path)
}

/// Calls `write` with each entry, and names the one that fails.
pub(super) fn for_each(
    input: &mut dyn io::BufRead,
    mut write: impl FnMut(&mut Entry, &mut Archive) -> io::Result<()>,
) -> Result<(), Failure> {
    let mut archive = Archive::new(input);
    while let Some(mut entry) = archive.next().map_err(Failure::Archive)? {
        write(&mut entry, &mut archive).map_err(|cause| {
            let is_toolkit = matches!(cause.raw_os_error(), Some(libc::EXDEV | libc::EROFS | libc::EBUSY));
            let cause = if is_toolkit { io::Error::other("it leads to Hotbed's own files") } else { cause };
            Failure::Entry { name: String::from_utf8_lossy(&entry.name).into_owned(), cause }
        })?;
    }
    Ok(())
}

impl Folder {
    pub(super) fn open(path: &Path) -> rustix::io::Result<Self> {
        let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
        // From the working directory, which is the root.
        Self::new(openat2(CWD, path, FOLDER, Mode::empty(), resolve)?)
    }

    fn new(fd: OwnedFd) -> rustix::io::Result<Self> {
        let stat = fstat(&fd)?;
        let has_defaults = matches!(fgetxattr(&fd, c"system.posix_acl_default", &mut [0_u8; 1]), Err(Errno::RANGE));
        Ok(Self { fd, inode: stat.st_ino, passes_rights_on: has_defaults || stat.st_mode & libc::S_ISGID != 0 })
    }

    pub(super) fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let names = Dir::read_from(&self.fd)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        names.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))).collect()
    }

    /// Removes `name` and all under it, but for what `stays` in the folder of that inode, and the way to it.
    pub(super) fn remove(&self, name: &[u8], stays: &dyn Fn(u64, &[u8]) -> bool, depth: usize) -> io::Result<()> {
        let is_kept = stays(self.inode, name);
        let inner = match openat(&self.fd, name, FOLDER | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(()),
            Err(Errno::NOTDIR | Errno::LOOP) if is_kept => return Ok(()),
            Err(Errno::NOTDIR | Errno::LOOP) => return Ok(unlinkat(&self.fd, name, AtFlags::empty())?),
            _ if depth == MAX_DEPTH => return Err(io::Error::other(format!("it is over {MAX_DEPTH} folders deep"))),
            inner => Self::new(inner?)?,
        };
        inner.names()?.iter().try_for_each(|name| inner.remove(name, stays, depth + 1))?;
        match if is_kept { Ok(()) } else { unlinkat(&self.fd, name, AtFlags::REMOVEDIR) } {
            Ok(()) | Err(Errno::NOTEMPTY) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Tree {
    /// It clears the thread's umask.
    pub(super) fn new(owner: Owner, other_kind: InTheWay) -> Self {
        umask(Mode::empty());
        Self { owner, other_kind, last: None, times: Vec::new() }
    }

    /// Opens a folder, which is made if it is missing.
    pub(super) fn folder(&mut self, path: &Path) -> io::Result<Rc<Folder>> {
        if let Some((_, folder)) = self.last.as_ref().filter(|(last, _)| last.as_os_str() == path.as_os_str()) {
            return Ok(folder.clone());
        }
        let folder = Rc::new(match Folder::open(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => {
                make_folders(path, self.owner, self.other_kind)?;
                Folder::open(path)?
            }
            opened => opened?,
        });
        self.last = Some((path.to_owned(), folder.clone()));
        Ok(folder)
    }

    /// To be called when something was removed, since a path may lead elsewhere now.
    pub(super) fn forget(&mut self) {
        self.last = None;
    }

    /// Puts the entry at `path`, in place of what is there, and gives the inode of its folder. A folder is merged
    /// with a folder. The target of a hard link is an absolute path.
    pub(super) fn put(&mut self, path: &Path, entry: &Entry, archive: &mut Archive) -> io::Result<u64> {
        let name = match path.file_name() {
            Some(name) => name.as_bytes(),
            None if matches!(entry.kind, Kind::Folder) => b".",
            None => return Err(io::Error::other("the root has to be a folder")),
        };
        let parent = self.folder(path.parent().unwrap_or(path))?;
        let (at, mode) = (&parent.fd, Mode::from_raw_mode(entry.mode));
        let (uid, gid) = (Some(Uid::from_raw(entry.owner.0)), Some(Gid::from_raw(entry.owner.1)));
        let (time, link) = (times(entry.mtime), AtFlags::SYMLINK_NOFOLLOW);
        // A change of owner clears the set-id bits and the capabilities, so it comes before them.
        match &entry.kind {
            Kind::File(len, extents) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(self.replace(&parent, name, || openat(at, name, flags, mode))?);
                archive.fill(&file, *len, extents)?;
                if entry.owner != ROOT || parent.passes_rights_on {
                    fchown(&file, uid, gid)?;
                }
                if entry.mode > 0o777 || parent.passes_rights_on {
                    fchmod(&file, mode)?;
                }
                set_xattrs(entry, |key, value| fsetxattr(&file, key, value, XattrFlags::empty()))?;
                futimens(&file, &time)?;
            }
            Kind::Folder => {
                let open = || openat(at, name, FOLDER | OFlags::NOFOLLOW, Mode::empty());
                let folder = self.replace(&parent, name, || match mkdirat(at, name, mode) {
                    Err(Errno::EXIST) => open().map_err(|_| Errno::EXIST).and_then(clear_xattrs),
                    made => made.and_then(|()| open()),
                })?;
                fchown(&folder, uid, gid)?;
                fchmod(&folder, mode)?;
                set_xattrs(entry, |key, value| fsetxattr(&folder, key, value, XattrFlags::empty()))?;
                self.times.push((path.to_owned(), entry.mtime));
                self.last = Some((path.to_owned(), Rc::new(Folder::new(folder)?)));
            }
            Kind::HardLink(target) => {
                let target = Path::new(OsStr::from_bytes(target));
                let found = statat(CWD, target, link)
                    .map_err(|error| io::Error::other(format!("it is a link to {target:?}: {error}")))?;
                if !statat(at, name, link).is_ok_and(|there| there.st_ino == found.st_ino) {
                    self.replace(&parent, name, || linkat(CWD, target, at, name, AtFlags::empty()))?;
                }
            }
            Kind::Symlink(target) => self.replace(&parent, name, || symlinkat(&target[..], at, name))?,
            Kind::Node(kind, device) => self.replace(&parent, name, || mknodat(at, name, *kind, mode, *device))?,
        }
        if matches!(entry.kind, Kind::Symlink(_) | Kind::Node(..)) {
            chownat(at, name, uid, gid, link)?;
            if matches!(entry.kind, Kind::Node(..)) {
                chmodat(at, name, mode, AtFlags::empty())?;
            }
            set_xattrs(entry, |key, value| lsetxattr(path, key, value, XattrFlags::empty()))?;
            utimensat(at, name, &time, link)?;
        }
        Ok(parent.inode)
    }

    fn replace<T>(&mut self, parent: &Folder, name: &[u8], make: impl Fn() -> rustix::io::Result<T>) -> io::Result<T> {
        match make() {
            Err(Errno::EXIST) => {}
            made => return Ok(made?),
        }
        self.forget();
        match unlinkat(&parent.fd, name, AtFlags::empty()) {
            Err(Errno::ISDIR) if self.other_kind == InTheWay::Goes => parent.remove(name, &|_, _| false, 0)?,
            Err(Errno::ISDIR) => return Err(io::Error::other("a folder of that name is in the way")),
            removed => removed?,
        }
        Ok(make()?)
    }

    pub(super) fn finish(self) -> Result<(), Failure> {
        for (path, mtime) in self.times {
            // A later entry may have taken its place.
            let link = AtFlags::SYMLINK_NOFOLLOW;
            if statat(CWD, &path, link).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_dir()) {
                utimensat(CWD, &path, &times(mtime), link)
                    .map_err(|cause| Failure::Entry { name: path.display().to_string(), cause: cause.into() })?;
            }
        }
        Ok(())
    }
}

fn times(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

fn set_xattrs(entry: &Entry, set: impl Fn(&[u8], &[u8]) -> rustix::io::Result<()>) -> io::Result<()> {
    for (key, value) in &entry.xattrs {
        match set(key, value) {
            // Those of other systems, and those that Linux allows on files and folders alone.
            Ok(()) | Err(Errno::NOTSUP) => {}
            Err(Errno::PERM) if key.starts_with(b"user.") => {}
            Err(error) => {
                return Err(io::Error::other(format!("its attribute {:?}: {error}", String::from_utf8_lossy(key))));
            }
        }
    }
    Ok(())
}

fn clear_xattrs(folder: OwnedFd) -> rustix::io::Result<OwnedFd> {
    let mut buffer = [MaybeUninit::uninit(); MAX_XATTR_NAMES];
    let (keys, _) = flistxattr(&folder, &mut buffer)?;
    for key in keys.split(|&byte| byte == 0).filter(|key| !key.is_empty()) {
        // A security module may insist on its label.
        let _ = fremovexattr(&folder, key);
    }
    Ok(folder)
}
