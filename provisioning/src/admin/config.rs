//! `hibernal config`: the settings of running devices.

use std::time::Duration;

use anyhow::{Result, ensure};
use hibernal_config::live::{self, Fields, State};
use hibernal_config::{Config, Profile, Role};
use serde_json::Value;
use similar::TextDiff;

use super::change::{self, Delivery, Edit};
use super::host::{Host, Reach, Targets, Which};
use crate::cluster::Clusters;
use crate::fleet::grants::Grants;
use crate::fleet::{Fleet, Overrides, enrol};
use crate::names;
use crate::output::{Change, to_yaml};

/// These may hold a login.
const URLS: [&str; 2] = ["/channel", "/proxy/url"];
const SECRETS: [&str; 2] = ["/wifi/password", "/wireguard/peer/presharedKey"];
const CONFIRMING: Duration = Duration::from_secs(120);

/// Show and change the settings of running devices
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a device's settings as a file for --config, passwords included
    Get(Which),
    /// Show what `config apply` would change. Passwords are hidden
    Diff {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Give devices these settings, and what the inventory, `keys` and `access` have for them
    Apply {
        /// The devices [default: the name in --config, else the context's]
        #[arg(value_parser = names::parse)]
        devices: Vec<String>,
        #[command(flatten)]
        overrides: Overrides,
        /// Keep even a change that could cut the device off, with no confirmation
        #[arg(long)]
        keep: bool,
        #[command(flatten)]
        delivery: Delivery,
    },
    /// Keep the change that is on trial, such as one from a stick
    Confirm(Which),
}

/// Runs the subcommand.
pub async fn run(clusters: &Clusters, Args { command }: Args) -> Result<()> {
    match command {
        Command::Get(Which { devices, reach, output }) => {
            let fleet = clusters.fleet.open().ok();
            let get = async |host: &Host| {
                let mut settings = host.get::<State>("settings").await?.0.settings;
                settings.retain(|_, value| !value.is_null());
                settings.insert("name".into(), host.name.clone().into());
                Ok(Value::from(settings))
            };
            Targets::new(clusters, fleet.as_ref(), &devices, &reach)?.each(get).await.print(output, to_yaml)
        }
        Command::Diff { which: Which { devices, reach, output }, overrides } => {
            let fleet = clusters.fleet.open()?;
            let diff = async |host: &Host| {
                let wanted = live::shown(&wanted(&fleet, &overrides, &fleet.flashed(&host.name)?)?);
                Ok(vec![difference(&host.name, host.get::<State>("settings").await?.0.settings, wanted)])
            };
            targets(clusters, &fleet, devices, &overrides, &reach)?.each(diff).await.print_changes(output)
        }
        Command::Apply { devices, overrides, keep, delivery } => {
            let fleet = clusters.fleet.open()?;
            let targets = targets(clusters, &fleet, devices, &overrides, &delivery.reach)?;
            let wanted = |record: &Config| wanted(&fleet, &overrides, record);
            let edit = Edit { names: &live::ALL, keep, server: overrides.server.as_ref(), wanted: &wanted };
            delivery.run(&fleet, &targets, edit).await
        }
        Command::Confirm(Which { devices, reach, output }) => {
            let fleet = clusters.fleet.open().ok();
            let confirm = async |host: &Host| {
                let (state, route) = host.get::<State>("settings").await?;
                let kept = change::confirm(host, route, state.serial, CONFIRMING).await;
                Ok(host.report(kept.map(|_| "keeps its settings".into())))
            };
            Targets::new(clusters, fleet.as_ref(), &devices, &reach)?.each(confirm).await.print_changes(output)
        }
    }
}

fn targets<'a>(
    clusters: &'a Clusters,
    fleet: &'a Fleet,
    mut devices: Vec<String>,
    overrides: &Overrides,
    reach: &Reach,
) -> Result<Targets<'a>> {
    let named = overrides.file()?.map(|file| file.name);
    devices.extend(named.clone().filter(|_| devices.is_empty() && !clusters.chooses_devices()));
    let targets = Targets::new(clusters, Some(fleet), &devices, reach)?;
    ensure!(
        targets.names.len() == 1 || !overrides.is_for_one_device(),
        "--config, --address and --server are for one device"
    );
    ensure!(named.iter().all(|name| *name == targets.names[0]), "the --config file has another device's name");
    Ok(targets)
}

fn wanted(fleet: &Fleet, overrides: &Overrides, record: &Config) -> Result<Config> {
    let mut config = overrides.resolve(fleet, &record.name, overrides.file()?, Some(record))?;
    // A file need not repeat what flashing has set.
    if (config.role, &config.join, config.profile) == (Role::Single, &None, Profile::Full) {
        (config.role, config.join, config.profile) = (record.role, record.join.clone(), record.profile);
    }
    config.seed.clone_from(&record.seed);
    config.access = Grants::of(fleet)?.access(fleet, record)?;
    enrol::give_tunnel_key(fleet, &mut config, Some(record))?;
    config.check().map_err(anyhow::Error::msg)?;
    Ok(config)
}

fn difference(device: &str, has: Fields, wanted: Fields) -> Change {
    let [mut has, mut wanted] = [has, wanted].map(|mut fields| {
        fields.retain(|name, value| !value.is_null() && live::ALL.contains(&name.as_str()));
        Value::from(fields)
    });
    let differs = has != wanted;
    let old = has.clone();
    for settings in [&mut has, &mut wanted] {
        let has_login = |pointer: &&str| {
            old.pointer(pointer).into_iter().chain(settings.pointer(pointer)).any(|url| url.to_string().contains('@'))
        };
        for pointer in Vec::from_iter(URLS.into_iter().filter(has_login).chain(SECRETS)) {
            if let Some(text) = settings.pointer_mut(pointer) {
                *text = if old.pointer(pointer) == Some(text) { "(hidden)" } else { "(hidden, new)" }.into();
            }
        }
    }
    let mut change =
        Change::new(format!("device/{device}"), Ok(if differs { "would change" } else { "is up to date" }.into()));
    let [has, wanted] = [has, wanted].map(|settings| to_yaml(&settings) + "\n");
    change.diff = differs.then(|| TextDiff::from_lines(&has, &wanted).unified_diff().to_string());
    change
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_difference_shows_that_a_password_changes_and_not_the_password() {
        let settings = |password: &str, channel: &str| {
            let fields =
                json!({"wifi": {"password": password}, "proxy": {"url": "http://a:sesame@b"}, "channel": channel});
            serde_json::from_value::<Fields>(fields).unwrap()
        };
        let diff =
            difference("shed", settings("sesame1", "https://a"), settings("sesame://2", "https://b")).diff.unwrap();
        assert!(diff.contains("+  password: (hidden, new)") && diff.contains("+channel: https://b"), "{diff}");
        assert!(!diff.contains("sesame"), "{diff}");
        assert_eq!(difference("shed", settings("a", "b"), settings("a", "b")).diff, None);
    }
}
