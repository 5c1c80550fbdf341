//! Results as tables, JSON or YAML, for one context or for several.

use std::time::Duration;

use anyhow::{Result, bail};
use hibernal_base::drives_terminal;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;
use serde_json::{Value, json};

use crate::terminal::{self, explain, inert};

/// The `-o` flag.
#[derive(clap::Args, Clone, Copy)]
pub struct Output {
    /// Print the result for a program to read
    #[arg(short = 'o', long = "output", value_name = "FORMAT")]
    format: Option<Format>,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Format {
    Json,
    Yaml,
}

/// What a command gave in each context.
pub struct Results<T> {
    /// Whether the user asked for several contexts, in which case the output names them.
    pub several: bool,
    /// Each context's name and result, in the order asked for.
    pub each: Vec<(String, Result<T>)>,
}

/// What came of changing one object.
#[derive(Serialize)]
pub struct Change {
    object: String,
    ok: bool,
    message: String,
    /// The lines that would change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

impl Change {
    /// `outcome` says what was done to `object`, or why not.
    pub fn new(object: impl ToString, outcome: Result<String>) -> Self {
        Self {
            object: object.to_string(),
            ok: outcome.is_ok(),
            message: outcome.unwrap_or_else(|error| explain(&error)),
            diff: None,
        }
    }
}

/// The failures have been reported; all that is left is to exit with 1.
#[derive(Debug, thiserror::Error)]
#[error("failed")]
pub struct Reported;

impl<T: Serialize> Results<T> {
    /// Prints `text` of each result.
    pub fn print(self, output: Output, text: impl Fn(&T) -> String) -> Result<()> {
        if !self.print_structured(output, |_| true)? {
            for (context, result) in self.successes() {
                let heading = if self.several { format!("==> {} <==\n", inert(context)) } else { String::new() };
                terminal::print(&(heading + &text(result)))?;
            }
        }
        self.conclude()
    }

    /// Prints the results if `-o` was given, and returns whether it was.
    fn print_structured(&self, output: Output, ok: impl Fn(&T) -> bool) -> Result<bool> {
        let Some(format) = output.format else { return Ok(false) };
        let entry = |(context, result): &(String, Result<T>)| match result {
            Ok(result) => json!({"context": context, "ok": ok(result), "result": result}),
            Err(error) => json!({"context": context, "ok": false, "error": explain(error)}),
        };
        let value = match self.successes().next() {
            _ if self.several => self.each.iter().map(entry).collect(),
            Some((_, result)) => serde_json::to_value(result)?,
            None => return Ok(true),
        };
        terminal::print(&match format {
            Format::Json => to_json(&value),
            Format::Yaml => to_yaml(&value),
        })?;
        Ok(true)
    }
}

impl<T> Results<T> {
    /// The result of a command that has no contexts.
    pub fn one(result: T) -> Self {
        Self { several: false, each: vec![(String::new(), Ok(result))] }
    }

    /// The contexts in which the command succeeded.
    pub fn successes(&self) -> impl Iterator<Item = (&str, &T)> {
        self.each.iter().filter_map(|(context, result)| Some((context.as_str(), result.as_ref().ok()?)))
    }

    /// Reports each failure, and fails if there was one.
    pub fn conclude(&self) -> Result<()> {
        for (context, result) in &self.each {
            if let Err(error) = result {
                terminal::note(&inert(&format!("error: {}{}", self.prefix(context), explain(error))));
            }
        }
        if self.each.iter().any(|(_, result)| result.is_err()) { bail!(Reported) } else { Ok(()) }
    }

