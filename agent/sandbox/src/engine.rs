//! wasmtime's settings, which compiled code must match.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use wasmtime::{Config, Engine};

use crate::creator::Creator;
use crate::fault;
use crate::wait::Shared;

/// The deepest that a guest's own calls may go, and the whole fiber that also carries host calls.
const WASM_STACK_BYTES: usize = 1 << 20;
const FIBER_STACK_BYTES: usize = WASM_STACK_BYTES + (512 << 10);

/// A processor that code can be compiled for. Each has a fixed baseline, so that code moves between machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// x86-64-v2.
    X86_64,
    /// ARMv8.0.
    Aarch64,
}

impl Target {
    /// This machine.
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        })
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "x86_64" | "amd64" => Ok(Self::X86_64),
            "aarch64" | "arm64" => Ok(Self::Aarch64),
            _ => Err(format!("unknown target {text:?}; use x86_64 or aarch64")),
        }
    }
}

/// The two guest ABIs. Each has an engine of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A wasip1 core module. Its memory is an export, and starts as a copy-on-write view of its code file.
    Module,
    /// A wasip2 component. Its memories cannot be reached from outside, so the host supplies them.
    Component,
}

pub(crate) fn engine(kind: Kind, target: Target) -> wasmtime::Result<Engine> {
    let libc = if cfg!(target_env = "musl") { "musl" } else { "gnu" };
    let mut config = Config::new();
    config
        .target(&format!("{target}-unknown-linux-{libc}"))?
        .epoch_interruption(true)
        .wasm_memory64(false)
        .memory_may_move(false)
        .max_wasm_stack(WASM_STACK_BYTES)
        .async_stack_size(FIBER_STACK_BYTES)
        .with_host_stack(Arc::new(Creator))
        .wasm_backtrace_max_frames(crate::backtrace::MAX_FRAMES)
        .native_unwind_info(false)
        .generate_address_map(false)
        .debug_symbols(false);
    if target == Target::X86_64 {
        for flag in ["has_sse3", "has_ssse3", "has_sse41", "has_sse42", "has_popcnt"] {
            // SAFETY: these only select instructions, and wasmtime refuses to load code that the processor lacks.
            unsafe { config.cranelift_flag_enable(flag) };
        }
    }
    match kind {
        // Go's data section is sparse, and is worth sharing however large it is.
        Kind::Module => config.memory_guaranteed_dense_image_size(crate::MAX_MODULE_BYTES),
        Kind::Component => config
            .memory_init_cow(false)
            .with_host_memory(Arc::new(Creator))
            .with_custom_code_memory(Some(Arc::new(Creator))),
    };
    fault::install_handler(Shared::serve_fault, || Engine::new(&config))
}

/// Names the wasmtime version, settings and target. Compiled code loads only under the id that made it.
pub fn engine_id(target: Target) -> Result<String, String> {
    let engines = [Kind::Module, Kind::Component].map(|kind| engine(kind, target).map_err(|e| format!("{e:#}")));
    let [modules, components] = engines;
    Ok(id_of(target, &modules?, &components?))
}

pub(crate) fn id_of(target: Target, modules: &Engine, components: &Engine) -> String {
    let mut hasher = xxhash_rust::xxh3::Xxh3::new();
    modules.precompile_compatibility_hash().hash(&mut hasher);
    components.precompile_compatibility_hash().hash(&mut hasher);
    format!("{target}.{:016x}", hasher.finish())
}
