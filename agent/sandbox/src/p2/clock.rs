//! `wasi:clocks/monotonic-clock`, with deadlines that the guest's owner keeps.

use std::sync::Arc;
use std::task::Poll;

use wasmtime::Result;
use wasmtime::component::{HasData, Resource, ResourceTable};
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;
use wasmtime_wasi::p2::{DynPollable, Pollable, subscribe};

use crate::Timers;
use crate::wait::Shared;

struct Deadline {
    shared: Arc<Shared>,
    nanos: u64,
}

#[async_trait::async_trait]
impl Pollable for Deadline {
    async fn ready(&mut self) {
        let timers = || Timers { exact: self.shared.instant(self.nanos), listed: Vec::new() };
        self.shared
            .wait(timers, |_| if self.shared.now() >= self.nanos { Poll::Ready(()) } else { Poll::Pending })
            .await
    }
}

/// What the clock uses of a store.
pub(super) struct Clock<'a> {
    pub(super) table: &'a mut ResourceTable,
    pub(super) shared: &'a Arc<Shared>,
}

impl HasData for Clock<'static> {
    type Data<'a> = Clock<'a>;
}

impl monotonic_clock::Host for Clock<'_> {
    fn now(&mut self) -> Result<u64> {
        Ok(self.shared.now())
    }

    fn resolution(&mut self) -> Result<u64> {
        Ok(1)
    }

    fn subscribe_instant(&mut self, nanos: u64) -> Result<Resource<DynPollable>> {
        let deadline = self.table.push(Deadline { shared: self.shared.clone(), nanos })?;
        subscribe(self.table, deadline)
    }

    fn subscribe_duration(&mut self, nanos: u64) -> Result<Resource<DynPollable>> {
        self.subscribe_instant(self.shared.now().saturating_add(nanos))
    }
}
