//! A device's settings, from a file and from flags.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hibernal_config::{API_PORT, Certificate, Config, Profile, Proxy, Role, TrustedKey};
use ipnet::IpNet;

use super::folder::Fleet;
use super::kubeconfig;

/// The flags that describe one device. They override the file.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Device")]
pub struct Settings {
    /// A file of settings, like the fleet's example.yaml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The host name, which is also the node's and the kubeconfig context's
    #[arg(long, required_unless_present = "config")]
    name: Option<String>,
    /// The device's part in its cluster [default: single, or agent with --join]
    #[arg(long, value_parser = PossibleValuesParser::new(["single", "server", "agent"]).try_map(|role| serde_json::from_value::<Role>(role.into())))]
    role: Option<Role>,
    /// operators-only runs no Pods, and needs less memory [default: full]
    #[arg(long, value_parser = PossibleValuesParser::new(["full", "operators-only"]).try_map(|profile| serde_json::from_value::<Profile>(profile.into())))]
    profile: Option<Profile>,
    /// Join the cluster of this server, by its name in the fleet
    #[arg(long, value_name = "DEVICE")]
    join: Option<String>,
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
    /// A bundle to install at first boot; may be repeated
    #[arg(long = "bundle", value_name = "FILE.hib")]
    pub bundles: Vec<PathBuf>,
    /// Start from this file of `hibernal backup`
    #[arg(long, value_name = "FILE.tar.gz")]
    pub restore: Option<PathBuf>,
    /// Leave the backup's modules out, so that it fits. Push them again afterwards
    #[arg(long, requires = "restore")]
    pub without_modules: bool,
    /// The URL for the kubeconfig [default: the tunnel's address, else the fixed one, else NAME.local]
    #[arg(long, value_name = "URL", value_parser = kubeconfig::parse_server)]
    pub server: Option<url::Url>,
    /// Take the place of the fleet's device of this name. Its keys stay, and without --config so do its settings
    #[arg(long)]
    replace: bool,
    /// With --replace, make new keys: the old device and its kubeconfigs get no access to the new one
    #[arg(long, requires = "replace")]
    new_keys: bool,
}

/// Checked settings, with no secrets yet.
pub struct Wanted {
    /// The settings.
    pub config: Config,
    /// The server that `--join` named.
    pub joins: Option<Config>,
    /// The device whose keys this one takes over.
    pub keys_of: Option<Config>,
}

impl Settings {
    /// The defaults, for a new device or one that the fleet has.
    pub fn replacing(name: &str, bundles: &[PathBuf]) -> Self {
        Self { name: Some(name.into()), bundles: bundles.into(), replace: true, ..Self::default() }
    }

    /// Joins the file, the flags and what the fleet remembers.
    pub fn resolve(&self, fleet: &Fleet) -> Result<Wanted> {
        let file = self.config.as_deref().map(Config::read_settings).transpose()?;
        ensure!(
            file.as_ref().is_none_or(|file| file.seed.is_none()),
            "the --config file has another device's secrets; remove its seed section and its wireguard.privateKey"
        );
        let name = self.name.clone().or_else(|| Some(file.as_ref()?.name.clone())).context("give --name")?;
        let known = fleet.device(&name)?;
        ensure!(
            known.is_none() || self.replace,
            "the fleet has a device called {name}; choose another name, or add --replace if this one takes its place"
        );
        let remembered = known.clone().map(|mut known| {
            known.seed = None;
            known.wireguard.iter_mut().for_each(|tunnel| tunnel.private_key = None);
            known
        });
        let mut config = Config { name, ..file.or(remembered).unwrap_or_else(|| Config::named("")) };
        let joins = self.join.as_deref().map(|server| kubeconfig::known(fleet, server)).transpose()?;
        if let Some(server) = &joins {
            config.join = Some(format!("https://{}:{API_PORT}", kubeconfig::local_host(server)));
            config.role = if config.role == Role::Single { Role::Agent } else { config.role };
        }
        self.apply(&mut config);
        for file in std::iter::once(&fleet.public_key()).chain(&self.trust) {
            add_new(&mut config.trusted_keys, TrustedKey::read(file)?);
        }
        for file in &self.ca {
            add_new(&mut config.certificate_authorities, Certificate::read(file)?);
        }
        add_new(&mut config.update_certificates, fleet.update_certificates()?);
        config.check().map_err(anyhow::Error::msg)?;
        Ok(Wanted { config, joins, keys_of: known.filter(|_| !self.new_keys) })
    }

    fn apply(&self, config: &mut Config) {
        config.role = self.role.unwrap_or(config.role);
        config.profile = self.profile.unwrap_or(config.profile);
        if let Some(url) = self.proxy.clone() {
            config.proxy = Some(Proxy { url, except: config.proxy.take().map(|old| old.except).unwrap_or_default() });
        }
        config.network.address = self.address.or(config.network.address);
        config.network.gateway = self.gateway.or(config.network.gateway);
        config.channel = self.channel.clone().or(config.channel.take());
        if !self.dns.is_empty() {
            config.network.dns.clone_from(&self.dns);
        }
        if !self.tls_names.is_empty() {
            config.tls_names.clone_from(&self.tls_names);
        }
    }
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, items: Vec<T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_is_valid_with_every_line_in_use() {
        let example = include_str!("example.yaml").replace("\n# ", "\n@").replace("\n@ ", "\n  ").replace("\n#", "\n");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, example.replace("\n@", "\n# ")).unwrap();
        let config = Config::read_settings(file.path()).unwrap();
        assert_eq!(config.server_names(), ["shed", "shed.local", "192.168.1.20", "10.99.0.2", "shed.example.com"]);
    }
}
