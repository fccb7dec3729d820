//! Orders carried out on folders of the host. They need root, as a builder has it.

mod copying;
mod formats;
mod layers;
mod preparing;
mod running;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use hotbed_protocol::builder::{Context, Order};
use tar::{EntryType, Header};

use super::carry_out;
use crate::filesystem::tree::Walk;

const MTIME: u64 = 1_700_000_000;

/// An image's folder, beside a file that no order may reach.
struct Image {
    home: tempfile::TempDir,
    root: PathBuf,
}

impl Image {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let root = home.path().join("image");
        fs::create_dir(&root).unwrap();
        fs::write(home.path().join("canary"), "alive").unwrap();
        Self { home, root }
    }

    fn of(members: &[Member]) -> Self {
        let image = Self::new();
        image.unpack(members).unwrap();
        image
    }

    /// With the host's static BusyBox as its toolkit.
    fn equipped(members: &[Member]) -> Self {
        let (image, busybox) = (Self::of(members), fs::read("/bin/busybox").expect("busybox-static is installed"));
        let toolkit = [file("busybox", busybox).mode(0o755), file("modules/6.1/modules.dep", "")];
        image.order(&Order::Equip, &tar(&toolkit)).unwrap();
        image
    }

    fn prepared(members: &[Member]) -> Self {
        let image = Self::equipped(members);
        image.order(&Order::Prepare, &[]).unwrap();
        image
    }

    /// Gives the order's log, or why it failed.
    fn order(&self, order: &Order, mut input: &[u8]) -> Result<Vec<String>, String> {
        let mut log = Vec::new();
        let mut keep = |lines| {
            log.extend(lines);
            Ok(())
        };
        let outcome = carry_out(&self.root, order, &mut input, &mut keep, &mut |_| Ok(()));
        assert_eq!(fs::read_dir(self.home.path()).unwrap().count(), 2);
        let canary = self.home.path().join("canary");
        assert_eq!((fs::read(&canary).unwrap(), fs::metadata(&canary).unwrap().nlink()), (b"alive".into(), 1));
        outcome.map_err(|failure| failure.to_string())?;
        assert!(input.is_empty(), "the archive was not read to its end");
        Ok(log)
    }

    fn unpack(&self, members: &[Member]) -> Result<Vec<String>, String> {
        self.order(&Order::Unpack, &tar(members))
    }

    fn run(&self, user: &str, command: &str) -> Result<Vec<String>, String> {
        self.order(&Order::Run { command: command.into(), context: context(user) }, &[])
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap()
    }

    fn stat(&self, path: &str) -> fs::Metadata {
        fs::symlink_metadata(self.root.join(path)).unwrap()
    }

    /// The user, the group and the permissions.
    fn rights(&self, path: &str) -> (u32, u32, u32) {
        let found = self.stat(path);
        (found.uid(), found.gid(), found.mode() & 0o7777)
    }

    /// All under a folder, with `/` after a folder and `@` after a link.
    fn list(&self, folder: &str) -> String {
        let top = self.root.join(folder);
        let names = Walk::new(top.clone(), usize::MAX).map(Result::unwrap).map(|found| {
            let mark = [(found.is_dir, "/"), (found.path.is_symlink(), "@")].into_iter().find(|mark| mark.0);
            format!("{}{}", found.path.strip_prefix(&top).unwrap().display(), mark.map_or("", |mark| mark.1))
        });
        Vec::from_iter(names).join(" ")
    }
}

fn context(user: &str) -> Context {
    Context { user: user.into(), workdir: None, env: BTreeMap::new() }
}

fn xattr(path: &Path, key: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    rustix::fs::lgetxattr(path, key, &mut value).ok().map(|len| value[..len].into())
}

/// An entry of a tar. Its names are in PAX records, where nothing tidies them.
#[derive(Clone)]
struct Member {
    header: Header,
    records: Vec<(String, Vec<u8>)>,
    data: Vec<u8>,
}

fn member(kind: EntryType, name: impl AsRef<[u8]>) -> Member {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mtime(MTIME);
    Member { header, records: Vec::new(), data: Vec::new() }.mode(0o644).record("path", name)
}

fn file(name: impl AsRef<[u8]>, data: impl Into<Vec<u8>>) -> Member {
    Member { data: data.into(), ..member(EntryType::Regular, name) }
}

fn folder(name: &str) -> Member {
    member(EntryType::Directory, name).mode(0o755)
}

fn symlink(name: &str, target: &str) -> Member {
    member(EntryType::Symlink, name).record("linkpath", target)
}

fn hard_link(name: &str, target: &str) -> Member {
    member(EntryType::Link, name).record("linkpath", target)
}

impl Member {
    fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    fn owner(mut self, uid: u64, gid: u64) -> Self {
        self.header.set_uid(uid);
        self.header.set_gid(gid);
        self
    }

    fn record(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.into(), value.as_ref().into()));
        self
    }
}

fn tar(members: &[Member]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for Member { mut header, records, data } in members.iter().cloned() {
        archive.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value))).unwrap();
        header.set_size(data.len() as u64);
        header.set_cksum();
        archive.append(&header, &data[..]).unwrap();
    }
    archive.into_inner().unwrap()
}
