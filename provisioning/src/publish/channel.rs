//! `hibernal channel`: staged rollouts for devices that pull.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hibernal_base::Digest;
use hibernal_bundle::channel::Channel;
use serde::Serialize;

use super::offers;
use crate::output::{Output, Results, bytes};
use crate::terminal;

const SYSTEM: &str = "os/";

/// List, promote and withdraw what channels' folders offer
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List what a channel offers
    Ls {
        /// The channel's folder
        folder: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Offer in one channel what another offers
    Promote {
        /// The folder of the channel that has it
        from: PathBuf,
        /// The folder of the channel that is to offer it too
        to: PathBuf,
        /// A bundle's name, os/BOARD or os/BOARD/VERSION [default: everything]
        names: Vec<String>,
    },
    /// Stop offering something. Devices that have it keep it
    Withdraw {
        /// The channel's folder
        folder: PathBuf,
        /// A bundle's name, os/BOARD or os/BOARD/VERSION
        #[arg(required = true)]
        names: Vec<String>,
    },
}

/// A bundle or an OS update.
#[derive(Serialize)]
struct Row {
    name: String,
    version: String,
    url: String,
    digest: Digest,
    size: u64,
}

/// Runs the subcommand.
pub fn run(Args { command }: Args) -> Result<()> {
    match command {
        Command::Ls { folder, output } => Results::one(rows(offers::read(&folder)?)).print_table(
            output,
            "The channel offers nothing.",
            |row: &Row| {
                let Row { name, version, url, size, .. } = row;
                vec![
                    ("NAME", name.clone()),
                    ("VERSION", version.clone()),
                    ("SIZE", bytes(*size)),
                    ("FILE", url.clone()),
                ]
            },
        ),
        Command::Promote { from, to, names } => named(&from, &names)?.iter().try_for_each(|row| {
            let file = from.join(&row.url);
            ensure!(hibernal_base::name::is_path_segment(&row.url), "{} is not in the channel's folder", row.url);
            ensure!(Digest::of_file(&file)? == row.digest, "{} is not what the channel lists", file.display());
            if row.name.starts_with(SYSTEM) { offers::system(&file, &to) } else { offers::bundle(&file, &to) }
        }),
        Command::Withdraw { folder, names } => {
            let gone = named(&folder, &names)?;
            offers::edit(&folder, |channel| {
                let stays = |digest| gone.iter().all(|row| row.digest != digest);
                channel.bundles.retain(|offer| stays(offer.digest));
                channel.systems.retain(|offer| stays(offer.digest));
                Ok(())
            })?;
            gone.iter().try_for_each(|it| terminal::print(&format!("withdrew version {} of {}", it.version, it.name)))
        }
    }
}

fn rows(channel: Channel) -> Vec<Row> {
    let bundles = channel.bundles.into_iter().map(|it| Row {
        name: it.name,
        version: it.version.to_string(),
        url: it.url,
        digest: it.digest,
        size: it.size,
    });
    let systems = channel.systems.into_iter().map(|it| Row {
        name: format!("{SYSTEM}{}", it.release.board),
        version: it.release.version.to_string(),
        url: it.url,
        digest: it.digest,
        size: it.size,
    });
    bundles.chain(systems).collect()
}

/// The offers with these `names`, or all.
fn named(folder: &Path, names: &[String]) -> Result<Vec<Row>> {
    let mut rows = rows(offers::read(folder)?);
    let is = |row: &Row, name: &String| row.name == *name || format!("{}/{}", row.name, row.version) == *name;
    for name in names {
        let known = Vec::from_iter(rows.iter().map(|row| row.name.as_str())).join(", ");
        ensure!(rows.iter().any(|row| is(row, name)), "{} does not offer {name:?}; it has: {known}", folder.display());
    }
    rows.retain(|row| names.is_empty() || names.iter().any(|name| is(row, name)));
    Ok(rows)
}
