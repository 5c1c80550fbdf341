//! `wasi:sockets/tcp` on the guest's in-memory network. Only a connection that leaves it takes time to make.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use hibernal_net::{BUFFER_BYTES, Listener, NetError, Stream};
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::sockets::network::{self, ErrorCode, IpAddressFamily, IpSocketAddress};
use wasmtime_wasi::p2::bindings::sockets::tcp::{self, ShutdownType};
use wasmtime_wasi::p2::bindings::sockets::tcp_create_socket;
use wasmtime_wasi::p2::{
    DynInputStream, DynOutputStream, DynPollable, Network, Pollable, SocketError, SocketResult, TcpSocket, subscribe,
};

use super::tcp_streams::{Reader, Writer};
use super::{StoreData, retype};
use crate::wait::Shared;

type Handle = Resource<TcpSocket>;
type Streams = (Resource<DynInputStream>, Resource<DynOutputStream>);

enum Phase {
    Unbound,
    /// The port is taken, so connections can already queue.
    Bound(Listener),
    Listening(Listener),
    /// The outcome, which `finish-connect` has not yet collected.
    Connecting(Result<Stream, NetError>),
    Connected(Arc<Stream>),
    Closed,
}

struct Socket {
    phase: Phase,
    local: SocketAddr,
    remote: SocketAddr,
    shared: Arc<Shared>,
}

#[async_trait::async_trait]
impl Pollable for Socket {
    async fn ready(&mut self) {
        match &self.phase {
            Phase::Listening(listener) => self.shared.wait_for(|cx| listener.poll_acceptable(cx)).await,
            Phase::Connecting(Ok(stream)) => self.shared.wait_for(|cx| stream.poll_open(cx)).await,
            _ => {}
        }
    }
}

pub(super) fn code(error: NetError) -> ErrorCode {
    match error {
        NetError::Refused => ErrorCode::ConnectionRefused,
        NetError::Denied => ErrorCode::AccessDenied,
        NetError::InUse => ErrorCode::AddressInUse,
        NetError::TooManySockets => ErrorCode::NewSocketLimit,
        NetError::UnknownName => ErrorCode::NameUnresolvable,
        NetError::Unreachable => ErrorCode::RemoteUnreachable,
        NetError::TimedOut => ErrorCode::Timeout,
        NetError::Reset => ErrorCode::ConnectionReset,
    }
}

impl StoreData {
    fn socket(&mut self, handle: &Handle) -> SocketResult<&mut Socket> {
        Ok(self.abi.table.get_mut(&retype(handle))?)
    }

    fn add_socket(&mut self, phase: Phase, local: SocketAddr) -> SocketResult<Handle> {
        let socket = Socket { phase, local, remote: SocketAddr::new(local.ip(), 0), shared: self.shared.clone() };
        Ok(retype(&self.abi.table.push(socket)?))
    }

    fn add_streams(&mut self, stream: Arc<Stream>) -> SocketResult<Streams> {
        let reader: DynInputStream = Box::new(Reader(stream.clone(), self.shared.clone()));
        let writer: DynOutputStream = Box::new(Writer(stream, self.shared.clone()));
        Ok((self.abi.table.push(reader)?, self.abi.table.push(writer)?))
    }
}

/// The options have no meaning in memory. Setting one succeeds, and reading it gives a typical value.
macro_rules! options {
    ($($get:ident, $set:ident: $type:ty = $value:expr;)*) => {$(
        fn $get(&mut self, _: Handle) -> SocketResult<$type> {
            Ok($value)
        }

        fn $set(&mut self, _: Handle, _: $type) -> SocketResult<()> {
            Ok(())
        }
    )*};
}

impl tcp::HostTcpSocket for StoreData {
    async fn start_bind(&mut self, this: Handle, _: Resource<Network>, address: IpSocketAddress) -> SocketResult<()> {
        let Phase::Unbound = self.socket(&this)?.phase else { return Err(ErrorCode::InvalidState.into()) };
        let address = SocketAddr::from(address);
        if !address.ip().is_unspecified() && !address.ip().is_loopback() {
            return Err(ErrorCode::AddressNotBindable.into());
        }
        let listener = self.launch.network.listen(address.port()).map_err(code)?;
        let socket = self.socket(&this)?;
        socket.local = SocketAddr::new(address.ip(), listener.port());
        socket.phase = Phase::Bound(listener);
        Ok(())
    }

    fn finish_bind(&mut self, this: Handle) -> SocketResult<()> {
        let Phase::Bound(_) = self.socket(&this)?.phase else { return Err(ErrorCode::NotInProgress.into()) };
        Ok(())
    }

    fn start_connect(&mut self, this: Handle, _: Resource<Network>, address: IpSocketAddress) -> SocketResult<()> {
        let (Phase::Unbound | Phase::Bound(_)) = self.socket(&this)?.phase else {
            return Err(ErrorCode::InvalidState.into());
        };
        let remote = SocketAddr::from(address);
        let outcome = self.launch.network.connect(remote);
        let socket = self.socket(&this)?;
        (socket.phase, socket.remote) = (Phase::Connecting(outcome), remote);
        Ok(())
    }

