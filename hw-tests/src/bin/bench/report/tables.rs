//! Every measured figure, as Markdown.

use std::collections::{BTreeMap, BTreeSet};

use super::{Figure, markdown};
use crate::results::{
    Comparison, IdleHour, Limits, Memory, NativeFigures, Neighbours, Origin, Results, Row, Scale, SmallBudget, quantile,
};

/// A list of the runs that the rows come from.
pub fn origins(results: &Results) -> String {
    let comparisons = results.ring.iter().chain(&results.heap).chain(&results.go);
    let mut origins: BTreeSet<&Origin> = comparisons.map(|row| &row.origin).collect();
    origins.extend(results.squeeze.iter().map(|row| &row.origin));
    origins.extend(results.scale.iter().map(|row| &row.origin));
    origins.extend(results.neighbours.iter().map(|row| &row.origin));
    origins.extend(results.idle_hour.iter().map(|row| &row.origin));
    origins.extend(results.limit.iter().chain(&results.ring_limit).map(|row| &row.origin));
    let line = |Origin { date, commit, machine, control_plane, host_flags }: &Origin| {
        let flags = if host_flags.is_empty() { String::new() } else { format!("; `{}`", host_flags.join(" ")) };
        format!("- Measured on {date} at {commit}: {machine}; {control_plane}{flags}.\n")
    };
    origins.into_iter().map(line).collect()
}

/// A section for each scenario that has rows.
pub fn details(results: &Results) -> String {
    let sections = [
        ("The smallest limit", results.limit.is_empty(), limits(&results.limit)),
        ("The smallest limit for a Rust ring", results.ring_limit.is_empty(), limits(&results.ring_limit)),
        ("Rings of Rust operators", results.ring.is_empty(), comparisons(&results.ring)),
        ("From how many operators Hibernal has less PSS", results.ring.is_empty(), break_evens(&results.ring)),
        ("Heaps", results.heap.is_empty(), comparisons(&results.heap)),
        ("Go operators", results.go.is_empty(), comparisons(&results.go)),
        ("Under a memory limit", results.squeeze.is_empty(), squeezes(&results.squeeze)),
        ("Many operators", results.scale.is_empty(), scales(&results.scale)),
        ("Beside spinning operators", results.neighbours.is_empty(), neighbours(&results.neighbours)),
        ("Idle hour", results.idle_hour.is_empty(), idle_hours(&results.idle_hour)),
    ];
    sections.iter().filter(|(_, empty, _)| !empty).map(|(title, _, body)| format!("\n## {title}\n\n{body}")).collect()
}

/// PSS and cgroup memory in one cell.
fn memory(memory: Memory) -> String {
    format!("{:.1} / {}", memory.pss, memory.cgroup.map_or("-".into(), |charged| format!("{charged:.1}")))
}

fn profile(profile: &BTreeMap<String, f64>) -> String {
    let parts = profile.iter().filter(|(_, size)| **size >= 0.05).map(|(kind, size)| format!("{kind} {size:.1}"));
    parts.collect::<Vec<_>>().join(", ")
}

