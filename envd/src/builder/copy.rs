//! `COPY`. The client has expanded the source, so the archive holds its matches and nothing else.

use std::{
    ffi::OsStr,
    fs,
    io::{self, BufRead},
    os::unix::ffi::OsStringExt,
    path::{Component, Path, PathBuf},
};

use hotbed_protocol::{builder::Context, node::CopyFiles};

use super::{
    Failure,
    archive::Kind,
    root::{self, InTheWay},
    tree::{self, Tree, path_of},
};
use crate::{accounts::Accounts, boot::Step};

/// Where each of the archive's paths goes. Those are absolute, as if the build's context were the root.
struct Plan {
    source: PathBuf,
    /// The parts of the source before its first wildcard.
    fixed: PathBuf,
    destination: PathBuf,
    is_into: bool,
}

pub(super) fn copy(input: &mut dyn BufRead, files: &CopyFiles, context: &Context) -> Result<(), Failure> {
    root::guard_toolkit()?;
    let accounts = Accounts::load()?;
    let user = accounts.user(&context.user)?;
    let owner = match files.owner.as_deref() {
        // As in Docker, a number alone stands for the group too.
        Some(id) if id.parse::<u32>().is_ok() => accounts.user(&format!("{id}:{id}"))?,
        Some(owner) => accounts.user(owner)?,
        None => user.clone(),
    };
    let plan = Plan::new(files, context.workdir.as_deref().map_or(&user.home, Path::new), &user.home)?;

    let owner = (owner.uid, owner.gid);
    let (mut tree, mut is_empty) = (Tree::new(owner, InTheWay::Fails), true);
    tree::for_each(input, |entry, archive| {
        let is_folder = matches!(entry.kind, Kind::Folder);
        let Some(path) = plan.place(&path_of(&entry.name)?, is_folder) else { return Ok(()) };
        is_empty = false;
        // A folder that is there, or a link to one, stays as it is. The destination is made as a parent would be.
        if is_folder && (path == plan.destination || fs::symlink_metadata(&path).is_ok()) {
            return tree.folder(&path).map(drop);
        }
        if let Kind::HardLink(target) = &mut entry.kind {
            let copied = plan.place(&path_of(target)?, false);
            *target = copied
                .ok_or_else(|| io::Error::other("it is a link to a file that is not copied"))?
                .into_os_string()
                .into_vec();
        }
        (entry.owner, entry.mode) = (owner, files.mode.map_or(entry.mode, |mode| mode & 0o7777));
        entry.xattrs.clear();
        tree.put(&path, entry, archive).map(drop)
    })?;
    if is_empty {
        return Err(Failure::Refused(format!("no file of the upload matches {:?}", files.source)));
    }
    tree.finish()
}

impl Plan {
    fn new(files: &CopyFiles, workdir: &Path, home: &Path) -> Result<Self, Failure> {
        let source = path_of(files.source.as_bytes()).step(&format!("copy from {:?}", files.source))?;
        let is_plain = |part: &&OsStr| !part.as_encoded_bytes().iter().any(|byte| b"*?[{\\".contains(byte));
        let fixed = source.iter().take_while(is_plain).collect();

        let given = &files.destination;
        let mut destination = PathBuf::new();
        for part in Path::new(given).strip_prefix("~").map_or(workdir.join(given), |rest| home.join(rest)).components()
        {
            match part {
                Component::ParentDir => drop(destination.pop()),
                _ => destination.push(part),
            }
        }
        let is_into = given == "~" || matches!(given.rsplit('/').next(), Some("" | "." | "..")) || destination.is_dir();
        Ok(Self { source, fixed, destination, is_into })
    }

    fn place(&self, path: &Path, is_folder: bool) -> Option<PathBuf> {
        let below_fixed = path.strip_prefix(&self.fixed).ok()?;
        let under = |rest: &Path| Some(self.destination.iter().chain(rest).collect());
        // Matches at any depth would overwrite each other, so they keep their paths.
        if self.source.iter().any(|part| part == "**") {
            return under(below_fixed);
        }
        let mut parts = path.components();
        let matched = parts.nth(self.source.components().count() - 1)?;
        match parts.as_path() {
            rest if is_folder || !rest.as_os_str().is_empty() => under(rest),
            _ if self.is_into || path != self.source => under(matched.as_ref()),
            _ => Some(self.destination.clone()),
        }
    }
}
