//! The settings that a running device can change.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Config, Role, file};

/// Settings by their names in the file. Each stands for the whole setting, and null for its default.
pub type Fields = Map<String, Value>;

/// Their names.
pub const ALL: [&str; 14] = [
    "access",
    "certificateAuthorities",
    "channel",
    "diskClass",
    "labels",
    "network",
    "proxy",
    "registryMirrors",
    "tlsNames",
    "trustedKeys",
    "updateCertificates",
    "values",
    "wifi",
    "wireguard",
];
/// Those that say whose bundles and updates are installed.
pub const KEYS: [&str; 2] = ["trustedKeys", "updateCertificates"];
/// Those with which a mistake could cut the device off.
const RISKY: [&str; 4] = ["network", "proxy", "wifi", "wireguard"];

/// A device's settings, and what has become of its last change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// The last change's. The next must have a higher one.
    pub serial: u64,
    /// How far that has come.
    pub phase: Phase,
    /// What of it is not in effect yet, although the phase says so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// All of them, as [`shown`] gives them.
    pub settings: Fields,
}

/// How far a change has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The device is putting it into effect, or taking it back.
    Applying,
    /// It is in effect, and goes back unless it is confirmed.
    Trial,
    /// It is in effect, and stays.
    Kept,
    /// It was not confirmed, and has gone back.
    Undone,
}

/// The serial of a device that has had no change. What was signed before it was flashed is lower.
pub fn first_serial(config: &Config) -> u64 {
    config.seed.as_ref().map_or(0, |seed| seed.time * 1000)
}

/// The settings of `config` that have these `names`.
pub fn fields(config: &Config, names: &[&str]) -> Fields {
    let mut whole = serde_json::to_value(config).expect("strings, lists and maps serialize");
    names.iter().map(|&name| (name.to_owned(), whole[name].take())).collect()
}

/// All of them, without the tunnel's private key.
pub fn shown(config: &Config) -> Fields {
    let mut config = config.clone();
    config.wireguard.iter_mut().for_each(|tunnel| tunnel.private_key = None);
    fields(&config, &ALL)
}

/// The names of the settings in which two configurations differ.
pub fn differences(one: &Config, other: &Config) -> Vec<&'static str> {
    let (one, other) = (fields(one, &ALL), fields(other, &ALL));
    ALL.into_iter().filter(|&name| one[name] != other[name]).collect()
}

/// Whether a mistake in going from `old` to `new` could cut the device off.
pub fn is_risky(old: &Config, new: &Config) -> bool {
    differences(old, new).iter().any(|name| RISKY.contains(name))
}

/// `config` with `fields` in the place of its own. Fields of a later release are passed over.
pub fn with(config: &Config, fields: &Fields) -> Result<Config, String> {
    let Ok(Value::Object(mut whole)) = serde_json::to_value(config) else { unreachable!("a struct is an object") };
    whole.extend(fields.clone().into_iter().filter(|(name, _)| ALL.contains(&name.as_str())));
    whole.retain(|_, value| !value.is_null());
    let changed: Config = serde_json::from_value(whole.into()).map_err(|error| error.to_string())?;
    changed.check().map(|()| changed)
}

/// Fails if a device that runs with `old` cannot go on with `new`.
pub fn check_change(old: &Config, new: &Config) -> Result<(), String> {
    let address = |config: &Config| config.network.address.map(|network| network.addr());
    if (old.role, &old.join, old.profile) != (new.role, &new.join, new.profile) {
        Err("role, join and profile are set by flashing".into())
    } else if old.role == Role::Server && address(old) != address(new) {
        Err("network.address: etcd knows this server by its address; add a new server and take this one out".into())
    } else if new.wireguard.as_ref().is_some_and(|tunnel| tunnel.private_key.is_none()) {
        Err("wireguard.privateKey: the device needs a key".into())
    } else if new.to_yaml().len() as u64 > file::SIZE {
        Err(format!("the settings would have more than {} KiB", file::SIZE >> 10))
    } else {
        Ok(())
    }
}