    fn prefix(&self, context: &str) -> String {
        if self.several { format!("{context}: ") } else { String::new() }
    }
}

impl<T: Serialize> Results<Vec<T>> {
    /// Prints one table of all contexts' items. `cells` gives an item's headings and values.
    pub fn print_table(
        self,
        output: Output,
        none: &str,
        cells: impl Fn(&T) -> Vec<(&'static str, String)>,
    ) -> Result<()> {
        if !self.print_structured(output, |_| true)? {
            let mut rows = Vec::new();
            for (context, items) in self.successes() {
                if items.is_empty() {
                    terminal::note(&inert(&(self.prefix(context) + none)));
                }
                let context = self.several.then(|| ("CONTEXT", context.to_owned()));
                rows.extend(items.iter().map(|item| context.iter().cloned().chain(cells(item)).collect::<Vec<_>>()));
            }
            if let Some(first) = rows.first() {
                let headings = first.iter().map(|(heading, _)| heading.to_string()).collect();
                let values = rows.iter().map(|row| row.iter().map(|(_, value)| value.clone()).collect());
                terminal::print(&table(std::iter::once(headings).chain(values)))?;
            }
        }
        self.conclude()
    }
}

impl Results<Vec<Change>> {
    /// Prints a line for each change, and fails if any did.
    pub fn print_changes(self, output: Output) -> Result<()> {
        let all_ok = |changes: &Vec<Change>| changes.iter().all(|change| change.ok);
        let structured = self.print_structured(output, all_ok)?;
        for (context, changes) in self.successes() {
            for Change { object, ok, message, diff } in changes {
                let prefix = self.prefix(context);
                match ok {
                    false => terminal::note(&inert(&format!("error: {prefix}{object}: {message}"))),
                    true if structured => {}
                    true => {
                        terminal::print(&inert(&format!("{prefix}{object} {message}")))?;
                        diff.iter().try_for_each(|diff| terminal::print(diff.trim_end()))?;
                    }
                }
            }
        }
        self.conclude()?;
        if self.successes().all(|(_, changes)| all_ok(changes)) { Ok(()) } else { bail!(Reported) }
    }
}

/// JSON in which whatever could drive a terminal is an escape, so that a parser still gets the exact text.
pub fn to_json(value: &Value) -> String {
    let mut safe = String::new();
    for character in format!("{value:#}").chars() {
        match character {
            '\n' => safe.push('\n'),
            _ if drives_terminal(character) => safe += &format!("\\u{:04x}", u32::from(character)),
            _ => safe.push(character),
        }
    }
    safe
}

/// YAML; in its JSON form if that is what it takes to escape a character.
pub fn to_yaml(value: &Value) -> String {
    let plain = |yaml: &String| yaml.chars().all(|character| character == '\n' || !drives_terminal(character));
    // kubectl takes a tab at the start of a block of text for indentation, and refuses it.
    let starts_with_tab = |yaml: &String| {
        let lines: Vec<_> =
            yaml.lines().map(|line| line.trim_start_matches(' ')).filter(|line| !line.is_empty()).collect();
        lines
            .windows(2)
            .any(|pair| pair[0].trim_end_matches(['-', '+']).ends_with(['|', '>']) && pair[1].starts_with('\t'))
    };
    let yaml = serde_saphyr::to_string(value).ok().filter(|yaml| plain(yaml) && !starts_with_tab(yaml));
    yaml.map_or_else(|| to_json(value), |yaml| yaml.strip_suffix('\n').unwrap_or(&yaml).to_owned())
}

/// Aligns `rows` in columns. No cell can start a line of its own.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<_>> = rows.into_iter().map(|row| row.iter().map(|cell| inert(cell)).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let mut line = String::new();
        for (column, cell) in row.iter().enumerate() {
            let padding = if column + 1 < row.len() { widths[column] - cell.chars().count() + 3 } else { 0 };
            line += &(cell.clone() + &" ".repeat(padding));
        }
        line.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A size in binary units.
pub fn bytes(count: u64) -> String {
    match count {
        0 => "0".into(),
        1..0x10_0000 => format!("{}Ki", count.div_ceil(1024)),
        _ => format!("{:.1}Mi", count as f64 / f64::from(1 << 20)),
    }
}

/// A duration in its largest sensible unit.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// The time since `time`. One in the future, which a device with a wrong clock gives, is shown as unknown.
pub fn age(time: Option<&Time>) -> String {
    let seconds = time.map(|time| jiff::Timestamp::now().as_second() - time.0.as_second());
    seconds
        .filter(|seconds| *seconds > -5)
        .map_or("-".into(), |seconds| span(Duration::from_secs(seconds.max(0) as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structured_output_is_inert_and_exact() {
        let pieces = [
            "\x1b[2J", "\u{9b}", "\x7f", "\u{202e}", "\u{85}", "\n", "\r", "\t", "\\", "\"", "é", "no", ": ", " ", "1",
        ];
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let text: String = (0..random.usize(..5)).filter_map(|_| random.choice(pieces)).collect();
            let value = json!({"message": text});
            let (json, yaml) = (to_json(&value), to_yaml(&value) + "\n");
            assert!(!format!("{json}{yaml}").chars().any(|found| found != '\n' && drives_terminal(found)), "{text:?}");
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);
            assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), value, "{yaml}");
        }
    }

    #[test]
    fn text_that_starts_with_a_tab_is_not_written_as_a_block() {
        assert!(
            to_yaml(&json!({"a": "\tb\nc"})).starts_with('{') && to_yaml(&json!({"a": "b\n\tc"})).starts_with("a: |")
        );
    }

    #[test]
    fn cells_line_up_and_stay_on_their_line() {
        let rows = [["NAME", "WHY"], ["größe", "a\nfake row"], ["b", ""]].map(|row| row.map(String::from).to_vec());
        assert_eq!(table(rows), "NAME    WHY\ngröße   a\\nfake row\nb");
    }

    #[test]
    fn sizes_and_spans_are_short() {
        assert_eq!([0, 1, 300 << 10, 3 << 19].map(bytes), ["0", "1Ki", "300Ki", "1.5Mi"]);
        assert_eq!(
            [0, 119, 120, 7200, 172_800].map(|s| span(Duration::from_secs(s))),
            ["0s", "119s", "2m", "2h", "2d"]
        );
    }
}
