//! Invocations at set times.

use croner::parser::{CronParser, Seconds, Year};
use hotbed_protocol::api::Schedule;
use jiff::Timestamp;
use serde_json::json;

use super::{checks, invocations::new_invocation};
use crate::{
    Manager,
    catalog::{Function, NewInvocation},
    error::{ApiError, Result},
};

const MAX_CRON_BYTES: usize = 256;

/// The first time after `after` that an expression names.
pub(super) fn next(cron: &str, after: Timestamp) -> Result<Timestamp> {
    let next = || {
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
        let parsed = parser
            .parse(Some(cron).filter(|_| cron.len() <= MAX_CRON_BYTES).ok_or("it is too long")?)
            .map_err(|it| it.to_string())?;
        let after = chrono::DateTime::from_timestamp(after.as_second(), 0).ok_or("the clock is wrong")?;
        let next = parsed.find_next_occurrence(&after, false).map_err(|_| "it names no time to come")?;
        Timestamp::from_second(next.timestamp()).map_err(|error| error.to_string())
    };
    next().map_err(|cause| {
        ApiError::invalid(format!(
            "cron must have five fields, such as \"*/5 * * * *\"; {cron:?} is not valid: {cause}"
        ))
    })
}

impl Manager {
    /// Stores an invocation for each schedule that is due. The times that were missed since it was count as one.
    pub(super) async fn fire_schedules(&self, now: Timestamp) -> Result<()> {
        for (id, schedule, due) in self.catalog.due_schedules(now).await? {
            let Some(function) = self.functions.with_id(&id) else { continue };
            let body = schedule.body.clone().unwrap_or_else(|| event(&function, &schedule, due));
            let message = checks::message(None, schedule.path.clone(), None, body.into())?;
            let new = NewInvocation { schedule: Some(&schedule.cron), ..new_invocation(&function, &message) };
            self.catalog.fire(&schedule, [due, next(&schedule.cron, now).unwrap_or(Timestamp::MAX)], &new).await?;
        }
        Ok(())
    }
}

/// As EventBridge sends it, so that a Lambda handler finds what it expects.
fn event(function: &Function, schedule: &Schedule, due: Timestamp) -> String {
    let event = json!({
        "version": "0",
        "id": uuid::Uuid::new_v4().to_string(),
        "detail-type": "Scheduled Event",
        "source": "aws.events",
        "account": function.tenant,
        "time": due,
        "region": "us-east-1",
        "resources": [schedule.cron],
        "detail": {},
    });
    event.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_has_five_fields_in_utc_and_must_name_a_time() {
        let after = |cron| {
            next(cron, "2024-02-28T23:59:00.5Z".parse().unwrap()).map(|at| at.to_string()).map_err(|it| it.message)
        };
        assert_eq!(after("* * * * *").unwrap(), "2024-02-29T00:00:00Z");
        assert_eq!(after("30 9 * * MON").unwrap(), "2024-03-04T09:30:00Z");
        assert_eq!(after("@monthly").unwrap(), "2024-03-01T00:00:00Z");
        for wrong in ["", "* * * * * *", "61 * * * *", "0 0 30 2 *"] {
            assert!(after(wrong).unwrap_err().contains("five fields"), "{wrong:?}");
        }
    }
}
