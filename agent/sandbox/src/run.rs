//! A guest's store, and the call that runs in it. They are owned apart, so that the store can be freed alone.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use self_cell::{MutBorrow, self_cell};
use wasmtime::{InstancePre, Store};
use wasmtime_wasi::p2::bindings::CommandPre;

use crate::linked::Linked;
use crate::wait::Shared;
use crate::{Launch, p1, p2};

enum Owned {
    Module(Store<p1::StoreData>, InstancePre<p1::StoreData>),
    Component(Store<p2::StoreData>, CommandPre<p2::StoreData>),
}

type Call<'a> = Option<Pin<Box<dyn Future<Output = wasmtime::Result<i32>> + Send + 'a>>>;

self_cell!(
    /// All use of it, and dropping it, belongs within [`Shared::enter`].
    pub(crate) struct Run {
        owner: MutBorrow<Owned>,
        #[not_covariant]
        dependent: Call,
    }
);

impl Run {
    /// The first poll instantiates the program.
    pub(crate) fn prepare(linked: Linked, launch: Launch, shared: Arc<Shared>) -> Self {
        let owned = match linked {
            Linked::Module(linked) => Owned::Module(p1::store(linked.module().engine(), launch, shared), linked),
            Linked::Component(linked) => Owned::Component(p2::store(linked.engine(), launch, shared), linked),
        };
        Self::new(MutBorrow::new(owned), |owned| match owned.borrow_mut() {
            Owned::Module(store, linked) => Some(Box::pin(p1::run(linked, store))),
            Owned::Component(store, linked) => Some(Box::pin(p2::run(linked, store))),
        })
    }

    /// Gives the exit status once there is one.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<wasmtime::Result<i32>> {
        self.with_dependent_mut(|_, call| call.as_mut().expect("the call was not forgotten").as_mut().poll(cx))
    }

    /// Cancels the call, which unwinds its fiber.
    pub(crate) fn end_call(&mut self) {
        self.with_dependent_mut(|_, call| drop(call.take()));
    }

    /// Leaks the call and its fiber. Dropping them would unwind the fiber, which runs some of the guest's code.
    pub(crate) fn forget_call(&mut self) {
        self.with_dependent_mut(|_, call| std::mem::forget(call.take()));
    }
}
