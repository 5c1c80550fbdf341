//! Files that one node offers and another pulls. A file counts only once it has the digest that the puller expects.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::TryStreamExt;
use hibernal_bundle::{Blob, Digest};
use http::StatusCode;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use crate::peer::STALL_LIMIT;
use crate::{Member, Nodes, PeerError, Response, status_response};

const CHUNK: usize = 64 << 10;
/// Syncing this often keeps a fast link from filling memory with pages that a slow card has yet to take.
const SYNC_EVERY: u64 = 8 << 20;

/// Whether `name` can only mean a visible file directly in a folder.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

async fn serve(path: Option<PathBuf>) -> Response {
    if let Some(path) = path
        && let Ok(file) = File::open(path).await
    {
        return Response::new(
            StreamBody::new(ReaderStream::with_capacity(file, CHUNK).map_ok(Frame::data)).boxed_unsync(),
        );
    }
    status_response(StatusCode::NOT_FOUND, "no such file")
}

impl Nodes {
    /// Lets the other nodes read the files in `folder`, at `/files/SHELF/NAME`.
    pub fn offer(&self, shelf: &str, folder: PathBuf) {
        let prefix = format!("/files/{shelf}/");
        self.route(&prefix.clone(), move |request| {
            let name = request.uri().path().strip_prefix(&prefix).filter(|name| is_plain(name));
            serve(name.map(|name| folder.join(name)))
        });
    }

    /// Copies a file that `peer` offers to `into`. Returns false if the peer has none that is `expected`.
    pub async fn fetch(
        self: &Arc<Self>,
        peer: &Member,
        (shelf, name): (&str, &str),
        expected: Blob,
        into: &Path,
    ) -> Result<bool, PeerError> {
        let Some(mut body) = self.open(peer, &format!("/files/{shelf}/{name}")).await? else { return Ok(false) };
        let unwritable = |error| peer.failed(format!("cannot store its {name} as {}: {error}", into.display()));
        let mut file = File::create(into).await.map_err(unwritable)?;
        let mut received = 0;
        while let Some(frame) = timeout(STALL_LIMIT, body.frame()).await.map_err(|error| peer.failed(error))? {
            let Ok(bytes) = frame.map_err(|error| peer.failed(error))?.into_data() else { continue };
            let before = received;
            received += bytes.len() as u64;
            if received > expected.size {
                return Ok(false);
            }
            file.write_all(&bytes).await.map_err(unwritable)?;
            if received / SYNC_EVERY > before / SYNC_EVERY {
                file.sync_data().await.map_err(unwritable)?;
            }
        }
        file.flush().await.map_err(unwritable)?;
        let path = into.to_owned();
        let found = tokio::task::spawn_blocking(move || Digest::of_file(&path).ok()).await;
        Ok(found.ok().flatten() == Some(expected.digest))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_leave_its_folder() {
        for name in ["", ".", "..", "../a", "a/b", "/a", ".hidden", "a%2fb", "a\\b"] {
            assert!(!super::is_plain(name), "{name}");
        }
        assert!(super::is_plain("0a1b-x86_64.48.cwasm"));
    }
}
