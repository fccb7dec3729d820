//! Tells a runner how a built snapshot's guest was started, so that it can capture it again on another platform.

use hotbed_protocol::{
    Error, ErrorKind, SnapshotId,
    node::{BuildOrder, BuildOrigin},
};

use crate::{Manager, catalog::Kind, templates::Found};

impl Manager {
    /// The snapshot's manifest has the rest: its disks, its size, and its start and ready commands.
    pub(crate) fn recapture_order(&self, snapshot: &SnapshotId) -> Result<BuildOrder, Error> {
        let missing = || Error::new(ErrorKind::NotFound, format!("no template has snapshot {snapshot}"));
        let shelf = self.templates.shelf();
        let Found { template, build, .. } = shelf.holding(snapshot).ok_or_else(missing)?;
        let function = (template.kind == Kind::Function).then(|| self.function_order(snapshot)).transpose()?;
        let (user, workdir) = (build.default_user.clone(), build.default_workdir.clone());
        Ok(BuildOrder {
            snapshot: snapshot.clone(),
            tenant: template.tenant.clone(),
            template_id: template.id.clone(),
            from: BuildOrigin::Snapshot { id: Some(snapshot.clone()), user, workdir },
            vcpus: None,
            memory_mib: None,
            disk_mib: None,
            min_free_disk_mib: 0,
            drives: Vec::new(),
            steps: Vec::new(),
            keep_env: false,
            start: None,
            ready: None,
            unless: None,
            function,
        })
    }
}
