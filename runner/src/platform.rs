//! What captured memory needs of a node, and which of the node's VMMs runs it.

use std::sync::Arc;

use hotbed_images::snapshot::{Platform, hash};

use crate::{Error, vmm::Vmm};

/// The platforms that this node offers.
pub(crate) struct Platforms {
    /// It boots every new guest.
    pub(crate) vmm: Arc<dyn Vmm>,
    /// Other releases of it, which the node has kept for the pauses and snapshots that they captured.
    pub(crate) kept: Vec<Arc<dyn Vmm>>,
    /// The CPU as guests see it.
    pub(crate) cpu: String,
    /// Unset where guests are emulated, and so depend on no host's KVM.
    pub(crate) host_kernel: Option<String>,
}

impl Platforms {
    /// What a guest that boots this kernel here depends on.
    pub(crate) fn current(&self, kernel: &[u8]) -> Platform {
        self.with(&*self.vmm, kernel)
    }

    /// Whether memory that was captured on `made` runs on the VMM that boots new guests.
    pub(crate) fn is_current(&self, made: &Platform) -> bool {
        fits(made, &self.current(&[]))
    }

    /// The VMM for memory that was captured on `made`.
    pub(crate) fn vmm_for(&self, made: &Platform) -> Result<&Arc<dyn Vmm>, Error> {
        std::iter::once(&self.vmm).chain(&self.kept).find(|vmm| fits(made, &self.with(&***vmm, &[]))).ok_or_else(|| {
            Error::Unsupported(format!(
                "its memory needs {}, and this node has {}; go back to that, or boot a paused sandbox from its disk \
                 with \"memory\": false",
                needs(made),
                needs(&self.current(&[]))
            ))
        })
    }

    fn with(&self, vmm: &dyn Vmm, kernel: &[u8]) -> Platform {
        Platform {
            vmm: vmm.name().into(),
            vmm_version: vmm.version().to_string(),
            devices: vmm.devices(),
            cpu: self.cpu.clone(),
            kernel: hash(kernel),
            host_kernel: self.host_kernel.clone(),
        }
    }
}

/// What captured memory needs of a platform, in words. The guest brings its own kernel.
pub(crate) fn needs(it: &Platform) -> String {
    let series = it.vmm_version.rsplit_once('.').map_or(&*it.vmm_version, |(series, _patch)| series);
    let host = it.host_kernel.as_ref().map(|kernel| format!(" under Linux {kernel}")).unwrap_or_default();
    format!("{} {series} with device set {} on {}{host}", it.vmm, it.devices, it.cpu)
}

/// A capture that does not name its host's kernel is tried on any.
fn fits(made: &Platform, here: &Platform) -> bool {
    let host_kernel = made.host_kernel.clone().or_else(|| here.host_kernel.clone());
    needs(&Platform { host_kernel, ..made.clone() }) == needs(here)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vmm::{Version, firecracker::Firecracker};

    fn node(current: Version, kept: &[Version], cpu: &str, host_kernel: Option<&str>) -> Platforms {
        let vmm = |&version| -> Arc<dyn Vmm> {
            Arc::new(Firecracker {
                program: "firecracker".into(),
                jailer: "jailer".into(),
                version,
                cpu_template: None,
            })
        };
        let (kept, host_kernel) = (kept.iter().map(vmm).collect(), host_kernel.map(Into::into));
        Platforms { vmm: vmm(&current), kept, cpu: cpu.into(), host_kernel }
    }

    #[test]
    fn memory_runs_on_any_patch_of_the_release_that_captured_it_with_the_same_cpu_and_host_kernel() {
        let made = node(Version(1, 16, 0), &[], "a", Some("6.12")).current(b"guest");
        assert!(node(Version(1, 16, 1), &[], "a", Some("6.12")).is_current(&made));
        assert!(node(Version(1, 16, 1), &[], "b", Some("6.12")).vmm_for(&made).is_err());
        let message = node(Version(1, 16, 1), &[], "a", Some("6.18")).vmm_for(&made).err().unwrap().to_string();
        assert!(message.contains("needs firecracker 1.16 ") && message.contains("Linux 6.12"), "{message}");
        assert!(node(Version(1, 16, 1), &[], "a", Some("6.18")).is_current(&Platform { host_kernel: None, ..made }));
    }

    #[test]
    fn memory_of_an_earlier_release_runs_on_the_one_that_was_kept() {
        let made = node(Version(1, 12, 1), &[], "a", Some("6.12")).current(b"guest");
        let upgraded = node(Version(1, 16, 1), &[Version(1, 14, 0), Version(1, 12, 1)], "a", Some("6.12"));
        assert!(!upgraded.is_current(&made));
        assert_eq!(upgraded.vmm_for(&made).unwrap().version(), Version(1, 12, 1));
    }
}
