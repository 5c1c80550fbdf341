//! A trap's call stack, as text for the guest's log.

use std::fmt::Write;
use std::num::NonZeroUsize;

use wasmtime::WasmBacktrace;

/// How many frames are captured. A Rust panic takes about ten before the code that caused it.
pub(crate) const MAX_FRAMES: Option<NonZeroUsize> = NonZeroUsize::new(64);

/// A module chooses its names, and generic ones can be very long.
const MAX_NAME_CHARS: usize = 200;

/// The last step of every Rust panic that is not part of reporting it.
const RUST_PANIC: &str = "core::panicking::panic_fmt";

pub(crate) fn describe(backtrace: &WasmBacktrace) -> String {
    render(backtrace.frames().iter().map(|frame| (frame.func_index(), frame.func_name())))
}

/// One line for each run of calls to the same function, which is given by its index and any name.
fn render<'a>(frames: impl Iterator<Item = (u32, Option<&'a str>)>) -> String {
    let frames: Vec<_> = frames.map(|(index, name)| (index, name.map(readable))).collect();
    let reporting = frames.iter().position(|(_, name)| name.as_deref() == Some(RUST_PANIC)).unwrap_or(0);
    let mut text = String::from("backtrace, innermost call first:\n");
    for (number, run) in frames[reporting..].chunk_by(PartialEq::eq).enumerate() {
        let (index, name) = &run[0];
        let name = name.clone().unwrap_or_else(|| format!("function {index}"));
        let repeats = if run.len() > 1 { format!(" ({} times)", run.len()) } else { String::new() };
        text += &format!("{number:>4}: {name}{repeats}\n");
    }
    if frames.iter().all(|(_, name)| name.is_none()) {
        text += "The module has no function names. `hibernal build` keeps them.\n";
    }
    text
}

fn readable(symbol: &str) -> String {
    /// Refuses the write that would pass the limit, which stops the demangler.
    struct Short(String, usize);
    impl Write for Short {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            for character in text.chars() {
                self.1 = self.1.checked_sub(1).ok_or(std::fmt::Error)?;
                self.0.push(if character == '\n' { ' ' } else { character });
            }
            Ok(())
        }
    }
    let mut name = Short(String::new(), MAX_NAME_CHARS);
    let whole = write!(name, "{:#}", rustc_demangle::demangle(symbol)).is_ok();
    if whole { name.0 } else { name.0 + "…" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(frames: &[(u32, Option<&str>)]) -> Vec<String> {
        render(frames.iter().copied()).lines().skip(1).map(|line| line.trim().to_owned()).collect()
    }

    #[test]
    fn a_panic_starts_where_it_was_raised_and_has_no_hashes() {
        let frames = [
            (1, Some("abort")),
            (2, Some("_RNvNtCs9pv848UzQwQ_4core9panicking9panic_fmt")),
            (3, Some("_ZN1a5inner17h10f09b8a99df0521E")),
            (4, Some("main.main")),
        ];
        assert_eq!(lines(&frames), ["0: core::panicking::panic_fmt", "1: a::inner", "2: main.main"]);
    }

    #[test]
    fn recursion_is_one_line_and_missing_names_are_explained() {
        let lines = lines(&[(7, None), (7, None), (7, None), (2, None)]);
        assert_eq!(lines[..2], ["0: function 7 (3 times)", "1: function 2"]);
        assert!(lines[2].contains("no function names"));
    }

    #[test]
    fn a_name_is_one_short_line() {
        let name = "é\n".repeat(100_000);
        assert_eq!(lines(&[(0, Some(&name))]), [format!("0: {}…", "é ".repeat(MAX_NAME_CHARS / 2))]);
    }
}
