//! Functions' logs and counts: from the runners into the catalog, and from there to clients.

use hotbed_protocol::{
    api::{Figures, FunctionLogLine, FunctionMetrics},
    function::{Activity, OutputLine, Tally},
};
use jiff::{SignedDuration, Timestamp};

use super::Redactor;
use crate::{
    Manager,
    catalog::{self, Function},
    error::{ApiError, Result},
};

/// How long counts are kept.
pub(super) const KEPT_MINUTES: u32 = 24 * 60;

impl Manager {
    pub(crate) async fn note_activity(&self, told: Vec<Activity>) -> sqlx::Result<()> {
        let entry = |Activity { snapshot, lines, tally }| {
            let (_, function, version) = self.version_with(&snapshot)?;
            // Without its secrets, no line can be told to be free of them.
            let redactor =
                self.functions.secrets(&function.versions[&version]).map(|secrets| Redactor::new(secrets.values()));
            let clean = |line: OutputLine| {
                let withheld =
                    || "This line is withheld: its version's secrets were stored under another secret_key".into();
                let message = redactor.as_ref().map_or_else(withheld, |redactor| redactor.clean(line.message));
                FunctionLogLine { version, line: OutputLine { message, ..line } }
            };
            Some((function.id.clone(), version, lines.into_iter().map(clean).collect(), tally))
        };
        self.catalog.add_activity(minute(catalog::now()), &Vec::from_iter(told.into_iter().filter_map(entry))).await
    }

    /// Over the last `minutes`, with the one that is under way.
    pub(crate) async fn function_metrics(
        &self,
        function: &Function,
        version: Option<u32>,
        minutes: u32,
    ) -> Result<FunctionMetrics> {
        if !(1..=KEPT_MINUTES).contains(&minutes) {
            return Err(ApiError::invalid(format!("minutes is {minutes}, and must be from 1 to {KEPT_MINUTES}")));
        }
        let since = minute(catalog::now()) - SignedDuration::from_mins(i64::from(minutes) - 1);
        let (tallies, mut total) = (self.catalog.tallies(&function.id, version, since).await?, Tally::default());
        tallies.values().for_each(|tally| total += tally);
        let figures = |(start, tally): (_, Tally)| Figures {
            start,
            p50_ms: tally.latency_ms(0.5),
            p99_ms: tally.latency_ms(0.99),
            tally,
        };
        let instances = match version {
            Some(number) => self.show_version(function, number)?.instances,
            None => self.instances(function),
        };
        Ok(FunctionMetrics {
            instances,
            total: figures((since, total)),
            minutes: tallies.into_iter().map(figures).collect(),
        })
    }
}

fn minute(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second() / 60 * 60).unwrap_or(time)
}
