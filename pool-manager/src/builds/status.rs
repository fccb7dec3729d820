//! What a build's owner is told about it.

use hotbed_protocol::{
    LogLevel,
    api::{BuildInfo, BuildLogEntry, BuildStatus},
};

use super::flow::draft;
use crate::{Manager, catalog::Template, error::Result};

/// Which entries of a log to give. The offset counts those that have the level.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LogQuery {
    pub(crate) offset: usize,
    pub(crate) limit: usize,
    pub(crate) level: Option<LogLevel>,
}

impl LogQuery {
    fn pick(&self, log: &[BuildLogEntry]) -> Vec<BuildLogEntry> {
        let wanted = log.iter().filter(|entry| Some(entry.level) >= self.level);
        wanted.skip(self.offset).take(self.limit).cloned().collect()
    }
}

impl Manager {
    /// The status is read first, so one that has ended comes with a log that has.
    pub(crate) async fn build_info(&self, template: &Template, id: &str, query: LogQuery) -> Result<BuildInfo> {
        let status = draft(template, id)?.map_or(BuildStatus::Ready, |draft| draft.status);
        let job = self.builds.jobs.get(id).filter(|_| matches!(status, BuildStatus::Waiting | BuildStatus::Building));
        let live = job.map(|job| {
            let journal = job.journal.lock();
            (query.pick(journal.entries()), (status == BuildStatus::Building).then(|| journal.progress.clone()))
        });
        let (log_entries, progress) = match (live, query.level) {
            (Some(live), _) => live,
            (None, None) => (self.catalog.log(id, query.offset..query.offset.saturating_add(query.limit)).await?, None),
            (None, Some(_)) => (query.pick(&self.catalog.log(id, 0..usize::MAX).await?), None),
        };
        Ok(BuildInfo {
            template_id: template.id.clone(),
            build_id: id.into(),
            status,
            logs: log_entries.iter().map(|entry| format!("[{}] {}\n", entry.timestamp, entry.message)).collect(),
            log_entries,
            reason: if status == BuildStatus::Error { self.catalog.outcome(id).await?.1 } else { None },
            progress,
        })
    }
}
