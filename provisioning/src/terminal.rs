//! Everything that reaches the terminal passes through here, and is made inert on the way.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use hibernal_base::inert;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE: i32 = 141;

/// Drawn on standard error, and only if that is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes `text` and a newline to standard output. If the reader has left, the program ends quietly.
pub fn print(text: &str) -> Result<()> {
    match BARS.suspend(|| io::stdout().lock().write_all(inert_lines(text).as_bytes())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(CLOSED_PIPE),
        written => written.context("cannot write to standard output"),
    }
}

/// Writes `text` and a newline to standard error.
pub fn note(text: &str) {
    // There is nowhere left to report this failure.
    let _ = BARS.suspend(|| io::stderr().lock().write_all(inert_lines(text).as_bytes()));
}

/// Says `warning`, and fails unless the user then types yes.
pub fn confirm(warning: &str) -> Result<()> {
    note(&format!("{warning} Type yes to go ahead:"));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    ensure!(answer.trim().eq_ignore_ascii_case("yes"), "nothing was written");
    Ok(())
}

fn inert_lines(text: &str) -> String {
    text.split('\n').map(|line| inert(line) + "\n").collect()
}

/// A bar that counts bytes, and vanishes when dropped.
pub fn progress_bar(label: &str, total_bytes: u64) -> ProgressBar {
    let template = "{prefix} {wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}";
    show(ProgressBar::new(total_bytes), template, label)
}

/// A sign of life for a step of unknown length, which vanishes when dropped.
pub fn spinner(label: &str) -> ProgressBar {
    show(ProgressBar::new_spinner(), "{prefix} {spinner} {elapsed}", label)
}

fn show(bar: ProgressBar, template: &str, label: &str) -> ProgressBar {
    let bar = BARS.add(bar).with_finish(ProgressFinish::AndClear);
    bar.set_style(ProgressStyle::with_template(template).expect("the templates are constants"));
    bar.set_prefix(inert(label));
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

/// `error` and its causes. A cause that its parent already quotes is left out.
pub fn explain(error: &anyhow::Error) -> String {
    hibernal_api::explain(&**error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_error_is_explained_by_its_message_alone() {
        let status = kube::core::Status::failure("secrets is forbidden", "Forbidden").boxed();
        let error = anyhow::Error::from(kube::Error::Api(status)).context("cannot list");
        assert_eq!(explain(&error), "cannot list: secrets is forbidden");
    }

    #[test]
    fn only_newlines_survive_printing() {
        assert_eq!(inert_lines("a\x1b[H\nb\r"), "a\\u{1b}[H\nb\\r\n");
    }
}
