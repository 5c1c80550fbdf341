//! A TCP relay on loopback that fails on demand.

use std::{io, net::SocketAddr, sync::Arc};

use anyhow::Result;
use hibernal_hw_tests::ControlPlane;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::AbortHandle,
};

pub struct Relay {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    acceptor: AbortHandle,
}

#[derive(Default)]
struct State {
    connections: Vec<AbortHandle>,
    refusing: bool,
    refused: usize,
    /// This many of the first connections stay open but carry nothing.
    frozen: usize,
    /// Bytes from the server that may pass before their connection is cut.
    allowance: Option<usize>,
}

impl Relay {
    pub async fn start(cluster: &ControlPlane) -> Result<Self> {
        let server: SocketAddr = cluster.url().trim_start_matches("https://").parse()?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, state) = (listener.local_addr()?, Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let acceptor = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut state = shared.lock();
                if state.refusing {
                    state.refused += 1;
                } else {
                    let carrying = tokio::spawn(carry(client, server, state.connections.len(), shared.clone()));
                    state.connections.push(carrying.abort_handle());
                }
            }
        });
        Ok(Self { address, state, acceptor: acceptor.abort_handle() })
    }

    /// An administrator's configuration that leads through the relay.
    pub fn config(&self, cluster: &ControlPlane) -> kube::Config {
        let mut config = cluster.config();
        config.cluster_url = format!("https://{}", self.address).parse().unwrap();
        config
    }

    /// Closes every connection.
    pub fn cut(&self) {
        self.state.lock().connections.iter().for_each(AbortHandle::abort);
    }

    /// Closes a connection once the server has sent `bytes` more.
    pub fn cut_after(&self, bytes: usize) {
        self.state.lock().allowance = Some(bytes);
    }

    /// Closes every connection, and each new one until [`restore`](Self::restore).
    pub fn go_down(&self) {
        self.state.lock().refusing = true;
        self.cut();
    }

    pub fn restore(&self) {
        let mut state = self.state.lock();
        (state.refusing, state.allowance) = (false, None);
    }

    /// Silences the present connections without closing them.
    pub fn freeze(&self) {
        let mut state = self.state.lock();
        state.frozen = state.connections.len();
    }

    pub fn accepted(&self) -> usize {
        self.state.lock().connections.len()
    }

    pub fn refused(&self) -> usize {
        self.state.lock().refused
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.acceptor.abort();
        self.cut();
    }
}

async fn carry(mut client: TcpStream, server: SocketAddr, index: usize, state: Arc<Mutex<State>>) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let answers = async {
        let mut buffer = vec![0; 16384];
        while let length @ 1.. = from_server.read(&mut buffer).await? {
            if index < state.lock().frozen {
                std::future::pending::<()>().await;
            }
            let last = {
                let mut state = state.lock();
                let before = state.allowance;
                state.allowance = before.and_then(|allowance| allowance.checked_sub(length));
                before.filter(|allowance| *allowance < length)
            };
            to_client.write_all(&buffer[..last.unwrap_or(length)]).await?;
            if last.is_some() {
                break;
            }
        }
        Ok(())
    };
    tokio::select! {
        result = answers => result,
        result = tokio::io::copy(&mut from_client, &mut to_server) => result.map(drop),
    }
}
