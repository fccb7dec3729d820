//! Starts a VMM as `vfork` does, in namespaces and a cgroup of its own from its first instruction.
//!
//! `std::process::Command` would copy the runner's page tables for any of this. Moving a process to its cgroup
//! afterwards waits for an RCU grace period, and leaves behind the memory that it has touched by then. Until `execve`
//! the child borrows the calling thread's memory and stack, so it neither allocates, locks nor panics.

use std::{
    arch::asm,
    cell::Cell,
    ffi::{CString, OsStr, OsString, c_char, c_int, c_long},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    ptr,
};

use rustix::process::{Pid, WaitOptions, waitpid};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The number under which a program finds its [`Program::socket`].
pub(crate) const SOCKET_FD: RawFd = 3;

/// What to run. It gets no environment and no input, and can gain no privileges.
pub(crate) struct Program {
    path: PathBuf,
    args: Vec<OsString>,
    pub(crate) socket: Option<OwnedFd>,
    /// The mount that becomes its root, and the user and group that it becomes. Without them it has to jail itself.
    pub(crate) jail: Option<(PathBuf, u32)>,
    /// No file that it writes can grow beyond this.
    pub(crate) largest_file: u64,
}

/// A way into a cgroup that takes none of the kernel's host-wide locks.
pub(crate) enum Entrance {
    /// On v2, a process can be born in a group.
    Folder(File),
    /// On v1, a thread can move itself.
    Tasks(File),
}

