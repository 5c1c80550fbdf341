//! The system interface of components: `wasi:cli/command`.
//!
//! wasmtime-wasi supplies the bindings and whatever touches nothing of the host's. Timers, files, TCP and name
//! lookup are ours. Its UDP stays, switched off.

mod clock;
mod fs;
mod fs_streams;
mod lookup;
mod stdio;
mod tcp;
mod tcp_streams;

use std::sync::Arc;

use wasmtime::component::{HasSelf, Linker, Resource, ResourceTable};
use wasmtime::{Engine, Store};
use wasmtime_wasi::p2::bindings::{CommandPre, cli, clocks, filesystem, sockets};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use self::clock::Clock;
use self::fs::Filesystem;
use self::stdio::Stdio;
use crate::limits::{MAX_CALL_BYTES, MAX_HANDLES};
use crate::wait::Shared;
use crate::{Launch, context};

pub(crate) type StoreData = context::StoreData<State>;

pub(crate) struct State {
    wasi: WasiCtx,
    table: ResourceTable,
}

impl WasiView for StoreData {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.abi.wasi, table: &mut self.abi.table }
    }
}

/// The bindings name wasmtime-wasi's types where the table holds ours. The table checks the type on each access.
fn retype<From: 'static, To: 'static>(resource: &Resource<From>) -> Resource<To> {
    if resource.owned() { Resource::new_own(resource.rep()) } else { Resource::new_borrow(resource.rep()) }
}

pub(crate) fn linker(engine: &Engine) -> wasmtime::Result<Linker<StoreData>> {
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    linker.allow_shadowing(true);
    let stdio: fn(&mut StoreData) -> Stdio = |host| Stdio { table: &mut host.abi.table, output: &host.launch.output };
    let files: fn(&mut StoreData) -> Filesystem =
        |host| Filesystem { table: &mut host.abi.table, files: &host.launch.files };
    let clock: fn(&mut StoreData) -> Clock = |host| Clock { table: &mut host.abi.table, shared: &host.shared };
    cli::stdout::add_to_linker::<_, Stdio>(&mut linker, stdio)?;
    cli::stderr::add_to_linker::<_, Stdio>(&mut linker, stdio)?;
    clocks::monotonic_clock::add_to_linker::<_, Clock>(&mut linker, clock)?;
    filesystem::preopens::add_to_linker::<_, Filesystem>(&mut linker, files)?;
    filesystem::types::add_to_linker::<_, Filesystem>(&mut linker, files)?;
    sockets::ip_name_lookup::add_to_linker::<_, HasSelf<StoreData>>(&mut linker, |host| host)?;
    sockets::tcp::add_to_linker::<_, HasSelf<StoreData>>(&mut linker, |host| host)?;
    sockets::tcp_create_socket::add_to_linker::<_, HasSelf<StoreData>>(&mut linker, |host| host)?;
    Ok(linker)
}

pub(crate) fn store(engine: &Engine, mut launch: Launch, shared: Arc<Shared>) -> Store<StoreData> {
    let wasi = WasiCtx::builder()
        .args(&std::mem::take(&mut launch.args))
        .envs(&std::mem::take(&mut launch.env))
        .initial_cwd("/")
        .allow_tcp(false)
        .allow_udp(false)
        .allow_ip_name_lookup(false)
        .max_random_size(MAX_CALL_BYTES as u64)
        .build();
    let mut table = ResourceTable::new();
    table.set_max_capacity(MAX_HANDLES);
    let mut store = context::store(engine, launch, shared, State { wasi, table });
    store.set_hostcall_fuel(MAX_CALL_BYTES);
    store
}

pub(crate) async fn run(linked: &CommandPre<StoreData>, mut store: &mut Store<StoreData>) -> wasmtime::Result<i32> {
    // Boxed, so that a guest does not carry the state of its start for life.
    let command = Box::pin(linked.instantiate_async(&mut store)).await?;
    Ok(i32::from(command.wasi_cli_run().call_run(&mut store).await?.is_err()))
}
