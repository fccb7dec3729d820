//! Walks and removes trees of any size, in bounded memory and without recursion: a stack overflow in PID 1 would end
//! the guest.

use std::{
    collections::BinaryHeap,
    ffi::{CString, OsString},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, Dir, Mode, OFlags, openat, unlinkat},
    io::Errno,
};

/// How many names of one folder are sorted at once. A larger folder is read once for each batch.
const BATCH_LEN: usize = 32_768;
/// As deep as a path can reach.
const MAX_REMOVE_DEPTH: usize = 2048;

/// Whether a path that was just seen has gone, or belongs to a process in `/proc` that has.
pub(super) fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ESRCH))
}

pub(crate) struct Found {
    pub(crate) path: PathBuf,
    pub(crate) is_dir: bool,
}

/// All under a folder, depth first and sorted by name. Links are not followed. A folder is read only after it has
/// been yielded.
pub(crate) struct Walk {
    levels: Vec<Level>,
    depth: usize,
    batch_len: usize,
}

struct Level {
    dir: PathBuf,
    /// The next names, last first, and whether each is a folder.
    batch: Vec<(OsString, bool)>,
    /// The name after which the next batch starts, unless this one is the last.
    resume: Option<OsString>,
}

impl Level {
    fn new(dir: PathBuf) -> Self {
        Self { dir, batch: Vec::new(), resume: Some(OsString::new()) }
    }

    fn read_batch(&mut self, after: &OsString, batch_len: usize) -> io::Result<()> {
        let mut smallest = BinaryHeap::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name();
            if name > *after {
                smallest.push((name, entry.file_type().is_ok_and(|kind| kind.is_dir())));
                if smallest.len() > batch_len {
                    smallest.pop();
                }
            }
        }
        self.resume = smallest.peek().filter(|_| smallest.len() == batch_len).map(|last| last.0.clone());
        self.batch = smallest.into_sorted_vec();
        self.batch.reverse();
        Ok(())
    }
}

impl Walk {
    pub(crate) fn new(root: PathBuf, depth: usize) -> Self {
        Self { levels: vec![Level::new(root)], depth, batch_len: BATCH_LEN }
    }
}

impl Iterator for Walk {
    type Item = io::Result<Found>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let level = self.levels.last_mut()?;
            if let Some((name, is_dir)) = level.batch.pop() {
                let path = level.dir.join(name);
                if is_dir && self.levels.len() < self.depth {
                    self.levels.push(Level::new(path.clone()));
                }
                return Some(Ok(Found { path, is_dir }));
            }
            match level.resume.take().map(|after| level.read_batch(&after, self.batch_len)) {
                None => drop(self.levels.pop()),
                Some(Err(error)) if !is_gone(&error) => return Some(Err(error)),
                Some(_) => {}
            }
        }
    }
}

/// Removes a path and all under it. Links are not followed, and a path that is missing is no error.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    let mut open: Vec<(Dir, CString)> = Vec::new();
    let mut next = Some(CString::new(path.as_os_str().as_bytes())?);
    loop {
        if let Some(name) = next.take() {
            let parent = open.last().map_or(Ok(CWD), |(dir, _)| dir.fd())?;
            match unlinkat(parent, &name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR) => {}
                Err(Errno::ISDIR) if open.len() == MAX_REMOVE_DEPTH => {
                    return Err(io::Error::other(format!("it is over {MAX_REMOVE_DEPTH} directories deep")));
                }
                Err(Errno::ISDIR) => {
                    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    match openat(parent, &name, flags, Mode::empty()) {
                        Err(Errno::NOENT) => {}
                        dir => open.push((Dir::new(dir?)?, name)),
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        let Some((dir, _)) = open.last_mut() else { return Ok(()) };
        if let Some(entry) = dir.read().transpose()? {
            next = Some(entry.file_name()).filter(|&name| name != c"." && name != c"..").map(CString::from);
        } else if let Some((_, name)) = open.pop() {
            match unlinkat(open.last().map_or(Ok(CWD), |(dir, _)| dir.fd())?, &name, AtFlags::REMOVEDIR) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn tree() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for file in ["e", "a/z", "a/b/c", "a.txt", "B", "d"] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        symlink("a", root.path().join("link")).unwrap();
        root
    }

    fn walk(root: &Path, depth: usize, batch_len: usize) -> Vec<String> {
        let walk = Walk { batch_len, ..Walk::new(root.into(), depth) };
        walk.map(|found| found.unwrap().path.strip_prefix(root).unwrap().display().to_string()).collect()
    }

    #[test]
    fn a_walk_is_sorted_and_depth_first_however_few_names_it_holds() {
        let root = tree();
        for batch_len in 1..8 {
            assert_eq!(walk(root.path(), 9, batch_len), ["B", "a", "a/b", "a/b/c", "a/z", "a.txt", "d", "e", "link"]);
        }
        assert_eq!(walk(root.path(), 1, 2), ["B", "a", "a.txt", "d", "e", "link"]);
        assert_eq!(walk(&root.path().join("link"), 1, 2), ["b", "z"]);
    }

    #[test]
    fn removing_a_tree_spares_what_its_links_lead_to() {
        let (doomed, spared) = (tree(), tree());
        symlink(spared.path(), doomed.path().join("a/out")).unwrap();
        remove(&spared.path().join("link")).unwrap();
        remove(doomed.path()).unwrap();
        remove(doomed.path()).unwrap();
        assert!(!doomed.path().exists());
        assert_eq!(walk(spared.path(), 9, 9), ["B", "a", "a/b", "a/b/c", "a/z", "a.txt", "d", "e"]);
    }
}
