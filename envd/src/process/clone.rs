//! Makes a child as `vfork` does, born inside its cgroup, and turns it into the program.
//!
//! `std::process::Command` would copy envd's page tables to change user or session, and could only move the child to
//! its cgroup afterwards. Until `execve` the child borrows the memory and the stack of the calling thread, so it
//! makes bare system calls only: no allocation, no locks, no panics.

use std::{
    arch::asm,
    cell::Cell,
    ffi::{CStr, CString, c_char, c_long},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
    sync::atomic::AtomicI32,
};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub(super) struct Plan<'a> {
    /// The files to try, in order, each with the name that it is to be given.
    pub(super) programs: &'a [(CString, CString)],
    /// Those after the name.
    pub(super) args: &'a [CString],
    pub(super) env: &'a [CString],
    pub(super) cwd: &'a CStr,
    /// Whether the root will do, if the user cannot enter `cwd`.
    pub(super) is_cwd_optional: bool,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) groups: &'a [u32],
    /// None of them may be 0, 1 or 2 in envd.
    pub(super) stdio: [BorrowedFd<'a>; 3],
    /// Whether `stdio` is a terminal that the child is to control.
    pub(super) terminal: bool,
    pub(super) cgroup: BorrowedFd<'a>,
}

/// Where a child gave up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Setup,
    Cwd,
    /// It exits as a shell would: with 127 if there is no such program, else with 126.
    Exec,
}

struct Shared<'a> {
    plan: &'a Plan<'a>,
    args: Vec<Cell<*const c_char>>,
    env: Vec<*const c_char>,
    failure: Cell<Option<(Stage, i32)>>,
}

/// Blocks until the child runs the program or has given up, which in a frozen cgroup takes until the thaw. The kernel
/// stores the child's pid in `pid`.
pub(super) fn run(plan: &Plan<'_>, pid: &AtomicI32) -> io::Result<Option<(Stage, io::Error)>> {
    let args = [ptr::null()].into_iter().chain(pointers(plan.args)).map(Cell::new).collect();
    let shared = Shared { plan, args, env: pointers(plan.env).collect(), failure: Cell::new(None) };
    let arguments = libc::clone_args {
        flags: (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID) as u64
            | CLONE_CLEAR_SIGHAND
            | CLONE_INTO_CGROUP,
        pidfd: 0,
        child_tid: 0,
        parent_tid: pid.as_ptr() as u64,
        exit_signal: libc::SIGCHLD as u64,
        stack: 0,
        stack_size: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
        cgroup: plan.cgroup.as_raw_fd() as u64,
    };
    let result: c_long;
    // SAFETY: CLONE_VFORK suspends this thread for as long as the child shares its memory, so `shared` stays alive and
    // is never used by both. The child only grows the stack below this frame, which a block without `nostack` may
    // do, and never comes back to it. CLONE_CLEAR_SIGHAND keeps envd's signal handlers from running in the child.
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
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("rdx") &raw const shared,
            out("rcx") _,
            out("r11") _,
        );
    }
    if result < 0 {
        return Err(io::Error::from_raw_os_error(-result as i32));
    }
    Ok(shared.failure.get().map(|(stage, errno)| (stage, io::Error::from_raw_os_error(errno))))
}

fn pointers(strings: &[CString]) -> impl Iterator<Item = *const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()])
}

extern "C" fn child(shared: &Shared<'_>) -> ! {
    let failure = become_program(shared);
    shared.failure.set(Some(failure));
    // SAFETY: `_exit` ends only the child, and runs none of envd's exit handlers.
    unsafe { libc::_exit(if failure.1 == libc::ENOENT { 127 } else { 126 }) }
}

/// Returns only if it fails.
fn become_program(shared: &Shared<'_>) -> (Stage, i32) {
    let plan = shared.plan;
    let errno = || io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL);
    // SAFETY: every pointer comes from a string or an array that `run` keeps alive, and ends as the call expects.
    // The ids are set by bare system calls, since libc's wrappers would set them in all of envd's threads.
    unsafe {
        let ready = libc::signal(libc::SIGPIPE, libc::SIG_DFL) != libc::SIG_ERR
            && libc::setsid() >= 0
            && plan.stdio.iter().zip(0..).all(|(from, to)| libc::dup2(from.as_raw_fd(), to) >= 0)
            && (!plan.terminal || libc::ioctl(0, libc::TIOCSCTTY, 0) == 0)
            && libc::syscall(libc::SYS_setgroups, plan.groups.len(), plan.groups.as_ptr()) == 0
            && libc::syscall(libc::SYS_setgid, c_long::from(plan.gid)) == 0
            && libc::syscall(libc::SYS_setuid, c_long::from(plan.uid)) == 0;
        if !ready {
            return (Stage::Setup, errno());
        }
        if libc::chdir(plan.cwd.as_ptr()) != 0 && !(plan.is_cwd_optional && libc::chdir(c"/".as_ptr()) == 0) {
            return (Stage::Cwd, errno());
        }
        let mut reason = libc::ENOENT;
        for (program, name) in plan.programs {
            shared.args.iter().take(1).for_each(|first| first.set(name.as_ptr()));
            libc::execve(program.as_ptr(), shared.args.as_ptr().cast(), shared.env.as_ptr());
            match errno() {
                libc::ENOENT | libc::ENOTDIR => {}
                libc::EACCES => reason = libc::EACCES,
                other => return (Stage::Exec, other),
            }
        }
        (Stage::Exec, reason)
    }
}
