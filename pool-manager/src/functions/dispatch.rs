//! Carrying out asynchronous invocations, and the chores of functions.
//!
//! An invocation is marked as running before its runner hears of it. So one that is found running at a start may have
//! run, and that counts as an attempt. One that no program was sent does not.

use std::{collections::HashMap, sync::Arc, time::Duration};

use hotbed_protocol::{
    api::Attempt,
    function::{ATTEMPT_HEADER, Call, Fault, Outcome, REQUEST_ID_HEADER},
    random_bytes,
};
use jiff::{SignedDuration, Timestamp};
use tokio::task::JoinSet;

use super::activity::KEPT_MINUTES;
use crate::{
    Manager,
    catalog::{self, Claimed, Conclusion, Function},
    error::Result,
};

const TICK: Duration = Duration::from_millis(500);
/// The most attempts at a time: in all, and at one function.
const MAX_RUNNING: u32 = 512;
const MAX_RUNNING_OF_ONE: u32 = 128;
const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(2);
const LAST_BACKOFF: SignedDuration = SignedDuration::from_mins(10);
/// How soon one is offered again that found no instance.
const NO_ROOM_PAUSE: SignedDuration = SignedDuration::from_secs(3);
/// How long those that have ended are kept, and how many of a function's that succeeded and that failed.
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);
const KEPT: u32 = 10_000;
/// The most attempts that one lists. Each retry by hand adds more.
const LISTED_ATTEMPTS: usize = 100;

impl Manager {
    /// For the start: ends the attempts and the rollouts that the last run left half done.
    pub(crate) async fn take_up_functions(&self) -> sqlx::Result<()> {
        for mut invocation in self.catalog.running_invocations().await? {
            let outcome =
                Outcome::Failed(Fault::Broke.because("the pool manager was interrupted; the request may have run"));
            let next = conclude(&mut invocation, None, &outcome, catalog::now());
            self.catalog.conclude(&invocation, &next, None).await?;
        }
        self.finish_rollouts().await;
        Ok(())
    }

    pub(crate) async fn tidy_functions(&self, now: Timestamp) -> sqlx::Result<()> {
        self.finish_rollouts().await;
        self.catalog.prune_invocations(now - KEPT_FOR, KEPT).await?;
        self.catalog.prune_tallies(now - SignedDuration::from_mins(KEPT_MINUTES.into())).await
    }

    async fn finish_rollouts(&self) {
        let all = Vec::from_iter(self.functions.index.read().by_id.values().cloned());
        for function in all.iter().filter(|function| function.versions.values().any(|it| it.rollout.is_some())) {
            if let Err(error) = self.roll_out(&function.id, None).await {
                tracing::warn!("cannot roll out function {}: {}", function.id, error.message);
            }
        }
    }

    /// Attempts that are under way when this is dropped are found running at the next start.
    pub(crate) async fn keep_invoking(self: &Arc<Self>) {
        let (mut attempts, mut running) = (JoinSet::new(), HashMap::<String, u32>::new());
        loop {
            tokio::select! {
                Some(Ok(id)) = attempts.join_next() => {
                    for id in std::iter::once(id).chain(std::iter::from_fn(|| attempts.try_join_next()?.ok())) {
                        running.entry(id).and_modify(|count| *count -= 1);
                    }
                    running.retain(|_, count| *count > 0);
                }
                () = self.functions.due.notified() => {}
                () = tokio::time::sleep(TICK) => {}
            }
            if self.functions.index.read().by_id.is_empty() {
                continue;
            }
            if let Err(error) = self.start_due(&mut attempts, &mut running).await {
                tracing::warn!("cannot start the invocations that are due: {}", error.message);
                tokio::time::sleep(10 * TICK).await;
            }
        }
    }

