//! A guest's output: its last lines in memory, and a rationed copy on the daemon's standard error.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use hibernal_base::inert;
use parking_lot::Mutex;
use tokio::sync::watch;

/// How much is kept for each operator, counting [`LINE_OVERHEAD`] for each line.
const KEPT_BYTES: usize = 64 << 10;
const LINE_OVERHEAD: usize = 48;
/// A longer line is split.
const MAX_LINE_BYTES: usize = 4096;
/// What reaches standard error at once, and then per second.
const ECHO_BURST_BYTES: f64 = (64 << 10) as f64;
const ECHO_BYTES_PER_SECOND: f64 = 1024.0;

/// One line of output.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Line {
    /// When it was written.
    pub time: SystemTime,
    /// As the guest wrote it, so not safe for a terminal.
    pub text: Box<str>,
}

impl Line {
    fn weight(&self) -> usize {
        self.text.len() + LINE_OVERHEAD
    }
}

struct State {
    lines: VecDeque<Line>,
    kept_bytes: usize,
    /// How many lines there have ever been.
    count: u64,
    unfinished: Vec<u8>,
    allowance: f64,
    refilled: Instant,
    unechoed: u64,
}

/// One operator's output, across its guests.
pub struct Log {
    label: String,
    state: Mutex<State>,
    grown: watch::Sender<()>,
}

impl Log {
    pub(crate) fn new(label: String) -> Self {
        let state = State {
            lines: VecDeque::new(),
            kept_bytes: 0,
            count: 0,
            unfinished: Vec::new(),
            allowance: ECHO_BURST_BYTES,
            refilled: Instant::now(),
            unechoed: 0,
        };
        Self { label, state: Mutex::new(state), grown: watch::Sender::new(()) }
    }

    pub(crate) fn label(&self) -> &str {
        &self.label
    }

    pub(crate) fn write(&self, mut bytes: &[u8]) {
        let mut state = self.state.lock();
        while !bytes.is_empty() {
            let window = &bytes[..bytes.len().min(MAX_LINE_BYTES - state.unfinished.len())];
            let newline = window.iter().position(|byte| *byte == b'\n');
            state.unfinished.extend_from_slice(&window[..newline.unwrap_or(window.len())]);
            bytes = &bytes[newline.map_or(window.len(), |at| at + 1)..];
            if newline.is_some() || state.unfinished.len() == MAX_LINE_BYTES {
                self.finish_line(&mut state);
            }
        }
    }

    /// Adds a line of the daemon's own, without breaking one that the guest has begun.
    pub(crate) fn remark(&self, text: &str) {
        let mut state = self.state.lock();
        let begun = std::mem::replace(&mut state.unfinished, format!("(hibernald: {text})").into_bytes());
        self.finish_line(&mut state);
        state.unfinished = begun;
    }

    /// Ends the line that a guest left open.
    pub(crate) fn flush(&self) {
        let mut state = self.state.lock();
        if !state.unfinished.is_empty() {
            self.finish_line(&mut state);
        }
    }

    fn finish_line(&self, state: &mut State) {
        let bytes = std::mem::take(&mut state.unfinished);
        let line =
            Line { time: SystemTime::now(), text: String::from_utf8_lossy(&bytes).trim_end_matches('\r').into() };
        self.echo(state, &line);
        self.keep(state, line);
    }

    fn keep(&self, state: &mut State, line: Line) {
        state.kept_bytes += line.weight();
        state.count += 1;
        state.lines.push_back(line);
        while state.kept_bytes > KEPT_BYTES {
            state.kept_bytes -= state.lines.pop_front().map_or(state.kept_bytes, |line| line.weight());
        }
        self.grown.send_replace(());
    }

    fn echo(&self, state: &mut State, line: &Line) {
        let now = Instant::now();
        let earned = (now - std::mem::replace(&mut state.refilled, now)).as_secs_f64() * ECHO_BYTES_PER_SECOND;
        state.allowance = ECHO_BURST_BYTES.min(state.allowance + earned);
        // Once lines are being left out, wait for room for a few, or the notice would take most of the ration.
        let floor = if state.unechoed > 0 { MAX_LINE_BYTES as f64 } else { 0.0 };
        if state.allowance <= floor {
            state.unechoed += 1;
            return;
        }
        let mut text = format!("{}: {}\n", self.label, inert(&line.text));
        if let unechoed @ 1.. = std::mem::take(&mut state.unechoed) {
            text.insert_str(0, &format!("{}: ({unechoed} lines were over the log rate limit)\n", self.label));
        }
        state.allowance -= text.len() as f64;
        crate::console::print(text.into_bytes());
    }

    /// The kept lines from number `from` on, and the number of the line that will come next.
    pub fn since(&self, from: u64) -> (Vec<Line>, u64) {
        let state = self.state.lock();
        let first = state.count - state.lines.len() as u64;
        (state.lines.iter().skip(from.saturating_sub(first) as usize).cloned().collect(), state.count)
    }

    /// The last lines that together weigh no more than `bytes`.
    pub(crate) fn tail(&self, mut bytes: usize) -> Vec<Line> {
        let state = self.state.lock();
        let fits = |line: &&Line| bytes.checked_sub(line.weight()).inspect(|left| bytes = *left).is_some();
        let count = state.lines.iter().rev().take_while(fits).count();
        state.lines.range(state.lines.len() - count..).cloned().collect()
    }

    /// Adds the lines that an earlier run of the daemon saved. They have been on standard error once.
    pub(crate) fn restore(&self, lines: Vec<Line>) {
        let text = "(hibernald: the lines above are from before hibernald restarted)".into();
        let end = (!lines.is_empty()).then(|| Line { time: SystemTime::now(), text });
        let mut state = self.state.lock();
        lines.into_iter().chain(end).for_each(|line| self.keep(&mut state, line));
    }

    /// The number of the line that will come next.
    pub(crate) fn end(&self) -> u64 {
        self.state.lock().count
    }

    /// Changes with each line, and closes when the operator is gone.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.grown.subscribe()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(log: &Log, from: u64) -> Vec<String> {
        log.since(from).0.into_iter().map(|line| line.text.into()).collect()
    }

    #[test]
    fn lines_do_not_depend_on_how_writes_are_cut() {
        for seed in 0..20 {
            let (log, mut rng) = (Log::new("a/b".into()), fastrand::Rng::with_seed(seed));
            "one\r\n\ngrüße\nopen".as_bytes().chunks(rng.usize(1..9)).for_each(|part| log.write(part));
            assert_eq!(texts(&log, 0), ["one", "", "grüße"]);
            log.flush();
            assert_eq!(texts(&log, 3), ["open"]);
        }
    }

    #[test]
    fn a_flood_keeps_only_the_newest_lines() {
        let log = Log::new("a/b".into());
        log.state.lock().allowance = f64::MIN;
        log.write(&vec![b'x'; 1 << 20]);
        log.write(&[b'\n'; 10_000]);
        log.write(b"last\n");
        let (lines, next) = log.since(0);
        assert_eq!(next, 256 + 10_000 + 1);
        assert_eq!(&*lines.last().unwrap().text, "last");
        assert!(lines.iter().map(Line::weight).sum::<usize>() <= KEPT_BYTES);
        assert_eq!(log.state.lock().unechoed, next);
    }
}
