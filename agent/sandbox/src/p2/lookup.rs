//! `wasi:sockets/ip-name-lookup`, which gives only the addresses that the guest may connect to.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use hibernal_net::{Lookup, NetError};
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::sockets::ip_name_lookup::{self, ResolveAddressStream};
use wasmtime_wasi::p2::bindings::sockets::network::{ErrorCode, IpAddress};
use wasmtime_wasi::p2::{DynPollable, Network, Pollable, SocketResult, subscribe};

use super::tcp::code;
use super::{StoreData, retype};
use crate::wait::Shared;

type Handle = Resource<ResolveAddressStream>;

enum Progress {
    Asked(Lookup),
    Answered(Result<std::vec::IntoIter<IpAddr>, NetError>),
}

impl Progress {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Self::Asked(lookup) = self {
            let answer = ready!(Pin::new(lookup).poll(cx)).unwrap_or(Err(NetError::TimedOut));
            *self = Self::Answered(answer.map(Vec::into_iter));
        }
        Poll::Ready(())
    }
}

struct Query(Progress, Arc<Shared>);

#[async_trait::async_trait]
impl Pollable for Query {
    async fn ready(&mut self) {
        self.1.wait_for(|cx| self.0.poll(cx)).await;
    }
}

impl ip_name_lookup::Host for StoreData {
    fn resolve_addresses(&mut self, _: Resource<Network>, name: String) -> SocketResult<Handle> {
        let query = Query(Progress::Asked(self.launch.network.lookup(name).map_err(code)?), self.shared.clone());
        Ok(retype(&self.abi.table.push(query)?))
    }
}

impl ip_name_lookup::HostResolveAddressStream for StoreData {
    fn resolve_next_address(&mut self, this: Handle) -> SocketResult<Option<IpAddress>> {
        let Query(progress, _) = self.abi.table.get_mut(&retype(&this))?;
        let _ = progress.poll(&mut Context::from_waker(Waker::noop()));
        match progress {
            Progress::Asked(_) => Err(ErrorCode::WouldBlock.into()),
            Progress::Answered(Ok(addresses)) => Ok(addresses.next().map(IpAddress::from)),
            Progress::Answered(Err(NetError::TimedOut)) => Err(ErrorCode::TemporaryResolverFailure.into()),
            Progress::Answered(Err(error)) => Err(code(*error).into()),
        }
    }

    fn subscribe(&mut self, this: Handle) -> Result<Resource<DynPollable>> {
        subscribe::<Query>(&mut self.abi.table, retype(&this))
    }

    fn drop(&mut self, this: Handle) -> Result<()> {
        self.abi.table.delete::<Query>(retype(&this))?;
        Ok(())
    }
}
