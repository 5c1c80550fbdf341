//! The daemon's side.

use std::io;
use std::path::PathBuf;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Take};
use tokio::net::UnixStream;

use crate::protocol::{LONGEST_LINE, Line};
use crate::{Report, Request};

/// The appliance's unit sets this to the folder of the socket.
const VARIABLE: &str = "HIBERNAL_APPLIANCE";
const SOCKET: &str = "errands.sock";

/// The way to a node's privileged steps.
#[derive(Clone, Debug)]
pub struct Client(PathBuf);

/// The bytes that a step sent back. `limit` tells how many are still to come.
pub type Answer = Take<BufReader<UnixStream>>;

/// Why a request was not done.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The step refused, or failed.
    #[error("{0}")]
    Failed(String),
    /// The step could not be started, or ended without an answer.
    #[error("no answer from the device's privileged steps: {0}")]
    Unreachable(#[from] io::Error),
}

impl Client {
    /// `None` unless this process is an appliance's daemon.
    pub fn of_this_node() -> Option<Self> {
        std::env::var_os(VARIABLE).map(Self::in_folder)
    }

    /// The steps behind the socket in `folder`.
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    /// Waits for a step to end.
    pub async fn ask(&self, request: &Request) -> Result<Answer, Error> {
        self.follow(request, |_, _| ()).await
    }

    /// Waits for a step to end, and gives all that it sent.
    pub async fn fetch(&self, request: &Request) -> Result<Vec<u8>, Error> {
        let (mut answer, mut bytes) = (self.ask(request).await?, Vec::new());
        answer.read_to_end(&mut bytes).await?;
        if answer.limit() == 0 { Ok(bytes) } else { Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()) }
    }

    /// Waits for a step to end, and meanwhile tells `progress` the percentage done and what is being done.
    pub async fn follow(&self, request: &Request, mut progress: impl FnMut(u8, String)) -> Result<Answer, Error> {
        let mut stream = BufReader::new(UnixStream::connect(self.0.join(SOCKET)).await?);
        stream.write_all(&[serde_json::to_vec(request).map_err(io::Error::from)?, vec![b'\n']].concat()).await?;
        loop {
            let mut line = Vec::new();
            if (&mut stream).take(LONGEST_LINE).read_until(b'\n', &mut line).await? == 0 {
                return Err(io::Error::other("the step ended early; see the device's journal").into());
            }
            match serde_json::from_slice(&line).map_err(io::Error::from)? {
                Line::Progress { percent, doing } => progress(percent, doing),
                Line::Done { bytes } => return Ok(stream.take(bytes)),
                Line::Failed { message } => return Err(Error::Failed(message)),
            }
        }
    }

    /// What the privileged steps last said about the operating system.
    pub fn os_report(&self) -> io::Result<Report> {
        Ok(serde_json::from_slice(&std::fs::read(self.0.join(Report::FILE))?)?)
    }

    /// Where the staged system is mounted.
    pub fn staged_root(&self) -> PathBuf {
        self.0.join(Report::STAGED_ROOT)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::{Reply, serve};

    fn device(step: impl FnOnce(Request, &mut Reply) -> Result<(), String> + Send + 'static) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(folder.path().join(SOCKET)).unwrap();
        std::thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            serve(&stream, &stream, step).unwrap();
        });
        folder
    }

    #[tokio::test]
    async fn progress_and_then_a_file_come_back() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let content: Vec<u8> = (0..300_000).map(|n| n as u8).collect();
        fs::write(&file, &content).unwrap();
        let folder = device(move |request, reply| {
            reply.progress(40, &format!("{request:?}\n"));
            reply.file(File::open(&file).unwrap()).unwrap();
            Ok(())
        });
        let (client, mut seen, mut bytes) = (Client::in_folder(folder.path()), Vec::new(), Vec::new());
        let mut answer = client.follow(&Request::CancelOs, |percent, doing| seen.push((percent, doing))).await.unwrap();
        assert_eq!((seen, answer.limit()), (vec![(40, "CancelOs\n".into())], 300_000));
        answer.read_to_end(&mut bytes).await.unwrap();
        assert!(bytes == content);
    }

    #[tokio::test]
    async fn a_refusal_and_a_step_that_dies_are_told_apart() {
        let refusing = device(|_, _| Err("\u{1}".repeat(100_000)));
        let refused = Client::in_folder(refusing.path()).ask(&Request::SwitchOs).await;
        assert!(matches!(refused, Err(Error::Failed(message)) if message.len() == 4096));
        let dying = device(|_, _| panic!("on purpose"));
        assert!(matches!(Client::in_folder(dying.path()).ask(&Request::SwitchOs).await, Err(Error::Unreachable(_))));
    }

    #[test]
    fn an_endless_request_is_refused() {
        let mut answer = Vec::new();
        serve(io::repeat(b'x'), &mut answer, |_, _| panic!("nothing was asked for")).unwrap();
        assert!(String::from_utf8(answer).unwrap().contains("this is not a request"));
    }
}
