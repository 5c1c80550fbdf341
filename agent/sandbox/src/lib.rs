//! Runs guests in wasmtime: compiled code, the system interface, limits and guest memory.
//!
//! This crate decides nothing. A [`Guest`] runs only while it is stepped, reports what it is blocked on, and hands
//! its pages to whoever asks.

mod arena;
mod backtrace;
mod checksums;
mod code;
mod context;
mod creator;
mod engine;
mod epoch;
mod fault;
mod files;
mod go;
mod guard;
mod guest;
mod image;
mod limits;
mod linked;
mod mapping;
mod p1;
mod p2;
mod pagemap;
mod pager;
mod program;
mod run;
mod tables;
mod wait;
mod working_set;

pub use arena::Allocator;
pub use code::{CompileError, PARTIAL_PREFIX, compile, module_digest};
pub use context::{Launch, Output};
pub use engine::{Target, engine_id};
pub use files::{AUTHORITIES, FileError, FileTree, Files, Scratch};
pub use guest::{End, Guest, Meter, Step};
pub use limits::MAX_MODULE_BYTES;
pub use pager::Backing;
pub use program::{LoadError, Loading, Program, Runtime};
pub use wait::{Timer, Timers};
pub use working_set::Wake;
