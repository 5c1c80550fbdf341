//! A channel: a folder on any web server, which devices poll for new bundles and OS updates.
//!
//! The list is not signed, and need not be. It only says what to download; each bundle is verified as any other.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hibernal_bundle::{Blob, Digest, limits};
use hibernal_errand::os::LARGEST_UPDATE;
use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use url::Url;

use crate::admit::Retry;
use crate::download::Turn;
use crate::ledger::Route;
use crate::systems::{self, SystemOffer};
use crate::web::{document, refused, shown};
use crate::{Delivery, Error, Outcome, backoff, jitter};

/// The name of the list in a channel's folder.
pub const CHANNEL_FILE: &str = "channel.json";
const FORMAT: u32 = 1;
/// How long a refused bundle is left alone. What it lacked may arrive, but the link may be metered.
const REST: Duration = Duration::from_secs(6 * 3600);

/// The list of a channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    format: u32,
    /// The newest version of each bundle, in the order in which they are installed.
    pub bundles: Vec<Offer>,
    /// The newest OS update of each board and Kubernetes minor version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub systems: Vec<SystemOffer>,
}

/// One bundle in a channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The bundle's name.
    pub name: String,
    /// The bundle's version.
    pub version: u64,
    /// The bundle's URL, relative to the list's.
    pub url: String,
    /// The digest of the bundle file.
    pub digest: Digest,
    /// The size of the bundle file.
    pub size: u64,
}

impl Default for Channel {
    fn default() -> Self {
        Self { format: FORMAT, bundles: Vec::new(), systems: Vec::new() }
    }
}

impl Channel {
    /// Reads a list, or says why not.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        match serde_json::from_slice::<Self>(json) {
            Ok(channel) if channel.format == FORMAT => Ok(channel),
            Ok(channel) => {
                Err(format!("the channel has format {}, and this program reads format {FORMAT}", channel.format))
            }
            Err(error) => Err(format!("this is not a channel's list: {error}")),
        }
    }
}

/// The list's URL, given that or its folder's.
fn list_url(mut url: Url) -> Url {
    if !url.path().ends_with(".json")
        && let Ok(mut segments) = url.path_segments_mut()
    {
        segments.pop_if_empty().push(CHANNEL_FILE);
    }
    url
}

impl Delivery {
    pub(crate) async fn follow_channel(self: Arc<Self>, url: Url) {
        let (url, interval) = (list_url(url), self.settings.channel_interval);
        let (mut tried, mut failures) = (HashMap::new(), 0u32);
        loop {
            match self.poll(&url, &mut tried).await {
                Ok(()) => failures = 0,
                Err(error) => {
                    // One Event for an outage, however long it lasts.
                    if failures == 0 {
                        self.report("ChannelFailed", &Outcome::new(false, error, None));
                    }
                    failures = failures.saturating_add(1);
                }
            }
            sleep(if failures == 0 { jitter(interval) } else { backoff(failures.saturating_add(2), interval) }).await;
        }
    }

    async fn poll(self: &Arc<Self>, url: &Url, tried: &mut HashMap<Digest, Instant>) -> Result<(), Error> {
        let fresh = HeaderMap::from_iter([(CACHE_CONTROL, HeaderValue::from_static("no-cache"))]);
        let list = document(url, self.web.get(url, fresh).await?).await?;
        let channel = Channel::parse(&list).map_err(|cause| refused(url, cause))?;
        tried.retain(|_, at| at.elapsed() < REST);
        let mut result = Ok(());
        for offer in &channel.bundles {
            if !tried.contains_key(&offer.digest) {
                // One bundle that cannot be had does not hold up the others.
                result = result.and(self.take_offer(url, offer, tried).await);
            }
        }
        // After the bundles, which may bring the code that the new system needs.
        let report = self.os_report().ok();
        if let Some(offer) = report.and_then(|report| systems::choose(&channel.systems, &report))
            && !tried.contains_key(&offer.digest)
        {
            result = result.and(self.take_system(url, offer, tried).await);
        }
        result
    }

    async fn take_offer(
        self: &Arc<Self>,
        list: &Url,
        offer: &Offer,
        tried: &mut HashMap<Digest, Instant>,
    ) -> Result<(), Error> {
        let record = self.ledger.load(&offer.name).await?;
        let failed = record.failed.is_some_and(|failed| failed.release.version == offer.version);
        if failed || record.pending.is_some() || Some(offer.version) <= record.highest {
            return Ok(());
        }
        let (blob, link) = (Blob { digest: offer.digest, size: offer.size }, &offer.url);
        let (file, label, _turn) = self.fetch_offer(list, link, blob, limits::BUNDLE, tried).await?;
        self.install(&file, &label, Route::Channel, Retry::No).await;
        done_with(&file, blob.digest, tried).await
    }

    async fn take_system(
        self: &Arc<Self>,
        list: &Url,
        offer: &SystemOffer,
        tried: &mut HashMap<Digest, Instant>,
    ) -> Result<(), Error> {
        let (blob, _arrival) = (Blob { digest: offer.digest, size: offer.size }, self.system_arriving());
        let (file, _, _turn) = self.fetch_offer(list, &offer.url, blob, LARGEST_UPDATE, tried).await?;
        self.install_system(&file, false, false).await;
        done_with(&file, blob.digest, tried).await
    }

    /// Downloads what the list links to. Gives the file, the URL to show for it, and what keeps it from collection.
    async fn fetch_offer(
        self: &Arc<Self>,
        list: &Url,
        link: &str,
        blob: Blob,
        limit: u64,
        tried: &mut HashMap<Digest, Instant>,
    ) -> Result<(PathBuf, String, Turn), Error> {
        let url = list.join(link).ok().filter(|url| url.scheme() == "https" || url.scheme() == list.scheme());
        let url = url.ok_or_else(|| refused(list, format!("{link:?} is not a bundle's URL")))?;
        hibernal_bundle::Error::check_size(shown(&url), blob.size, limit)?;

        let turn = self.turn(blob.digest).await;
        let file = self.download(&turn, &url, &HeaderMap::new(), blob.size).await.inspect_err(|error| {
            if matches!(error, Error::WrongDigest { .. }) {
                tried.insert(blob.digest, Instant::now());
            }
        })?;
        Ok((file, shown(&url), turn))
    }
}

async fn done_with(file: &Path, digest: Digest, tried: &mut HashMap<Digest, Instant>) -> Result<(), Error> {
    tried.insert(digest, Instant::now());
    Ok(tokio::fs::remove_file(file).await.map_err(hibernal_bundle::Error::file("remove", file))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_channel_is_named_by_its_folder_or_its_list() {
        for url in ["https://a.test/stable", "https://a.test/stable/", "https://a.test/stable/channel.json"] {
            assert_eq!(list_url(url.parse().unwrap()).as_str(), "https://a.test/stable/channel.json");
        }
    }

    #[test]
    fn other_documents_are_explained() {
        assert!(Channel::parse(b"<html>Log in to this network").unwrap_err().contains("not a channel's list"));
        assert!(Channel::parse(br#"{"format": 2, "bundles": []}"#).unwrap_err().contains("format 2"));
    }
}
