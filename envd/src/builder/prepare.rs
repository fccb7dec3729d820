//! Gives an image what E2B's clients count on. It runs none of the image's programs, and may be repeated.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use hotbed_protocol::guest::{DEFAULT_PATH, TOOLKIT_DIR};

use super::{
    Failure,
    root::{InTheWay, ROOT, make_folders},
    tools::{self, has_program},
    users::{self, read_file, set_mode, write_file},
};
use crate::{
    accounts::Accounts,
    boot::Step,
    filesystem::tree::{Walk, remove},
    toolkit::{BUSYBOX, COMMANDS_DIR, MODPROBE},
};

/// Lent to every image that lacks them.
const BASIC_COMMANDS: &str = "awk base64 basename cat chgrp chmod chown cp cut date dd df dirname du echo env expr false \
    find grep gunzip gzip head id install ln ls md5sum mkdir mkfifo mktemp mv nproc od printf pwd readlink realpath rm \
    rmdir sed seq sha1sum sha256sum sleep sort stat stty sync tail tar tee test timeout touch tr true tty uname uniq wc \
    whoami xargs yes zcat";
/// Lent only to an image with no package manager. Elsewhere a script would take them for the full programs, and not
/// install those.
const MORE_COMMANDS: &str = "bunzip2 bzip2 clear cmp diff dmesg free hexdump hostname ip kill killall less lsmod more \
    mount nc netstat nslookup patch pidof ping ps reset rmmod setsid top truncate umount unxz unzip uptime vi watch \
    wget which xz";

const PROFILE: &str = include_str!("profile.sh");
/// For an image that has none.
const PLAIN_PROFILE: &str =
    "for script in /etc/profile.d/*.sh; do\n    [ ! -r \"$script\" ] || . \"$script\"\ndone\nunset script\n";
const KEEP_PATH: &str = "# See /etc/profile.\nPATH=${hotbed_path:-$PATH}\nunset hotbed_path\n";
/// sudo would otherwise look the host's name up, and give each command a terminal of its own.
const SUDO_RULE: &str = "user ALL=(ALL:ALL) NOPASSWD: ALL\nDefaults !fqdn, !use_pty\n";
const SUDO_RULE_FILE: &str = "/etc/sudoers.d/hotbed";

pub(super) fn prepare() -> Result<(), Failure> {
    make_usual_folders().step("make the usual folders")?;
    lend_commands().step("add a shell and the usual commands")?;
    lend_modules().step("link the kernel's modules")?;
    for name in ["root", "user"] {
        users::add(name)?;
        let (user, making) = (Accounts::load()?.user(name)?, format!("complete the account {name}"));
        users::add_shadow(name).step(&making)?;
        if !user.home.is_dir() {
            users::make_home(&user.home, (user.uid, user.gid)).step(&making)?;
        }
    }
    allow_sudo().step("write sudo's rule")?;
    Ok(wrap_profile().step("write the login profile")?)
}

fn make_usual_folders() -> io::Result<()> {
    // A boot mounts something on each of these.
    for (path, is_folder) in [("/proc", true), ("/sys", true), ("/dev", true)]
        .into_iter()
        .chain(["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"].map(|path| (path, false)))
    {
        if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir() != is_folder) {
            remove(Path::new(path))?;
        }
    }
    for path in ["/proc", "/sys", "/dev", "/etc", "/run", "/tmp", "/code", "/usr/local/bin"] {
        make_folders(Path::new(path), ROOT, InTheWay::Goes)?;
    }
    // Some images were packed from a private folder.
    add_mode(Path::new("/"), 0o755)?;
    add_mode(Path::new("/tmp"), 0o1777)?;
    for top in ["/code", "/usr/local"].map(PathBuf::from) {
        add_mode(&top, 0o777)?;
        // A link may lead to the system's own folders.
        if top.is_symlink() {
            continue;
        }
        for found in Walk::new(top, usize::MAX) {
            found.and_then(|found| if found.is_dir { add_mode(&found.path, 0o777) } else { Ok(()) })?;
        }
    }
    Ok(())
}

