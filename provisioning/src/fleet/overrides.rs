//! The settings that can be given both when a device is flashed and while it runs.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use hibernal_config::{Certificate, Config, Proxy, TrustedKey};
use ipnet::IpNet;

use super::folder::Fleet;
use super::keyring::{Keyring, add_new};
use super::kubeconfig;

/// A key, and its text or nothing to remove it.
type Assignment = (String, Option<String>);

/// A file, and the flags that override it.
#[derive(clap::Args, Default)]
pub struct Overrides {
    /// A file of settings, like the fleet's example.yaml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A fixed address, such as 192.168.1.10/24 [default: DHCP]
    #[arg(long, value_name = "IP/BITS", value_parser = hibernal_config::parse_address)]
    address: Option<IpNet>,
    /// The default route that goes with --address
    #[arg(long, value_name = "IP")]
    gateway: Option<IpAddr>,
    /// A name server; may be repeated
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    dns: Vec<IpAddr>,
    /// An HTTP proxy for downloads and container images
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    /// Certificate authorities to trust for those, beside the public ones; may be repeated
    #[arg(long, value_name = "FILE.pem")]
    ca: Vec<PathBuf>,
    /// Another name or address for the API server's certificate; may be repeated
    #[arg(long = "tls-name", value_name = "HOST", value_delimiter = ',')]
    tls_names: Vec<String>,
    /// A public key to trust besides the fleet's; may be repeated
    #[arg(long, value_name = "FILE.pub")]
    trust: Vec<PathBuf>,
    /// A channel to poll for bundles and OS updates
    #[arg(long, value_name = "URL")]
    channel: Option<String>,
    /// Give up a fixed address
    #[arg(long, conflicts_with_all = ["address", "gateway"])]
    dhcp: bool,
    /// A time server; may be repeated
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    ntp: Vec<String>,
    /// Set a label, or remove it with KEY-; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = assignment)]
    labels: Vec<Assignment>,
    /// Set what ${values.KEY} stands for in bundles, or remove it with KEY-; may be repeated
    #[arg(long = "value", value_name = "KEY=TEXT", value_parser = assignment)]
    values: Vec<Assignment>,
    /// The URL for the kubeconfig [default: the tunnel's address, else the fixed one, else NAME.local]
    #[arg(long, value_name = "URL", value_parser = kubeconfig::parse_server)]
    pub server: Option<url::Url>,
}

fn assignment(text: &str) -> Result<Assignment, &'static str> {
    let set = text.split_once('=').map(|(key, value)| (key.into(), Some(value.into())));
    set.or_else(|| Some((text.strip_suffix('-')?.into(), None))).ok_or("write KEY=VALUE, or KEY- to remove it")
}

fn assign(map: &mut BTreeMap<String, String>, assignments: &[Assignment]) {
    for (key, value) in assignments.iter().cloned() {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}

impl Overrides {
    /// What `--config` names.
    pub fn file(&self) -> Result<Option<Config>> {
        let file = self.config.as_deref().map(Config::read_settings).transpose()?;
        ensure!(
            file.as_ref().is_none_or(|file| file.seed.is_none()),
            "the --config file has another device's secrets; remove its seed section and its wireguard.privateKey"
        );
        Ok(file)
    }

    /// Whether they give an address, which only one device can have.
    pub fn is_for_one_device(&self) -> bool {
        self.config.is_some() || self.address.is_some() || self.server.is_some()
    }

    /// The settings of the device `name`, unchecked and with no secrets. The flags come before the `file`, that before
    /// the inventory, and that before the fleet's `record`, which a file replaces.
    pub fn resolve(&self, fleet: &Fleet, name: &str, file: Option<Config>, record: Option<&Config>) -> Result<Config> {
        let (is_written, listed) = (file.is_some(), fleet.imported()?.remove(name));
        let remembered = record.cloned().map(|mut known| {
            known.seed = None;
            known.wireguard.iter_mut().for_each(|tunnel| tunnel.private_key = None);
            known
        });
        let mut config = Config { name: name.into(), ..file.or(remembered).unwrap_or_else(|| Config::named("")) };
        match listed {
            Some(entry) if is_written => entry.fill_in(&mut config),
            Some(entry) => entry.replace_in(&mut config),
            None => {}
        }
        self.apply(&mut config);
        let (keyring, mut asked) = (Keyring(fleet), Vec::new());
        add_new(&mut config.trusted_keys, TrustedKey::read(&fleet.public_key())?);
        for file in &self.trust {
            asked.extend(TrustedKey::read(file)?);
        }
        add_new(&mut config.trusted_keys, asked.clone());
        keyring.apply(&mut config)?;
        ensure!(asked.iter().all(|key| config.trusted_keys.contains(key)), "--trust names a key that has been revoked");
        for file in &self.ca {
            add_new(&mut config.certificate_authorities, Certificate::read(file)?);
        }
        Ok(config)
    }

    fn apply(&self, config: &mut Config) {
        if let Some(url) = self.proxy.clone() {
            config.proxy = Some(Proxy { url, except: config.proxy.take().map(|old| old.except).unwrap_or_default() });
        }
        config.network.address = self.address.or(config.network.address).filter(|_| !self.dhcp);
        config.network.gateway = self.gateway.or(config.network.gateway).filter(|_| !self.dhcp);
        config.channel = self.channel.clone().or(config.channel.take());
        if !self.dns.is_empty() {
            config.network.dns.clone_from(&self.dns);
        }
        for (list, given) in [(&mut config.network.ntp, &self.ntp), (&mut config.tls_names, &self.tls_names)] {
            (!given.is_empty()).then(|| list.clone_from(given));
        }
        assign(&mut config.labels, &self.labels);
        assign(&mut config.values, &self.values);
    }
}
