//! A TCP relay on loopback that fails on demand.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::AbortHandle;

use crate::ControlPlane;

/// A way to a [`ControlPlane`].
pub struct Relay {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    acceptor: AbortHandle,
}

#[derive(Default)]
struct State {
    connections: Vec<AbortHandle>,
    refusing: bool,
    /// Nothing passes in either direction, and nothing says so.
    silent: bool,
    refused: usize,
    /// This many of the first connections stay open but carry nothing.
    frozen: usize,
    /// Bytes from the server that may pass before their connection is cut.
    allowance: Option<usize>,
}

impl Relay {
    /// Starts a relay that passes everything on.
    pub async fn start(cluster: &ControlPlane) -> Result<Self> {
        Self::start_from(cluster, Ipv4Addr::LOCALHOST).await
    }

    /// [`start`](Self::start), with the loopback address that the API server sees its connections come from.
    pub async fn start_from(cluster: &ControlPlane, source: Ipv4Addr) -> Result<Self> {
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
                    let carrying =
                        tokio::spawn(carry(client, (source, server), state.connections.len(), shared.clone()));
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

    /// Writes a copy of `kubeconfig` that leads through the relay.
    pub fn kubeconfig(&self, kubeconfig: &Path) -> Result<PathBuf> {
        let mut content: Value = serde_json::from_slice(&fs::read(kubeconfig)?)?;
        content["clusters"][0]["cluster"]["server"] = format!("https://{}", self.address).into();
        let path = kubeconfig.with_extension(self.address.port().to_string());
        fs::write(&path, content.to_string())?;
        Ok(path)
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

    /// Loses all that is sent either way until [`restore`](Self::restore), as a pulled cable does.
    pub fn go_silent(&self) {
        self.state.lock().silent = true;
    }

    /// Passes everything on again. Connections that have lost bytes are closed.
    pub fn restore(&self) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.silent) {
            state.connections.iter().for_each(AbortHandle::abort);
        }
        (state.refusing, state.allowance) = (false, None);
    }

    /// Silences the present connections without closing them.
    pub fn freeze(&self) {
        let mut state = self.state.lock();
        state.frozen = state.connections.len();
    }

    /// How many connections it has taken.
    pub fn accepted(&self) -> usize {
        self.state.lock().connections.len()
    }

    /// How many connections it has closed at once.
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

async fn carry(
    mut client: TcpStream,
    (source, server): (Ipv4Addr, SocketAddr),
    index: usize,
    state: Arc<Mutex<State>>,
) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((source, 0).into())?;
    let mut server = socket.connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let answers = async {
        let mut buffer = vec![0; 16384];
        while let length @ 1.. = from_server.read(&mut buffer).await? {
            if index < state.lock().frozen || state.lock().silent {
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
    let requests = async {
        let mut buffer = vec![0; 16384];
        while let length @ 1.. = from_client.read(&mut buffer).await? {
            if !state.lock().silent {
                to_server.write_all(&buffer[..length]).await?;
            }
        }
        Ok(())
    };
    let ended = tokio::select! {
        result = answers => result,
        result = requests => result,
    };
    if state.lock().silent {
        std::future::pending::<()>().await;
    }
    ended
}
