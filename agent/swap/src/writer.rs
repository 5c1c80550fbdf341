//! The one thread that does all disk I/O except loads.
//!
//! A save hands its I/O to this thread and waits, so that an interrupt can end the wait at once.
//! The thread sleeps unless there is work.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use crate::disk::Disk;
use crate::error::SaveError;
use crate::extents::Place;
use crate::interrupt::{Interrupt, Reply};

/// The most jobs taken before the appends among them are written.
const BATCH: usize = 32;

enum Job {
    Task(Box<dyn FnOnce(&mut Disk) + Send>),
    Append(Append),
    Stop,
}

struct Append {
    bytes: Vec<u8>,
    interrupt: Interrupt,
    writer: Writer,
    reply: Reply<Result<Span, SaveError>>,
}

/// The way to the writer thread.
#[derive(Clone)]
pub(crate) struct Writer(Sender<Job>);

/// The bytes of one append. Dropping it gives the space back.
pub(crate) struct Span {
    pub place: Place,
    writer: Writer,
}

impl Drop for Span {
    fn drop(&mut self) {
        let place = self.place;
        self.writer.post(move |disk| disk.free(place));
    }
}

impl Writer {
    /// Queues a task, and does not wait for it.
    pub fn post(&self, task: impl FnOnce(&mut Disk) + Send + 'static) {
        drop(self.0.send(Job::Task(Box::new(task))));
    }

    /// Runs a task and waits for its result. If the wait is interrupted, the task still runs.
    pub fn run<T: Send + 'static>(
        &self,
        interrupt: &Interrupt,
        task: impl FnOnce(&mut Disk) -> T + Send + 'static,
    ) -> Result<T, SaveError> {
        interrupt.wait_for(|reply| self.post(move |disk| reply.send(task(disk))))
    }

    /// Appends to the extent files, and waits until the disk has the bytes.
    pub fn append(&self, bytes: Vec<u8>, interrupt: &Interrupt) -> Result<Span, SaveError> {
        interrupt.wait_for(|reply| {
            let append = Append { bytes, interrupt: interrupt.clone(), writer: self.clone(), reply };
            drop(self.0.send(Job::Append(append)));
        })?
    }
}

/// The running thread. Dropping it finishes the queued tasks and closes the disk.
pub(crate) struct WriterThread {
    pub writer: Writer,
    thread: Option<JoinHandle<()>>,
}

impl WriterThread {
    /// Starts the thread, which calls `open` first: threads that sled starts inherit its I/O priority.
    pub fn start(open: impl FnOnce() -> Disk + Send + 'static) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel();
        let thread = thread::Builder::new().name("swap-writer".into()).spawn(move || {
            let _essential = hibernal_base::Essential("the swap store's writer");
            lower_io_priority();
            let mut disk = open();
            while serve_batch(&mut disk, &jobs) {}
            disk.close();
        })?;
        Ok(Self { writer: Writer(sender), thread: Some(thread) })
    }
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        drop(self.writer.0.send(Job::Stop));
        drop(self.thread.take().map(JoinHandle::join));
    }
}

/// Waits for jobs and does them: tasks, which include a save's reads, before appends.
/// Gives `false` when it is time to stop.
fn serve_batch(disk: &mut Disk, jobs: &Receiver<Job>) -> bool {
    let shared = disk.shared.clone();
    if disk.learning_due().is_some_and(|due| due <= Instant::now()) {
        let _wait = shared.writes.begin();
        disk.write_learning();
    }
    let mut appends = Vec::new();
    let mut gather_until = None;
    for _ in 0..BATCH {
        let job = match gather_until.or(disk.learning_due()) {
            Some(deadline) => jobs.recv_timeout(deadline.saturating_duration_since(Instant::now())),
            None => jobs.recv().map_err(RecvTimeoutError::from),
        };
        match job {
            Ok(Job::Task(task)) => {
                let _wait = shared.writes.begin();
                task(disk);
            }
            Ok(Job::Append(append)) => {
                gather_until.get_or_insert(Instant::now() + disk.shared.tuning.gather);
                appends.push(append);
            }
            Err(RecvTimeoutError::Timeout) => break,
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return false,
        }
    }
    if !appends.is_empty() {
        shared.loads.wait_for_none();
        let _wait = shared.writes.begin();
        appends.retain(|append| !append.interrupt.is_triggered());
        let places = disk.append(&appends.iter().map(|append| &append.bytes[..]).collect::<Vec<_>>());
        for (Append { writer, reply, .. }, place) in appends.into_iter().zip(places) {
            reply.send(place.map(|place| Span { place, writer }));
        }
    }
    true
}

/// Gives this thread the lowest best-effort priority. The idle class could starve it just when
/// memory is short and the disk busy.
fn lower_io_priority() {
    const THIS_THREAD: (libc::c_long, libc::c_long) = (1, 0);
    const BEST_EFFORT_LOWEST: libc::c_long = 2 << 13 | 7;
    // SAFETY: the call takes only integers.
    if unsafe { libc::syscall(libc::SYS_ioprio_set, THIS_THREAD.0, THIS_THREAD.1, BEST_EFFORT_LOWEST) } != 0 {
        tracing::debug!(error = %io::Error::last_os_error(), "cannot lower the swap writer's I/O priority");
    }
}
