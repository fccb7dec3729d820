//! Disks and memory as the files of one FUSE mount. A file's name is its inode number.
//!
//! All VMs share the mount's few threads. A request that has to wait is answered from another.

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::OsStr,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use fuser::{
    BackgroundSession, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request,
    WriteFlags,
};
use parking_lot::RwLock;

use super::{
    connection::{Connection, unmount},
    stalls::{Stalls, still_waits},
    wire::ExportId,
};
use crate::{
    Context, Error,
    layer::{BLOCK, Disk, Stack, Wait},
};

/// Names are never reused and attributes never change, so the kernel may keep both.
const TTL: Duration = Duration::from_secs(86_400);

/// How many reads ahead the kernel may have open. Those that wait for the network must leave room for the others.
const MAX_BACKGROUND: u16 = 4096;

#[derive(Debug, Clone)]
pub(super) enum Content {
    Disk(Arc<Disk>),
    Memory(Arc<Stack>),
}

impl Content {
    fn size(&self) -> u64 {
        match self {
            Self::Disk(disk) => disk.size(),
            Self::Memory(stack) => stack.size(),
        }
    }

    fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        match self {
            Self::Disk(disk) => disk.read(buf, offset, wait),
            Self::Memory(stack) => stack.read(buf, offset, wait),
        }
    }
}

#[derive(Clone)]
struct Files {
    contents: Arc<RwLock<HashMap<ExportId, Content>>>,
    stalls: Arc<Stalls>,
}

/// The mount, until this is dropped.
pub(super) struct Mount {
    path: PathBuf,
    files: Files,
    session: BackgroundSession,
    pub(super) connection: Connection,
}

impl Mount {
    /// Serves `contents` on the connection that an earlier store has left, or else on a new mount at `path`.
    pub(super) fn serve(
        path: &Path,
        inherited: Option<Connection>,
        contents: HashMap<ExportId, Content>,
        stalls: Arc<Stalls>,
    ) -> Result<Self, Error> {
        let mut config = fuser::Config::default();
        config.n_threads = Some(std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 16));
        let (files, is_new) = (Files { contents: Arc::new(RwLock::new(contents)), stalls }, inherited.is_none());
        let connection = inherited.map_or_else(|| Connection::mount(path), Ok).context("mount FUSE on", path)?;
        let session = connection.session(files.clone(), config, is_new).and_then(fuser::Session::spawn);
        Ok(Self { path: path.to_owned(), files, session: session.context("serve FUSE on", path)?, connection })
    }

    pub(super) fn path_of(&self, id: ExportId) -> PathBuf {
        self.path.join(id.to_string())
    }

    pub(super) fn add(&self, id: ExportId, content: Content) {
        self.files.contents.write().insert(id, content);
    }

    pub(super) fn get(&self, id: ExportId) -> Option<Content> {
        self.files.get(INodeNo(id))
    }

    pub(super) fn remove(&self, id: ExportId) {
        let removed = self.files.contents.write().remove(&id);
        if removed.is_some() {
            // The kernel would keep the name, and the file's cached pages with it.
            let _ = self.session.notifier().delete(INodeNo::ROOT, INodeNo(id), id.to_string().as_ref());
        }
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        unmount(&self.path);
    }
}

impl Files {
    fn get(&self, inode: INodeNo) -> Option<Content> {
        self.contents.read().get(&inode.into()).cloned()
    }

    /// Answers a request that has to wait, once `attempt` has an outcome that waiting would not change.
    fn answer_later<T: Send + 'static>(
        &self,
        request: &Request,
        inode: INodeNo,
        attempt: impl Fn() -> Result<T, Error> + Send + Sync + 'static,
        answer: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) {
        let (stalls, thread) = (self.stalls.clone(), request.pid());
        self.stalls.runtime.spawn(async move {
            answer(stalls.retry(inode.into(), move || still_waits(thread), attempt).await);
        });
    }

    fn attributes(&self, inode: INodeNo) -> Option<FileAttr> {
        let (kind, perm, size) = match inode {
            INodeNo::ROOT => (FileType::Directory, 0o700, 0),
            _ => (FileType::RegularFile, 0o666, self.get(inode)?.size()),
        };
        // A time that changed would make the kernel drop the pages that VMs share.
        let time = UNIX_EPOCH;
        Some(FileAttr {
            ino: inode,
            size,
            blocks: size / 512,
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind,
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: BLOCK as u32,
        })
    }
}

fn report(error: &Error) -> Errno {
    Errno::from_i32(super::report(error))
}

impl Filesystem for Files {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let _ = config.set_max_background(MAX_BACKGROUND);
        Ok(())
    }

    fn lookup(&self, _: &Request, _parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = name.to_str().and_then(|name| name.parse().ok()).map(INodeNo).filter(|&it| it != INodeNo::ROOT);
        match inode.and_then(|inode| self.attributes(inode)) {
            Some(attributes) => reply.entry(&TTL, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(inode) {
            Some(attributes) => reply.attr(&TTL, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let caching = match self.get(inode) {
            // The layers' own files are cached, once for all sandboxes.
            Some(Content::Disk(_)) => FopenFlags::FOPEN_DIRECT_IO,
            // Without this, each open would drop the pages that the other VMs have mapped.
            Some(Content::Memory(_)) => FopenFlags::FOPEN_KEEP_CACHE,
            None => return reply.error(Errno::ENOENT),
        };
        reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let Some(content) = self.get(inode) else { return reply.error(Errno::EIO) };
        let offset = offset.min(content.size());
        let len = u64::from(len).min(content.size() - offset) as usize;
        BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(len), 0);
            match content.read(&mut buffer[..len], offset, Wait::No) {
                Ok(()) => reply.data(&buffer[..len]),
                Err(error) if error.is_transient() => {
                    let read = move || {
                        let mut buffer = vec![0; len];
                        content.read(&mut buffer, offset, Wait::Yes).map(|()| buffer)
                    };
                    self.answer_later(request, inode, read, move |outcome| match outcome {
                        Ok(buffer) => reply.data(&buffer),
                        Err(error) => reply.error(report(&error)),
                    });
                }
                Err(error) => reply.error(report(&error)),
            }
        });
    }

    fn write(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Some(Content::Disk(disk)) = self.get(inode) else { return reply.error(Errno::EROFS) };
        let len = bytes.len() as u32;
        let answer = move |outcome: Result<(), Error>| match outcome {
            Ok(()) => reply.written(len),
            Err(error) => reply.error(report(&error)),
        };
        match disk.write(bytes, offset, Wait::No) {
            Err(error) if error.is_transient() => {
                let bytes = bytes.to_vec();
                self.answer_later(request, inode, move || disk.write_at(&bytes, offset), answer);
            }
            outcome => answer(outcome),
        }
    }

    fn fallocate(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let zeroes = mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) != 0;
        let disk = match self.get(inode) {
            Some(Content::Disk(disk)) if zeroes => disk,
            // QEMU's balloon punches holes in a file that it maps privately, and frees nothing unless that succeeds.
            Some(_) => return reply.ok(),
            None => return reply.error(Errno::EIO),
        };
        let answer = move |outcome: Result<(), Error>| match outcome {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(report(&error)),
        };
        match disk.clear(offset, len, Wait::No) {
            Err(error) if error.is_transient() => {
                self.answer_later(request, inode, move || disk.zero(offset, len), answer);
            }
            outcome => answer(outcome),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        // A disk has nothing to flush. This answer counts as success, and the kernel does not ask again.
        reply.error(Errno::ENOSYS);
    }
}
