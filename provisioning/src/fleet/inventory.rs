//! The devices' addresses, labels and values, which the fleet may know before a device is flashed.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use hibernal_config::Config;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::folder::{Fleet, read_json, write_json};
use crate::selector::Selector;

const FILE: &str = "inventory.json";

/// By the devices' names.
pub type Inventory = BTreeMap<String, Entry>;

/// What a device should have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// Its fixed address.
    #[serde(with = "hibernal_config::optional_text")]
    pub address: Option<IpNet>,
    /// The default route that goes with that.
    pub gateway: Option<IpAddr>,
    /// What selects it.
    pub labels: BTreeMap<String, String>,
    /// What bundles are filled with.
    pub values: BTreeMap<String, String>,
}

impl Entry {
    fn of(config: &Config) -> Self {
        let (labels, values) = (config.labels.clone(), config.values.clone());
        Self { address: config.network.address, gateway: config.network.gateway, labels, values }
    }

    /// Gives all of it to `config`.
    pub fn replace_in(self, config: &mut Config) {
        (config.network.address, config.network.gateway) = (self.address, self.gateway);
        (config.labels, config.values) = (self.labels, self.values);
    }

    /// Gives `config` what that leaves out.
    pub fn fill_in(self, config: &mut Config) {
        if config.network.address.is_none() {
            (config.network.address, config.network.gateway) = (self.address, self.gateway);
        }
        for (own, listed) in [(&mut config.labels, self.labels), (&mut config.values, self.values)] {
            own.is_empty().then(|| *own = listed);
        }
    }
}

impl Fleet {
    /// The entries that were imported.
    pub fn imported(&self) -> Result<Inventory> {
        read_json(&self.about_devices(FILE))
    }

    /// Those, and one for each other device that has been flashed.
    pub fn inventory(&self) -> Result<Inventory> {
        let mut all = self.imported()?;
        for name in self.names() {
            if !all.contains_key(&name) {
                all.insert(name.clone(), Entry::of(&self.flashed(&name)?));
            }
        }
        Ok(all)
    }

    /// The names of the devices whose labels match, of which there must be one.
    pub fn select(&self, selector: &str) -> Result<Vec<String>> {
        let (parsed, mut all) = (Selector::parse(selector)?, self.inventory()?);
        all.retain(|_, entry| parsed.matches(&entry.labels));
        ensure!(!all.is_empty(), "no device of the fleet has the labels {selector:?}; see `hibernal fleet ls`");
        Ok(all.into_keys().collect())
    }

    /// Changes the imported entries, while no other run does.
    pub fn edit_inventory<T>(&self, change: impl FnOnce(&mut Inventory) -> Result<T>) -> Result<T> {
        let (_lock, before) = (self.lock()?, self.imported()?);
        let mut after = before.clone();
        let outcome = change(&mut after)?;
        if after != before {
            write_json(&self.about_devices(FILE), &after)?;
        }
        Ok(outcome)
    }

    /// Makes a device's entry, if it has one, agree with what it has been given.
    pub fn follow_in_inventory(&self, config: &Config) -> Result<()> {
        self.edit_inventory(|all| {
            all.entry(config.name.clone()).and_modify(|entry| *entry = Entry::of(config));
            Ok(())
        })
    }
}
