//! Debian's kernel, in the form that both VMMs boot.

use std::{
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use super::{
    Progress,
    tool::{command, run},
};
use crate::{Context, Error, files};

const ELF_MAGIC: &[u8] = b"\x7fELF";
/// What the kernel needs before it has a root filesystem. Those that it has built in are passed over.
const BOOT_MODULES: [&str; 5] = ["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "ext4"];
const DECOMPRESSORS: [(&[u8], &str); 4] =
    [(b"\xfd7zXZ", "xz"), (b"\x28\xb5\x2f\xfd", "zstd"), (b"\x02\x21\x4c\x18", "lz4"), (b"\x1f\x8b", "gzip")];

/// The kernel at `path` as an ELF file. A bzImage is unpacked.
pub fn unpack_kernel(path: &Path) -> Result<Vec<u8>, Error> {
    let image = fs::read(path).context("read", path)?;
    if image.starts_with(ELF_MAGIC) {
        return Ok(image);
    }
    let payload = bzimage_payload(&image).ok_or_else(|| Error::damaged(path, "it is neither ELF nor a bzImage"))?;
    // Every payload ends with its unpacked length, which only gzip's format has a place for.
    let stream = if payload.starts_with(b"\x1f\x8b") { payload } else { &payload[..payload.len().saturating_sub(4)] };
    Some(decompress(stream, path)?)
        .filter(|elf| elf.starts_with(ELF_MAGIC))
        .ok_or_else(|| Error::damaged(path, "it does not unpack to an ELF file"))
}

/// The compressed kernel, by the fields of the x86 boot protocol's setup header.
fn bzimage_payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    image.get(0x202..0x206).filter(|magic| *magic == b"HdrS")?;
    let start = (usize::from(image[0x1f1]) + 1) * 512 + field(0x248)?;
    image.get(start..start + field(0x24c)?)
}

fn decompress(bytes: &[u8], origin: &Path) -> Result<Vec<u8>, Error> {
    let Some((_, program)) = DECOMPRESSORS.iter().find(|(magic, _)| bytes.starts_with(magic)) else {
        return Err(Error::damaged(origin, "it is not compressed with xz, zstd, lz4 or gzip"));
    };
    let input = || -> std::io::Result<File> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes)?;
        file.rewind()?;
        Ok(file)
    };
    let output = input().and_then(|input| command(program).arg("-dc").stdin(Stdio::from(input)).output());
    let output = output.context("run", program)?;
    if !output.status.success() {
        return Err(Error::damaged(origin, String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(output.stdout)
}

/// Unpacks the one package in the folder `package` into `vmlinux`, `boot-modules` and `modules` under `out`. Returns
/// the folder that a system calls `/lib/modules`.
pub(super) fn unpack_package(package: &Path, out: &Path, progress: &dyn Progress) -> Result<PathBuf, Error> {
    let only = |dir: &Path| files::entries(dir)?.pop().ok_or_else(|| Error::damaged(dir, "it is empty"));
    let (deb, unpacked) = (only(package)?, package.join("unpacked"));
    run(command("dpkg-deb").arg("-x").arg(deb).arg(&unpacked), progress)?;

    let (prefix, modules) = (out.join("modules"), out.join("modules/lib/modules"));
    fs::create_dir_all(prefix.join("lib")).context("create", &prefix)?;
    fs::rename(unpacked.join("usr/lib/modules"), &modules).context("create", &modules)?;
    let release_dir = only(&modules)?;
    let release = release_dir.file_name().unwrap_or_default().to_string_lossy();
    run(command("depmod").arg("-b").arg(&prefix).arg(&*release), progress)?;

    let elf = unpack_kernel(&unpacked.join(format!("boot/vmlinuz-{release}")))?;
    fs::write(out.join("vmlinux"), elf).context("write in", out)?;

    let (dependencies, boot) = (release_dir.join("modules.dep"), out.join("boot-modules"));
    let dependencies = fs::read_to_string(&dependencies).context("read", &dependencies)?;
    fs::create_dir(&boot).context("create", &boot)?;
    for (place, module) in load_order(&dependencies, &BOOT_MODULES).into_iter().enumerate() {
        let path = release_dir.join(module);
        let bytes = fs::read(&path).context("read", &path)?;
        let elf = if bytes.starts_with(ELF_MAGIC) { bytes } else { decompress(&bytes, &path)? };
        fs::write(boot.join(format!("{place:02}-{}.ko", module_name(module))), elf).context("write in", &boot)?;
    }
    Ok(modules)
}

/// The files of the `wanted` modules, each after those that it needs, from the text of `modules.dep`.
fn load_order<'a>(dependencies: &'a str, wanted: &[&str]) -> Vec<&'a str> {
    let mut order = Vec::new();
    for name in wanted {
        let mut lines = dependencies.lines().filter_map(|line| line.split_once(':'));
        if let Some((module, needs)) = lines.find(|(module, _)| module_name(module) == *name) {
            for module in needs.split_whitespace().rev().chain([module]) {
                if !order.contains(&module) {
                    order.push(module);
                }
            }
        }
    }
    order
}

fn module_name(path: &str) -> &str {
    let file = path.rsplit_once('/').map_or(path, |(_, file)| file);
    file.split_once('.').map_or(file, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_loads_once_and_after_those_that_it_needs() {
        let dependencies = "a/net.ko.xz: a/mid.ko.xz b/core.ko.xz\na/blk.ko.xz: b/core.ko.xz\nb/core.ko.xz:\n";
        let order = load_order(dependencies, &["net", "built_in", "blk"]);
        assert_eq!(order, ["b/core.ko.xz", "a/mid.ko.xz", "a/net.ko.xz", "a/blk.ko.xz"]);
    }

    #[test]
    fn a_file_that_is_no_kernel_is_refused_by_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [7; 4096]).unwrap();
        let message = unpack_kernel(file.path()).unwrap_err().to_string();
        assert!(message.contains("neither ELF nor a bzImage"), "{message}");
        assert!(message.contains(file.path().to_str().unwrap()), "{message}");
    }
}