    fn finish_connect(&mut self, this: Handle) -> SocketResult<Streams> {
        let socket = self.socket(&this)?;
        match std::mem::replace(&mut socket.phase, Phase::Closed) {
            Phase::Connecting(outcome) => {
                let stream = outcome.map_err(code)?;
                let Some(opened) = stream.opened() else {
                    socket.phase = Phase::Connecting(Ok(stream));
                    return Err(ErrorCode::WouldBlock.into());
                };
                opened.map_err(code)?;
                let stream = Arc::new(stream);
                socket.phase = Phase::Connected(stream.clone());
                self.add_streams(stream)
            }
            other => {
                socket.phase = other;
                Err(ErrorCode::NotInProgress.into())
            }
        }
    }

    async fn start_listen(&mut self, this: Handle) -> SocketResult<()> {
        let socket = self.socket(&this)?;
        let outcome;
        (socket.phase, outcome) = match std::mem::replace(&mut socket.phase, Phase::Closed) {
            Phase::Bound(listener) => (Phase::Listening(listener), Ok(())),
            other => (other, Err(ErrorCode::InvalidState.into())),
        };
        outcome
    }

    fn finish_listen(&mut self, this: Handle) -> SocketResult<()> {
        let Phase::Listening(_) = self.socket(&this)?.phase else { return Err(ErrorCode::NotInProgress.into()) };
        Ok(())
    }

    fn accept(&mut self, this: Handle) -> SocketResult<(Handle, Resource<DynInputStream>, Resource<DynOutputStream>)> {
        let Socket { phase: Phase::Listening(listener), local, .. } = self.socket(&this)? else {
            return Err(ErrorCode::InvalidState.into());
        };
        let (stream, local) = (Arc::new(listener.try_accept().ok_or(ErrorCode::WouldBlock)?), *local);
        let (reader, writer) = self.add_streams(stream.clone())?;
        Ok((self.add_socket(Phase::Connected(stream), local)?, reader, writer))
    }

    fn local_address(&mut self, this: Handle) -> SocketResult<IpSocketAddress> {
        match self.socket(&this)? {
            Socket { phase: Phase::Unbound | Phase::Closed, .. } => Err(ErrorCode::InvalidState.into()),
            socket => Ok(socket.local.into()),
        }
    }

    fn remote_address(&mut self, this: Handle) -> SocketResult<IpSocketAddress> {
        match self.socket(&this)? {
            Socket { phase: Phase::Connected(_), remote, .. } => Ok((*remote).into()),
            _ => Err(ErrorCode::InvalidState.into()),
        }
    }

    fn is_listening(&mut self, this: Handle) -> Result<bool> {
        Ok(matches!(self.socket(&this)?.phase, Phase::Listening(_)))
    }

    fn address_family(&mut self, this: Handle) -> Result<IpAddressFamily> {
        Ok(if self.socket(&this)?.local.is_ipv4() { IpAddressFamily::Ipv4 } else { IpAddressFamily::Ipv6 })
    }

    fn set_listen_backlog_size(&mut self, _: Handle, _: u64) -> SocketResult<()> {
        Ok(())
    }

    options! {
        keep_alive_enabled, set_keep_alive_enabled: bool = false;
        keep_alive_idle_time, set_keep_alive_idle_time: u64 = 7_200_000_000_000;
        keep_alive_interval, set_keep_alive_interval: u64 = 75_000_000_000;
        keep_alive_count, set_keep_alive_count: u32 = 9;
        hop_limit, set_hop_limit: u8 = 64;
        receive_buffer_size, set_receive_buffer_size: u64 = BUFFER_BYTES as u64;
        send_buffer_size, set_send_buffer_size: u64 = BUFFER_BYTES as u64;
    }

    fn subscribe(&mut self, this: Handle) -> Result<Resource<DynPollable>> {
        subscribe::<Socket>(&mut self.abi.table, retype(&this))
    }

    fn shutdown(&mut self, this: Handle, how: ShutdownType) -> SocketResult<()> {
        let Phase::Connected(stream) = &self.socket(&this)?.phase else { return Err(ErrorCode::InvalidState.into()) };
        if how != ShutdownType::Send {
            stream.close_read();
        }
        if how != ShutdownType::Receive {
            stream.close_write();
        }
        Ok(())
    }

    fn drop(&mut self, this: Handle) -> Result<()> {
        self.abi.table.delete::<Socket>(retype(&this))?;
        Ok(())
    }
}

impl tcp::Host for StoreData {}

impl tcp_create_socket::Host for StoreData {
    fn create_tcp_socket(&mut self, family: IpAddressFamily) -> SocketResult<Handle> {
        let ip: IpAddr = match family {
            IpAddressFamily::Ipv4 => Ipv4Addr::LOCALHOST.into(),
            IpAddressFamily::Ipv6 => Ipv6Addr::LOCALHOST.into(),
        };
        self.add_socket(Phase::Unbound, SocketAddr::new(ip, 0))
    }
}

impl network::Host for StoreData {
    fn convert_error_code(&mut self, error: SocketError) -> Result<ErrorCode> {
        error.downcast()
    }

    fn network_error_code(&mut self, _: Resource<wasmtime::Error>) -> Result<Option<ErrorCode>> {
        Ok(None)
    }
}

impl network::HostNetwork for StoreData {
    fn drop(&mut self, this: Resource<Network>) -> Result<()> {
        self.abi.table.delete(this)?;
        Ok(())
    }
}
