//! The project's targets, beside what was measured.

use super::{largest_heap_ring, markdown};
use crate::results::{Comparison, IdleHour, Latency, Limits, Results, Row, Side, quantile};
use crate::usage::PROGRAM;

/// How far the time that one more operator adds may rise and still count as linear. Quadratic growth would double it.
const LINEAR_TOLERANCE: f64 = 1.5;

/// A measurement, judged.
struct Finding {
    text: String,
    met: bool,
    /// Whether the run had the size that the target states.
    full_size: bool,
}

type Judge = fn(&Results) -> Option<Finding>;

const TARGETS: [(&str, &str, Judge); 20] = [
    ("Smallest limit, a change every 30 s", "1/2 of native, and below native with zram", |all| {
        smallest(&all.limit, 6, 30.0, |hosted, native, zram| {
            hosted * 2 <= native && zram.is_some_and(|zram| hosted < zram)
        })
    }),
    ("Smallest limit, a change every 6 s", "3/4 of native", |all| {
        smallest(&all.limit, 6, 6.0, |hosted, native, _| hosted * 4 <= native * 3)
    }),
    ("Smallest limit for 100 Rust operators", "48 MiB, and 1/3 of native", |all| {
        smallest(&all.ring_limit, 100, 10.0, |hosted, native, _| hosted <= 48 && hosted * 3 <= native)
    }),
    ("PSS that an awake Go operator adds", "at most native", awake_go),
    ("Compiled code of the Go ring operator", "at most 76 MB", go_code),
    ("Go hop, waking, cold cache", "at most 3 times native Go", cold_go),
    ("100 Rust operators, idle", "at most 32 MiB PSS, and 1/10 of native Rust", idle_ring),
    ("100 Rust operators, active", "in 200 MiB, at most 1.5 times the unlimited hop", squeeze),
    ("One more swapped Go operator, own module", "at most 4 MiB PSS, and 1/8 of native Go", |all| more_go(all, false)),
    ("One more swapped Go operator, shared module", "the same", |all| more_go(all, true)),
    ("One more MiB of heap, swapped", "at most 0.02 MiB", more_heap),
    ("Median hop, resident", "at most 1.1 times native Rust", |all| hop(all, |ring| &ring.hosted.resident, 1.1)),
    ("Median hop, waking, warm cache", "at most 1.25 times native Rust", |all| {
        hop(all, |ring| &ring.hosted.waking_warm, 1.25)
    }),
    ("1,000 idle operators on 10 modules", "at most 128 MiB PSS", idle_scale),
    ("Their start-up time", "linear: the time per added operator rises at most 1.5 times", start_up),
    ("A LatencyCritical ring beside four spinners", "median and p99 hop at most 1.1 times those alone", crowded),
    ("From instantiation to the first API request", "under 25 ms for a cached Rust module", first_request),
    ("Idle hour, time swapped", "at least 95% for each", |all| idle_hour(all, swapped_share)),
    ("Idle hour, CPU and disk", "at most 0.2% of a core; at most 32 MiB written", |all| idle_hour(all, idle_cost)),
    ("Idle hour, datastore", "no writes caused by swapping", |all| idle_hour(all, datastore_writes)),
];

/// The table of all targets.
pub fn table(results: &Results) -> String {
    let rows = TARGETS.map(|(measure, target, judge)| {
        let (measured, verdict) = match judge(results) {
            None => ("not measured".to_owned(), "-"),
            Some(Finding { text, full_size: false, .. }) => (text, "not run at full size"),
            Some(Finding { text, met, .. }) => (text, if met { "yes" } else { "**no**" }),
        };
        vec![measure.into(), target.into(), measured, verdict.into()]
    });
    markdown("Measure | Target | Measured | Met", rows)
}

/// The row with the stated number of operators, or else the largest.
fn at<T>(rows: &[Row<T>], operators: usize) -> Option<(&T, usize)> {
    let row = rows.iter().find(|row| row.shape.operators == operators).or(rows.last())?;
    Some((&row.figures, row.shape.operators))
}

/// `met` is given the limits of Hibernal, of the better side without swap, and of the one with zram.
fn smallest(
    rows: &[Row<Limits>],
    full_size: usize,
    every: f64,
    met: fn(usize, usize, Option<usize>) -> bool,
) -> Option<Finding> {
    let row = rows.last()?;
    let load = row.figures.loads.iter().find(|load| load.every_seconds == every)?;
    let limit = |side| load.bracket(side).passed;
    let native = [Side::Native, Side::Gomemlimit].into_iter().filter_map(limit).min()?;
    let limits = load.sides.keys().filter_map(|&side| Some(format!("{side}: {} MiB", limit(side)?)));
    Some(Finding {
        text: format!("{}; for {} operators", limits.collect::<Vec<_>>().join("; "), row.shape.operators),
        met: met(limit(Side::Hibernal)?, native, limit(Side::Zram)),
        full_size: row.shape.operators >= full_size
            && load.sides.keys().all(|&side| load.bracket(side).failed.is_some()),
    })
}

