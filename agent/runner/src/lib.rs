//! One operator's life: launching it, running it, swapping it and restarting it.
//!
//! `operator.rs` has its phases, `supervisor.rs` takes it through them, and `driver/` steps and swaps its guest.
//! The invariant: swapping causes no write to the datastore.

mod api_server;
mod clock;
mod code;
pub mod console;
mod driver;
mod egress;
mod governor;
mod instance;
mod launch;
mod log;
mod machine;
pub mod memory;
mod operator;
mod probe;
mod reports;
mod runner;
mod running;
mod saved_logs;
mod signal;
mod status;
mod supervisor;
mod timers;
mod traffic;
pub mod trim;
mod tuning;

pub use code::{BeforeLookup, compiler};
pub use log::{Line, Log};
pub use operator::{Counters, Desired, Operator, Phase};
pub use runner::{Runner, Setup};
