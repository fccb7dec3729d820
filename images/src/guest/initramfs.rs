//! The archive that the kernel unpacks before it starts envd.

use std::{fs, path::Path};

use hotbed_protocol::guest::BOOT_MODULES_DIR;

use crate::{Context, Error, files};

const FOLDER: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;
const CHARACTER_DEVICE: usize = 0o020_600;

/// An initramfs with `envd` as its init, and the kernel modules in the folder `boot_modules`.
pub fn initramfs(envd: &[u8], boot_modules: Option<&Path>) -> Result<Vec<u8>, Error> {
    let mut modules = boot_modules.map_or(Ok(Vec::new()), files::entries)?;
    modules.sort();
    let (mut archive, folder) = (Vec::new(), BOOT_MODULES_DIR.trim_start_matches('/'));
    append(&mut archive, "dev", FOLDER, (0, 0), &[]);
    append(&mut archive, "dev/console", CHARACTER_DEVICE, (5, 1), &[]);
    append(&mut archive, "init", PROGRAM, (0, 0), envd);
    append(&mut archive, folder, FOLDER, (0, 0), &[]);
    for path in modules {
        let name = format!("{folder}/{}", path.file_name().unwrap_or_default().display());
        append(&mut archive, &name, PROGRAM, (0, 0), &fs::read(&path).context("read", &path)?);
    }
    append(&mut archive, "TRAILER!!!", 0, (0, 0), &[]);
    Ok(archive)
}

/// Adds an entry in cpio's "newc" format, owned by root.
fn append(archive: &mut Vec<u8>, name: &str, mode: usize, (major, minor): (usize, usize), bytes: &[u8]) {
    let (inode, links) = (archive.len() + 1, 1);
    archive.extend(b"070701");
    for field in [inode, mode, 0, 0, links, 0, bytes.len(), 0, 0, major, minor, name.len() + 1, 0] {
        archive.extend(format!("{field:08x}").bytes());
    }
    for part in [format!("{name}\0").as_bytes(), bytes] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
