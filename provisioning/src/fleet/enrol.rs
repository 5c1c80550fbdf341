//! Giving a device its secrets, and recording it in the fleet.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use hibernal_base::Digest;
use hibernal_base::file::write_atomically;
use hibernal_bundle::Trust;
use hibernal_config::{BUNDLES_DIR, Config, Key, Role, Seed, WireGuard, backup};
use ipnet::IpNet;

use super::folder::{Fleet, make_folder};
use super::grants::Grants;
use super::settings::{Settings, Wanted};
use super::{kubeconfig, restore};
use crate::terminal;

const NEW_KEYS: &str = "Only this device's own keys are new. It still trusts the fleet's signing key and update key. No disk \
    holds their secret halves, but if those may be lost, run `hibernal keys rotate` and `hibernal keys revoke`. Nodes that \
    had joined it must be flashed again, and people need `hibernal access revoke` and a new grant.";

/// A device that is ready to be written. The fleet does not know of it until [`record`](Self::record).
pub struct Enrolment {
    /// What goes into the configuration file.
    pub config: Config,
    /// The first bundles and the backup, each with its path on the boot partition.
    pub files: Vec<(String, PathBuf)>,
    server: Option<url::Url>,
    /// Whether it takes the place of a device whose keys it does not get.
    has_new_keys: bool,
    _smaller_backup: Option<tempfile::NamedTempFile>,
    _claim: File,
}

impl Enrolment {
    /// Checks everything that the user gave, and makes the secrets.
    pub fn prepare(fleet: &Fleet, settings: &Settings) -> Result<Self> {
        let claim = fleet.claim(&settings.resolve(fleet)?.config.name)?;
        // Another run may have recorded this name just before the claim.
        let Wanted { mut config, joins, keys_of } = settings.resolve(fleet)?;
        let (mut files, mut smaller) = (check_bundles(&config, &settings.bundles)?, None);
        if let Some(path) = &settings.restore {
            smaller = restore::check(path, &config, settings.without_modules)?;
            files.push((backup::FILE.into(), smaller.as_ref().map_or(&**path, |copy| copy.path()).into()));
        }
        let now = SystemTime::now();
        let mut seed = match (&config.join, keys_of.as_ref().filter(|old| old.join.is_none())) {
            (Some(_), Some(old)) => {
                bail!("the fleet has the only keys of {}'s cluster; add --new-keys to discard them", old.name)
            }
            (Some(_), None) => joining_seed(fleet, &config, joins)?,
            (None, Some(Config { seed: Some(seed), .. })) => seed.clone(),
            (None, _) => Seed::generate(&config.name, now)?,
        };
        seed.time = now.duration_since(UNIX_EPOCH).context("this computer's clock is before 1970")?.as_secs();
        config.seed = Some(seed);
        let (grants, old) = (Grants::of(fleet)?, fleet.device(&config.name)?);
        ensure!(
            !grants.revoked_nodes.contains(&config.name),
            "the node {} was revoked, and its old certificate would work again under that name; choose another",
            config.name
        );
        config.access = grants.access(fleet, &config)?;
        let has_new_keys = old.is_some() && keys_of.is_none();
        give_tunnel_key(fleet, &mut config, keys_of.as_ref())?;
        config.check().map_err(anyhow::Error::msg)?;
        let server = settings.overrides.server.clone().or_else(|| kubeconfig::chosen_server(fleet, old.as_ref()?));
        if has_new_keys {
            keep_old_keys(fleet, &config.name)?;
        }
        Ok(Self { config, files, server, has_new_keys, _smaller_backup: smaller, _claim: claim })
    }

    /// Saves the device's keys and kubeconfig in the fleet, and tells the user how to reach it.
    pub fn record(self, fleet: &Fleet) -> Result<()> {
        let Self { config, server, .. } = &self;
        save(fleet, config)
            .context("the device's keys were not saved, so nothing can reach it; mend this and write it again")?;
        fleet.follow_in_inventory(config)?;
        write_peer_section(fleet, config)?;
        let first = fleet.founder(config)?;
        let path = if config.role == Role::Agent {
            kubeconfig::withdraw(fleet, &config.name)?;
            fleet.path(&first.name, kubeconfig::FILE)
        } else {
            kubeconfig::renew(fleet, config, server.as_ref())?
        };
        if first.access.nodes.is_some_and(|listed| !listed.contains(&config.name)) {
            terminal::note(&format!(
                "A node of this cluster was revoked, so run `hibernal config apply {}` to admit this one.",
                first.name
            ));
        }
        if self.has_new_keys {
            terminal::note(NEW_KEYS);
        }
        terminal::note(&format!("{} is ready to boot. Its kubeconfig is:", config.name));
        terminal::print(&path.display().to_string())
    }
}

/// Replaces the fleet's record of what a device has been given.
pub fn save(fleet: &Fleet, config: &Config) -> Result<()> {
    Ok(write_atomically(&fleet.path(&config.name, hibernal_config::FILE), config.to_yaml().as_bytes())?)
}

