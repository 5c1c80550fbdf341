//! `hibernal backup` and `hibernal reset`.

use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, ensure};
use futures::AsyncReadExt;
use hibernal_api::backup::{BackupFile, BackupStatus, CHUNK};
use hibernal_api::manage::Object;
use hibernal_base::file::folder_of;
use hibernal_config::backup::{Description, Writer};
use http::Method;
use indicatif::ProgressBar;
use serde_json::Value;

use super::device::{DeviceError, Reconnect, request};
use crate::cluster::{Cluster, Clusters};
use crate::fleet::confirm;
use crate::names;
use crate::terminal::{self, inert};

/// Download a server's datastore, bundles and modules, for `hibernal flash --restore`
#[derive(clap::Args)]
pub struct BackupArgs {
    /// The server's name [default: the context's]
    #[arg(value_parser = names::parse)]
    node: Option<String>,
    /// The file to write, or a folder to write it in; a new one ends in / [default: NODE-TIME.tar.gz]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
}

/// Erase a device's data, and leave it as it was when it was flashed
#[derive(clap::Args)]
pub struct ResetArgs {
    /// The device's name
    #[arg(value_parser = names::parse)]
    node: String,
    /// Erase its configuration and keys too. Nothing reaches it until somebody on site configures it again
    #[arg(long)]
    forget: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

/// Runs `hibernal backup`.
pub async fn backup(clusters: &Clusters, args: BackupArgs) -> Result<()> {
    let results = clusters.each_limited(1, async |cluster| {
        let context = || names::parse(&cluster.context).ok().context("the context is not named after a node; name one");
        let (node, now) = (args.node.clone().map_or_else(context, Ok)?, jiff::Timestamp::now());
        let usual = format!("{node}-{}.tar.gz", now.strftime("%Y%m%dT%H%M%SZ"));
        let out = match &args.out {
            Some(folder)
                if folder.is_dir() || cluster.one_of_several || folder.to_string_lossy().ends_with(is_separator) =>
            {
                folder.join(usual)
            }
            file => file.clone().unwrap_or(usual.into()),
        };
        ensure!(!out.exists(), "{} exists; name another file with --out", out.display());
        let version = cluster.client.apiserver_version().await.map_err(|error| cluster.diagnose(error))?.git_version;
        let kubernetes = version.trim_start_matches('v').split(['+', '-']).next().unwrap_or_default().into();
        download(cluster, Description { device: node, time: now.as_second().try_into()?, kubernetes }, &out).await?;
        terminal::print(&out.display().to_string())
    });
    results.await?.conclude()
}

async fn download(cluster: &Cluster, description: Description, out: &Path) -> Result<()> {
    let unwritable = || format!("cannot write {}", out.display());
    std::fs::create_dir_all(folder_of(out)).with_context(unwritable)?;
    let partial = tempfile::NamedTempFile::new_in(folder_of(out)).with_context(unwritable)?;
    let mut archive = Writer::new(io::BufWriter::new(partial), &description).with_context(unwritable)?;
    let path = format!("/hosts/{}/backup", description.device);
    let begun: Object<BackupStatus> = cluster.ask(Method::POST, &path, Vec::new()).await?;
    let (path, mut reconnect) = (format!("{path}?id={}", begun.status.id), Reconnect::new());
    let files = loop {
        match cluster.ask::<Object<BackupStatus>>(Method::GET, &path, Vec::new()).await.map(|it| it.status.files) {
            Ok(Some(files)) => break files,
            Ok(None) => reconnect.poll().await,
            Err(error) => reconnect.outlast(error).await?,
        }
    };
    let total = files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size));
    let bar = terminal::progress_bar(&cluster.label("downloading"), total);
    for (position, file) in files.iter().enumerate() {
        let mut content = tempfile::tempfile_in(folder_of(out)).with_context(unwritable)?;
        fetch(cluster, &format!("{path}&file={position}"), file, &mut content, &bar).await?;
        content.rewind().and_then(|()| archive.add(&file.name, file.size, content)).with_context(unwritable)?;
    }
    let finish = || {
        let partial = archive.finish()?.into_inner()?;
        partial.as_file().sync_all()?;
        anyhow::Ok(partial.persist_noclobber(out)?)
    };
    finish().with_context(unwritable)?;
    // Otherwise the node drops it after a while.
    let _ = cluster.ask::<Value>(Method::DELETE, &path, Vec::new()).await;
    Ok(())
}

/// Copies one file chunk by chunk, and outlasts a link that comes and goes.
async fn fetch(
    cluster: &Cluster,
    path: &str,
    file: &BackupFile,
    to: &mut impl io::Write,
    bar: &ProgressBar,
) -> Result<()> {
    let (mut offset, mut reconnect) = (0, Reconnect::new());
    while offset < file.size {
        let length = CHUNK.min(file.size - offset);
        match chunk(cluster, &format!("{path}&offset={offset}"), length).await {
            Ok(bytes) => {
                to.write_all(&bytes).context("cannot write a temporary file")?;
                offset += length;
                bar.inc(length);
                reconnect.renew();
            }
            Err(error) => {
                reconnect.outlast(error).await.with_context(|| format!("cannot get {}", inert(&file.name)))?
            }
        }
    }
    Ok(())
}

async fn chunk(cluster: &Cluster, path: &str, length: u64) -> Result<Vec<u8>, DeviceError> {
    let body = match cluster.client.request_stream(request(Method::GET, path, Vec::new())).await {
        Ok(body) => body,
        Err(error) => return Err(cluster.classify(error).await),
    };
    let unpack = async {
        let (mut packed, mut bytes) = (Vec::new(), Vec::new());
        Box::pin(body).take(2 * CHUNK).read_to_end(&mut packed).await?;
        flate2::read::GzDecoder::new(&packed[..]).take(length + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == length, "{} bytes came in place of {length}", bytes.len());
        Ok(bytes)
    };
    unpack.await.map_err(DeviceError::Link)
}

/// Runs `hibernal reset`.
pub async fn reset(clusters: &Clusters, ResetArgs { node, forget, yes }: ResetArgs) -> Result<()> {
    let results = clusters.each(async |cluster| {
        ensure!(!cluster.one_of_several, "reset one device at a time");
        let (loses, afterwards) = match forget {
            false => ("all the data", "comes back empty, with the same kubeconfig"),
            true => ("all the data, the configuration and the keys", "waits for `hibernal configure`"),
        };
        confirm(&format!("{loses} of {node}, in the context {}", inert(&cluster.context)), yes)?;
        // Never tried again: a second request could reach the device after it has come back.
        cluster.ask::<Value>(Method::POST, &format!("/hosts/{node}/reset?forget={forget}"), Vec::new()).await?;
        terminal::print(&format!("{node} restarts, erases its data and {afterwards}"))
    });
    results.await?.conclude()
}
