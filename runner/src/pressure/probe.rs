//! What the host's kernel says of a VMM. Nothing here asks the guest, so a guest cannot lie about it.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use rustix::process::Pid;

use crate::net::TAP;

/// The headers of a TCP segment. Acknowledgements and keep-alives have nothing else, and are no work.
const EMPTY_PACKET: i64 = 66;
/// How much CPU time above its allowance a guest may use at once, for its timers.
const BURST: Duration = Duration::from_millis(250);

/// Reads as nothing once the process has ended.
pub(crate) struct Probe {
    pid: Pid,
    statm: Option<File>,
}

impl Probe {
    pub(crate) fn new(pid: Pid) -> Self {
        Self { pid, statm: File::open(format!("/proc/{}/statm", pid.as_raw_nonzero())).ok() }
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    /// The memory that only its end, or its guest, can free.
    pub(crate) fn own_mib(&self) -> i64 {
        let mut text = [0; 128];
        let len = self.statm.as_ref().and_then(|statm| statm.read_at(&mut text, 0).ok()).unwrap_or(0);
        match numbers(str::from_utf8(&text[..len]).unwrap_or_default())[..] {
            [_size, resident, shared, ..] => ((resident - shared) * rustix::param::page_size() as i64) >> 20,
            _ => 0,
        }
    }

    pub(super) fn counters(&self) -> Counters {
        let read = |name| fs::read_to_string(format!("/proc/{}/{name}", self.pid.as_raw_nonzero())).unwrap_or_default();
        let (stat, devices) = (read("stat"), read("net/dev"));
        let times =
            stat.rsplit_once(')').into_iter().flat_map(|(_, fields)| fields.split_whitespace().skip(11).take(2));
        let ticks: u64 = times.filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
        let tap = devices.lines().find_map(|line| line.trim_start().strip_prefix(TAP)?.strip_prefix(':'));
        let payload = match numbers(tap.unwrap_or_default())[..] {
            [bytes_in, packets_in, _, _, _, _, _, _, bytes_out, packets_out, ..] => {
                bytes_in + bytes_out - (packets_in + packets_out) * EMPTY_PACKET
            }
            _ => 0,
        };
        let cpu = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
        Counters { at: Instant::now(), cpu, payload }
    }
}

fn numbers(text: &str) -> Vec<i64> {
    text.split_whitespace().map_while(|number| number.parse().ok()).collect()
}

/// What a VM has done since its start.
#[derive(Debug, Clone, Copy)]
pub(super) struct Counters {
    at: Instant,
    cpu: Duration,
    /// Bytes to and from the guest.
    payload: i64,
}

/// Tells a guest that works from one that only keeps time.
#[derive(Debug)]
pub(super) struct Activity {
    last: Counters,
    /// CPU time above the allowance, which quiet spells pay off.
    debt: Duration,
}

impl Activity {
    pub(super) fn since(last: Counters) -> Self {
        Self { last, debt: Duration::ZERO }
    }

    pub(super) fn sampled_at(&self) -> Instant {
        self.last.at
    }

    /// Whether it has worked since the last sample.
    pub(super) fn sample(&mut self, now: Counters, idle_cpu_percent: u32) -> bool {
        let last = std::mem::replace(&mut self.last, now);
        let allowance = now.at.duration_since(last.at) * idle_cpu_percent / 100;
        let debt = (self.debt + now.cpu.saturating_sub(last.cpu)).saturating_sub(allowance);
        self.debt = debt.min(BURST);
        debt > BURST || now.payload > last.payload
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each second, with its milliseconds of CPU time and its bytes, whether it counts as work.
    fn verdicts(seconds: &[(u64, i64)]) -> Vec<bool> {
        let mut now = Counters { at: Instant::now(), cpu: Duration::ZERO, payload: 0 };
        let mut activity = Activity::since(now);
        let next = |&(cpu_ms, bytes): &(u64, i64)| {
            now.at += Duration::from_secs(1);
            (now.cpu, now.payload) = (now.cpu + Duration::from_millis(cpu_ms), now.payload + bytes);
            activity.sample(now, 5)
        };
        seconds.iter().map(next).collect()
    }

    #[test]
    fn a_burst_of_timers_is_no_work_but_steady_use_and_any_data_are() {
        assert_eq!(verdicts(&[(200, 0), (0, 0), (0, -24), (0, 0), (200, 0)]), [false; 5]);
        assert_eq!(verdicts(&[(150, 0), (150, 0), (150, 0), (150, 0), (10, 0)]), [false, false, true, true, false]);
        assert_eq!(verdicts(&[(0, 1), (0, 0)]), [true, false]);
    }

    #[test]
    fn a_process_owns_the_memory_that_it_has_written() {
        let probe = Probe::new(rustix::process::getpid());
        let written = std::hint::black_box(vec![1_u8; 64 << 20]);
        assert!(probe.own_mib() >= 64);
        drop(written);
    }
}
