//! Reads a create that names an image, and its drives. The rules are AgentENV's.

use std::path::{Component, Path, PathBuf};

use hotbed_protocol::{
    api::{AttachedDrive, NewColdSandbox, NewSandbox},
    guest::Mount,
    image::{Credentials, Reference},
    node::MAX_DRIVES,
};
use serde::Serialize;

use super::origin;
use crate::{
    Manager, admission,
    catalog::Size,
    error::{ApiError, Result},
};

/// The guest's own filesystems.
const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev", "/run"];
const MAX_ID_BYTES: usize = 128;
const MAX_PATH_BYTES: usize = 1024;

/// The images of a create, and its size.
#[derive(Serialize)]
pub(crate) struct Cold {
    pub(super) image: Reference,
    /// Left out of the hash that an idempotency key stores.
    #[serde(skip)]
    pub(super) login: Option<Credentials>,
    pub(super) size: Size,
    pub(super) drives: Vec<Drive>,
}

#[derive(Serialize)]
pub(super) struct Drive {
    pub(super) image: Reference,
    pub(super) mount: Mount,
    pub(super) size_mib: Option<u32>,
}

impl Manager {
    /// Parts a request into what any create has, and the rest.
    pub(crate) fn read_cold(&self, new: NewColdSandbox) -> Result<(NewSandbox, Cold)> {
        if new.extra_boot_args.is_some_and(|args| !args.trim().is_empty()) {
            return Err(admission::unsupported("extraBootArgs", "every guest has the node's kernel command line"));
        }
        if new.custom_extension_params.is_some_and(|params| !admission::is_empty(&params)) {
            return Err(admission::unsupported("customExtensionParams", "Hotbed has no extensions"));
        }
        let disk_mib = new.disk_size_mb.filter(|&mib| mib > 0);
        let size = Size { vcpus: new.cpu_count, memory_mib: new.memory_mb, disk_mib };
        self.builds.settings.check_size(size)?;
        let drives = self.read_drives(&new.attached_drives.unwrap_or_default())?;
        let cold = Cold { image: origin::reference("image", &new.image)?, login: new.image_registry, size, drives };
        let request = NewSandbox {
            template_id: new.image,
            timeout: new.timeout,
            metadata: new.metadata,
            env_vars: new.env_vars,
            secure: new.secure,
            allow_internet_access: new.allow_internet_access,
            network: new.network,
            auto_pause: new.auto_pause,
            auto_resume: new.auto_resume,
            ..NewSandbox::default()
        };
        Ok((request, cold))
    }

    fn read_drives(&self, asked: &[AttachedDrive]) -> Result<Vec<Drive>> {
        if asked.len() > MAX_DRIVES {
            let count = asked.len();
            return Err(ApiError::invalid(format!("attachedDrives has {count} drives, and the limit is {MAX_DRIVES}")));
        }
        let mut drives = Vec::<Drive>::new();
        for (place, drive) in asked.iter().enumerate() {
            let field = |name| format!("attachedDrives[{place}].{name}");
            let wrong = |problem| ApiError::invalid(field(problem));
            if asked[..place].iter().any(|other| other.drive_id == drive.drive_id) {
                return Err(wrong(format!("driveID {:?} is another drive's too", drive.drive_id)));
            }
            let mount = mount(drive).map_err(wrong)?;
            let overlaps = |other: &&Drive| {
                Path::new(&mount.path).starts_with(&other.mount.path)
                    || Path::new(&other.mount.path).starts_with(&mount.path)
            };
            if let Some(other) = drives.iter().find(overlaps) {
                return Err(wrong(format!("mountPath {:?} overlaps {:?}", mount.path, other.mount.path)));
            }
            let size_mib = drive.disk_size_mb.filter(|&mib| mib > 0);
            self.builds.settings.check_disk(&field("diskSizeMB".into()), size_mib)?;
            drives.push(Drive {
                image: origin::reference(&field("source.image".into()), &drive.source.image)?,
                mount,
                size_mib,
            });
        }
        // Their order means nothing, and must not make another snapshot.
        drives.sort_by(|a, b| a.mount.path.cmp(&b.mount.path));
        Ok(drives)
    }
}

fn mount(drive: &AttachedDrive) -> Result<Mount, String> {
    let id = &drive.drive_id;
    if id.trim().is_empty() || id.len() > MAX_ID_BYTES || id.contains(|c: char| c == '/' || c.is_control()) {
        return Err(format!("driveID must be 1 to {MAX_ID_BYTES} bytes, with no \"/\"; it is {id:?}"));
    }
    let asked = drive.mount_path.clone().filter(|path| !path.is_empty()).unwrap_or_else(|| format!("/mnt/{id}"));
    let path = plain_path("mountPath", &asked)?;
    if !path.starts_with('/') || path == "/" || RESERVED.iter().any(|reserved| Path::new(&path).starts_with(reserved)) {
        let reserved = RESERVED.join(", ");
        return Err(format!("mountPath must be absolute, below \"/\", and outside {reserved}; it is {asked:?}"));
    }
    let sub_path = match drive.sub_path.as_deref() {
        Some(asked) if asked.is_empty() || asked.starts_with('/') => {
            return Err(format!("subPath must be a relative path; it is {asked:?}"));
        }
        Some(asked) => Some(plain_path("subPath", asked)?).filter(|path| !path.is_empty()),
        None => None,
    };
    Ok(Mount { path, sub_path, read_only: drive.read_only != Some(false) })
}

/// The path without `.` and spare slashes.
fn plain_path(field: &str, asked: &str) -> Result<String, String> {
    let parts = || Path::new(asked).components().filter(|part| part != &Component::CurDir);
    let is_odd = |c: char| c.is_whitespace() || c.is_control() || c == ',' || c == ':';
    if asked.len() > MAX_PATH_BYTES || asked.contains(is_odd) || parts().any(|part| part == Component::ParentDir) {
        return Err(format!(
            "{field} must be at most {MAX_PATH_BYTES} bytes, with no \"..\", space, comma or colon; it is {asked:?}"
        ));
    }
    Ok(PathBuf::from_iter(parts()).to_string_lossy().into_owned())
}
