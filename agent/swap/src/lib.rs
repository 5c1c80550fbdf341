//! Moves guests' pages to and from disk, compressed and sealed.
//!
//! A [`Store`] owns one folder. Each guest instance has a [`Slot`] in it, which holds the pages of
//! its last successful save. Calls block; make them from threads that may.
//!
//! ```
//! use hibernal_swap::{Config, Interrupt, PAGE, Run, Store};
//!
//! # let dir = tempfile::tempdir()?;
//! let store = Store::open(Config::new(dir.path().join("swap")))?;
//! let mut slot = store.slot();
//! slot.save(&[Run { address: 0x1_0000, bytes: &[7; PAGE] }], &Interrupt::new())?;
//! slot.load(&mut |address, bytes| assert_eq!((address, bytes), (0x1_0000, &[7; PAGE][..])))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A slot's pages are a stack of *layers* on disk, and at most one *patch* in RAM on top of them.
//! Both consist of *frames*: compressed whole pages, or differences from the layers below. The
//! slot's *page map* in sled lists its pages and says where its frames are and what each holds,
//! so that any page can be read alone.
//! What an unfinished save wrote is a *draft*, which only the next save reads.
//!
//! ```text
//! index/      sled: sealed page maps, and what the scheduler has learned
//! extents/N   sealed frames, appended in order
//! budget      what was written to flash in the last day
//! ```

mod account;
mod budget;
mod changes;
mod class;
mod config;
mod diff;
mod disk;
mod error;
mod extents;
mod frame;
mod index;
mod interrupt;
mod map;
mod pages;
mod probe;
mod rate;
mod replay;
mod seal;
mod shared;
mod slot;
mod snapshot;
mod store;
mod writer;

pub use account::Account;
pub use class::DiskClass;
pub use config::Config;
pub use error::{LoadError, OpenError, SaveError, TooLarge};
pub use interrupt::Interrupt;
pub use pages::{PAGE, Run};
pub use shared::Stats;
pub use slot::{Loaded, Saved, Slot, Terms};
pub use store::Store;
