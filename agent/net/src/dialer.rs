//! The service at [`DIALER`](crate::DIALER), which resolves names and speaks TLS for guests that cannot.
//!
//! A guest sends one line and reads one. `docs/network.md` has the requests and the answers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::egress::{Egress, Fault};
use crate::rules::literal;
use crate::{Entrance, NetError, Stream, relay};

const MAX_REQUEST_BYTES: usize = 300;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

enum Answer {
    Text(String),
    /// One of the guest's own listeners.
    Own(u16),
    Plain(TcpStream),
    Secure(Box<TlsStream<TcpStream>>),
}

pub(crate) async fn serve(egress: Arc<Egress>, own: Entrance, mut guest: Stream) {
    let request = read_line(&mut guest).await.unwrap_or_default();
    let answer = tokio::select! {
        answer = Box::pin(answer(&egress, &own, &request)) => answer,
        () = guest.abandoned() => return,
    };
    let line = match &answer {
        Ok(Answer::Text(text)) => format!("ok {text}\n"),
        Ok(_) => "ok\n".into(),
        Err(Fault(error, text)) => format!("{} {}\n", word(*error), text.replace('\n', " ")),
    };
    if guest.send(line.as_bytes()).await.is_err() {
        return;
    }
    let work = || egress.owner.work();
    match answer {
        Ok(Answer::Own(port)) => own.hand_over(port, guest),
        Ok(Answer::Plain(socket)) => relay(guest, socket, None, work).await,
        Ok(Answer::Secure(socket)) => relay(guest, socket, None, work).await,
        Ok(Answer::Text(_)) | Err(_) => {}
    }
}

fn word(error: NetError) -> &'static str {
    match error {
        NetError::Denied => "denied",
        NetError::UnknownName => "unknown",
        NetError::Refused => "refused",
        NetError::TimedOut => "timeout",
        _ => "failed",
    }
}

/// Byte by byte, since what follows the line is not the dialer's.
async fn read_line(guest: &mut Stream) -> Option<String> {
    let mut line = Vec::new();
    while line.len() < MAX_REQUEST_BYTES {
        match guest.read_u8().await.ok()? {
            b'\n' => return String::from_utf8(line).ok(),
            byte => line.push(byte),
        }
    }
    None
}

async fn answer(egress: &Egress, own: &Entrance, request: &str) -> Result<Answer, Fault> {
    let (verb, rest) = request.split_once(' ').unwrap_or_default();
    let target = rest.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let is_local = |host| host == "localhost" || literal(host).is_some_and(|address| address.is_loopback());
    match (verb, target) {
        ("lookup", _) => {
            let entries = egress.lookup(rest).await?.into_iter().map(|(address, ports)| {
                ports.iter().fold(address.to_string(), |entry, port| format!("{entry},{port}"))
            });
            Ok(Answer::Text(entries.collect::<Vec<_>>().join(" ")))
        }
        ("tcp", Some((host, port))) if is_local(host) && own.is_listening(port) => Ok(Answer::Own(port)),
        ("tcp", Some((host, port))) => egress.dial(host, port).await.map(Answer::Plain),
        ("tls", Some((host, port))) => {
            let socket = egress.dial(host, port).await?;
            let secured = tokio::time::timeout(HANDSHAKE_TIMEOUT, secure(egress, host, socket)).await;
            Ok(Answer::Secure(Box::new(secured.map_err(io::Error::from)??)))
        }
        _ => Err(io::Error::other("write `tcp HOST:PORT`, `tls HOST:PORT` or `lookup NAME`").into()),
    }
}

/// The authorities are read for each connection, so that they follow a mounted file and take no memory in between.
async fn secure(egress: &Egress, host: &str, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
    let config = hibernal_tls::client(&egress.owner.authorities()?).map_err(io::Error::other)?;
    let name = literal(host).map_or_else(|| ServerName::try_from(host.to_owned()), |address| Ok(address.into()));
    TlsConnector::from(Arc::new(config)).connect(name.map_err(io::Error::other)?, socket).await
}
