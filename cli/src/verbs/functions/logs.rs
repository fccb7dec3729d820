//! `fn logs`.

use clap::Args;
use hotbed_client::Client;
use hotbed_protocol::api::FunctionLogLine;
use tokio::time::sleep;

use crate::{
    output,
    verbs::{
        args::segment,
        following::{POLL, patiently},
    },
};

const PAGE: u16 = 1000;
/// How much of an instance's id tells it from the others.
const SHOWN_CHARS: usize = 6;

#[derive(Args)]
pub(super) struct Logs {
    /// The function
    #[arg(value_parser = segment)]
    name: String,
    /// Go on printing what comes
    #[arg(short, long)]
    follow: bool,
    /// How many of the last lines to begin with
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 100)]
    tail: u32,
    /// Of those, only this version's
    #[arg(long)]
    version: Option<u32>,
    /// Print a JSON entry on each line even on a terminal
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<()> {
        let end = client.function_logs(&self.name, None, 1).await?.next;
        let mut next = end.saturating_sub(self.tail.into());
        while self.follow || next < end {
            let page =
                patiently(self.follow, async || client.function_logs(&self.name, Some(next), PAGE).await).await?;
            next = page.next;
            for line in page.lines.iter().filter(|line| self.version.is_none_or(|version| version == line.version)) {
                if output::wants_json(self.json) { output::print_json_line(line) } else { output::print(&text(line)) }?;
            }
            match (page.lines.is_empty(), self.follow) {
                (true, true) => sleep(POLL).await,
                (true, false) => break,
                (false, _) => {}
            }
        }
        Ok(())
    }
}

fn text(FunctionLogLine { version, line }: &FunctionLogLine) -> String {
    let instance = line.instance.as_ref().and_then(|id| id.as_str().get(..SHOWN_CHARS)).unwrap_or_default();
    let (time, mark) = (line.timestamp.strftime("%H:%M:%S%.3f"), if line.system { '*' } else { '|' });
    format!(
        "{time} v{version} {instance:SHOWN_CHARS$} {mark} {}\n",
        output::harmless(&line.message.replace('\t', "    "))
    )
}
