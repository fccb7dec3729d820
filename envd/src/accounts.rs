//! Users and groups, read from the image's files on every request, since commands add their own.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use hotbed_protocol::envd::{Code, RpcError};

const MAX_FILE_LEN: u64 = 4 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct User {
    pub(crate) name: String,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) home: PathBuf,
}

/// The text of `/etc/passwd` and `/etc/group`.
pub(crate) struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    /// An image without these files has only root and numeric users.
    pub(crate) fn load() -> Result<Self, RpcError> {
        let read = |path| {
            let mut text = Vec::with_capacity(4096);
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            match file.and_then(|file| file.take(MAX_FILE_LEN).read_to_end(&mut text)) {
                Err(error) if is_broken_disk(&error) => {
                    Err(RpcError::new(Code::Internal, format!("cannot read {path}: {error}")))
                }
                _ => Ok(String::from_utf8_lossy(&text).into_owned()),
            }
        };
        Ok(Self { passwd: read("/etc/passwd")?, group: read("/etc/group")? })
    }

    /// Finds `user` or `user:group`, each a name or a number. As in Docker, a number needs no entry: such a user has
    /// group 0 and lives in `/`.
    pub(crate) fn user(&self, selector: &str) -> Result<User, RpcError> {
        let unknown =
            |kind, name: &str| RpcError::new(Code::Unauthenticated, format!("the sandbox has no {kind} {name:?}"));
        let (name, group) = selector.split_once(':').map_or((selector, None), |(name, group)| (name, Some(group)));
        let uid = if name == "root" { Some(0) } else { parse_id(name) };
        let mut user = self
            .users()
            .find(|user| user.0 == name)
            .or_else(|| self.users().find(|user| Some(user.1) == uid))
            .or_else(|| Some((name, uid?, 0, if uid == Some(0) { "/root" } else { "/" })))
            .map(|(name, uid, gid, home)| User { name: name.to_owned(), uid, gid, home: PathBuf::from("/").join(home) })
            .ok_or_else(|| unknown("user", name))?;
        if let Some(name) = group {
            let gid = self.groups().find(|group| group.0 == name).map(|group| group.1);
            user.gid = gid.or_else(|| parse_id(name)).ok_or_else(|| unknown("group", name))?;
        }
        Ok(user)
    }

    /// The user's own group, and those that list them.
    pub(crate) fn groups_of(&self, user: &User) -> Vec<u32> {
        let listed = self
            .groups()
            .filter(|(_, gid, members)| *gid != user.gid && members.split(',').any(|name| name == user.name));
        std::iter::once(user.gid).chain(listed.map(|group| group.1)).collect()
    }

    pub(crate) fn user_name(&self, uid: u32) -> String {
        self.users().find(|user| user.1 == uid).map_or_else(|| uid.to_string(), |user| user.0.to_owned())
    }

    pub(crate) fn group_name(&self, gid: u32) -> String {
        self.groups().find(|group| group.1 == gid).map_or_else(|| gid.to_string(), |group| group.0.to_owned())
    }

    /// Name, uid, gid and home.
    fn users(&self) -> impl Iterator<Item = (&str, u32, u32, &str)> {
        self.passwd.lines().filter_map(|line| {
            let mut fields = line.split(':');
            Some((fields.next()?, parse_id(fields.nth(1)?)?, parse_id(fields.next()?)?, fields.nth(1)?))
        })
    }

    /// Name, gid and members.
    fn groups(&self) -> impl Iterator<Item = (&str, u32, &str)> {
        self.group.lines().filter_map(|line| {
            let mut fields = line.split(':');
            Some((fields.next()?, parse_id(fields.nth(1)?)?, fields.next().unwrap_or("")))
        })
    }
}

/// As opposed to a file that is missing, or that is no regular file.
fn is_broken_disk(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EUCLEAN | libc::EBADMSG))
}

/// To the kernel the largest value means "unchanged", which would leave a command running as root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        Accounts {
            passwd: "# comment\nbroken:x\nuser:x:1000:1001:A User:/home/user:/bin/bash\n".into(),
            group: "user:x:1001:user\nsudo:x:27:other,user\naudio:x:29:username\n".into(),
        }
    }

    fn found(selector: &str) -> (u32, u32, String) {
        let user = accounts().user(selector).unwrap();
        (user.uid, user.gid, user.home.display().to_string())
    }

    #[test]
    fn a_user_is_found_by_name_or_number() {
        assert_eq!(found("user"), (1000, 1001, "/home/user".into()));
        assert_eq!(found("1000"), found("user"));
        assert_eq!(found("user:sudo"), (1000, 27, "/home/user".into()));
    }

    #[test]
    fn root_and_numbers_need_no_entry() {
        assert_eq!(found("root"), (0, 0, "/root".into()));
        assert_eq!(found("4242"), (4242, 0, "/".into()));
        assert_eq!(found("4242:43"), (4242, 43, "/".into()));
        assert_eq!((accounts().user_name(4242), accounts().group_name(27)), ("4242".into(), "sudo".into()));
    }

    #[test]
    fn an_unknown_user_or_group_is_refused() {
        for selector in ["nobody", "broken", "", "-1", "4294967295", "user:nogroup", "user:4294967295"] {
            assert_eq!(accounts().user(selector).unwrap_err().code, Code::Unauthenticated, "{selector}");
        }
    }

    #[test]
    fn a_user_has_the_groups_that_list_their_whole_name() {
        let accounts = accounts();
        assert_eq!(accounts.groups_of(&accounts.user("user").unwrap()), [1001, 27]);
    }
}
