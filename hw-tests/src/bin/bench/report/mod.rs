//! Turns `results.json` into Markdown tables and SVG plots.

mod plot;
mod tables;
mod targets;

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use self::plot::{Axis, Plot, Series};
use crate::results::{Comparison, Results, Row, Shape};

/// Reads one figure of a comparison, if it was measured.
type Figure = fn(&Comparison) -> Option<f64>;

const PSS: [(&str, Figure); 4] = [
    ("Hibernal, idle", |ring| Some(ring.hosted.idle.pss)),
    ("Hibernal, active", |ring| Some(ring.hosted.active.pss)),
    ("Native Rust, idle", |ring| Some(ring.native_rust.as_ref()?.idle.pss)),
    ("Native Go, idle", |ring| Some(ring.native_go.as_ref()?.idle.pss)),
];

const HOP: [(&str, Figure); 5] = [
    ("Waking, warm cache", |ring| Some(ring.hosted.waking_warm.median())),
    ("Resident", |ring| Some(ring.hosted.resident.median())),
    ("Native Rust", |ring| Some(ring.native_rust.as_ref()?.latency.median())),
    ("Native Go", |ring| Some(ring.native_go.as_ref()?.latency.median())),
    ("Waking, cold cache", |ring| Some(ring.hosted.waking_cold.median())),
];

/// Writes `tables.md` and the plots beside the results in `folder`, and prints the targets.
pub fn write(folder: &Path) -> Result<()> {
    let results = Results::load(folder)?;
    let origins = tables::origins(&results);
    ensure!(!origins.is_empty(), "{} has no results; run the benchmark first", folder.display());
    let targets = targets::table(&results);
    let mut page = format!("# Benchmark results\n\n{origins}\n## Targets\n\n{targets}{}", tables::details(&results));
    page += "\n## Plots\n";
    for (name, plot) in plots(&results) {
        if let Some(svg) = plot.svg() {
            fs::write(folder.join(name), svg)?;
            page += &format!("\n![{}]({name})\n", plot.title);
        }
    }
    fs::write(folder.join("tables.md"), page)?;
    println!("{targets}\nTables, plots and JSON are in {}", folder.display());
    Ok(())
}

fn plots(results: &Results) -> [(&'static str, Plot); 5] {
    let by_size = |figures| series(&results.ring.iter().collect::<Vec<_>>(), |shape| shape.operators, figures);
    let heaps = largest_heap_ring(results);
    let by_heap = |figures| series(&heaps, |shape| shape.heap_mib, figures);
    let ring = heaps.first().map_or(0, |row| row.shape.operators);
    let start_up = Series {
        name: "Until all are Ready",
        points: results.scale.iter().map(|row| (row.shape.operators as f64, row.figures.ready_seconds)).collect(),
    };
    let plot = |title: &str, x_label, y_label, y_axis, series| Plot {
        title: title.to_owned(),
        x_label,
        y_label,
        y_axis,
        series,
    };
    let (size, heap) = ("Operators", "Heap per operator, MiB");
    [
        ("memory.svg", plot("Memory of a ring", size, "PSS, MiB, log scale", Axis::Logarithmic, by_size(&PSS))),
        ("latency.svg", plot("Median hop", size, "ms", Axis::Linear, by_size(&HOP))),
        (
            "heap-memory.svg",
            plot(&format!("Memory of {ring} operators"), heap, "PSS, MiB", Axis::Linear, by_heap(&PSS)),
        ),
        ("heap-latency.svg", plot("Median hop by heap", heap, "ms", Axis::Linear, by_heap(&HOP))),
        ("start-up.svg", plot("Start-up time", size, "Seconds", Axis::Linear, vec![start_up])),
    ]
}

/// The heap scenario's rows for the most operators that it has run.
fn largest_heap_ring(results: &Results) -> Vec<&Row<Comparison>> {
    let most = results.heap.last().map(|row| row.shape.operators);
    results.heap.iter().filter(|row| Some(row.shape.operators) == most).collect()
}

fn series(rows: &[&Row<Comparison>], x: fn(Shape) -> usize, figures: &[(&'static str, Figure)]) -> Vec<Series> {
    let points = |figure: Figure| rows.iter().filter_map(move |row| Some((x(row.shape) as f64, figure(&row.figures)?)));
    figures.iter().map(|&(name, figure)| Series { name, points: points(figure).collect() }).collect()
}

/// A Markdown table, from headings separated by ` | `.
fn markdown(headings: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rule = "|---".repeat(headings.split(" | ").count());
    let rows: String = rows.into_iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {headings} |\n{rule}|\n{rows}")
}
