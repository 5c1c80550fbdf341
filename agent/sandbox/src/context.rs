//! What a guest is given, whichever ABI it speaks.

use std::sync::Arc;

use hibernal_net::Network;
use wasmtime::{Engine, Store, UpdateDeadline};

use crate::Files;
use crate::epoch::SLICE;
use crate::limits::Limiter;
use crate::wait::Shared;

/// Receives what a guest writes to standard output and standard error. It must not block.
pub type Output = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// Everything that a guest can see.
pub struct Launch {
    /// The arguments, starting with the program's name.
    pub args: Vec<String>,
    /// The environment.
    pub env: Vec<(String, String)>,
    /// The whole file system.
    pub files: Files,
    /// The whole network.
    pub network: Network,
    /// Where its output goes.
    pub output: Output,
    /// The most bytes of linear memory and tables.
    pub memory_limit: u64,
}

/// A store's data: what both ABIs need, and one ABI's own state.
pub(crate) struct StoreData<Abi> {
    pub(crate) launch: Launch,
    pub(crate) shared: Arc<Shared>,
    pub(crate) abi: Abi,
    limiter: Limiter,
}

/// A store that enforces the memory limit and yields after each time slice.
pub(crate) fn store<Abi: Send>(
    engine: &Engine,
    launch: Launch,
    shared: Arc<Shared>,
    abi: Abi,
) -> Store<StoreData<Abi>> {
    let limiter = Limiter::new(launch.memory_limit);
    let mut store = Store::new(engine, StoreData { launch, shared, abi, limiter });
    store.limiter(|host| &mut host.limiter);
    store.set_epoch_deadline(1);
    store.epoch_deadline_callback(|store| {
        let spent = store.data().shared.stepped.lock().elapsed() >= SLICE;
        Ok(if spent { UpdateDeadline::Yield(1) } else { UpdateDeadline::Continue(1) })
    });
    store
}
