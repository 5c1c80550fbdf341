//! Carries bytes between a guest's stream and a real socket.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};

use crate::{NetError, Stream};

const CHUNK_BYTES: usize = 8 << 10;

/// Sends small writes at once, and notices a peer that has vanished. A sleeping guest would not.
pub fn tuned(socket: TcpStream) -> TcpStream {
    let _ = socket.set_nodelay(true);
    #[cfg(target_os = "linux")]
    {
        use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle};
        let _ = set_socket_keepalive(&socket, true).and_then(|()| set_tcp_keepidle(&socket, Duration::from_secs(120)));
    }
    socket
}

/// Returns when both directions have ended, one has failed, or nothing has moved for `idle`. Calls `work` whenever
/// bytes move.
pub async fn relay(guest: Stream, socket: impl AsyncRead + AsyncWrite, idle: Option<Duration>, work: impl Fn()) {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let moved_at = Mutex::new(Instant::now());
    let moved = || {
        *moved_at.lock() = Instant::now();
        work();
    };
    let inward = async {
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            let count = tokio::select! {
                read = reader.read(&mut chunk) => match read {
                    // Many TLS peers close without saying so first. What they carry has lengths of its own.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
                    read => read?,
                },
                () = guest.abandoned() => 0,
            };
            if count == 0 {
                break;
            }
            moved();
            if guest.send(&chunk[..count]).await.is_err() {
                break;
            }
        }
        guest.close_write();
        io::Result::Ok(())
    };
    let outward = async {
        while poll_fn(|cx| guest.poll_readable(cx)).await > 0 {
            let mut chunk = Vec::new();
            guest.try_read(2 * CHUNK_BYTES, |bytes| chunk.extend_from_slice(bytes))?;
            moved();
            writer.write_all(&chunk).await?;
            writer.flush().await?;
        }
        // A peer that has gone already has nothing more to lose.
        let _ = writer.shutdown().await;
        Ok(())
    };

    let mut both = pin!(async { tokio::try_join!(inward, outward) });
    loop {
        let since = *moved_at.lock();
        tokio::select! {
            ended = &mut both => match ended {
                Ok(_) => return,
                Err(_) => return guest.fail(NetError::Reset),
            },
            () = sleep_until(since + idle.unwrap_or_default()), if idle.is_some() => if *moved_at.lock() == since {
                return;
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::tests::pair;

    #[tokio::test]
    async fn each_direction_ends_by_itself_and_loses_nothing() {
        let ((mut guest, far), (socket, mut peer)) = (pair(), tokio::io::duplex(1000));
        let relayed = tokio::spawn(relay(far, socket, None, || ()));
        let question: Vec<u8> = (0..300_000).map(|index| (index % 251) as u8).collect();
        let ask = async {
            guest.write_all(&question).await.unwrap();
            guest.shutdown().await.unwrap();
            let mut answer = Vec::new();
            guest.read_to_end(&mut answer).await.map(|_| answer).unwrap()
        };
        let echo = async move {
            let mut heard = Vec::new();
            peer.read_to_end(&mut heard).await.unwrap();
            peer.write_all(&heard).await.unwrap();
        };
        assert!(tokio::join!(ask, echo).0 == question);
        relayed.await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_peer_is_dropped_once_the_guest_has_left_or_the_time_is_up() {
        let ((guest, far), (socket, _peer)) = (pair(), tokio::io::duplex(10));
        drop(guest);
        relay(far, socket, None, || ()).await;

        let ((guest, far), (socket, _peer), began) = (pair(), tokio::io::duplex(10), Instant::now());
        let speak = async {
            tokio::time::sleep(Duration::from_secs(40)).await;
            guest.send(b"x").await.unwrap();
        };
        tokio::join!(relay(far, socket, Some(Duration::from_secs(60)), || ()), speak);
        assert_eq!(began.elapsed().as_secs(), 100);
    }
}
