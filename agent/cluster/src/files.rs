//! Files that one node offers and another pulls. A file counts only once it has the digest that the puller expects.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::TryStreamExt;
use hibernal_base::Digest;
use hibernal_base::name::is_path_segment;
use hibernal_bundle::Blob;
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

/// Lets the other nodes read the files in the folder `path`, at `/files/FOLDER/NAME`.
pub fn offer(nodes: &Nodes, folder: &str, path: PathBuf) {
    let prefix = format!("/files/{folder}/");
    nodes.route(&prefix.clone(), move |request| {
        let name = request.uri().path().strip_prefix(&prefix).filter(|name| is_path_segment(name));
        serve(name.map(|name| path.join(name)))
    });
}

/// Copies a file that `peer` offers to `into`. Returns false if the peer has none that is `expected`.
pub async fn fetch(
    nodes: &Arc<Nodes>,
    peer: &Member,
    (folder, name): (&str, &str),
    expected: Blob,
    into: &Path,
) -> Result<bool, PeerError> {
    let Some(mut body) = nodes.open(peer, &format!("/files/{folder}/{name}")).await? else { return Ok(false) };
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
