//! Adding bundles and OS updates to a channel's folder, and changing its list.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use hibernal_base::file::folder_of;
use hibernal_bundle::channel::{CHANNEL_FILE, Channel, Offer, SystemOffer};
use hibernal_bundle::os::{EXTENSION, LARGEST_UPDATE, Release};
use hibernal_bundle::{Blob, Error, limits};

use crate::{bundle, terminal};

/// Offers a bundle in the place of its earlier version.
pub fn bundle(file: &Path, folder: &Path) -> Result<()> {
    let index = hibernal_bundle::inspect(bundle::open(file)?)
        .with_context(|| format!("cannot publish {} to a channel", file.display()))?
        .index;
    let Blob { digest, size } = Blob::of_file(file, limits::BUNDLE)?;
    let (name, version) = (index.name, index.version);
    let offer = Offer { url: format!("{name}-{version}-{}.hib", &digest.hex()[..12]), name, version, digest, size };

    to_channel(file, folder, &offer.url, &format!("version {version} of {}", offer.name), |channel| {
        match channel.bundles.iter_mut().find(|listed| listed.name == offer.name) {
            Some(listed) => {
                ensure!(
                    listed.version < version || *listed == offer,
                    "the channel offers version {} of {} already; devices take only a higher version",
                    listed.version,
                    listed.name
                );
                *listed = offer.clone();
            }
            None => channel.bundles.push(offer.clone()),
        }
        Ok(())
    })
}

/// The newest update of each Kubernetes minor version stays on offer, for devices that have been away.
pub fn system(file: &Path, folder: &Path) -> Result<()> {
    let release = Release::of_update(file).map_err(anyhow::Error::msg)?;
    let Blob { digest, size } = Blob::of_file(file, LARGEST_UPDATE)?;
    let Release { version, board, kubernetes } = release.clone();
    let url = format!("hibernal-{board}-{version}-{}.{EXTENSION}", &digest.hex()[..12]);
    let offer = SystemOffer { release, url, digest, size };
    to_channel(file, folder, &offer.url, &format!("version {version} for {board}"), |channel| {
        let rival = |it: &SystemOffer| it.release.board == board && it.release.kubernetes.minor() == kubernetes.minor();
        if let Some(listed) = channel.systems.iter().find(|listed| rival(listed) && **listed != offer) {
            let listed = listed.release.version;
            ensure!(
                listed < version,
                "the channel offers version {listed} already; devices take only a higher version"
            );
        }
        channel.systems.retain(|listed| !rival(listed));
        channel.systems.push(offer.clone());
        Ok(())
    })
}

/// Copies the file and then lists it, so that a device never sees an offer that it cannot download.
fn to_channel(
    file: &Path,
    folder: &Path,
    name: &str,
    what: &str,
    add: impl FnOnce(&mut Channel) -> Result<()>,
) -> Result<()> {
    if !folder.join(CHANNEL_FILE).exists() {
        announce(folder)?;
    }
    fs::create_dir_all(folder).map_err(Error::file("create", folder))?;
    edit(folder, |channel| {
        add(channel)?;
        bundle::replace(&folder.join(name), bundle::open(file)?)
    })?;
    terminal::print(&format!("{} offers {what} as {name}", folder.join(CHANNEL_FILE).display()))
}

/// A channel's list.
pub fn read(folder: &Path) -> Result<Channel> {
    let list = folder.join(CHANNEL_FILE);
    let json = fs::read(&list).map_err(Error::file("read", &list))?;
    Channel::parse(&json).map_err(|cause| anyhow!("{}: {cause}", list.display()))
}

/// Changes a channel's list, or starts one, while no other run does.
pub fn edit(folder: &Path, change: impl FnOnce(&mut Channel) -> Result<()>) -> Result<()> {
    let (lock_path, list) = (folder.join(".lock"), folder.join(CHANNEL_FILE));
    let _lock = fs::File::create(&lock_path)
        .and_then(|lock| lock.lock().map(|()| lock))
        .map_err(Error::file("lock", &lock_path))?;
    let mut channel = if list.try_exists()? { read(folder)? } else { Channel::default() };
    change(&mut channel)?;
    bundle::replace(&list, format!("{}\n", serde_json::to_string_pretty(&channel)?).as_bytes())
}

/// A mistyped folder would be a channel that no device polls. Beside other channels, a person is asked.
fn announce(folder: &Path) -> Result<()> {
    let beside = fs::read_dir(folder_of(folder)).into_iter().flatten().flatten();
    let others = beside.filter(|entry| entry.path().join(CHANNEL_FILE).exists());
    let others: BTreeSet<_> = others.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    let new = format!("this starts a new channel in {}, which no device polls until it is told to", folder.display());
    if others.is_empty() {
        terminal::note(&format!("note: {new}"));
        return Ok(());
    }
    terminal::note(&format!("warning: {new}. Did you mean {}?", Vec::from_iter(others).join(" or ")));
    if io::stdin().is_terminal() && io::stderr().is_terminal() { terminal::confirm("It is a new one.") } else { Ok(()) }
}
