//! Operators' last lines on disk, so that they outlast the daemon. They are written after a crash, and at a stop.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hibernal_base::Digest;
use hibernal_base::file::write_atomically;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::operator::Operator;

/// How much of each log is saved.
const SAVED_BYTES: usize = 8 << 10;
/// The most that the crashes of all operators together cause to be written in a day.
const DAILY_BYTES: u32 = 16 << 20;
/// About what the file system adds to a synced file.
const OVERHEAD_BYTES: u32 = 24 << 10;

pub struct SavedLogs {
    folder: PathBuf,
    crashed: Mutex<VecDeque<Weak<Operator>>>,
    waiting: Notify,
}

impl SavedLogs {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, crashed: Mutex::default(), waiting: Notify::new() }
    }

    fn path(&self, operator: &Operator) -> PathBuf {
        self.folder.join(Digest::of(operator.id.uid.as_bytes()).hex())
    }

    /// Begins the operator's log with what was saved of it. A damaged file counts as none.
    pub async fn restore(&self, operator: &Operator) {
        let path = self.path(operator);
        if let Ok(Ok(json)) = spawn_blocking(|| fs::read(path)).await {
            operator.log.restore(serde_json::from_slice(&json).unwrap_or_default());
        }
    }

    /// Has the log saved as soon as the budget allows.
    pub fn save_soon(&self, operator: &Arc<Operator>) {
        let (mut crashed, operator) = (self.crashed.lock(), Arc::downgrade(operator));
        if !crashed.iter().any(|waiting| waiting.ptr_eq(&operator)) {
            crashed.push_back(operator);
            self.waiting.notify_one();
        }
    }

    /// Does that, for ever.
    pub async fn run(&self) {
        loop {
            let Some(next) = self.crashed.lock().pop_front() else {
                self.waiting.notified().await;
                continue;
            };
            let Some(operator) = next.upgrade().filter(|it| it.desired.borrow().is_some()) else { continue };
            let (folder, path, json) = (self.folder.clone(), self.path(&operator), tail(&operator));
            let pause = pause_after(json.len());
            drop(operator);
            // On a full disk the lines are still in memory and in the daemon's own log.
            let _ = spawn_blocking(move || fs::create_dir_all(folder).map(|()| write_atomically(&path, &json))).await;
            tokio::time::sleep(pause).await;
        }
    }

    /// Saves the logs of all `operators`, and deletes the others. It waits for the disk, but syncs nothing.
    pub fn save_all(&self, operators: &[Arc<Operator>]) {
        // With none, the daemon may never have heard from the API server.
        if operators.is_empty() || fs::create_dir_all(&self.folder).is_err() {
            return;
        }
        let paths: Vec<_> = operators.iter().map(|operator| self.path(operator)).collect();
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        files.filter(|file| !paths.contains(file)).for_each(|file| drop(fs::remove_file(file)));
        for (operator, path) in operators.iter().zip(paths).filter(|(operator, _)| operator.log.end() > 0) {
            let _ = fs::write(path, tail(operator));
        }
    }

    /// Deletes an operator's file, in the background.
    pub fn forget(&self, operator: &Operator) {
        let path = self.path(operator);
        spawn_blocking(|| fs::remove_file(path));
    }
}

fn tail(operator: &Operator) -> Vec<u8> {
    serde_json::to_vec(&operator.log.tail(SAVED_BYTES)).unwrap_or_default()
}

fn pause_after(bytes: usize) -> Duration {
    Duration::from_secs(24 * 3600) * (bytes as u32 + OVERHEAD_BYTES) / DAILY_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crashes_without_end_write_no_more_than_the_budget() {
        for bytes in [0, 500, SAVED_BYTES, 6 * SAVED_BYTES] {
            let saves = Duration::from_secs(24 * 3600).div_duration_f64(pause_after(bytes));
            assert_eq!((saves * (bytes as f64 + f64::from(OVERHEAD_BYTES))).round(), f64::from(DAILY_BYTES));
        }
        assert!(pause_after(SAVED_BYTES) < Duration::from_secs(180));
    }
}