struct Shared {
    path: CString,
    args: Vec<*const c_char>,
    /// They become 0, 1, 2 and so on.
    descriptors: Vec<RawFd>,
    tasks: Vec<RawFd>,
    jail: Option<(CString, c_long)>,
    largest_file: u64,
    failure: Cell<Option<(&'static str, c_int)>>,
}

impl Program {
    pub(crate) fn new(path: &Path) -> Self {
        Self { path: path.into(), args: vec![path.into()], socket: None, jail: None, largest_file: libc::RLIM_INFINITY }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn args(&mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
    }

    /// Starts it as the first process of a pid namespace, where it can name no other. It keeps the calling thread's
    /// network namespace. Returns its pid and a pidfd.
    pub(super) fn spawn(&self, output: BorrowedFd<'_>, entrances: &[Entrance]) -> io::Result<(Pid, OwnedFd)> {
        let text = |text: &OsStr| CString::new(text.as_bytes());
        let args = self.args.iter().map(|arg| text(arg)).collect::<Result<Vec<_>, _>>()?;
        let (nothing, output) = (File::open("/dev/null")?, output.as_raw_fd());
        let mut shared = Shared {
            path: text(self.path.as_ref())?,
            args: args.iter().map(|arg| arg.as_ptr()).chain([ptr::null()]).collect(),
            descriptors: vec![nothing.as_raw_fd(), output, output],
            tasks: Vec::new(),
            jail: None,
            largest_file: self.largest_file,
            failure: Cell::new(None),
        };
        shared.descriptors.extend(self.socket.as_ref().map(AsRawFd::as_raw_fd));

        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::CLONE_NEWPID | libc::CLONE_NEWIPC;
        let mut pidfd: c_int = -1;
        // SAFETY: the struct is only numbers, for which zero is valid.
        let mut request: libc::clone_args = unsafe { std::mem::zeroed() };
        (request.flags, request.pidfd) = (flags as u64 | CLONE_CLEAR_SIGHAND, &raw mut pidfd as u64);
        request.exit_signal = libc::SIGCHLD as u64;
        if let Some((root, user)) = &self.jail {
            // In the calling thread's namespace, the change of root would move that thread too.
            request.flags |= libc::CLONE_NEWNS as u64;
            shared.jail = Some((text(root.as_ref())?, (*user).into()));
        }
        for entrance in entrances {
            match entrance {
                Entrance::Folder(folder) => {
                    request.flags |= CLONE_INTO_CGROUP;
                    request.cgroup = folder.as_raw_fd() as u64;
                }
                Entrance::Tasks(tasks) => shared.tasks.push(tasks.as_raw_fd()),
            }
        }

        let result: c_long;
        // SAFETY: CLONE_VFORK suspends this thread for as long as the child shares its memory, so `shared` stays alive
        // and has one user at a time. The child uses only the stack below this frame, which a block without `nostack`
        // may do, and never returns. CLONE_CLEAR_SIGHAND keeps the runner's signal handlers out of it.
        unsafe {
            asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "mov rdi, rdx",
                "call {child}",
                "2:",
                child = sym child,
                inlateout("rax") libc::SYS_clone3 => result,
                in("rdi") &raw const request,
                in("rsi") size_of::<libc::clone_args>(),
                in("rdx") &raw const shared,
                out("rcx") _,
                out("r11") _,
            );
        }
        let pid = Pid::from_raw(result.max(0) as i32).ok_or_else(|| io::Error::from_raw_os_error(-result as i32))?;
        // SAFETY: the call succeeded, so the kernel has stored a new descriptor there.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
        let Some((step, errno)) = shared.failure.get() else { return Ok((pid, pidfd)) };
        let _ = waitpid(Some(pid), WaitOptions::empty());
        Err(io::Error::other(format!("it cannot {step}: {}", io::Error::from_raw_os_error(errno))))
    }
}

extern "C" fn child(shared: &Shared) -> ! {
    let Err(failure) = become_program(shared);
    shared.failure.set(Some(failure));
    // SAFETY: `_exit` ends only the child, and runs none of the runner's exit handlers.
    unsafe { libc::_exit(127) }
}

fn become_program(shared: &Shared) -> Result<std::convert::Infallible, (&'static str, c_int)> {
    let failure = |step| (step, io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL));
    let need = |step, done: bool| if done { Ok(()) } else { Err(failure(step)) };
    // SAFETY: every pointer is to a constant, a local, or something that `spawn` keeps alive, and ends as the call
    // expects. The ids are set by bare system calls, since libc's wrappers would set them in all the runner's threads.
    unsafe {
        need("join its cgroup", shared.tasks.iter().all(|&tasks| libc::write(tasks, c"0".as_ptr().cast(), 1) == 1))?;
        let place = |(&from, to): (&RawFd, RawFd)| libc::dup2(from, to) >= 0 && libc::fcntl(to, libc::F_SETFD, 0) == 0;
        need("take its descriptors", shared.descriptors.iter().zip(0..).all(place))?;
        let (first, last) = (shared.descriptors.len(), c_long::from(u32::MAX));
        need("close the runner's descriptors", libc::syscall(libc::SYS_close_range, first, last, 0) == 0)?;
        // So that Ctrl-C reaches the node alone, and the runner's death sends no SIGHUP to a VMM that is stopped.
        need("leave the node's session", libc::setsid() >= 0)?;
        // These fail only where the limit is lower already. A core dump would hold the guest's memory.
        for (resource, limit) in [(libc::RLIMIT_FSIZE, shared.largest_file), (libc::RLIMIT_CORE, 0)] {
            libc::setrlimit(resource, &libc::rlimit { rlim_cur: limit, rlim_max: limit });
        }
        let (on, unused): (c_long, c_long) = (1, 0);
        need("give up new privileges", libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) == 0)?;
        if let Some((root, user)) = &shared.jail {
            let here = c".".as_ptr();
            let entered = libc::chdir(root.as_ptr()) == 0
                && libc::syscall(libc::SYS_pivot_root, here, here) == 0
                && libc::umount2(here, libc::MNT_DETACH) == 0
                && libc::chdir(c"/".as_ptr()) == 0;
            need("enter its jail", entered)?;
            // The kernel now marks the shared memory as not dumpable, so this user cannot reach the runner through it.
            let became = libc::syscall(libc::SYS_setgroups, 0, ptr::null::<libc::gid_t>()) == 0
                && libc::syscall(libc::SYS_setgid, *user) == 0
                && libc::syscall(libc::SYS_setuid, *user) == 0;
            need("become its user", became)?;
        }
        libc::execve(shared.path.as_ptr(), shared.args.as_ptr(), [ptr::null()].as_ptr());
    }
    Err(failure("be executed"))
}
