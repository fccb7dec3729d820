//! What a starting node shows: a spinner on a terminal, and a line for each step elsewhere.

use std::{
    io::{IsTerminal, Write},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use hotbed_images::guest::Progress;
use hotbed_observe::LogFormat;
use indicatif::{ProgressBar, ProgressStyle};
use tokio_util::sync::CancellationToken;

use crate::output::harmless;

/// How often a log is told that a long step is still going.
const HEARTBEAT: Duration = Duration::from_secs(10);

pub(super) struct Display {
    stop: CancellationToken,
    animated: bool,
    /// Whether its lines go through the log, whose readers expect nothing else.
    logged: bool,
    step: Mutex<Option<Step>>,
}

enum Step {
    Spinner(ProgressBar),
    Logged { last_line: Instant },
}

impl Drop for Step {
    fn drop(&mut self) {
        if let Self::Spinner(spinner) = self {
            spinner.set_style(style("  {prefix} ({elapsed})"));
            spinner.finish();
            write_line("");
        }
    }
}

impl Display {
    pub(super) fn new(stop: CancellationToken, format: LogFormat) -> Arc<Self> {
        let logged = format == LogFormat::Json;
        Arc::new(Self { stop, animated: !logged && std::io::stderr().is_terminal(), logged, step: Mutex::default() })
    }

    /// For a caller that is not told when the last step is over.
    pub(super) fn plain(stop: CancellationToken, format: LogFormat) -> Arc<Self> {
        Arc::new(Self { stop, animated: false, logged: format == LogFormat::Json, step: Mutex::default() })
    }

    /// Ends the current step, and prints `text`.
    pub(super) fn say(&self, text: &str) {
        self.current().take();
        self.write(text);
    }

    fn write(&self, text: &str) {
        if self.logged { tracing::info!("{}", text.trim()) } else { write_line(text) }
    }

    fn current(&self) -> std::sync::MutexGuard<'_, Option<Step>> {
        self.step.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Progress for Display {
    fn step(&self, what: &str) {
        let mut current = self.current();
        current.take();
        *current = Some(if self.animated {
            let spinner = ProgressBar::new_spinner().with_prefix(what.to_owned());
            spinner.set_style(style("{spinner} {prefix} ({elapsed}) {wide_msg:.dim}"));
            spinner.enable_steady_tick(Duration::from_millis(100));
            Step::Spinner(spinner)
        } else {
            self.write(&format!("{what}..."));
            Step::Logged { last_line: Instant::now() }
        });
    }

    fn detail(&self, line: &str) {
        match &mut *self.current() {
            Some(Step::Spinner(spinner)) => spinner.set_message(harmless(line)),
            Some(Step::Logged { last_line }) if last_line.elapsed() >= HEARTBEAT => {
                *last_line = Instant::now();
                self.write(&format!("  {}", harmless(line)));
            }
            _ => {}
        }
    }

    fn is_cancelled(&self) -> bool {
        self.stop.is_cancelled()
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are fixed")
}

/// Unlike `eprintln!`, it does not end the node when nobody reads.
fn write_line(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}
