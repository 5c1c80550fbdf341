//! `hibernal keys`: the keys that devices trust.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use hibernal_config::{Config, live};
use serde::Serialize;

use super::change::{Delivery, Edit};
use super::host::Targets;
use crate::cluster::Clusters;
use crate::fleet::Fleet;
use crate::fleet::keyring::{Keyring, Kind, fingerprints};
use crate::output::{Output, Results};
use crate::terminal;

/// List, add, rotate and revoke signing and update keys. Every device is told, unless flags choose some
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the keys, and the devices that trust each, as the fleet folder last knew
    Ls(Output),
    /// Have devices trust somebody else's key too
    Add {
        /// A public key for bundles, or a certificate for OS updates
        #[arg(value_name = "FILE.pub|FILE.crt")]
        file: PathBuf,
        #[command(flatten)]
        delivery: Delivery,
    },
    /// Make a new key to sign with. The old one stays trusted until it is revoked
    Rotate {
        /// Which of the fleet's two keys
        #[arg(value_enum, default_value_t = Kind::Signing)]
        kind: Kind,
        #[command(flatten)]
        delivery: Delivery,
    },
    /// Have devices stop trusting a key. Run it again for those that were away
    Revoke {
        /// The key's fingerprint, from `hibernal keys ls`
        fingerprint: String,
        #[command(flatten)]
        delivery: Delivery,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    fingerprint: String,
    kind: Kind,
    /// `current`, `trusted` or `revoked`.
    state: &'static str,
    trusted_by: Vec<String>,
    /// The devices that should trust it, and have not been told.
    missing_on: Vec<String>,
}

/// Runs the subcommand.
pub async fn run(clusters: &Clusters, Args { command }: Args) -> Result<()> {
    let fleet = clusters.fleet.open()?;
    let keyring = Keyring(&fleet);
    let delivery = match &command {
        Command::Ls(output) => return Results::one(rows(&fleet)?).print_table(*output, "", cells),
        Command::Add { delivery, .. } | Command::Rotate { delivery, .. } | Command::Revoke { delivery, .. } => delivery,
    };
    let targets = Targets::or_all(clusters, &fleet, &delivery.reach)?;
    match &command {
        Command::Ls(_) => {}
        Command::Add { file, .. } => terminal::note(&format!("Added {}.", keyring.add(file)?.join(" and "))),
        Command::Rotate { kind, .. } => {
            let old = keyring.rotate(*kind)?;
            terminal::note(&format!(
                "The fleet has a new key; back the folder up. `hibernal config apply` tells a device that is away now.\n\
                 The old key is still trusted. To end that, run: hibernal keys revoke {old}"
            ));
        }
        Command::Revoke { fingerprint, .. } => {
            let is_known = rows(&fleet)?.iter().any(|row| row.fingerprint == *fingerprint)
                || keyring.revoked()?.contains(fingerprint);
            ensure!(is_known, "neither the fleet nor a device has the key {fingerprint:?}; see `hibernal keys ls`");
            keyring.revoke(fingerprint)?;
        }
    }
    let wanted = |record: &Config| {
        let mut config = record.clone();
        keyring.apply(&mut config).map(|()| config)
    };
    delivery.run(&fleet, &targets, Edit { names: &live::KEYS, keep: true, server: None, wanted: &wanted }).await
}

fn rows(fleet: &Fleet) -> Result<Vec<Row>> {
    let (keyring, mut standing, names) = (Keyring(fleet), Config::named(""), fleet.names());
    keyring.apply(&mut standing)?;
    let (standing, current, revoked) = (fingerprints(&standing), keyring.current()?, keyring.revoked()?);
    let mut holders: BTreeMap<_, Vec<String>> = standing.iter().map(|key| (key.clone(), Vec::new())).collect();
    for device in fleet.devices()? {
        fingerprints(&device).into_iter().for_each(|key| holders.entry(key).or_default().push(device.name.clone()));
    }
    let row = |(key, trusted_by): ((Kind, String), Vec<String>)| {
        let missing_on =
            names.iter().filter(|name| standing.contains(&key) && !trusted_by.contains(name)).cloned().collect();
        let (kind, fingerprint) = key;
        let state = match (current.contains(&fingerprint), revoked.contains(&fingerprint)) {
            (true, _) => "current",
            (_, true) => "revoked",
            _ => "trusted",
        };
        Row { fingerprint, kind, state, trusted_by, missing_on }
    };
    Ok(holders.into_iter().map(row).collect())
}

fn cells(Row { fingerprint, kind, state, trusted_by, missing_on }: &Row) -> Vec<(&'static str, String)> {
    let devices = match (*state, missing_on.len(), trusted_by.len()) {
        (_, _, 0) => "none".into(),
        ("current", 0, _) => "all".into(),
        ("current", ..) => format!("all but {}", missing_on.join(", ")),
        _ => trusted_by.join(", "),
    };
    let kind = format!("{kind:?}").to_lowercase();
    vec![("FINGERPRINT", fingerprint.clone()), ("KIND", kind), ("STATE", state.to_string()), ("TRUSTED BY", devices)]
}