/// They are the only way into the old device, should it still run.
fn keep_old_keys(fleet: &Fleet, name: &str) -> Result<()> {
    let record = fleet.path(name, hibernal_config::FILE);
    let folder = fleet.path(name, "replaced").join(&Digest::of_file(&record)?.hex()[..12]);
    make_folder(&folder)?;
    for file in [hibernal_config::FILE, kubeconfig::FILE].into_iter().filter(|file| fleet.path(name, file).exists()) {
        write_atomically(&folder.join(file), &fs::read(fleet.path(name, file))?)?;
    }
    terminal::note(&format!("The old keys and kubeconfig of {name} are kept in {}.", folder.display()));
    Ok(())
}

/// Gives the tunnel, if there is one, the key that it had in `old`, or a new one.
pub fn give_tunnel_key(fleet: &Fleet, config: &mut Config, old: Option<&Config>) -> Result<()> {
    if let Some(tunnel) = &mut config.wireguard {
        check_tunnel_address(fleet, &config.name, tunnel)?;
        let kept = tunnel.private_key.or_else(|| old?.wireguard.as_ref()?.private_key);
        tunnel.private_key = Some(kept.map_or_else(Key::generate, Ok)?);
    }
    Ok(())
}

/// Writes what the other end of the tunnel needs, if there is one, and tells the user.
pub fn write_peer_section(fleet: &Fleet, config: &Config) -> Result<()> {
    if let Some(tunnel) = &config.wireguard {
        let path = fleet.path(&config.name, "wireguard-peer.conf");
        write_atomically(&path, peer_section(&config.name, tunnel)?.as_bytes())?;
        terminal::note(&format!("Add {} to the configuration of {}.", path.display(), tunnel.peer.endpoint));
    }
    Ok(())
}

fn joining_seed(fleet: &Fleet, config: &Config, named: Option<Config>) -> Result<Seed> {
    let host = config.join_host().unwrap_or_default().to_lowercase();
    let mut servers = named.map_or_else(|| fleet.devices(), |server| Ok(vec![server]))?;
    servers.retain(|server| {
        let answers = server.server_names().iter().any(|name| name.to_lowercase() == host);
        answers && server.role != Role::Agent && server.name != config.name
    });
    let mut founders = servers.iter().map(|server| fleet.founder(server)).collect::<Result<Vec<_>>>()?;
    founders.dedup_by_key(|founder| founder.name.clone());
    let first = match &founders[..] {
        [first] => first,
        [] => bail!("join: no other server in the fleet is at {host}; flash it first, or name it with --join"),
        _ => bail!("join: servers of several clusters are at {host}; name one with --join"),
    };
    ensure!(
        config.role == Role::Agent || first.role == Role::Server,
        "join: {} has the role single, so only agents can join it; flash it with --role server",
        first.name
    );
    ensure!(
        first.network.address.is_some(),
        "join: {} uses DHCP, so it cannot have other nodes; flash it with --address",
        first.name
    );
    ensure!(first.admits_peers(), "join: {} has the profile operators-only, so it cannot have other nodes", first.name);
    let seed = first.seed.as_ref().context("the server has no seed")?;
    Ok(Seed {
        daemon: Some(seed.daemon_credential(&config.name, SystemTime::now())?),
        ..seed.for_joining(config.role)?
    })
}

/// Verifies the bundles as the device will, and names them so that they sort in the order given.
fn check_bundles(config: &Config, paths: &[PathBuf]) -> Result<Vec<(String, PathBuf)>> {
    let mut keys = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
    keys.write_all(config.trust_pem().as_bytes()).context("cannot write a temporary file")?;
    let trust = Trust::read(&[keys.path()])?;
    let (mut names, mut bundles) = (Vec::new(), Vec::new());
    for (path, number) in paths.iter().zip(1..) {
        let file = fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let index = hibernal_bundle::verify(BufReader::new(file), &trust).context(path.display().to_string())?.index;
        ensure!(!names.contains(&index.name), "two of the bundles are called {}; give one", index.name);
        bundles.push((format!("{BUNDLES_DIR}/{number:03}-{}-{}.hib", index.name, index.version), path.clone()));
        names.push(index.name);
    }
    Ok(bundles)
}

fn check_tunnel_address(fleet: &Fleet, name: &str, tunnel: &WireGuard) -> Result<()> {
    let address = tunnel.address.addr();
    let clashes =
        |other: &WireGuard| other.peer.public_key == tunnel.peer.public_key && other.address.addr() == address;
    match fleet.devices()?.iter().find(|other| other.name != name && other.wireguard.as_ref().is_some_and(clashes)) {
        Some(other) => bail!("wireguard.address: {} has {address} at the same peer; choose another", other.name),
        None => Ok(()),
    }
}

/// What the other end of the tunnel needs, in the syntax of `wg addconf` and wg-quick.
fn peer_section(name: &str, tunnel: &WireGuard) -> Result<String> {
    let secret = ed25519_compact::x25519::SecretKey::new(tunnel.private_key.context("the tunnel has no key")?.0);
    let public = Key(*secret.recover_public_key().ok().context("wireguard.privateKey is not a usable key")?);
    let shared = tunnel.peer.preshared_key.map(|key| format!("PresharedKey = {key}\n")).unwrap_or_default();
    let address = IpNet::from(tunnel.address.addr());
    Ok(format!("# {name}\n[Peer]\nPublicKey = {public}\n{shared}AllowedIPs = {address}\n"))
}