    async fn start_due(
        self: &Arc<Self>,
        attempts: &mut JoinSet<String>,
        running: &mut HashMap<String, u32>,
    ) -> Result<()> {
        let now = catalog::now();
        self.fire_schedules(now).await?;
        let mut ids = self.catalog.functions_with_work(now).await?;
        ids.sort_by_key(|id| running.get(id).copied());
        let fair_share = (MAX_RUNNING / ids.len().max(1) as u32).max(1);
        for function in ids.iter().filter_map(|id| self.functions.with_id(id)) {
            let own =
                capacity(&function).min(fair_share).saturating_sub(running.get(&function.id).copied().unwrap_or(0));
            let room = own.min(MAX_RUNNING.saturating_sub(attempts.len() as u32));
            if room == 0 || self.fleet.reporting().is_empty() {
                continue;
            }
            for invocation in self.catalog.claim_invocations(&function.id, room, now).await? {
                *running.entry(function.id.clone()).or_default() += 1;
                attempts.spawn(self.clone().attempt(function.clone(), invocation));
            }
        }
        Ok(())
    }

    /// Gives the function's id.
    async fn attempt(self: Arc<Self>, function: Arc<Function>, mut invocation: Claimed) -> String {
        let (route, lot) = (self.route_of(&function).ok(), u32::from_le_bytes(random_bytes()));
        let version = route.as_ref().and_then(|route| route.pick(invocation.version, lot));
        let outcome = match version
            .and_then(|version| version.hosts.get((lot as usize / 100).checked_rem(version.hosts.len())?))
        {
            Some((runner, plan)) => {
                let headers = [
                    (REQUEST_ID_HEADER, invocation.id.clone()),
                    (ATTEMPT_HEADER, (invocation.attempts.len() + 1).to_string()),
                ];
                let headers = headers.map(|(name, value)| (name.to_owned(), value)).into();
                self.runners
                    .call(*runner, &Call { plan: plan.clone(), message: invocation.message.clone(), headers })
                    .await
            }
            None if route.is_none() => Outcome::Failed(Fault::of_a_silent_runner(true)),
            None => {
                invocation.expires_at = Timestamp::MIN;
                Outcome::Failed(Fault::Unavailable.because("its version has been deleted"))
            }
        };
        let next = conclude(&mut invocation, version.map(|version| version.version), &outcome, catalog::now());
        let reply = matches!(outcome, Outcome::Answered { .. }).then_some(&outcome);
        while let Err(error) = self.catalog.conclude(&invocation, &next, reply).await {
            tracing::warn!("cannot store how invocation {} went, and will try again: {error}", invocation.id);
            tokio::time::sleep(10 * TICK).await;
        }
        invocation.function_id
    }
}

/// As many as its instances can have at a time, so that they leave its queue to callers who wait.
fn capacity(function: &Function) -> u32 {
    let serving = function.traffic.keys().filter_map(|number| function.versions.get(number)?.program.concurrency);
    (function.settings.max_instances * serving.min().unwrap_or(1)).min(function.settings.queue).min(MAX_RUNNING_OF_ONE)
}

/// Notes an attempt, and says what follows it.
fn conclude(invocation: &mut Claimed, version: Option<u32>, outcome: &Outcome, now: Timestamp) -> Conclusion {
    let (status_code, error, may_pass) = match outcome {
        Outcome::Answered { status, .. } => (Some(*status), None, matches!(status, 408 | 429 | 500..)),
        Outcome::Failed(failure) if failure.fault.may_have_run() => (None, Some(failure.message.clone()), true),
        Outcome::Failed(_) if now < invocation.expires_at => return Conclusion::Again(now + NO_ROOM_PAUSE),
        Outcome::Failed(failure) => (None, Some(format!("it was never run: {failure}")), false),
    };
    invocation.attempts.drain(..invocation.attempts.len().saturating_sub(LISTED_ATTEMPTS - 1));
    invocation.attempts.push(Attempt { ended_at: now, version, status_code, error });
    invocation.attempts_left = invocation.attempts_left.saturating_sub(1);
    if status_code.is_some_and(|status| status < 400) {
        Conclusion::Succeeded
    } else if may_pass && invocation.attempts_left > 0 {
        let backoff = (FIRST_BACKOFF * (1 << (invocation.attempts.len() - 1).min(16))).min(LAST_BACKOFF);
        // Those that failed together do not come back together.
        Conclusion::Again(now + backoff.mul_f64(0.75 + f64::from(random_bytes::<1>()[0]) / 512.0))
    } else {
        Conclusion::Failed
    }
}
