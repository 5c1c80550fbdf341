//! The daemon's standard error, which a slow reader must not be able to block.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

/// Lines that may wait for the reader. Further ones are dropped and counted.
const QUEUE_LINES: usize = 1024;

static QUEUED: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicUsize = AtomicUsize::new(0);

static QUEUE: LazyLock<SyncSender<Vec<u8>>> = LazyLock::new(|| {
    let (sender, lines) = sync_channel::<Vec<u8>>(QUEUE_LINES);
    let writer = std::thread::Builder::new().name("console".into()).spawn(move || {
        let _essential = hibernal_base::Essential("the log's writer");
        for line in lines {
            let _ = io::stderr().write_all(&line);
            if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
                let _ = writeln!(io::stderr(), "hibernald: standard error was too slow; {dropped} lines were dropped");
            }
            QUEUED.fetch_sub(1, Relaxed);
        }
    });
    writer.expect("a thread can be started");
    sender
});

/// Queues a line, which includes its newline.
pub fn print(line: Vec<u8>) {
    QUEUED.fetch_add(1, Relaxed);
    if QUEUE.try_send(line).is_err() {
        QUEUED.fetch_sub(1, Relaxed);
        DROPPED.fetch_add(1, Relaxed);
    }
}

/// Gives the reader a second to take what is queued.
pub fn flush() {
    let started = Instant::now();
    while QUEUED.load(Relaxed) > 0 && started.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(Duration::from_millis(5));
    }
}

struct Console;

impl Write for Console {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        print(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends `tracing` here. Libraries are heard only when they warn, since their debug output can hold Secrets.
pub fn trace(level: tracing::Level) {
    use tracing_subscriber::prelude::*;

    let filter = tracing_subscriber::filter::Targets::new()
        .with_default(level.min(tracing::Level::WARN))
        // The daemon reports kube's errors itself, once and with their context.
        .with_target("kube", tracing::level_filters::LevelFilter::OFF)
        .with_target("hibernal", level);
    let format = tracing_subscriber::fmt::layer().with_target(false).with_writer(|| Console);
    tracing_subscriber::registry().with(format.with_filter(filter)).init();
}
