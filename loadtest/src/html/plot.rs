//! Latencies as curves: the share of the samples that took no longer than each time.

use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::{outcome::Plot, stats::PERCENTILES};

const SIZE: (u32, u32) = (520, 250);
/// Okabe and Ito's colours, which readers who are colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const GREYS: [RGBColor; 2] = [RGBColor(40, 40, 40), RGBColor(140, 140, 140)];
/// A logarithmic axis has no zero.
const LEAST_MS: f64 = 0.001;

/// The names stand outside the drawing, where they are escaped as text.
pub(super) fn figure(Plot { title, series }: &Plot) -> anyhow::Result<Markup> {
    let (mut ours, mut baselines) = (COLOURS.iter().cycle(), GREYS.iter().cycle());
    let pick = |(name, _): &(String, _)| if name.ends_with("(baseline)") { baselines.next() } else { ours.next() };
    let colours = Vec::from_iter(series.iter().filter_map(pick));
    let times = || series.iter().flat_map(|(_, times)| times.percentiles_ms).map(|ms| ms.max(LEAST_MS));
    let range = times().fold(f64::MAX, f64::min) / 2.0..times().fold(0.0, f64::max) * 2.0;

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut frame = ChartBuilder::on(&area);
        frame.margin(12).x_label_area_size(36).y_label_area_size(42);
        let mut chart = frame.build_cartesian_2d(range.log_scale(), 0.0..100.0)?;
        // Further labels would run into each other.
        let is_round = |label: &String| matches!(label.trim_matches(['0', '.']), "1" | "2" | "5");
        let ms = |ms: &f64| Some((*ms as f32).to_string()).filter(is_round).unwrap_or_default();
        let percent = |share: &f64| format!("{share:.0}%");
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("ms").x_label_formatter(&ms).y_labels(6).y_label_formatter(&percent);
        mesh.label_style(("sans-serif", 14)).bold_line_style(BLACK.mix(0.1)).light_line_style(TRANSPARENT).draw()?;
        for ((_, times), colour) in series.iter().zip(&colours) {
            let points =
                times.percentiles_ms.iter().zip(PERCENTILES).map(|(ms, share)| (ms.max(LEAST_MS), share as f64));
            chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
        }
        area.present()?;
    }
    Ok(html! {
        figure {
            figcaption { (title) }
            (PreEscaped(svg))
            ul {
                @for ((name, times), RGBColor(red, green, blue)) in series.iter().zip(colours) {
                    li style=(format!("border-color: rgb({red} {green} {blue})")) {
                        (name) ": p50 " (super::number(times.p50_ms)) " ms, p99 " (super::number(times.p99_ms))
                        " ms, of " (times.count)
                    }
                }
            }
        }
    })
}
