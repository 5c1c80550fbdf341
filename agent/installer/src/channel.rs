//! Polling a [channel](hibernal_bundle::channel), and installing what is new in it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hibernal_base::file::FileError;
use hibernal_base::{Backoff, Digest, jitter};
use hibernal_bundle::channel::{CHANNEL_FILE, Channel, Offer, SystemOffer};
use hibernal_bundle::limits;
use hibernal_bundle::os::LARGEST_UPDATE;
use hibernal_modules::web::{document, refused, shown};
use hibernal_modules::{Downloads, Turn};
use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderValue};
use tokio::time::{Instant, sleep};
use url::Url;

use crate::admission::Retry;
use crate::record::Route;
use crate::{Error, Events, Installer, OsUpdates, os};

/// How long a refused bundle is left alone. What it lacked may arrive, but the link may be metered.
const REST: Duration = Duration::from_secs(6 * 3600);

/// The list's URL, given that or its folder's.
fn list_url(mut url: Url) -> Url {
    if !url.path().ends_with(".json")
        && let Ok(mut segments) = url.path_segments_mut()
    {
        segments.pop_if_empty().push(CHANNEL_FILE);
    }
    url
}

/// Polls the channel at `url` for ever.
pub async fn follow_channel(
    url: Url,
    interval: Duration,
    downloads: Arc<Downloads>,
    installer: Arc<Installer>,
    os: Arc<OsUpdates>,
    events: Events,
) {
    let mut follower = Follower { list: list_url(url), downloads, installer, os, tried: HashMap::new() };
    let mut backoff = Backoff::new(Duration::from_secs(4), interval);
    loop {
        let polled = follower.poll().await;
        match &polled {
            Ok(()) => backoff.reset(),
            // One Event for an outage, however long it lasts.
            Err(error) if backoff.failures() == 0 => events.record("ChannelFailed", false, error),
            Err(_) => {}
        }
        sleep(jitter(if polled.is_ok() { interval } else { backoff.pause() })).await;
    }
}

struct Follower {
    list: Url,
    downloads: Arc<Downloads>,
    installer: Arc<Installer>,
    os: Arc<OsUpdates>,
    /// The files that are left alone, and since when.
    tried: HashMap<Digest, Instant>,
}

impl Follower {
    async fn poll(&mut self) -> Result<(), Error> {
        let fresh = HeaderMap::from_iter([(CACHE_CONTROL, HeaderValue::from_static("no-cache"))]);
        let list = document(&self.list, self.downloads.web.get(&self.list, fresh).await?).await?;
        let channel = Channel::parse(&list).map_err(|cause| refused(&self.list, cause))?;
        self.tried.retain(|_, at| at.elapsed() < REST);
        let mut result = Ok(());
        for offer in &channel.bundles {
            if !self.tried.contains_key(&offer.digest) {
                // One bundle that cannot be had does not hold up the others.
                result = result.and(self.take_bundle(offer).await);
            }
        }
        // After the bundles, which may bring the code that the new system needs.
        let offer = self.os.report().ok().and_then(|report| os::choose(&channel.systems, &report));
        if let Some(offer) = offer.filter(|offer| !self.tried.contains_key(&offer.digest)) {
            result = result.and(self.take_system(offer).await);
        }
        result
    }

    async fn take_bundle(&mut self, offer: &Offer) -> Result<(), Error> {
        let record = self.installer.history.load(&offer.name).await?;
        let failed = record.failed.is_some_and(|failed| failed.release.version == offer.version);
        if failed || record.pending.is_some() || Some(offer.version) <= record.highest {
            return Ok(());
        }
        let (file, label, _turn) = self.fetch(&offer.url, offer.digest, offer.size, limits::BUNDLE).await?;
        self.installer.install(&file, &label, Route::Channel, Retry::No).await;
        self.done_with(&file, offer.digest).await
    }

    async fn take_system(&mut self, offer: &SystemOffer) -> Result<(), Error> {
        let _arrival = self.os.arriving();
        let (file, _, _turn) = self.fetch(&offer.url, offer.digest, offer.size, LARGEST_UPDATE).await?;
        self.os.install(&file, false, false).await;
        self.done_with(&file, offer.digest).await
    }

    /// Downloads what the list links to. Gives the file, the URL to show for it, and what keeps it from collection.
    async fn fetch(
        &mut self,
        link: &str,
        digest: Digest,
        size: u64,
        limit: u64,
    ) -> Result<(PathBuf, String, Turn), Error> {
        let url = self.list.join(link).ok().filter(|url| url.scheme() == "https" || url.scheme() == self.list.scheme());
        let url = url.ok_or_else(|| refused(&self.list, format!("{link:?} is not a bundle's URL")))?;
        hibernal_bundle::Error::check_size(shown(&url), size, limit)?;
        let turn = self.downloads.turn(digest).await;
        let file = self.downloads.download(&turn, &url, &HeaderMap::new(), size).await;
        if matches!(file, Err(hibernal_modules::Error::WrongDigest { .. })) {
            self.tried.insert(digest, Instant::now());
        }
        Ok((file?, shown(&url), turn))
    }

    async fn done_with(&mut self, file: &Path, digest: Digest) -> Result<(), Error> {
        self.tried.insert(digest, Instant::now());
        Ok(tokio::fs::remove_file(file).await.map_err(FileError::on("remove", file))?)
    }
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
}
