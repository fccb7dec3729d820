//! Applies an OCI layer to the files of those below it, and unpacks the toolkit.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, BufRead},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use hotbed_protocol::guest::TOOLKIT_DIR;
use rustix::io::Errno;

use super::{
    Failure, Room,
    archive::{Archive, Entry, Kind},
    root::{self, InTheWay, ROOT},
    tree::{self, Folder, Tree, path_of},
};
use crate::boot::Step;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// AUFS left its own records in old layers, under names that start so.
const BOOKKEEPING: &[u8] = b"/.wh..wh.";

struct Layer {
    tree: Tree,
    /// The names that this layer has written, by the inode of their folder. Its whiteouts hide none of them.
    own: HashMap<u64, HashSet<Box<[u8]>>>,
}

pub(super) fn apply(input: &mut dyn BufRead, room: Room) -> Result<(), Failure> {
    root::guard_toolkit()?;
    // It comes with a new filesystem, and is no part of the image. One that holds anything stays.
    let _ = fs::remove_dir("/lost+found");
    let mut layer = Layer { tree: Tree::new(ROOT, InTheWay::Goes), own: HashMap::new() };
    tree::for_each(input, |entry, archive| {
        room(archive.stored())?;
        layer.take(entry, archive)
    })?;
    layer.tree.finish()
}

pub(super) fn equip(input: &mut dyn BufRead, room: Room) -> Result<(), Failure> {
    let remove = |root: Folder| root.remove(&TOOLKIT_DIR.as_bytes()[1..], &|_, _| false, 0);
    Folder::open(Path::new("/")).map_err(io::Error::from).and_then(remove).step("remove the old toolkit")?;
    let within = |name: &[u8]| {
        let path = path_of(name)?;
        io::Result::Ok(Path::new(TOOLKIT_DIR).components().chain(path.components().skip(1)).collect::<PathBuf>())
    };
    let mut tree = Tree::new(ROOT, InTheWay::Goes);
    tree::for_each(input, |entry, archive| {
        room(archive.stored())?;
        if let Kind::HardLink(target) = &mut entry.kind {
            *target = within(target)?.into_os_string().into_vec();
        }
        tree.put(&within(&entry.name)?, entry, archive).map(drop)
    })?;
    tree.finish()
}

impl Layer {
    fn take(&mut self, entry: &mut Entry, archive: &mut Archive) -> io::Result<()> {
        let path = path_of(&entry.name)?;
        // An image that was exported from a sandbox has a toolkit of its own.
        if path.starts_with(TOOLKIT_DIR) {
            return Ok(());
        }
        let (folder, name) = (path.parent().unwrap_or(&path), path.file_name().unwrap_or_default().as_bytes());
        if name == OPAQUE {
            let opened = self.tree.folder(folder)?;
            return opened.names()?.iter().try_for_each(|name| self.hide(folder, &opened, name));
        }
        if path.as_os_str().as_bytes().windows(BOOKKEEPING.len()).any(|part| part == BOOKKEEPING) {
            return Ok(());
        }
        match name.strip_prefix(WHITEOUT) {
            Some(b"" | b"." | b"..") => Err(io::Error::other("a whiteout has to name something in its folder")),
            Some(hidden) => match Folder::open(folder) {
                Err(Errno::NOENT | Errno::NOTDIR) => Ok(()),
                opened => self.hide(folder, &opened?, hidden),
            },
            None => {
                if let Kind::HardLink(target) = &mut entry.kind {
                    *target = path_of(target)?.into_os_string().into_vec();
                }
                let inode = self.tree.put(&path, entry, archive)?;
                self.own.entry(inode).or_default().insert(name.into());
                Ok(())
            }
        }
    }

    /// Removes what the lower layers have at `name`.
    fn hide(&mut self, path: &Path, folder: &Folder, name: &[u8]) -> io::Result<()> {
        if path == Path::new("/") && name == &TOOLKIT_DIR.as_bytes()[1..] {
            return Ok(());
        }
        self.tree.forget();
        folder.remove(name, &|inode, name| self.own.get(&inode).is_some_and(|names| names.contains(name)), 0)
    }
}
