//! Reads trace files.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_scheduler::Time;
use jiff::{Timestamp, civil, tz::Offset};

/// A [`Time`] reaches 584 years, and plans look a little beyond the last event.
const LONGEST_TRACE_SECONDS: f64 = 500.0 * 365.0 * 86_400.0;
/// How many lines of titles and headings may come before the data.
const LONGEST_PREAMBLE: usize = 10;
const FORMS: &str = "write seconds, such as 12.5, or a date and time, such as 2024-01-31T12:00:00Z";

struct Row {
    line: usize,
    /// Trimmed. At least one is not empty.
    cells: Vec<String>,
}

/// How a time is written. One file must keep to one way, or its times would not be comparable.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Seconds,
    Zoned,
    Local,
}

/// The events of each series, in order, counted from the series' first.
pub fn parse(text: &str) -> Result<Vec<Vec<Time>>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let series = match b",;\t|".iter().find_map(|&delimiter| invocations(&text, delimiter)) {
        Some(series) => series?,
        None => vec![list(&text)?],
    };
    let series = series.into_iter().map(from_first).collect::<Result<Vec<_>>>()?;
    ensure!(series.iter().any(|events| events.first() != events.last()), "no series has two different times");
    Ok(series)
}

fn from_first(mut seconds: Vec<f64>) -> Result<Vec<Time>> {
    seconds.sort_by(f64::total_cmp);
    let since_first = |at: &f64| {
        ensure!(at - seconds[0] < LONGEST_TRACE_SECONDS, "its times span more than 500 years; give them in seconds");
        Ok(Duration::from_secs_f64(at - seconds[0]).into())
    };
    seconds.iter().map(since_first).collect()
}

/// The rows that are neither empty nor `#` comments.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // Flexible records of text in memory cannot fail to read.
    reader.into_records().flatten().filter_map(move |record| {
        // A record's position is where the reader began, before any blank lines that it skipped.
        let position = record.position()?;
        let skipped = text.as_bytes()[position.byte() as usize..].iter().take_while(|&&byte| byte == b'\n').count();
        let cells: Vec<_> = record.iter().map(|cell| cell.trim().to_owned()).collect();
        let comment = cells.iter().find(|cell| !cell.is_empty())?.starts_with('#');
        (!comment).then_some(Row { line: position.line() as usize + skipped, cells })
    })
}

/// The Azure Functions format, if the text has its heading: one series per `func`.
fn invocations(text: &str, delimiter: u8) -> Option<Result<Vec<Vec<f64>>>> {
    let column =
        |row: &Row, name| row.cells.iter().position(|cell| cell.replace([' ', '-'], "_").eq_ignore_ascii_case(name));
    let mut rows = rows(text, delimiter);
    let (heading, [func, end, duration]) = rows.by_ref().take(LONGEST_PREAMBLE).find_map(|row| {
        let columns = [column(&row, "func")?, column(&row, "end_timestamp")?, column(&row, "duration")?];
        Some((row.cells, columns))
    })?;

    let mut series = BTreeMap::<String, Vec<f64>>::new();
    let read = rows.filter(|row| row.cells != heading).try_for_each(|Row { line, cells }| {
        let surplus = cells.iter().skip(heading.len()).any(|cell| !cell.is_empty());
        ensure!(!surplus, "line {line} has more values than the heading; use a point for decimals");
        let cell = |at: usize| {
            let cell = cells.get(at).filter(|cell| !cell.is_empty());
            cell.with_context(|| format!("line {line} has no {}; fill it in or remove the line", heading[at]))
        };
        let seconds = |at: usize| {
            let cell = cell(at)?;
            number(cell).with_context(|| format!("line {line}: {} is not seconds, such as 12.5", quoted(cell)))
        };
        ensure!(seconds(duration)? >= 0.0, "line {line}: the duration is negative");
        series.entry(cell(func)?.clone()).or_default().push(seconds(end)? - seconds(duration)?);
        Ok(())
    });
    Some(read.map(|()| series.into_values().collect()))
}

