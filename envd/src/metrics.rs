//! Samples of the guest's use of CPU, memory and disk.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt};

use hotbed_protocol::Metric;
use jiff::Timestamp;

/// An hour's worth.
const MAX_SAMPLES: usize = 720;

/// Its files stay open, so that no mount of the user's can come between.
pub(crate) struct Metrics {
    stat: File,
    meminfo: File,
    root: File,
    cpu_count: u32,
    last_cpu: CpuTime,
    samples: VecDeque<Metric>,
}

impl Metrics {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self {
            stat: File::open("/proc/stat")?,
            meminfo: File::open("/proc/meminfo")?,
            root: File::open("/")?,
            cpu_count: rustix::thread::sched_getaffinity(None)?.count(),
            last_cpu: CpuTime::default(),
            samples: VecDeque::new(),
        })
    }

    /// The state now, with the CPU's share since the last sample.
    pub(crate) fn measure(&self) -> io::Result<Metric> {
        self.measure_with(self.cpu_time()?)
    }

    fn measure_with(&self, cpu: CpuTime) -> io::Result<Metric> {
        let meminfo = head(&self.meminfo)?;
        let mem_total = meminfo_bytes(&meminfo, "MemTotal");
        let disk = rustix::fs::fstatvfs(&self.root)?;
        let timestamp = Timestamp::now();
        Ok(Metric {
            timestamp,
            timestamp_unix: timestamp.as_second(),
            cpu_count: self.cpu_count,
            cpu_used_pct: cpu.busy_percent_since(self.last_cpu),
            mem_used: mem_total.saturating_sub(meminfo_bytes(&meminfo, "MemAvailable")),
            mem_total,
            mem_cache: meminfo_bytes(&meminfo, "Cached"),
            disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            disk_total: disk.f_blocks * disk.f_frsize,
        })
    }

    pub(crate) fn record(&mut self) -> io::Result<()> {
        let cpu = self.cpu_time()?;
        let sample = self.measure_with(cpu)?;
        self.last_cpu = cpu;
        if self.samples.len() == MAX_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(sample);
        Ok(())
    }

    /// Oldest first, and never none.
    pub(crate) fn samples(&mut self) -> io::Result<Vec<Metric>> {
        if self.samples.is_empty() {
            self.record()?;
        }
        Ok(self.samples.iter().cloned().collect())
    }

    /// Keeps the work done so far out of the next sample.
    pub(crate) fn restart_cpu_share(&mut self) -> io::Result<()> {
        self.last_cpu = self.cpu_time()?;
        Ok(())
    }

    pub(crate) fn clear(&mut self) {
        self.samples.clear();
    }

    fn cpu_time(&self) -> io::Result<CpuTime> {
        Ok(CpuTime::parse(&head(&self.stat)?))
    }
}

/// Ticks since the boot, over all CPUs.
#[derive(Debug, Default, Clone, Copy)]
struct CpuTime {
    busy: u64,
    total: u64,
}

impl CpuTime {
    fn parse(stat: &str) -> Self {
        let mut ticks = stat.split_ascii_whitespace().skip(1).map(|field| field.parse().unwrap_or(0));
        let [user, nice, system, idle, iowait, irq, softirq, steal] =
            std::array::from_fn(|_| ticks.next().unwrap_or(0));
        let busy: u64 = user + nice + system + irq + softirq + steal;
        Self { busy, total: busy + idle + iowait }
    }

    fn busy_percent_since(self, earlier: Self) -> f32 {
        let total = self.total.saturating_sub(earlier.total).max(1);
        let busy = self.busy.saturating_sub(earlier.busy).min(total);
        (busy * 10_000 / total) as f32 / 100.0
    }
}

/// The value of `name` in the text of `/proc/meminfo`.
pub(crate) fn meminfo_bytes(meminfo: &str, name: &str) -> u64 {
    let value = meminfo.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.and_then(|value| value.trim_end_matches("kB").trim().parse::<u64>().ok()).unwrap_or(0) * 1024
}

/// All that a sample needs is in the first lines.
fn head(file: &File) -> io::Result<String> {
    let mut buffer = [0; 512];
    let len = file.read_at(&mut buffer, 0)?;
    Ok(String::from_utf8_lossy(&buffer[..len]).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_share_counts_waiting_for_a_disk_as_idle() {
        let before = CpuTime::parse("cpu  100 0 100 1000 50 0 0 0 0 0\ncpu0 1 2 3");
        let after = CpuTime::parse("cpu  120 5 120 1100 100 2 3 0 9 9\ncpu0 1 2 3");
        assert_eq!(after.busy_percent_since(before), 25.0);
        assert_eq!(after.busy_percent_since(after), 0.0);
    }

    #[test]
    fn a_memory_figure_is_found_by_its_whole_name() {
        let meminfo = "SwapCached:   7 kB\nCachedMore:  9 kB\nCached:       2 kB\n";
        assert_eq!(meminfo_bytes(meminfo, "Cached"), 2048);
    }

    #[test]
    fn there_is_always_a_sample_and_never_more_than_an_hour_of_them() {
        let mut metrics = Metrics::open().unwrap();
        let first = metrics.samples().unwrap();
        assert_eq!(first.len(), 1);
        assert!(0 < first[0].mem_used && first[0].mem_used < first[0].mem_total);
        for _ in 0..MAX_SAMPLES {
            metrics.record().unwrap();
        }
        let samples = metrics.samples().unwrap();
        assert_eq!(samples.len(), MAX_SAMPLES);
        assert_ne!(samples[0], first[0]);
    }
}