fn awake_go(results: &Results) -> Option<Finding> {
    let [(go, operators), (rust, _)] = [at(&results.go, 1)?, at(&results.ring, 1)?];
    let (added, native) = (go.hosted.active.pss - rust.hosted.active.pss, go.native_go.as_ref()?.active.pss);
    let text = format!("{added:.1} MiB more than a Rust one; a process has {native:.1} MiB");
    Some(Finding { text, met: added <= native, full_size: operators == 1 })
}

fn go_code(results: &Results) -> Option<Finding> {
    let megabytes = at(&results.go, 1)?.0.hosted.code_bytes? as f64 / 1e6;
    Some(Finding { text: format!("{megabytes:.0} MB"), met: megabytes <= 76.0, full_size: true })
}

fn cold_go(results: &Results) -> Option<Finding> {
    let ratio = |row: &Row<Comparison>| {
        Some(row.figures.hosted.waking_cold.median() / row.figures.native_go.as_ref()?.latency.median())
    };
    let ratios: Vec<f64> = results.go.iter().filter_map(ratio).collect();
    let (least, most) = (quantile(&ratios, 0.0), quantile(&ratios, 1.0));
    let text = format!("{least:.1} to {most:.1} times");
    (!ratios.is_empty()).then_some(Finding { text, met: most <= 3.0, full_size: true })
}

fn idle_ring(results: &Results) -> Option<Finding> {
    let (ring, operators) = at(&results.ring, 100)?;
    let (hosted, native) = (ring.hosted.idle.pss, ring.native_rust.as_ref()?.idle.pss);
    Some(Finding {
        text: format!("{hosted:.1} MiB for {operators}, 1/{:.1} of {native:.0} MiB", native / hosted),
        met: hosted <= 32.0 && hosted <= native / 10.0,
        full_size: operators == 100,
    })
}

fn squeeze(results: &Results) -> Option<Finding> {
    let (squeeze, operators) = at(&results.squeeze, 100)?;
    let ratio = squeeze.limited.as_ref().ok().map(|limited| limited.latency.median() / squeeze.unlimited.median());
    let outcome = ratio.map_or("did not run".into(), |ratio| format!("{ratio:.2} times"));
    Some(Finding {
        text: format!("{outcome}, for {operators} in {} MiB", squeeze.limit_mib),
        met: ratio.is_some_and(|ratio| ratio <= 1.5),
        full_size: operators == 100 && squeeze.limit_mib == 200,
    })
}

/// How much the idle PSS grows from one host to another, per `added` unit: in all, and without the daemon's own code.
///
/// The second is judged. How much of that code is mapped in varies by megabytes between runs, whatever the guests are.
/// Rows from different builds or machines give nothing.
fn growth(from: &Row<Comparison>, to: &Row<Comparison>, added: usize) -> Option<(f64, f64)> {
    let pss = |row: &Row<Comparison>| row.figures.hosted.idle.pss;
    let program = |row: &Row<Comparison>| row.figures.hosted.idle_profile.get(PROGRAM).copied().unwrap_or(0.0);
    let total = pss(to) - pss(from);
    (from.origin == to.origin).then(|| (total / added as f64, (total - (program(to) - program(from))) / added as f64))
}

fn more_go(results: &Results, shared: bool) -> Option<Finding> {
    let one = results.go.iter().find(|row| row.shape.operators == 1)?;
    let more = results.go.iter().rfind(|row| row.shape.operators > 1 && (row.shape.modules == 1) == shared)?;
    let operators = more.shape.operators;
    let (total, each) = growth(one, more, operators - 1)?;
    let native = more.figures.native_go.as_ref()?.idle.pss / operators as f64;
    Some(Finding {
        text: format!(
            "{each:.2} MiB ({total:.2} with the daemon's code), from 1 to {operators}; a process has {native:.1} MiB"
        ),
        met: each <= 4.0 && each <= native / 8.0,
        full_size: true,
    })
}

fn more_heap(results: &Results) -> Option<Finding> {
    let [least, .., most] = largest_heap_ring(results)[..] else { return None };
    let added = (most.shape.heap_mib - least.shape.heap_mib) * most.shape.operators;
    let (total, each) = growth(least, most, added)?;
    Some(Finding {
        text: format!("{each:.3} MiB ({total:.3} with the daemon's code), over {added} MiB added"),
        met: each <= 0.02,
        full_size: true,
    })
}

fn hop(results: &Results, latency: fn(&Comparison) -> &Latency, limit: f64) -> Option<Finding> {
    let (ring, operators) = at(&results.ring, 100)?;
    let (hosted, native) = (latency(ring).median(), ring.native_rust.as_ref()?.latency.median());
    Some(Finding {
        text: format!("{:.2} times: {hosted:.2} against {native:.2} ms, in a ring of {operators}", hosted / native),
        met: hosted <= native * limit,
        full_size: operators == 100,
    })
}

fn idle_scale(results: &Results) -> Option<Finding> {
    let (scale, operators) = at(&results.scale, 1000)?;
    let pss = scale.idle.pss;
    Some(Finding { text: format!("{pss:.1} MiB for {operators}"), met: pss <= 128.0, full_size: operators == 1000 })
}

