//! Compiling in a child process, so that the daemon never holds the compiler's memory.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};

use hibernal_api::{Failure, Reason};
use hibernal_base::Digest;
use hibernal_sandbox::{CompileError, Target};
use rustix::process::{self, Resource, Rlimit, Signal};
use tokio::sync::Semaphore;

use super::source::Module;
use crate::memory;

/// The child's exit status when no second try could go better.
const BAD_MODULE: u8 = 65;
const OUT_OF_MEMORY: u8 = 71;
/// A module from this size up compiles in a queue of its own, so that small ones do not wait for it.
const LARGE_MODULE_BYTES: u64 = 16 << 20;

/// The `compile` subcommand.
#[derive(clap::Args)]
pub struct Job {
    /// The WebAssembly file
    #[arg(long, value_name = "FILE")]
    module: PathBuf,
    /// Where to write the compiled code
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// x86_64 or aarch64
    #[arg(long, default_value_t = Target::NATIVE)]
    target: Target,
    /// Refuse a module that has another digest
    #[arg(long)]
    digest: Option<Digest>,
    /// Run as the daemon's child: at low priority, within this much memory, and no longer than the parent
    #[arg(long, value_name = "BYTES", hide = true)]
    confine: Option<u64>,
}

/// The child's side.
pub fn run(job: &Job) -> anyhow::Result<()> {
    if let Some(bytes) = job.confine {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let limit = process::getrlimit(Resource::Data).current.map_or(bytes, |limit| limit.min(bytes));
        process::setrlimit(Resource::Data, Rlimit { current: Some(limit), maximum: Some(limit) })?;
        // Neither is essential, and a hardened unit may forbid them.
        let _ = process::nice(10);
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    }
    Ok(hibernal_sandbox::compile(&job.module, job.digest, job.target, &job.out)?)
}

/// The child's exit status after `error`.
pub fn exit_code(error: &anyhow::Error) -> ExitCode {
    match error.downcast_ref() {
        Some(CompileError::Invalid { .. }) => ExitCode::from(BAD_MODULE),
        Some(CompileError::OutOfMemory) => ExitCode::from(OUT_OF_MEMORY),
        _ => ExitCode::FAILURE,
    }
}

/// How many bytes a compiler may use, given `--compile-memory`.
pub fn memory_cap(flag: Option<NonZeroU64>) -> u64 {
    flag.map_or_else(|| memory::available() / 4 * 3, NonZeroU64::get)
}

/// The daemon's side.
pub(crate) struct Compiler {
    small: Semaphore,
    large: Semaphore,
    memory: Option<NonZeroU64>,
}

impl Compiler {
    pub fn new(memory: Option<NonZeroU64>) -> Self {
        Self { small: Semaphore::new(1), large: Semaphore::new(1), memory }
    }

    /// Writes the cache entry `out`. Dropping the future ends the child.
    pub async fn compile(&self, module: &Module, out: &Path) -> Result<(), Failure> {
        let failed = |cause: &dyn std::fmt::Display| Failure::new(Reason::CompileFailed, cause);
        let bytes = module.path.metadata().map_or(0, |metadata| metadata.len());
        let _turn = if bytes < LARGE_MODULE_BYTES { &self.small } else { &self.large }.acquire().await;
        if let Some(folder) = out.parent() {
            let made = tokio::fs::create_dir_all(folder).await;
            made.map_err(|error| failed(&format!("cannot make {folder:?}: {error}")))?;
        }

        let cap = memory_cap(self.memory);
        // This path still leads to the running version after an upgrade has replaced the file.
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0("hibernald").arg("compile").arg("--module").arg(&module.path).arg("--out").arg(out);
        command.args(["--digest", &module.digest.to_string(), "--confine", &cap.to_string()]);
        command.env_clear().stdin(Stdio::null()).kill_on_drop(true);
        let output = command.output().await.map_err(|error| {
            let cause = format!("cannot start the compiler: {error}");
            if hibernal_base::is_shortage(&error) { Failure::node_busy(cause) } else { failed(&cause) }
        })?;

        let said = String::from_utf8_lossy(&output.stderr);
        let said = said.trim_start_matches("hibernald: ");
        match output.status.code() {
            Some(0) => Ok(()),
            Some(code) if code == i32::from(BAD_MODULE) => Err(Failure::new(Reason::InvalidModule, said)),
            Some(1) => Err(failed(&said)),
            _ => Err(failed(&format!(
                "the compiler stopped ({}), probably for lack of memory: it may use {} MiB. Raise --compile-memory, \
                 or install a bundle with precompiled code. It said: {said}",
                output.status,
                cap >> 20
            ))),
        }
    }
}
