//! The steps that talk over the network as an operator would.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};

use hibernal_operator::TcpListener;
use http_body_util::BodyExt;

pub type Outcome<T = String> = Result<T, Box<dyn std::error::Error>>;

fn block_on<T>(task: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(task)
}

pub fn lookup(name: &str) -> Outcome {
    Ok((name, 0).to_socket_addrs()?.map(|found| found.ip().to_string()).collect::<Vec<_>>().join(" "))
}

/// With the standard library alone.
pub fn exchange(address: &str) -> Outcome {
    let (mut stream, mut reply) = (TcpStream::connect(address)?, String::new());
    stream.write_all(b"probe\n")?;
    stream.read_to_string(&mut reply)?;
    Ok(reply)
}

pub fn fetch(url: &str) -> Outcome {
    block_on(async {
        let response = hibernal_operator::http_client()?.get(url.parse()?).await;
        let response = response.map_err(|error| format!("{error:?}"))?;
        Ok(String::from_utf8(response.into_body().collect().await?.to_bytes().into())?)
    })
}

pub fn serve(port: u16, text: &str) -> Outcome {
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{text}", text.len());
    let response: &str = response.leak();
    block_on(async {
        let listener = TcpListener::bind(SocketAddr::from(([0, 0, 0, 0], port))).await?;
        loop {
            let (stream, _) = listener.accept().await?;
            tokio::spawn(async move {
                while stream.readable().await.is_ok() {
                    if !stream.try_read(&mut [0; 4096]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                        let _ = stream.writable().await.and_then(|()| stream.try_write(response.as_bytes()));
                        return;
                    }
                }
            });
        }
    })
}

#[cfg(target_os = "wasi")]
pub fn count(port: u16) -> Outcome {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    use axum::routing::get;

    static COUNT: AtomicU64 = AtomicU64::new(0);
    let routes = axum::Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/count", get(async || COUNT.fetch_add(1, Relaxed).to_string()))
        .route("/metrics", get(async || COUNT.load(Relaxed).to_string()));
    block_on(async {
        hibernal_operator::serve(TcpListener::bind(SocketAddr::from(([0, 0, 0, 0], port))).await?, routes).await?;
        Ok(String::new())
    })
}
