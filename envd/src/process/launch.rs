//! From a request to a running child: its environment, its folder, and its pipes or terminal.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::fchown},
    },
    sync::{LazyLock, atomic::AtomicI32},
};

use hotbed_protocol::envd::{
    RpcError,
    process::{Config, Size, StartRequest},
};
use hotbed_protocol::guest::DEFAULT_PATH;
use rustix::{
    fs::{OFlags, fcntl_setfl},
    pipe::{PipeFlags, pipe_with},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize},
};

use super::clone::{self, Plan, Stage};
use crate::{
    accounts::User,
    cgroup::Cgroup,
    paths::Caller,
    rpc::{exhausted, internal, invalid},
    toolkit,
};

static HAS_TOOLKIT_COMMANDS: LazyLock<bool> = LazyLock::new(toolkit::has_commands);

/// envd's ends of a child's standard streams. None of them blocks.
pub(super) enum Ends {
    Pipes { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    Terminal(OwnedFd),
}

/// Blocks. A program that cannot be run still starts: it says why on its standard error, and exits as in a shell.
pub(super) fn launch(
    request: &StartRequest,
    caller: &Caller,
    cgroup: &Cgroup,
    pid: &AtomicI32,
) -> Result<Ends, RpcError> {
    let (config, user) = (&request.process, &caller.user);
    if config.cmd.is_empty() {
        return Err(invalid("the request names no program"));
    }
    let cwd = caller.resolve(config.cwd.as_deref().unwrap_or(""))?;
    let home = user.home.to_string_lossy();
    let mut env = environment(&user.name, &home, &caller.life.env, config)?;
    let longer_path = HAS_TOOLKIT_COMMANDS.then(|| toolkit::with_commands(env["PATH"]));
    env.extend(longer_path.as_deref().map(|path| ("PATH", path)));
    let (paths, names): (Vec<_>, Vec<_>) = candidates(&config.cmd, env["PATH"]).into_iter().unzip();
    let (paths, names) = (c_strings("the program's name", paths)?, c_strings("the program's name", names)?);
    let programs: Vec<_> = paths.into_iter().zip(names).collect();
    let args = c_strings("an argument", config.args.iter().cloned())?;
    let env = c_strings("a variable", env.iter().map(|(name, value)| [name, "=", value].concat()))?;
    let c_cwd = CString::new(cwd.as_os_str().as_bytes()).map_err(invalid)?;

    let (ends, theirs) = match request.pty {
        Some(pty) => terminal(window(pty.size)?, user),
        None => pipes(request.stdin != Some(false), user),
    }
    .map_err(cannot_start)?;
    let plan = Plan {
        programs: &programs,
        args: &args,
        env: &env,
        cwd: &c_cwd,
        // An image's user may have a home that does not exist, as `nobody` has.
        is_cwd_optional: config.cwd.as_deref().is_none_or(str::is_empty) && caller.life.default_workdir.is_none(),
        uid: user.uid,
        gid: user.gid,
        groups: &caller.accounts.groups_of(user),
        stdio: theirs.each_ref().map(AsFd::as_fd),
        terminal: request.pty.is_some(),
        cgroup: cgroup.dir(),
    };
    match clone::run(&plan, pid).map_err(cannot_start)? {
        None => Ok(ends),
        Some((Stage::Setup, error)) => Err(cannot_start(error)),
        Some((Stage::Cwd, error)) => Err(invalid(format!("cannot use {cwd:?} as the working directory: {error}"))),
        Some((Stage::Exec, error)) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
            Err(invalid("the arguments and variables are too long: Linux allows 128 KiB for each, and 2 MiB in all"))
        }
        Some((Stage::Exec, error)) => {
            // Short enough to fit an empty pipe or terminal, so the write cannot block.
            let name = &config.cmd[..config.cmd.floor_char_boundary(256)];
            let _ = rustix::io::write(&theirs[2], format!("cannot run {name:?}: {error}\n").as_bytes());
            Ok(ends)
        }
    }
}

fn cannot_start(error: io::Error) -> RpcError {
    match error.raw_os_error() {
        Some(libc::EAGAIN) => exhausted("cannot start the process: the sandbox has as many threads as it can hold"),
        _ => internal(format!("cannot start the process: {error}")),
    }
}

