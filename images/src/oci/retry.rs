//! Which failures are worth another attempt, and how long to wait for it.

use std::time::Duration;

use super::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// A registry that asks for a longer pause has a quota, which no build should sit out.
const LONGEST_ASKED: Duration = Duration::from_secs(60);

/// Why one attempt failed.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The next would fail alike.
    Final(Error),
    /// The next may succeed, after the pause that the registry asked for if it did.
    Passing(String, Option<Duration>),
    /// The next may bring the right bytes.
    Damaged(String),
}

impl Failure {
    pub(crate) fn refused(cause: impl ToString) -> Self {
        Self::Final(Error::Refused(cause.to_string()))
    }

    pub(crate) fn denied(cause: impl ToString) -> Self {
        Self::Final(Error::Denied(cause.to_string()))
    }

    pub(crate) fn passing(cause: impl ToString) -> Self {
        Self::Passing(cause.to_string(), None)
    }

    pub(crate) fn damaged(how: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("the registry sent damaged bytes: {how}"))
    }
}

/// The attempts at one request.
pub(super) struct Attempts {
    failed: u32,
    most: u32,
}

impl Attempts {
    pub(super) fn new(most: u32) -> Self {
        Self { failed: 0, most }
    }

    /// Forgets the failures so far.
    pub(super) fn renew(&mut self) {
        self.failed = 0;
    }

    /// Waits until the next attempt is due, or gives the error to end with.
    pub(super) async fn after(&mut self, failure: Failure) -> Result<(), Error> {
        let pause = self.pause(failure)?;
        // Many nodes that failed together should not come back together.
        let [jitter] = hotbed_protocol::random_bytes();
        tokio::time::sleep(pause + pause * u32::from(jitter) / 1024).await;
        Ok(())
    }

    fn pause(&mut self, failure: Failure) -> Result<Duration, Error> {
        self.failed += 1;
        let (cause, asked, give_up): (_, _, fn(String) -> Error) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Passing(cause, asked) => (cause, asked.unwrap_or_default(), Error::Unavailable),
            Failure::Damaged(cause) => (cause, Duration::ZERO, Error::Damaged),
        };
        if asked > LONGEST_ASKED {
            return Err(give_up(format!("{cause}, and asks to wait for {} s", asked.as_secs())));
        } else if self.most == 1 {
            return Err(give_up(cause));
        } else if self.failed >= self.most {
            return Err(give_up(format!("{cause} (tried {} times)", self.failed)));
        }
        tracing::debug!(cause, "a request to a registry will be tried again");
        let own = (FIRST_PAUSE * (1 << (self.failed - 1).min(16))).min(LONGEST_PAUSE);
        Ok(own.max(asked))
    }
}

/// Reads a `Retry-After` header, which holds seconds or a date.
pub(super) fn asked_pause(header: &str, now: jiff::Timestamp) -> Option<Duration> {
    header.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(header).ok()?;
        date.duration_since(now).try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_bound_and_then_the_attempts_end() {
        let mut attempts = Attempts::new(8);
        let pauses = [(); 7].map(|()| attempts.pause(Failure::passing("down")).unwrap().as_millis());
        assert_eq!(pauses, [250, 500, 1000, 2000, 4000, 8000, 8000]);
        assert_eq!(attempts.pause(Failure::passing("down")).unwrap_err().to_string(), "down (tried 8 times)");
    }

    #[test]
    fn a_registry_gets_the_pause_that_it_asks_for_unless_that_is_long() {
        let now = "2026-01-05T10:00:00Z".parse().unwrap();
        let pause = |header| Attempts::new(2).pause(Failure::Passing("busy".into(), asked_pause(header, now)));
        assert_eq!(pause("7").unwrap(), Duration::from_secs(7));
        assert_eq!(pause("Mon, 05 Jan 2026 10:00:30 GMT").unwrap(), Duration::from_secs(30));
        assert_eq!(pause("Mon, 05 Jan 2026 09:00:00 GMT").unwrap(), FIRST_PAUSE);
        assert_eq!(pause("soon").unwrap(), FIRST_PAUSE);
        assert_eq!(pause("3600").unwrap_err().to_string(), "busy, and asks to wait for 3600 s");
    }
}