fn comparisons(rows: &[Row<Comparison>]) -> String {
    let table = |headings: &str, cells: &dyn Fn(&Comparison) -> Vec<String>| {
        let rows = rows.iter().map(|Row { shape, figures, .. }| {
            let shape = [shape.operators, shape.modules, shape.heap_mib].map(|count| count.to_string());
            shape.into_iter().chain(cells(figures)).collect()
        });
        markdown(&format!("Operators | Modules | Heap, MiB | {headings}"), rows)
    };
    let natives = |ring: &Comparison, cell: fn(&NativeFigures) -> String| {
        [&ring.native_rust, &ring.native_go].map(|native| native.as_ref().map_or("-".into(), cell))
    };
    let sizes = table("Idle | Native Rust | Native Go | Active | Native Rust | Native Go", &|ring| {
        let mut cells = vec![memory(ring.hosted.idle)];
        cells.extend(natives(ring, |native| memory(native.idle)));
        cells.push(memory(ring.hosted.active));
        cells.extend(natives(ring, |native| memory(native.active)));
        cells
    });
    let hops = table("Resident | Waking, warm | Waking, cold | Native Rust | Native Go", &|ring| {
        let hosted = [&ring.hosted.resident, &ring.hosted.waking_warm, &ring.hosted.waking_cold];
        let hosted = hosted.map(|latency| format!("{:.2}", latency.median()));
        hosted.into_iter().chain(natives(ring, |native| format!("{:.2}", native.latency.median()))).collect()
    });
    let profiles = table("Idle PSS by mapping, MiB", &|ring| vec![profile(&ring.hosted.idle_profile)]);
    format!("Memory in MiB, as PSS / cgroup:\n\n{sizes}\nMedian hop in ms:\n\n{hops}\n{profiles}")
}

fn break_evens(rows: &[Row<Comparison>]) -> String {
    let cell = |saving: Figure| {
        let savings: Vec<_> =
            rows.iter().filter_map(|row| Some((row.shape.operators, saving(&row.figures)?))).collect();
        match (break_even(&savings), savings.last()) {
            (Some(operators), _) => operators.to_string(),
            (None, Some((most, _))) => format!("not up to {most}"),
            (None, None) => "-".into(),
        }
    };
    let idle = vec![
        "Idle".into(),
        cell(|ring| Some(ring.native_rust.as_ref()?.idle.pss - ring.hosted.idle.pss)),
        cell(|ring| Some(ring.native_go.as_ref()?.idle.pss - ring.hosted.idle.pss)),
    ];
    let active = vec![
        "Active".into(),
        cell(|ring| Some(ring.native_rust.as_ref()?.active.pss - ring.hosted.active.pss)),
        cell(|ring| Some(ring.native_go.as_ref()?.active.pss - ring.hosted.active.pss)),
    ];
    let table = markdown("Rust operators | Against native Rust | Against native Go", [idle, active]);
    format!("Interpolated between the sizes above.\n\n{table}")
}

/// The fewest operators from which the saving stays positive, on straight lines between measured sizes.
fn break_even(savings: &[(usize, f64)]) -> Option<usize> {
    let Some(last_loss) = savings.iter().rposition(|(_, saving)| *saving <= 0.0) else {
        return Some(savings.first()?.0);
    };
    let ((few, loss), (many, gain)) = (savings[last_loss], *savings.get(last_loss + 1)?);
    Some(few + ((many - few) as f64 * -loss / (gain - loss)) as usize + 1)
}

fn limits(rows: &[Row<Limits>]) -> String {
    let mut lines = Vec::new();
    for (operators, load) in
        rows.iter().flat_map(|row| row.figures.loads.iter().map(|load| (row.shape.operators, load)))
    {
        for (&side, trials) in &load.sides {
            let bracket = load.bracket(side);
            let mut cells = vec![operators.to_string(), format!("{}", load.every_seconds)];
            cells.extend([format!("{:.2}", load.deadline_seconds), side.to_string()]);
            cells.extend([bracket.passed, bracket.failed].map(|limit| limit.map_or("-".into(), |it| it.to_string())));
            let at = |limit| trials.iter().find(|trial| trial.limit_mib == limit && trial.failure.is_none());
            cells.extend([bracket.passed.and_then(|limit| at(Some(limit))), at(None)].map(|trial| {
                let figures = trial.and_then(|trial| Some((trial.memory?, quantile(&trial.seconds, 0.5))));
                figures.map_or("-".into(), |(it, median)| format!("{:.0} / {:.0} / {median:.2}", it.anonymous, it.pss))
            }));
            lines.push(cells);
        }
    }
    let headings = "Operators | Every, s | Deadline, s | Side | Smallest limit, MiB | Failed at | \
        There: anonymous / PSS / median, s | Unlimited";
    markdown(headings, lines)
}

