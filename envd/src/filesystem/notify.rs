//! Turns inotify's events for a tree into a bounded queue of changes. All of it may block.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::OsStr,
    io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use hotbed_protocol::envd::{Code, RpcError, filesystem::EventType};
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};

use super::tree::{Walk, is_gone};
use crate::rpc::{exhausted, internal};

/// What the changes that nobody has collected may take, counting each as its name and `CHANGE_OVERHEAD`.
const MAX_QUEUE_BYTES: usize = 1 << 20;
const CHANGE_OVERHEAD: usize = 48;
/// How many events one turn takes from the kernel: as many as it queues.
const MAX_EVENTS_AT_ONCE: usize = 16_384;

/// A path relative to the root, and what happened to it.
pub(super) type Change = (PathBuf, EventType);

pub(super) struct Notifier {
    fd: Arc<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    /// The folder of each watch descriptor, relative to the root.
    dirs: BTreeMap<i32, PathBuf>,
    queue: VecDeque<Change>,
    queue_bytes: usize,
    /// Why changes after those in the queue are missing.
    failure: Option<RpcError>,
}

impl Notifier {
    pub(super) fn new(root: PathBuf, recursive: bool) -> Result<Self, RpcError> {
        let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(|error| cannot_watch(&root, error.into()))?;
        let (dirs, queue) = (BTreeMap::new(), VecDeque::new());
        let mut notifier = Self { fd: Arc::new(fd), root, recursive, dirs, queue, queue_bytes: 0, failure: None };
        notifier.watch_tree(Path::new(""), false).map_err(|error| cannot_watch(&notifier.root, error))?;
        Ok(notifier)
    }

    /// Readable when [`Self::collect`] has work.
    pub(super) fn fd(&self) -> Arc<OwnedFd> {
        self.fd.clone()
    }

    /// Queues what has happened so far. Returns whether the kernel has no more.
    pub(super) fn collect(&mut self) -> bool {
        let (fd, mut buffer) = (self.fd(), [MaybeUninit::uninit(); 8192]);
        let mut events = inotify::Reader::new(&*fd, &mut buffer);
        let mut taken = 0;
        while self.failure.is_none() && (taken < MAX_EVENTS_AT_ONCE || !events.is_buffer_empty()) {
            match events.next() {
                Ok(event) => {
                    let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
                    self.handle(event.wd(), event.events(), name);
                }
                Err(Errno::AGAIN) => return true,
                Err(error) => self.failure = Some(internal(format!("cannot read the changes: {error}"))),
            }
            taken += 1;
        }
        self.failure.is_some()
    }

    /// Up to `limit` changes, oldest first. A failure is told once all that came before it has been taken.
    pub(super) fn take(&mut self, limit: usize) -> Result<Vec<Change>, RpcError> {
        if let Some(failure) = self.failure.as_ref().filter(|_| self.queue.is_empty()) {
            return Err(failure.clone());
        }
        let changes: Vec<_> = self.queue.drain(..limit.min(self.queue.len())).collect();
        self.queue_bytes -= changes.iter().map(cost).sum::<usize>();
        Ok(changes)
    }

