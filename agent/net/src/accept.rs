//! Serving a port that strangers can reach.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

/// Unfinished handshakes. One more ends the oldest, so silent connections cannot lock anyone out.
const MAX_HANDSHAKES: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Gives each connection to `admit`, and runs the conversation that this returns, if any. Dropping the future ends
/// them all.
pub async fn accept<Admit, Conversation>(listener: TcpListener, admit: impl Fn(TcpStream) -> Admit)
where
    Admit: Future<Output = Option<Conversation>> + Send + 'static,
    Conversation: Future<Output = ()> + Send + 'static,
{
    let mut handshakes = JoinSet::new();
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    let mut conversations = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    let _ = socket.set_nodelay(true);
                    oldest_first.retain(|handshake| !handshake.is_finished());
                    if oldest_first.len() >= MAX_HANDSHAKES && let Some(oldest) = oldest_first.pop_front() {
                        oldest.abort();
                    }
                    oldest_first.push_back(handshakes.spawn(tokio::time::timeout(HANDSHAKE_TIMEOUT, admit(socket))));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
            Some(ended) = handshakes.join_next() => if let Ok(Ok(Some(conversation))) = ended {
                conversations.spawn(conversation);
            },
            Some(_) = conversations.join_next() => {}
        }
    }
}
