//! The guest's kernel and base image, built from Debian's packages and kept for the next start.

mod initramfs;
mod kernel;
mod rootfs;
mod tool;
mod toolkit;

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use hotbed_protocol::LayerId;
pub use initramfs::initramfs;
pub use kernel::unpack_kernel;

use crate::{Context, Error, files, layer::LayerDir};

/// The programs that a build runs, each with the Debian package that has it.
pub const BUILD_TOOLS: [(&str, &str); 6] = [
    ("mmdebstrap", "mmdebstrap"),
    ("mke2fs", "e2fsprogs"),
    ("depmod", "kmod"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
    ("lz4", "lz4"),
];
/// The keys that Debian's packages are checked against, from the package `debian-archive-keyring`.
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Raise this when the same recipe should give other assets.
const REVISION: u32 = 1;
const ROOT_LAYER_FILE: &str = "root-layer";
const BLANK_LAYER_FILE: &str = "blank-layer";
const TOOLKIT_FILE: &str = "toolkit.tar";
/// The size of the filesystem in [`Assets::blank_layer`].
pub const BLANK_MIB: u32 = 256;

/// Watches slow work, and can call it off.
pub trait Progress: Sync {
    /// A new step begins.
    fn step(&self, what: &str);
    /// The current step has this to say.
    fn detail(&self, line: &str);
    /// Whether to give up.
    fn is_cancelled(&self) -> bool;
}

/// What goes into the base image.
#[derive(Debug, Clone)]
pub struct Recipe {
    /// The URL of a Debian mirror, if not Debian's own.
    pub mirror: Option<String>,
    /// Packages beyond the usual ones.
    pub packages: Vec<String>,
    /// The size of the disk, in bytes.
    pub disk_size: u64,
}

impl Recipe {
    /// Names the result. The mirror is left out, since every mirror has the same packages.
    fn key(&self) -> String {
        let inputs = (REVISION, rootfs::SUITE, rootfs::PACKAGES, rootfs::SETUP, &self.packages, self.disk_size);
        blake3::hash(serde_json::json!(inputs).to_string().as_bytes()).to_hex()[..16].to_owned()
    }
}

/// A finished build.
#[derive(Debug, Clone)]
pub struct Assets {
    dir: PathBuf,
    /// The layer that holds the root filesystem.
    pub root_layer: LayerId,
    /// The layer that holds an empty filesystem, which images are unpacked onto.
    pub blank_layer: LayerId,
}

impl Assets {
    /// The assets of `recipe` in `cache`, if they have been built.
    pub fn find(cache: &Path, recipe: &Recipe) -> Option<Self> {
        let dir = cache.join(recipe.key());
        let layer = |file: &str| fs::read_to_string(dir.join(file)).ok()?.parse().ok();
        Some(Self { root_layer: layer(ROOT_LAYER_FILE)?, blank_layer: layer(BLANK_LAYER_FILE)?, dir })
    }

    /// Finds the assets of `recipe` in `cache`, or builds them there. An interrupted build leaves nothing that a later
    /// one would use, and nodes that share `cache` build once.
    pub fn prepare(cache: &Path, recipe: &Recipe, progress: &dyn Progress) -> Result<Self, Error> {
        if let Some(assets) = Self::find(cache, recipe) {
            return Ok(assets);
        }
        fs::create_dir_all(cache).context("create", cache)?;
        let _lock = lock(&cache.join("lock"), progress)?;
        if let Some(assets) = Self::find(cache, recipe) {
            return Ok(assets);
        }
        let (staging, dir, current) = (cache.join("staging"), cache.join(recipe.key()), cache.join("current"));
        files::remove(&staging)?;
        let built = build(&staging, recipe, progress).and_then(|built| {
            files::remove(&dir)?;
            fs::rename(&built.dir, &dir).context("create", &dir)?;
            Ok(Self { dir, ..built })
        });
        files::remove(&staging)?;
        let assets = built?;
        files::remove(&current)?;
        symlink(recipe.key(), &current).context("create", &current)?;
        Ok(assets)
    }

    /// The kernel, as an ELF file.
    pub fn kernel(&self) -> PathBuf {
        self.dir.join("vmlinux")
    }

    /// The folder of modules that the kernel needs to reach its disk and network.
    pub fn boot_modules(&self) -> PathBuf {
        self.dir.join("boot-modules")
    }

    /// The archive of what a guest needs and an image may lack: BusyBox, and the kernel's modules.
    pub fn toolkit(&self) -> PathBuf {
        self.dir.join(TOOLKIT_FILE)
    }

    /// Where nodes keep [`Self::root_layer`] compressed, once the first of them has uploaded it.
    pub fn packs(&self) -> PathBuf {
        self.dir.join("packs")
    }

    /// The folder that holds [`Self::root_layer`] and [`Self::blank_layer`].
    pub fn layers(&self) -> LayerDir {
        LayerDir::new(self.dir.join("layers"))
    }
}

fn lock(path: &Path, progress: &dyn Progress) -> Result<File, Error> {
    let file = File::create(path).context("create", path)?;
    let mut told = false;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if progress.is_cancelled() => return Err(Error::Cancelled),
            Err(TryLockError::WouldBlock) => {
                if !std::mem::replace(&mut told, true) {
                    progress.step("Waiting for another node to build the guest");
                }
                std::thread::sleep(Duration::from_millis(200));
            }
            locked => return locked.map(|()| file).context("lock", path),
        }
    }
}

fn build(staging: &Path, recipe: &Recipe, progress: &dyn Progress) -> Result<Assets, Error> {
    // The tree has set-uid programs and world-writable folders, so other users must not reach it.
    files::create_private_dir(staging)?;
    let (out, tree, package) = (staging.join("out"), staging.join("tree"), staging.join("kernel"));
    fs::create_dir_all(out.join("layers")).context("create", &out)?;

    progress.step("Installing Debian's packages for the base image");
    let shell = staging.join("shell");
    rootfs::install(recipe, &tree, &package, &shell, progress)?;

    progress.step("Unpacking the guest kernel");
    let modules = kernel::unpack_package(&package, &out, progress)?;
    rootfs::add_modules(&modules, &tree, progress)?;
    toolkit::pack(&shell, &modules, &out.join(TOOLKIT_FILE), progress)?;

    progress.step("Writing the base image");
    let layers = LayerDir::new(out.join("layers"));
    let root_layer = rootfs::to_layer(&tree, recipe.disk_size, &layers, progress)?;
    let blank_layer = rootfs::blank_layer(&layers, progress)?;
    files::remove(&tree)?;
    for (file, layer) in [(ROOT_LAYER_FILE, &root_layer), (BLANK_LAYER_FILE, &blank_layer)] {
        fs::write(out.join(file), layer.as_str()).context("write in", &out)?;
    }
    rustix::fs::syncfs(File::open(&out).context("open", &out)?).context("sync", &out)?;
    Ok(Assets { dir: out, root_layer, blank_layer })
}