    fn handle(&mut self, wd: i32, flags: ReadFlags, name: Option<&OsStr>) {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return self.overflow();
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.dirs.remove(&wd);
            return;
        }
        let path = match (self.dirs.get(&wd), name) {
            (Some(dir), Some(name)) => dir.join(name),
            (Some(dir), None) if dir.as_os_str().is_empty() => PathBuf::from("."),
            // What happens to any other folder is also reported by its parent.
            _ => return,
        };
        let kinds = [
            (ReadFlags::CREATE | ReadFlags::MOVED_TO, EventType::Create),
            (ReadFlags::MODIFY, EventType::Write),
            (ReadFlags::DELETE | ReadFlags::DELETE_SELF, EventType::Remove),
            (ReadFlags::MOVED_FROM | ReadFlags::MOVE_SELF, EventType::Rename),
            (ReadFlags::ATTRIB, EventType::Chmod),
        ];
        for (_, kind) in kinds.into_iter().filter(|(causes, _)| flags.intersects(*causes)) {
            self.push(path.clone(), kind);
        }
        if !self.recursive || !flags.contains(ReadFlags::ISDIR) {
            return;
        }
        if flags.contains(ReadFlags::MOVED_FROM) {
            for (wd, _) in self.dirs.extract_if(.., |_, dir| dir.starts_with(&path)) {
                let _ = inotify::remove_watch(&*self.fd, wd);
            }
        } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO)
            && let Err(error) = self.watch_tree(&path, flags.contains(ReadFlags::CREATE))
        {
            self.failure = Some(cannot_watch(&self.root.join(path), error));
        }
    }

    /// What a new folder holds by the time it is watched was made unseen, so with `is_new` that is reported too.
    fn watch_tree(&mut self, top: &Path, is_new: bool) -> io::Result<()> {
        self.watch(top)?;
        if !self.recursive {
            return Ok(());
        }
        for found in Walk::new(self.root.join(top), usize::MAX) {
            let found = found?;
            let path = found.path.strip_prefix(&self.root).unwrap_or(&found.path);
            if found.is_dir {
                self.watch(path)?;
            }
            if is_new {
                self.push(path.into(), EventType::Create);
                if found.path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
                    self.push(path.into(), EventType::Write);
                }
            }
        }
        Ok(())
    }

    fn watch(&mut self, dir: &Path) -> io::Result<()> {
        let changes =
            WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::DELETE | WatchFlags::MOVE;
        let is_root = dir.as_os_str().is_empty();
        let own = if is_root { WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF } else { WatchFlags::DONT_FOLLOW };
        // An upload is staged in a file that has no name, which is none of a watcher's business.
        let limits = WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        match inotify::add_watch(&*self.fd, self.root.join(dir), changes | own | limits).map_err(io::Error::from) {
            Ok(wd) => drop(self.dirs.insert(wd, dir.into())),
            Err(error) if is_gone(&error) && !is_root => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Like the kernel, it merges a change into the same one just before it.
    fn push(&mut self, path: PathBuf, kind: EventType) {
        let change = (path, kind);
        if self.failure.is_some() || self.queue.back() == Some(&change) {
            return;
        }
        if self.queue_bytes + cost(&change) > MAX_QUEUE_BYTES {
            return self.overflow();
        }
        self.queue_bytes += cost(&change);
        self.queue.push_back(change);
    }

    fn overflow(&mut self) {
        let message =
            "changes came faster than they were collected, and some are lost; list the directory and watch it anew";
        self.failure = Some(RpcError::new(Code::DataLoss, message));
    }
}

fn cost(change: &Change) -> usize {
    change.0.as_os_str().len() + CHANGE_OVERHEAD
}

fn cannot_watch(path: &Path, error: io::Error) -> RpcError {
    match error.kind() {
        io::ErrorKind::StorageFull => {
            exhausted(format!("cannot watch {path:?}: fs.inotify.max_user_watches is reached"))
        }
        _ => super::failed("watch", path)(error),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn changes(notifier: &mut Notifier) -> Vec<String> {
        notifier.collect();
        notifier.take(usize::MAX).unwrap().iter().map(|(path, kind)| format!("{kind:?} {}", path.display())).collect()
    }

    #[test]
    fn a_tree_made_faster_than_it_can_be_watched_is_still_reported() {
        let root = tempfile::tempdir().unwrap();
        let mut notifier = Notifier::new(root.path().into(), true).unwrap();
        fs::create_dir_all(root.path().join("a/b")).unwrap();
        fs::write(root.path().join("a/b/c"), "x").unwrap();
        assert_eq!(changes(&mut notifier), ["Create a", "Create a/b", "Create a/b/c", "Write a/b/c"]);
        fs::remove_file(root.path().join("a/b/c")).unwrap();
        assert_eq!(changes(&mut notifier), ["Remove a/b/c"]);
    }

    #[test]
    fn a_moved_folder_is_reported_by_its_new_name_until_it_leaves_the_tree() {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().join("root");
        fs::create_dir_all(root.join("a/b")).unwrap();
        let mut notifier = Notifier::new(root.clone(), true).unwrap();
        fs::rename(root.join("a"), root.join("z")).unwrap();
        assert_eq!(changes(&mut notifier), ["Rename a", "Create z"]);
        fs::write(root.join("z/b/in"), "").unwrap();
        fs::rename(root.join("z"), outside.path().join("z")).unwrap();
        fs::write(outside.path().join("z/b/out"), "").unwrap();
        assert_eq!(changes(&mut notifier), ["Create z/b/in", "Rename z"]);
        fs::remove_dir(&root).unwrap();
        assert_eq!(changes(&mut notifier), ["Remove ."]);
    }

    #[test]
    fn a_queue_that_nobody_empties_keeps_its_start_and_then_says_that_the_rest_is_lost() {
        let root = tempfile::tempdir().unwrap();
        let mut notifier = Notifier::new(root.path().into(), false).unwrap();
        let file = root.path().join("f".repeat(208));
        for _ in 0..2500 {
            fs::write(&file, "").unwrap();
            fs::remove_file(&file).unwrap();
        }
        assert_eq!(changes(&mut notifier).len(), MAX_QUEUE_BYTES / 256);
        assert_eq!(notifier.take(1).unwrap_err().code, Code::DataLoss);
    }
}