fn add_mode(path: &Path, bits: u32) -> io::Result<()> {
    let mode = fs::metadata(path)?.mode() & 0o7777;
    if mode & bits == bits { Ok(()) } else { set_mode(path, mode | bits) }
}

/// The links are in a folder of their own, at the end of every `PATH`, so whatever is installed later comes first.
fn lend_commands() -> io::Result<()> {
    if !Path::new(BUSYBOX).is_file() {
        return Err(io::Error::other("the image has no toolkit"));
    }
    // Scripts name these two by their paths.
    link("/bin/sh", BUSYBOX)?;
    link("/usr/bin/env", if Path::new("/bin/env").is_file() { "/bin/env" } else { BUSYBOX })?;
    remove(Path::new(COMMANDS_DIR))?;
    let more = if tools::package_manager(DEFAULT_PATH).is_some() { "" } else { MORE_COMMANDS };
    for name in BASIC_COMMANDS.split_whitespace().chain(more.split_whitespace()).chain(["sh"]) {
        // An image's PATH may leave out the folders of those two.
        if !has_program(DEFAULT_PATH, name) || is_lent(name) {
            link(&format!("{COMMANDS_DIR}/{name}"), BUSYBOX)?;
        }
    }
    Ok(())
}

fn is_lent(name: &str) -> bool {
    ["/bin", "/usr/bin"]
        .iter()
        .any(|folder| fs::read_link(Path::new(folder).join(name)).is_ok_and(|to| to == Path::new(BUSYBOX)))
}

fn lend_modules() -> io::Result<()> {
    link(MODPROBE, BUSYBOX)?;
    if !has_program(DEFAULT_PATH, "modprobe") {
        link("/sbin/modprobe", BUSYBOX)?;
    }
    for release in fs::read_dir(format!("{TOOLKIT_DIR}/modules"))? {
        let release = release?;
        link(&format!("/lib/modules/{}", release.file_name().display()), &release.path().to_string_lossy())?;
    }
    Ok(())
}

/// Makes a link, unless the path leads to something already.
fn link(path: &str, target: &str) -> io::Result<()> {
    let path = Path::new(path);
    if path.exists() {
        return Ok(());
    }
    make_folders(path.parent().unwrap_or(path), ROOT, InTheWay::Goes)?;
    remove(path)?;
    symlink(target, path)
}

/// `/etc/sudoers` is left for sudo's package to make, which would otherwise ask what to do about it.
fn allow_sudo() -> io::Result<()> {
    write_file(SUDO_RULE_FILE, SUDO_RULE.as_bytes())?;
    set_mode(SUDO_RULE_FILE, 0o440)?;
    match read_file("/etc/sudoers")? {
        Some(rules) if memchr::memmem::find(&rules, b"includedir /etc/sudoers.d").is_none() => {
            write_file("/etc/sudoers", &[&rules, &b"\n#includedir /etc/sudoers.d\n"[..]].concat())
        }
        _ => Ok(()),
    }
}

fn wrap_profile() -> io::Result<()> {
    let own = read_file("/etc/profile")?;
    if !own.as_ref().is_some_and(|text| text.starts_with(b"# Hotbed ")) {
        if own.is_some() {
            fs::rename("/etc/profile", "/etc/profile.image")?;
        } else {
            write_file("/etc/profile.image", PLAIN_PROFILE.as_bytes())?;
        }
        write_file("/etc/profile", PROFILE.as_bytes())?;
    }
    write_file("/etc/profile.d/00-hotbed.sh", KEEP_PATH.as_bytes())?;
    // Debian's and Ubuntu's line, which complains of a command that has no terminal.
    if let Some(text) = read_file("/root/.profile")? {
        let kept: Vec<_> =
            text.split_inclusive(|&byte| byte == b'\n').filter(|it| !it.starts_with(b"mesg n")).collect();
        if kept.concat() != text {
            write_file("/root/.profile", &kept.concat())?;
        }
    }
    Ok(())
}