fn squeezes(rows: &[Row<SmallBudget>]) -> String {
    let rows = rows.iter().map(|Row { shape, figures, .. }| {
        let limited = match &figures.limited {
            Ok(limited) => format!(
                "{:.2} ms, {} MiB; started in {:.1} s; {} swap-outs",
                limited.latency.median(),
                memory(limited.memory),
                limited.start_seconds,
                limited.swap_outs
            ),
            Err(reason) => reason.replace('|', " "),
        };
        let unlimited = format!("{:.2} ms, {} MiB", figures.unlimited.median(), memory(figures.unlimited_memory));
        vec![shape.operators.to_string(), figures.limit_mib.to_string(), unlimited, limited]
    });
    markdown("Operators | Limit, MiB | Unlimited: hop, PSS / cgroup | Limited", rows)
}

fn neighbours(rows: &[Row<Neighbours>]) -> String {
    let rows = rows.iter().map(|Row { shape, figures, .. }| {
        let [alone, crowded] =
            [&figures.alone, &figures.crowded].map(|hop| format!("{:.2} / {:.2}", hop.median, hop.p99));
        let cores: Vec<_> = figures.spinner_cores.iter().map(|cores| format!("{cores:.2}")).collect();
        vec![shape.operators.to_string(), alone, crowded, cores.join(", ")]
    });
    markdown("Operators | Alone: median / p99 hop, ms | Beside spinners | Cores that each spinner got", rows)
}

fn scales(rows: &[Row<Scale>]) -> String {
    let rows = rows.iter().map(|Row { shape, figures, .. }| {
        vec![
            shape.operators.to_string(),
            shape.modules.to_string(),
            format!("{:.1}", figures.ready_seconds),
            format!("{:.1}", figures.start_seconds),
            memory(figures.idle),
            profile(&figures.idle_profile),
        ]
    });
    markdown("Operators | Modules | Ready, s | First change round, s | Idle PSS / cgroup, MiB | PSS by mapping", rows)
}

fn idle_hours(rows: &[Row<IdleHour>]) -> String {
    let table = |Row { shape, figures, .. }: &Row<IdleHour>| {
        let least = |go: bool| {
            let shares = figures.swapped_percent.iter().filter(|(name, _)| (*name == "go") == go);
            format!("{:.1}%", shares.map(|(_, share)| *share).fold(100.0, f64::min))
        };
        let writes = figures.datastore_writes.iter().map(|(resource, count)| format!("{count} {resource}"));
        let rows = [
            ("Settled for", format!("{:.0} s", figures.settle_seconds)),
            ("Measured for", format!("{:.0} s, {} samples", figures.seconds, figures.samples)),
            ("Swapped, least of the Rust operators", least(false)),
            ("Swapped, the Go operator", least(true)),
            ("Swap-ins", figures.swap_ins.to_string()),
            ("CPU, serving the samples included", format!("{:.2}% of a core", figures.cpu_percent)),
            ("`write_bytes`", format!("{:.2} MiB", figures.written_mib)),
            ("Datastore writes", writes.reduce(|list, next| format!("{list}, {next}")).unwrap_or("none".into())),
            ("PSS / cgroup at the end", format!("{} MiB", memory(figures.memory))),
        ];
        let headings = format!("Measure | {} Rust operators and 1 Go", shape.operators - 1);
        markdown(&headings, rows.map(|(name, value)| vec![name.into(), value]))
    };
    rows.iter().map(table).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn break_even_is_the_first_size_of_a_lasting_win() {
        assert_eq!(break_even(&[(1, -10.0), (10, 26.0)]), Some(4));
        assert_eq!(break_even(&[(1, -9.0), (10, 0.0), (50, 40.0)]), Some(11));
        assert_eq!(break_even(&[(1, 1.0), (10, 9.0)]), Some(1));
        assert_eq!(break_even(&[(1, 1.0), (10, -1.0)]), None);
        assert_eq!(break_even(&[]), None);
    }
}
