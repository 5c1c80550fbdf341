//! What can go wrong.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Space may come back at any moment, and asking is cheap.
pub(crate) const SPACE_RETRY: Duration = Duration::from_secs(5);
/// A share comes free slowly, but the next save may be smaller.
const SHARE_RETRY: Duration = Duration::from_secs(60);

/// Why a store did not open. Trouble with the disk is not among the reasons: saves report that.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The kernel gave no random bytes.
    #[error("cannot make the swap key: the system gave no random bytes")]
    Key,
    /// The writer thread did not start.
    #[error("cannot start the swap writer thread: {0}")]
    Thread(io::Error),
}

/// Why a save failed. The slot still holds its previous save, and the guest should stay resident.
#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    /// The [`Interrupt`](crate::Interrupt) was triggered.
    #[error("the swap-out was interrupted")]
    Interrupted,
    /// The flash write budget does not cover the save.
    #[error("the daily flash write budget of {budget} bytes does not cover this swap-out; wait, or raise it")]
    Budget {
        /// The daily budget.
        budget: u64,
        /// When more of it comes free.
        retry_after: Duration,
    },
    /// The slot's account has had its share of the flash write budget.
    #[error("it has written as much in the last day as is left of the flash write budget, which others need")]
    Share,
    /// The save would write more of what was written before than its [`Terms`](crate::Terms) allow.
    #[error("it changes too much of its memory for so short a sleep")]
    Wear,
    /// The store would outgrow its quota.
    #[error("the swap store would outgrow its quota of {quota} bytes; raise the quota")]
    Quota {
        /// The quota.
        quota: u64,
    },
    /// The disk is full, or down to the space that is left to others.
    #[error("too little free space for {}; free some", path.display())]
    DiskFull {
        /// What was to be written.
        path: PathBuf,
    },
    /// A write failed.
    #[error("cannot write {}: {cause}", path.display())]
    Io {
        /// What was to be written.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// Pages that were to stay as they are cannot be read.
    #[error(transparent)]
    Unreadable(#[from] LoadError),
    /// The runs are not whole pages in ascending order.
    #[error("the run at {address:#x} is not whole 4 KiB pages above the run before it")]
    BadRun {
        /// Where the offending run starts.
        address: u64,
    },
    /// The writer thread has panicked.
    #[error("the swap writer has stopped; restart the daemon")]
    Stopped,
}

impl SaveError {
    /// When trying again makes sense, for errors that pass by themselves.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Budget { retry_after, .. } => Some(*retry_after),
            Self::Share => Some(SHARE_RETRY),
            Self::Quota { .. } | Self::DiskFull { .. } => Some(SPACE_RETRY),
            _ => None,
        }
    }

    pub(crate) fn writing(path: &Path, cause: &io::Error) -> Self {
        let path = path.to_owned();
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull { path },
            kind => Self::Io { path, cause: io::Error::new(kind, cause.to_string()) },
        }
    }
}

/// Why a load failed. Some pages may have been handed over, so the guest must not run again.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// An extent file is missing, short or unreadable.
    #[error("cannot read swapped pages from {}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// What was read is not what was written.
    #[error("the swap store is damaged: {0}")]
    Damaged(&'static str),
}

/// A key and value were too large to [`remember`](crate::Store::remember).
#[derive(Debug, thiserror::Error)]
#[error("cannot remember {size} bytes of key and value: the limit is {limit}")]
pub struct TooLarge {
    pub(crate) size: usize,
    pub(crate) limit: usize,
}