fn environment<'a>(
    user: &'a str,
    home: &'a str,
    sandbox: &'a BTreeMap<String, String>,
    config: &'a Config,
) -> Result<BTreeMap<&'a str, &'a str>, RpcError> {
    let mut env = BTreeMap::from([("PATH", DEFAULT_PATH), ("HOME", home), ("USER", user), ("LOGNAME", user)]);
    for (name, value) in sandbox.iter().chain(&config.envs) {
        if name.is_empty() || name.contains('=') {
            return Err(invalid(format!("{name:?} cannot be the name of a variable")));
        }
        env.insert(name, value);
    }
    Ok(env)
}

/// The files that `cmd` may mean, each with the name to give it.
fn candidates(cmd: &str, path: &str) -> Vec<(String, String)> {
    match cmd {
        // The SDKs ask for bash whatever the image holds.
        "/bin/bash" => toolkit::shells().map(|(file, name)| (file.into(), name.into())).collect(),
        _ if cmd.contains('/') || cmd.len() > 255 => vec![(cmd.into(), cmd.into())],
        _ => path.split(':').filter(|dir| !dir.is_empty()).map(|dir| (format!("{dir}/{cmd}"), cmd.into())).collect(),
    }
}

fn c_strings(what: &str, strings: impl IntoIterator<Item = String>) -> Result<Vec<CString>, RpcError> {
    strings
        .into_iter()
        .map(|string| CString::new(string).map_err(|_| invalid(format!("{what} holds a NUL character"))))
        .collect()
}

pub(super) fn window(size: Size) -> Result<Winsize, RpcError> {
    match (u16::try_from(size.cols), u16::try_from(size.rows)) {
        (Ok(ws_col), Ok(ws_row)) => Ok(Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 }),
        _ => Err(invalid(format!("a terminal has at most 65535 columns and rows, not {} by {}", size.cols, size.rows))),
    }
}

fn pipes(with_stdin: bool, user: &User) -> io::Result<(Ends, [OwnedFd; 3])> {
    let pipe = |ours_writes: bool| -> io::Result<(OwnedFd, OwnedFd)> {
        let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
        let (ours, theirs) = if ours_writes { (write, read) } else { (read, write) };
        fcntl_setfl(&ours, OFlags::NONBLOCK)?;
        // Only a pipe's owner can open it again as /dev/stdout.
        fchown(&theirs, Some(user.uid), None)?;
        Ok((ours, theirs))
    };
    let (stdin, their_stdin) = if with_stdin {
        pipe(true).map(|(ours, theirs)| (Some(ours), theirs))?
    } else {
        (None, File::open("/dev/null")?.into())
    };
    let ((stdout, their_stdout), (stderr, their_stderr)) = (pipe(false)?, pipe(false)?);
    Ok((Ends::Pipes { stdin, stdout, stderr }, [their_stdin, their_stdout, their_stderr]))
}

fn terminal(size: Winsize, user: &User) -> io::Result<(Ends, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    fcntl_setfl(&ours, OFlags::NONBLOCK)?;
    tcsetwinsize(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    fchown(&theirs, Some(user.uid), None)?;
    // So that a backspace erases a whole character.
    let mut modes = tcgetattr(&theirs)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    Ok((Ends::Terminal(ours), [theirs.try_clone()?, theirs.try_clone()?, theirs]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn the_request_overrides_the_sandbox_which_overrides_the_user() {
        let sandbox = map(&[("HOME", "/sandbox"), ("A", "sandbox")]);
        let config = Config { envs: map(&[("A", "request")]), ..Config::default() };
        let env = environment("user", "/home/user", &sandbox, &config).unwrap();
        assert_eq!([env["USER"], env["HOME"], env["A"]], ["user", "/sandbox", "request"]);
    }

    #[test]
    fn a_name_cannot_smuggle_in_another_variable() {
        let config = Config { envs: map(&[("PATH=/evil:", "")]), ..Config::default() };
        assert!(environment("user", "/", &BTreeMap::new(), &config).is_err());
    }

    #[test]
    fn only_a_bare_name_is_looked_up_in_the_path() {
        let files = |cmd, path| Vec::from_iter(candidates(cmd, path).into_iter().map(|(file, _)| file));
        assert_eq!(files("ls", "/a::/b"), ["/a/ls", "/b/ls"]);
        assert_eq!(files("./ls", "/a"), ["./ls"]);
    }
}
