//! What a deploy can be told. Each option is a flag, and under the same name with `_` a key of `hotbed.toml`.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::ensure;
use clap::{Args, builder::PossibleValuesParser};
use hotbed_protocol::api::{ChangeFunction, Schedule};

use crate::verbs::args::{seconds, variable};

#[derive(Args, Default)]
#[command(next_help_heading = "Program")]
pub(super) struct Program {
    /// A shell command that serves HTTP on $PORT [default: the Dockerfile's or the image's]
    #[arg(long, value_name = "COMMAND", conflicts_with = "handler")]
    pub(super) cmd: Option<String>,
    /// A Python or Node function that takes an event and a context, such as app.handler
    #[arg(long, value_name = "MODULE.FUNCTION")]
    pub(super) handler: Option<String>,
    /// The handler's language [default: by the name of its file]
    #[arg(long, value_parser = PossibleValuesParser::new(["python", "node"]))]
    pub(super) language: Option<String>,
    /// The command is a Lambda runtime. With a Python handler, AWS's own runs it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub(super) lambda: Option<bool>,
    /// The server's $PORT [default: 8080]
    #[arg(long)]
    pub(super) port: Option<u16>,
    /// A harmless path that is requested before the snapshot, and of each warm VM
    #[arg(long, value_name = "PATH")]
    pub(super) warm_up: Option<String>,
    /// What to POST there. With no --warm-up, it is sent as an event
    #[arg(long, value_name = "TEXT")]
    pub(super) warm_up_body: Option<String>,
    /// A path of the server that gets a POST after each restore, to renew random state and connections
    #[arg(long, value_name = "PATH")]
    pub(super) on_restore: Option<String>,
    /// How many requests an instance has at a time [default: 8 for a server, else 1]
    #[arg(long, value_name = "COUNT")]
    pub(super) concurrency: Option<u32>,
    /// With `request`, each request has a fresh VM [default: version]
    #[arg(long, value_parser = PossibleValuesParser::new(["version", "request"]))]
    pub(super) isolate: Option<String>,
    /// How long an instance has for a request [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub(super) timeout: Option<u32>,
    /// How long the program has to become ready [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub(super) start_timeout: Option<u32>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Files")]
pub(super) struct Source {
    /// Put DIR on this image, or with no DIR deploy the image as it is. template:NAME is a template [default: template:base]
    #[arg(long, value_name = "IMAGE", conflicts_with = "dockerfile")]
    pub(super) image: Option<String>,
    /// Build from this Dockerfile [default: DIR/Dockerfile, if there is one and no --image]
    #[arg(short = 'f', long, value_name = "FILE")]
    pub(super) dockerfile: Option<PathBuf>,
    /// Give an ARG, or the commands that install dependencies, a variable (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    pub(super) build_arg: Vec<(String, String)>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Variables, which later versions keep")]
pub(super) struct Variables {
    /// Set a variable; NAME alone passes on its value here (repeatable)
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    pub(super) env: Vec<(String, String)>,
    /// Set a secret: from the variable NAME here, or from a file with NAME=@FILE (repeatable)
    #[arg(long, value_name = "NAME")]
    pub(super) secret: Vec<String>,
    /// Remove a variable or a secret (repeatable)
    #[arg(long, value_name = "NAME")]
    pub(super) unset: Vec<String>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "The function, whose settings stay until they are changed")]
pub(super) struct Settings {
    /// Let requests in with no key; --public=false ends that
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub(super) public: Option<bool>,
    /// How many instances always run [default: 0]
    #[arg(long, value_name = "COUNT")]
    pub(super) min: Option<u32>,
    /// The most instances [default: 16]
    #[arg(long, value_name = "COUNT")]
    pub(super) max: Option<u32>,
    /// How many warm VMs are always kept [default: 0]
    #[arg(long, value_name = "COUNT")]
    pub(super) min_warm: Option<u32>,
    /// The most warm VMs that demand earns [default: 16]
    #[arg(long, value_name = "COUNT")]
    pub(super) max_warm: Option<u32>,
    /// How many requests may wait for an instance [default: 256]
    #[arg(long, value_name = "COUNT")]
    pub(super) queue: Option<u32>,
    /// For how long [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub(super) queue_timeout: Option<u32>,
    /// How long an instance is idle before it is paused [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub(super) pause_after: Option<u32>,
    /// And before it is dropped [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub(super) drop_after: Option<u32>,
    /// How often an asynchronous invocation is tried again [default: 2]
    #[arg(long, value_name = "COUNT")]
    pub(super) retries: Option<u32>,
    /// Replace the schedules: five fields in UTC, then perhaps a path to POST to; `none` leaves none (repeatable)
    #[arg(long, value_name = "CRON")]
    pub(super) schedule: Vec<String>,
    /// Those of the file, which the flags replace.
    #[arg(skip)]
    pub(super) schedules: Option<Vec<Schedule>>,
}

impl Settings {
    pub(super) fn change(self) -> anyhow::Result<ChangeFunction> {
        let is_none = self.schedule.iter().any(|text| text == "none");
        ensure!(!is_none || self.schedule.len() == 1, "--schedule none goes with no other");
        let given = (!self.schedule.is_empty())
            .then(|| self.schedule.iter().filter(|_| !is_none).map(|text| schedule(text)).collect());
        Ok(ChangeFunction {
            public: self.public,
            min_instances: self.min,
            max_instances: self.max,
            min_warm: self.min_warm,
            max_warm: self.max_warm,
            queue: self.queue,
            queue_timeout: self.queue_timeout,
            pause_after: self.pause_after,
            drop_after: self.drop_after,
            retries: self.retries,
            schedules: given.or(self.schedules),
        })
    }
}

/// An expression, and perhaps a path after it.
pub(super) fn schedule(text: &str) -> Schedule {
    let (cron, path) =
        text.trim().split_once(" /").map_or((text, None), |(cron, path)| (cron, Some(format!("/{path}"))));
    Schedule { cron: cron.trim().into(), path, body: None }
}

/// Later pairs replace earlier ones.
pub(super) fn in_front(earlier: BTreeMap<String, String>, pairs: &mut Vec<(String, String)>) {
    pairs.splice(..0, earlier);
}