/// One time a line, perhaps under a title and a heading.
fn list(text: &str) -> Result<Vec<f64>> {
    let (mut times, mut first_form, mut headings) = (Vec::new(), None, Vec::new());
    // Commas may be decimal signs, so only lines are split.
    for (line, cell) in (1..).zip(text.lines()) {
        let cell = cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, ',' | ';' | '"'));
        if cell.is_empty() || cell.starts_with('#') || headings.iter().any(|heading| heading == cell) {
            continue;
        }
        let Some((seconds, form)) = time(cell).or_else(|| date_before_notes(cell)) else {
            // What starts like a number is a mistyped time, not a heading.
            let words = cell.starts_with(char::is_alphabetic) || !cell.contains(|c: char| c.is_ascii_digit());
            if words && times.is_empty() && headings.len() < LONGEST_PREAMBLE {
                headings.push(cell.to_owned());
                continue;
            }
            let columns = "a table needs the columns func, end_timestamp and duration";
            bail!("line {line}: {} is not one time; {FORMS} ({columns})", quoted(cell));
        };
        let same = *first_form.get_or_insert(form) == form;
        ensure!(same, "line {line}: {} is not written like the times above it; keep to one form", quoted(cell));
        times.push(seconds);
    }
    first_form.map(|_| times).ok_or_else(|| anyhow!("it holds no times; on each line, {FORMS}"))
}

fn time(text: &str) -> Option<(f64, Form)> {
    if let Some(seconds) = number(text) {
        return Some((seconds, Form::Seconds));
    }
    let (moment, form) = match text.parse::<Timestamp>() {
        Ok(moment) => (moment, Form::Zoned),
        // A date alone would parse as its midnight, and hide that the times of day were lost.
        Err(_) if !text.contains(':') => return None,
        Err(_) => (Offset::UTC.to_timestamp(text.parse::<civil::DateTime>().ok()?).ok()?, Form::Local),
    };
    Some((moment.as_duration().as_secs_f64(), form))
}

/// A date and time in a first column. A bare number there could as well be an id or half a decimal.
fn date_before_notes(line: &str) -> Option<(f64, Form)> {
    let (first, _) = line.split_once([',', ';', '\t'])?;
    time(first.trim_matches([' ', '"'])).filter(|&(_, form)| form != Form::Seconds)
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

/// A value for a message: short, with control characters escaped.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str) -> Vec<Vec<f64>> {
        let series = parse(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
        series.iter().map(|events| events.iter().map(|at| at.since_origin().as_secs_f64()).collect()).collect()
    }

    #[test]
    fn lists_read_alike_however_they_are_saved() {
        for text in [
            "10\n11.5\n70",
            "70\r\n10\r\n\r\n 11.5 \r\n",
            "-1\r0.5\r59\r",
            "Export of 2024\n# a note\ntime,\n\"10\",\n11.5,\n,\ntime,\n70,\n",
            "at\n2024-01-31T12:00:00Z\n2024-01-31T13:00:01.5+01:00\n2024-01-31 12:01:00Z\n",
            "at,note\n2024-01-31T12:00:00Z,a\n2024-01-31T12:00:01.5Z,7\n2024-01-31T12:01:00Z,\n",
            "2024-01-31 23:59:30\n2024-01-31 23:59:31.500\n2024-02-01 00:00:30\n",
        ] {
            assert_eq!(seconds(text), [[0.0, 1.5, 60.0]], "{text:?}");
        }
    }

    #[test]
    fn invocations_start_at_their_end_less_their_duration() {
        for text in [
            "app,func,end_timestamp,duration\nx,f,10,8\nx,g,3,1\nx,f,7.5,0.5\n",
            "Trace\n\nDuration;End Timestamp;Func\n8;10;f\n;;\n1;3;g\n0.5;7.5;\"f\"\n",
        ] {
            assert_eq!(seconds(text), [vec![0.0, 5.0], vec![0.0]], "{text:?}");
        }
    }

    #[test]
    fn errors_name_the_line_and_the_value() {
        for (text, message) in [
            ("", "holds no times"),
            ("5\n5\n", "two different times"),
            ("1\n\n\n2\nsoon\n", "line 5: \"soon\""),
            ("1,5\n2\n3\n", "line 1: \"1,5\""),
            ("1\nNaN\n", "line 2: \"NaN\""),
            ("1\n1e300\n", "500 years"),
            ("01/02/2024 10:00\n", "line 1: \"01/02/2024 10:00\""),
            ("2024-01-01\n2024-01-02\n", "line 1"),
            ("1\n2024-01-31T12:00:00Z\n", "keep to one form"),
            ("1\n\u{1b}[2J\n", "\\u{1b}"),
            ("func,end_timestamp,duration\nf,1\n", "line 2 has no duration"),
            ("func,end_timestamp,duration\nf,1,5,0,5\n", "line 2 has more values"),
            ("func;end_timestamp;duration\nf;1,5;0\n", "line 2: \"1,5\""),
            ("func,end_timestamp,duration\nf,1,-1\n", "negative"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(message), "{text:?}: {error}");
        }
    }
}
