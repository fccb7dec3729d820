//! What a build has put in `/.hotbed`, for an image that lacks a shell, the usual commands or the kernel's modules.

use std::{fs, path::Path};

pub(crate) const BUSYBOX: &str = "/.hotbed/busybox";
/// Links to BusyBox, for the commands that the image lacks. An image that lacks none has no such folder.
pub(crate) const COMMANDS_DIR: &str = "/.hotbed/bin";
pub(crate) const MODPROBE: &str = "/.hotbed/modprobe";

/// The files to try for `/bin/bash`, each with the name to give it. BusyBox is what its name says, and knows no bash.
pub(crate) fn shells() -> impl Iterator<Item = (&'static str, &'static str)> {
    let bash = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"].map(|path| (path, "/bin/bash"));
    bash.into_iter().chain(["/bin/sh", BUSYBOX].map(|path| (path, "/bin/sh")))
}

pub(crate) fn has_commands() -> bool {
    Path::new(COMMANDS_DIR).is_dir()
}

/// `path` with the toolkit's commands at its end.
pub(crate) fn with_commands(path: &str) -> String {
    if path.split(':').any(|folder| folder == COMMANDS_DIR) {
        return path.to_owned();
    }
    [path, COMMANDS_DIR].join(if path.is_empty() { "" } else { ":" })
}

/// Has the kernel load its modules with the toolkit. The image's own `modprobe` may not read compressed ones.
pub(crate) fn serve_modules() {
    if Path::new(MODPROBE).exists() {
        // A kernel of the user's own may have no modules.
        let _ = fs::write("/proc/sys/kernel/modprobe", MODPROBE);
    }
}
