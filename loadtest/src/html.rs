//! A run of the suite as one page, with no outside assets.

mod plot;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::{
    aim::{Aim, Beside},
    outcome::Outcome,
    suite::{Entry, Suite},
};

pub(crate) fn page(Suite { began, host, entries }: &Suite) -> anyhow::Result<String> {
    let sections = entries.iter().map(section).collect::<anyhow::Result<Vec<_>>>()?;
    let emulated = Vec::from_iter(entries.iter().filter(|entry| is_emulated(entry)).map(|entry| entry.name));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Hotbed benchmarks" }
                style { (PreEscaped(include_str!("html/report.css"))) }
            }
            body {
                h1 { "Hotbed " (env!("CARGO_PKG_VERSION")) " benchmarks" }
                p { (host) ". Begun at " (began.strftime("%F %R UTC")) "." }
                @if !emulated.is_empty() {
                    p.warning {
                        strong { "Guests ran under emulation" } " in " (emulated.join(", "))
                        ". Their timings say nothing about real hardware."
                    }
                }
                nav { @for entry in entries { a href={ "#" (entry.name) } { (entry.name) " " (score(entry)) } } }
                @for section in sections { (section) }
            }
        }
    };
    Ok(page.into_string())
}

fn is_emulated(entry: &Entry) -> bool {
    entry
        .outcome
        .as_ref()
        .is_ok_and(|outcome| outcome.json["emulated"] == true || outcome.json["host"]["emulated"] == true)
}

fn score(entry: &Entry) -> Markup {
    let Ok(Outcome { aims, .. }) = &entry.outcome else { return html! { span.missed { "failed" } } };
    let met = aims.iter().filter(|aim| aim.met).count();
    html! { span class=(if met == aims.len() { "met" } else { "missed" }) { (met) "/" (aims.len()) } }
}

fn section(entry: &Entry) -> anyhow::Result<Markup> {
    let plots = entry.outcome.iter().flat_map(|outcome| &outcome.plots).filter(|plot| !plot.series.is_empty());
    let figures = plots.map(plot::figure).collect::<anyhow::Result<Vec<_>>>()?;
    Ok(html! {
        section id=(entry.name) {
            h2 { (entry.name) @if is_emulated(entry) { " " span.warning { "emulated" } } }
            p { code { (entry.command) } }
            @match &entry.outcome {
                Err(error) => p.missed { "It failed: " (error) },
                Ok(Outcome { aims, table, .. }) => {
                    table {
                        tr { th { "Aim" } th { "Hotbed" } th { "Baseline" } th { "Measured" } th {} }
                        @for aim in aims { (row(aim)) }
                    }
                    div.plots { @for figure in figures { (figure) } }
                    details { summary { "Every figure, and the conditions" } pre { (table) } }
                }
            }
        }
    })
}

fn row(Aim { name, measured, met, beside, .. }: &Aim) -> Markup {
    html! {
        tr {
            td { (name) }
            @match beside {
                Some(Beside { figure, baseline, unit }) => {
                    td { (number(*figure)) " " (unit) }
                    td { (number(*baseline)) " " (unit) }
                }
                None => { td {} td {} }
            }
            td { (number(*measured)) }
            @if *met { td.met { "met" } } @else { td.missed { "missed" } }
        }
    }
}

/// With about three digits.
fn number(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value.abs() < bound).count();
    format!("{value:.decimals$}")
}
