//! The system interface of core modules: `wasi_snapshot_preview1`, and `hibernal_v1` for what that lacks.
//!
//! wasmtime-wasi's version has no descriptors for sockets or for files in memory, and keeps its own timers.

mod abi;
mod descriptors;
mod fs;
#[cfg(test)]
mod fuzz;
mod io;
mod poll;
mod process;
mod timer_heap;
mod timer_report;

use std::sync::Arc;

use descriptors::Descriptors;
use timer_heap::TimerHeap;
use timer_report::TimerReport;
use wasmtime::{Engine, ExternType, InstancePre, Linker, Memory, Module, Store, bail};

use crate::wait::Shared;
use crate::{Launch, context, mapping};

const WASI: &str = "wasi_snapshot_preview1";
const HIBERNAL: &str = "hibernal_v1";

pub(crate) type StoreData = context::StoreData<State>;

pub(crate) struct State {
    memory: Option<Memory>,
    descriptors: Descriptors,
    timer_heap: Option<TimerHeap>,
    timer_report: TimerReport,
}

pub(crate) fn linker(engine: &Engine) -> wasmtime::Result<Linker<StoreData>> {
    let mut linker = Linker::new(engine);
    fs::define(&mut linker)?;
    io::define(&mut linker)?;
    poll::define(&mut linker)?;
    process::define(&mut linker)?;
    Ok(linker)
}

pub(crate) fn link(linker: &Linker<StoreData>, module: &Module) -> wasmtime::Result<InstancePre<StoreData>> {
    let linked = linker.instantiate_pre(module)?;
    if !matches!(module.get_export("_start"), Some(ExternType::Func(_))) {
        bail!("it exports no `_start` function; build it as a command, not a library");
    }
    Ok(linked)
}

/// Whether the module was built over the adapted standard library of Go, which alone reports its timers.
pub(crate) fn is_adapted(module: &Module) -> bool {
    module.imports().any(|import| (import.module(), import.name()) == (HIBERNAL, "report_timers"))
}

pub(crate) fn store(engine: &Engine, launch: Launch, shared: Arc<Shared>) -> Store<StoreData> {
    let descriptors = Descriptors::new(launch.files.root());
    let state = State { memory: None, descriptors, timer_heap: None, timer_report: TimerReport::default() };
    context::store(engine, launch, shared, state)
}

pub(crate) async fn run(linked: &InstancePre<StoreData>, mut store: &mut Store<StoreData>) -> wasmtime::Result<i32> {
    // Boxed, so that a guest does not carry the state of its start for life.
    let instance = Box::pin(linked.instantiate_async(&mut store)).await?;
    if let Some(memory) = instance.get_memory(&mut store, "memory") {
        let (start, shared) = (memory.data_ptr(&store) as usize, &store.data().shared);
        let memory = start..start + memory.data_size(&store);
        if let Some(pager) = &shared.pager {
            mapping::forgo_read_ahead(&memory);
            pager.locate_data(&memory)?;
        }
        *shared.exported.lock() = memory;
    }
    instance.get_typed_func::<(), ()>(&mut store, "_start")?.call_async(&mut store, ()).await?;
    Ok(0)
}
