//! Adds accounts to an image, which may have no program for that.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::{
    Failure,
    root::{InTheWay, Owner, ROOT, chown, make_folders},
};
use crate::{accounts::Accounts, boot::Step, toolkit};

const FIRST_ID: u32 = 1000;
const MAX_NAME: usize = 32;
const PROFILE: &str = "if [ -n \"${BASH-}\" ] && [ -f ~/.bashrc ]; then\n    . ~/.bashrc\nfi\n";

/// One of the files of accounts. Its lines may be in any encoding, and stay as they are.
struct Table {
    path: &'static str,
    bytes: Option<Vec<u8>>,
}

impl Table {
    fn load(path: &'static str) -> io::Result<Self> {
        Ok(Self { path, bytes: read_file(path)? })
    }

    fn rows(&self) -> impl Iterator<Item = (&[u8], Option<u32>)> {
        let lines = self.bytes.iter().flat_map(|bytes| bytes.split(|&byte| byte == b'\n'));
        lines.filter(|line| !line.is_empty()).map(|line| {
            let mut fields = line.split(|&byte| byte == b':');
            (fields.next().unwrap_or(line), fields.nth(1).and_then(|id| str::from_utf8(id).ok()?.parse().ok()))
        })
    }

    fn has(&self, name: &str) -> bool {
        self.rows().any(|row| row.0 == name.as_bytes())
    }

    fn id_of(&self, name: &str) -> Option<u32> {
        self.rows().find(|row| row.0 == name.as_bytes())?.1
    }

    /// Root's is 0 even if another name has that too.
    fn id_for(&self, name: &str, from: u32) -> u32 {
        let is_free = |id: &u32| self.rows().all(|row| row.1 != Some(*id));
        if name == "root" { 0 } else { (from..u32::MAX).find(is_free).unwrap_or(from) }
    }

    fn add(self, line: &str) -> io::Result<()> {
        let mut bytes = self.bytes.unwrap_or_default();
        if bytes.last().is_some_and(|&byte| byte != b'\n') {
            bytes.push(b'\n');
        }
        write_file(self.path, &[&bytes, line.as_bytes(), b"\n"].concat())
    }
}

/// The bytes of a regular file. Anything else counts as missing, and is not opened: it may be a device.
pub(super) fn read_file(path: &str) -> io::Result<Option<Vec<u8>>> {
    Path::new(path).is_file().then(|| fs::read(path)).transpose()
}

/// A regular file keeps its owner and its mode, and anything else is replaced.
pub(super) fn write_file(path: &str, bytes: &[u8]) -> io::Result<()> {
    let path = Path::new(path);
    if !path.is_file() {
        make_folders(path.parent().unwrap_or(path), ROOT, InTheWay::Goes)?;
        crate::filesystem::tree::remove(path)?;
    }
    fs::write(path, bytes)
}

pub(super) fn set_mode(path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

/// Adds what is missing of `user` or `user:group`. A number needs no entry.
pub(super) fn add(selector: &str) -> Result<(), Failure> {
    let (user, group) = selector.split_once(':').map_or((selector, None), |(user, group)| (user, Some(group)));
    let is_name = |name: &&str| name.parse::<u32>().is_err();
    let adding = format!("add the account {selector:?}");
    if is_name(&user) {
        add_user(user).step(&adding)?;
    }
    if let Some(group) = group.filter(is_name) {
        add_group(group, FIRST_ID).step(&adding)?;
    }
    Ok(Accounts::load()?.user(selector).map(drop)?)
}

fn add_user(name: &str) -> io::Result<()> {
    let passwd = Table::load("/etc/passwd")?;
    if passwd.has(name) {
        return Ok(());
    }
    check_name(name)?;
    let uid = passwd.id_for(name, FIRST_ID);
    let (gid, has_shadow) = (add_group(name, uid)?, add_shadow(name)?);
    let home = if uid == 0 { PathBuf::from("/root") } else { Path::new("/home").join(name) };
    let shell = toolkit::shells().map(|shell| shell.0).find(|path| path.ends_with("sh") && Path::new(path).is_file());
    let (password, shell) = (if has_shadow { "x" } else { "*" }, shell.unwrap_or("/bin/sh"));
    passwd.add(&format!("{name}:{password}:{uid}:{gid}::{}:{shell}", home.display()))?;
    make_home(&home, (uid, gid))
}

/// PAM, and so sudo, refuses an account that the shadow file lacks. Says whether there is such a file.
pub(super) fn add_shadow(name: &str) -> io::Result<bool> {
    let shadow = Table::load("/etc/shadow")?;
    let exists = shadow.bytes.is_some();
    if exists && !shadow.has(name) {
        shadow.add(&format!("{name}:*:::::::"))?;
    }
    Ok(exists)
}

fn add_group(name: &str, preferred: u32) -> io::Result<u32> {
    let (groups, shadow) = (Table::load("/etc/group")?, Table::load("/etc/gshadow")?);
    if let Some(gid) = groups.id_of(name) {
        return Ok(gid);
    }
    check_name(name)?;
    let gid = groups.id_for(name, preferred);
    groups.add(&format!("{name}:x:{gid}:"))?;
    if shadow.bytes.is_some() && !shadow.has(name) {
        shadow.add(&format!("{name}:!::"))?;
    }
    Ok(gid)
}

/// A folder that is there already is handed over, with its contents as they are.
pub(super) fn make_home(home: &Path, owner: Owner) -> io::Result<()> {
    make_folders(home, ROOT, InTheWay::Goes)?;
    chown(&home.canonicalize()?, owner)?;
    let profile = home.join(".profile");
    if fs::symlink_metadata(&profile).is_err() {
        fs::write(&profile, PROFILE)?;
        chown(&profile, owner)?;
    }
    Ok(())
}

fn check_name(name: &str) -> io::Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    if (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed) && !name.starts_with(['-', '.']) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "a name has 1 to {MAX_NAME} letters, digits or \"_.-\", and starts with no \".\" or \"-\""
    )))
}