fn start_up(results: &Results) -> Option<Finding> {
    let [.., small, medium, large] = &results.scale[..] else { return None };
    if small.origin != medium.origin || medium.origin != large.origin {
        return None;
    }
    let [before, after] = [(small, medium), (medium, large)].map(|(from, to)| {
        1e3 * (to.figures.ready_seconds - from.figures.ready_seconds)
            / (to.shape.operators - from.shape.operators) as f64
    });
    let [small, medium, large] = [small, medium, large].map(|row| row.shape.operators);
    Some(Finding {
        text: format!("{before:.1} ms each from {small} to {medium}, then {after:.1} ms each to {large}"),
        met: after <= before * LINEAR_TOLERANCE,
        full_size: large >= 1000,
    })
}

fn crowded(results: &Results) -> Option<Finding> {
    let (ring, _) = at(&results.neighbours, 10)?;
    let (median, p99) = (ring.crowded.median / ring.alone.median, ring.crowded.p99 / ring.alone.p99);
    Some(Finding {
        text: format!("median {median:.2} times, p99 {p99:.2} times, over {} laps each", ring.alone.laps),
        met: median <= 1.1 && p99 <= 1.1,
        // With fewer, the 99th percentile is decided by a lap or two.
        full_size: ring.alone.laps >= 500,
    })
}

fn first_request(results: &Results) -> Option<Finding> {
    let times = &at(&results.neighbours, 10)?.0.first_request_ms;
    let (median, slowest) = (quantile(times, 0.5), quantile(times, 1.0));
    Some(Finding {
        text: format!("median {median:.1} ms, slowest {slowest:.1} ms, of {} starts", times.len()),
        met: slowest < 25.0,
        full_size: true,
    })
}

fn idle_hour(results: &Results, judge: fn(&IdleHour) -> (String, bool)) -> Option<Finding> {
    let (hour, operators) = at(&results.idle_hour, 101)?;
    let (text, met) = judge(hour);
    Some(Finding {
        text: format!("{text}, over {:.0} min", hour.seconds / 60.0),
        met,
        full_size: operators == 101 && hour.seconds >= 3600.0 && hour.settle_seconds == 600.0,
    })
}

fn swapped_share(hour: &IdleHour) -> (String, bool) {
    let least = hour.swapped_percent.values().copied().fold(100.0, f64::min);
    (format!("{least:.1}% for the least swapped of {}", hour.swapped_percent.len()), least >= 95.0)
}

fn idle_cost(hour: &IdleHour) -> (String, bool) {
    let met = hour.cpu_percent <= 0.2 && hour.written_mib * 3600.0 / hour.seconds <= 32.0;
    (format!("{:.2}%; {:.1} MiB", hour.cpu_percent, hour.written_mib), met)
}

/// The API server renews a Lease of its own whatever Hibernal does, so Leases are listed but not judged.
fn datastore_writes(hour: &IdleHour) -> (String, bool) {
    let writes = hour.datastore_writes.iter().filter(|(resource, _)| !resource.starts_with("leases"));
    let count: u64 = writes.map(|(_, count)| count).sum();
    (format!("{count} writes other than Lease renewals"), count == 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{NativeFigures, Origin, Shape};

    fn idle_verdict(operators: usize, hosted: f64, native: f64) -> String {
        let mut figures = Comparison::default();
        figures.hosted.idle.pss = hosted;
        figures.native_rust.insert(NativeFigures::default()).idle.pss = native;
        let shape = Shape { operators, modules: operators, heap_mib: 0 };
        let results = Results { ring: vec![Row { shape, origin: Origin::default(), figures }], ..Results::default() };
        table(&results)
            .lines()
            .find(|row| row.contains("Rust operators, idle"))
            .and_then(|row| row.rsplit('|').nth(1))
            .expect("a row")
            .trim()
            .to_owned()
    }

    #[test]
    fn a_target_is_met_only_in_full() {
        assert_eq!(idle_verdict(100, 30.0, 400.0), "yes");
        assert_eq!(idle_verdict(100, 33.0, 400.0), "**no**");
        assert_eq!(idle_verdict(100, 30.0, 290.0), "**no**");
        assert_eq!(idle_verdict(10, 3.0, 400.0), "not run at full size");
    }

    #[test]
    fn growth_leaves_out_the_daemons_code_and_needs_one_build() {
        let row = |pss, program, commit: &str| {
            let mut figures = Comparison::default();
            figures.hosted.idle.pss = pss;
            figures.hosted.idle_profile.insert(PROGRAM.into(), program);
            let origin = Origin { commit: commit.into(), ..Origin::default() };
            Row { shape: Shape { operators: 1, modules: 1, heap_mib: 0 }, origin, figures }
        };
        assert_eq!(growth(&row(10.0, 4.0, "a"), &row(18.0, 10.0, "a"), 2), Some((4.0, 1.0)));
        assert_eq!(growth(&row(10.0, 4.0, "a"), &row(18.0, 10.0, "b"), 2), None);
    }

    #[test]
    fn nothing_is_met_without_results() {
        assert_eq!(table(&Results::default()).matches("| not measured | - |").count(), TARGETS.len());
    }
}
