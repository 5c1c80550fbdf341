//! `hibernal publish`: a module to an OCI registry, or a bundle or an OS update to a channel's folder.

mod channel;
mod offers;
mod registry;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use hibernal_bundle::os::EXTENSION;

pub use self::channel::{Args as ChannelArgs, run as run_channel};

/// Publish a module to an OCI registry, or a bundle or an OS update to a channel.
#[derive(clap::Args)]
pub struct Args {
    /// A module (.wasm), a bundle (.hib) or an OS update (.raucb)
    file: PathBuf,
    /// For a module, oci://REGISTRY/REPOSITORY:TAG. Otherwise the channel's folder, which a web server serves
    destination: PathBuf,
    #[command(flatten)]
    registry: registry::Access,
}

/// Publishes the file.
pub async fn run(args: Args) -> Result<()> {
    let destination = args.destination.to_string_lossy();
    let ends_in = |wanted| args.file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
    if destination.starts_with("oci://") {
        ensure!(
            !ends_in("hib") && !ends_in(EXTENSION),
            "a registry takes modules; publish a bundle to a channel's folder"
        );
        return registry::publish(&args.file, &destination, args.registry).await;
    }
    ensure!(!destination.contains("://"), "publish to oci://, or to a folder that you then copy to the web server");
    if ends_in(EXTENSION) {
        offers::system(&args.file, &args.destination)
    } else {
        offers::bundle(&args.file, &args.destination)
    }
}
