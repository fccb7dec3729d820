//! Runs a step's command. It has a process namespace of its own, so nothing that it starts outlives it.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fmt, fs,
    io::{self, Read},
    os::{
        fd::{AsRawFd, RawFd},
        unix::{
            ffi::OsStringExt,
            fs::fchown,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
};

use hotbed_protocol::{builder::Context, guest::DEFAULT_PATH};
use rustix::{
    fs::{Mode, OFlags, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, fsconfig_create, fsmount, fsopen, mount},
};

use super::{
    Failure, Log,
    lines::Lines,
    root::{InTheWay, make_folders},
    surroundings,
};
use crate::{
    accounts::{Accounts, User},
    boot::Step,
    toolkit,
};

/// How a command failed.
#[derive(Debug)]
pub(super) struct Ending {
    pub(super) status: ExitStatus,
    /// Whether the kernel killed any process for its memory meanwhile.
    was_out_of_memory: bool,
}

impl fmt::Display for Ending {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status.code() {
            Some(code) => write!(out, "ended with exit code {code}")?,
            None => write!(out, "was ended by {}", self.status.to_string().replace(':', ""))?,
        }
        if self.was_out_of_memory { write!(out, ". The build ran out of memory: raise memoryMB") } else { Ok(()) }
    }
}

/// Gives the context's user, and the folder that their commands start in.
pub(super) fn make_workdir(context: &Context) -> Result<(User, PathBuf), Failure> {
    let user = Accounts::load()?.user(&context.user)?;
    let folder = match &context.workdir {
        Some(path) => {
            make_folders(Path::new(path), (user.uid, user.gid), InTheWay::Fails).step(&format!("make {path:?}"))?;
            path.into()
        }
        None if user.home.is_dir() => user.home.clone(),
        None => "/".into(),
    };
    Ok((user, folder))
}

pub(super) fn step(command: &str, context: &Context, log: Log) -> Result<(), Failure> {
    run(&["-l", "-c", command], context, log)
}

/// Runs the image's best shell with these arguments.
pub(super) fn run(arguments: &[&str], context: &Context, log: Log) -> Result<(), Failure> {
    let (user, folder) = make_workdir(context)?;
    surroundings::set_up()?;
    let shell = toolkit::shells().find(|(path, _)| Path::new(path).is_file());
    let (shell, name) = shell.ok_or_else(|| Failure::Refused("the image has no shell".into()))?;
    let starting = format!("start {shell} in {folder:?}");

    let (mut output, their_output) = io::pipe().step(&starting)?;
    let (mut report, their_report) = io::pipe().step(&starting)?;
    // Only a pipe's owner can open it again as /dev/stdout.
    fchown(&their_output, Some(user.uid), None).step(&starting)?;
    let mut command = Command::new(shell);
    command.arg0(name).args(arguments).env_clear().envs(environment(&user, &context.env));
    command.stdin(Stdio::null()).stdout(their_output.try_clone().step(&starting)?).stderr(their_output);
    let (groups, folder) = (Accounts::load()?.groups_of(&user), CString::new(folder.into_os_string().into_vec()));
    let (folder, report_fd) = (folder.step(&starting)?, their_report.as_raw_fd());
    let kills_before = memory_kills();
    // SAFETY: the closure makes system calls only, with memory that it owns.
    unsafe { command.pre_exec(move || fork_under_init(report_fd).and_then(|()| become_user(&user, &groups, &folder))) };
    let mut init = command.spawn().step(&starting)?;
    drop((command, their_report));

    let relayed = relay(&mut output, log);
    if relayed.is_err() {
        let _ = init.kill();
    }
    let own_status = init.wait().step("wait for the command")?;
    relayed.step("pass on the command's output")?;
    let mut raw = [0; 4];
    let status = report.read_exact(&mut raw).map_or(own_status, |()| ExitStatus::from_raw(i32::from_ne_bytes(raw)));
    if status.success() {
        return Ok(());
    }
    Err(Failure::Command(Ending { status, was_out_of_memory: memory_kills() > kills_before }))
}

fn environment(user: &User, given: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let home = user.home.to_string_lossy();
    let usual = [("PATH", DEFAULT_PATH), ("HOME", &home), ("USER", &user.name), ("LOGNAME", &user.name)];
    let mut env = BTreeMap::from(usual.map(|(name, value)| (name.to_owned(), value.to_owned())));
    env.extend(given.clone());
    if toolkit::has_commands() {
        env.entry("PATH".into()).and_modify(|path| *path = toolkit::with_commands(path));
    }
    env
}

fn relay(output: &mut impl Read, log: Log) -> io::Result<()> {
    let (mut lines, mut buffer) = (Lines::default(), vec![0; 64 << 10]);
    loop {
        match output.read(&mut buffer)? {
            0 => return log(lines.finish()),
            len => log(lines.feed(&buffer[..len]))?,
        }
    }
}

/// How many processes the kernel has killed for their memory. The image's `/proc` is the step's to change.
fn memory_kills() -> u64 {
    let read = || -> io::Result<String> {
        let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let proc = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let file = openat(proc, "vmstat", OFlags::CLOEXEC, Mode::empty())?;
        io::read_to_string(fs::File::from(file))
    };
    read().ok().and_then(|text| text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())).unwrap_or(0)
}

/// Called in the namespace's first process, and returns in a child of it. The first process stays to reap orphans
/// until that child ends, and writes its status to `report`. When it exits, the kernel kills all that are left.
fn fork_under_init(report: RawFd) -> io::Result<()> {
    mount(c"proc", c"/proc", c"proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, c"")?;
    // SAFETY: this process has one thread, and these calls are given no pointer but to `status`. The descriptors
    // that it closes are never used again, since it does not return.
    unsafe {
        let command = libc::fork();
        if command <= 0 {
            return check(command);
        }
        // `spawn` waits until one of these is closed, and the host until another is.
        libc::dup2(report, 0);
        if libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0) != 0 {
            (1..1024).for_each(|fd| _ = libc::close(fd));
        }
        let mut status = 0;
        loop {
            match libc::wait(&raw mut status) {
                pid if pid == command => break,
                -1 if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted => libc::_exit(1),
                _ => {}
            }
        }
        libc::write(0, (&raw const status).cast(), size_of_val(&status));
        libc::_exit(0)
    }
}

fn become_user(user: &User, groups: &[u32], folder: &CString) -> io::Result<()> {
    // SAFETY: the pointers are to a slice of the given length and to a C string.
    unsafe {
        check(libc::setsid())?;
        // As root, since Docker too starts a command in a folder that its user could not reach.
        check(libc::chdir(folder.as_ptr()))?;
        check(libc::setgroups(groups.len(), groups.as_ptr()))?;
        check(libc::setgid(user.gid))?;
        check(libc::setuid(user.uid))
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
