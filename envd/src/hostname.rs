//! The guest's name, and the files that make it resolve.
//!
//! A sandbox is named on the path of its creation, which must not wait for a disk. So `/etc/hosts` is a file in memory
//! mounted over the image's, and `/etc/hostname` is the kernel's own value.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use rustix::mount::{MountFlags, UnmountFlags, mount_bind, unmount};

use crate::boot::{BootError, Step, mount_at};

pub(crate) const BOOT_NAME: &str = "hotbed";
const STAGING_DIR: &str = "/dev/.hosts";
const STANDARD_HOSTS: [&str; 2] = ["127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback"];

pub(crate) struct Hostname {
    hosts: File,
    /// The line of `hosts` that holds the name, and where it starts.
    line: String,
    offset: u64,
}

impl Hostname {
    pub(crate) fn install() -> Result<Self, BootError> {
        mount_at(STAGING_DIR, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"size=16m")?;
        let staged = format!("{STAGING_DIR}/hosts");
        let from_image = fs::read_to_string("/etc/hosts").unwrap_or_default();
        let mut hostname = Self::create(Path::new(&staged), &from_image).step("write the hosts file")?;
        cover("/etc/hosts", &staged).step("mount /etc/hosts")?;
        unmount(STAGING_DIR, UnmountFlags::DETACH).step("hide the hosts file")?;
        fs::remove_dir(STAGING_DIR).step("hide the hosts file")?;
        cover("/etc/hostname", "/proc/sys/kernel/hostname").step("mount /etc/hostname")?;
        hostname.set(BOOT_NAME).step("set the host name")?;
        Ok(hostname)
    }

    fn create(path: &Path, from_image: &str) -> io::Result<Self> {
        let (line, offset) = (hosts_line(BOOT_NAME), STANDARD_HOSTS.iter().map(|line| line.len() as u64 + 1).sum());
        fs::write(path, hosts_text(from_image))?;
        Ok(Self { hosts: File::options().read(true).write(true).open(path)?, line, offset })
    }

    pub(crate) fn set(&mut self, name: &str) -> io::Result<()> {
        rustix::system::sethostname(name.as_bytes())?;
        self.write_line(name)
    }

    fn write_line(&mut self, name: &str) -> io::Result<()> {
        let mut found = vec![0; self.line.len()];
        if self.hosts.read_exact_at(&mut found, self.offset).is_err() || found != self.line.as_bytes() {
            // The user has rewritten the file, and what they wrote stays.
            let end = self.hosts.metadata()?.len();
            self.hosts.write_all_at(b"\n", end)?;
            self.offset = end + 1;
        }
        self.line = hosts_line(name);
        self.hosts.write_all_at(self.line.as_bytes(), self.offset)
    }
}

/// The standard entries, that of [`BOOT_NAME`], and then the image's own.
pub(crate) fn hosts_text(from_image: &str) -> String {
    let is_standard =
        |line: &str| STANDARD_HOSTS.iter().any(|known| known.split_whitespace().eq(line.split_whitespace()));
    let mut text = STANDARD_HOSTS.join("\n") + "\n" + &hosts_line(BOOT_NAME);
    text.extend(from_image.lines().filter(|line| !is_standard(line)).flat_map(|line| [line, "\n"]));
    text
}

/// As wide for every sandbox id, so that one write replaces it.
fn hosts_line(name: &str) -> String {
    format!("127.0.1.1\t{name:<48}\n")
}

fn cover(path: &str, with: &str) -> io::Result<()> {
    if !fs::symlink_metadata(path).is_ok_and(|found| found.is_file()) {
        let _ = fs::remove_file(path);
        File::create(path)?;
    }
    Ok(mount_bind(with, path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(path: &Path) -> Vec<String> {
        fs::read_to_string(path)
            .unwrap()
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[test]
    fn a_new_name_replaces_the_old_and_the_images_entries_stay() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut hostname = Hostname::create(file.path(), "127.0.0.1   localhost\n10.0.0.1 db").unwrap();
        hostname.write_line(&"a".repeat(48)).unwrap();
        hostname.write_line("b").unwrap();
        assert_eq!(
            lines(file.path()),
            ["127.0.0.1 localhost", "::1 localhost ip6-localhost ip6-loopback", "127.0.1.1 b", "10.0.0.1 db"]
        );
    }

    #[test]
    fn a_file_that_the_user_rewrote_is_only_added_to() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut hostname = Hostname::create(file.path(), "").unwrap();
        let mine = format!("10.0.0.1 {}", "x".repeat(200));
        fs::write(file.path(), &mine).unwrap();
        hostname.write_line("a").unwrap();
        hostname.write_line("b").unwrap();
        assert_eq!(lines(file.path()), [&mine, "127.0.1.1 b"]);
    }
}
