//! A proxy on loopback that speaks SOCKS5 and HTTP, and leads to one server whatever it is asked for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Result, ensure};
use hibernal_hw_tests::eventually;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

pub struct Proxy {
    pub address: SocketAddr,
    tunnels: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// By HTTP it needs the login `a:b`. By SOCKS5 it takes that login or none.
    pub async fn start(server: SocketAddr) -> Result<Self> {
        let (listener, tunnels) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(AtomicUsize::new(0)));
        let (address, count) = (listener.local_addr()?, tunnels.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let count = count.clone();
                connections.spawn(async move {
                    greet(&mut client).await?;
                    count.fetch_add(1, SeqCst);
                    anyhow::Ok(copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await?)
                });
            }
        });
        Ok(Self { address, tunnels, _task: AbortOnDropHandle::new(task) })
    }

    /// Waits until the connections of a client that has ended are over, so that none is counted for the next.
    pub async fn drained(&self) -> Result<()> {
        // They are accepted in order, so once this one has been turned away none is left in the queue.
        let mut last = TcpStream::connect(self.address).await?;
        last.shutdown().await?;
        last.read_to_end(&mut Vec::new()).await?;
        eventually("the proxy's connections to end", async || {
            ensure!(Arc::strong_count(&self.tunnels) == 2, "more than this and the listener hold the count");
            Ok(())
        })
        .await
    }

    /// Whether a connection has gone through since the last call.
    pub fn was_used(&self) -> bool {
        self.tunnels.swap(0, SeqCst) > 0
    }
}

async fn greet(client: &mut TcpStream) -> Result<()> {
    let mut message = read(client).await?;
    if message[0] != 5 {
        while !message.ends_with(b"\r\n\r\n") {
            message.extend(read(client).await?);
        }
        ensure!(String::from_utf8(message)?.contains("Basic YTpi"));
        return Ok(client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?);
    }
    let has_login = message[2..].contains(&2);
    client.write_all(&[5, if has_login { 2 } else { 0 }]).await?;
    if has_login {
        ensure!(read(client).await? == b"\x01\x01a\x01b");
        client.write_all(&[1, 0]).await?;
    }
    read(client).await?;
    Ok(client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?)
}

/// A client sends each of its short messages at once, and then waits.
async fn read(client: &mut TcpStream) -> Result<Vec<u8>> {
    let mut message = Vec::with_capacity(1024);
    ensure!(client.read_buf(&mut message).await? > 0, "the client has left");
    Ok(message)
}
