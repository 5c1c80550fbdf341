//! The flags that describe a device to flash.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hibernal_config::{API_PORT, Config, Profile, Role};

use super::folder::Fleet;
use super::kubeconfig;
use super::overrides::Overrides;

/// The flags that describe one device. They override the file.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Device")]
pub struct Settings {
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
    #[command(flatten)]
    pub overrides: Overrides,
    /// A bundle to install at first boot; may be repeated
    #[arg(long = "bundle", value_name = "FILE.hib")]
    pub bundles: Vec<PathBuf>,
    /// Start from this file of `hibernal backup`
    #[arg(long, value_name = "FILE.tar.gz")]
    pub restore: Option<PathBuf>,
    /// Leave the backup's modules out, so that it fits. Push them again afterwards
    #[arg(long, requires = "restore")]
    pub without_modules: bool,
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
        let file = self.overrides.file()?;
        let name = self.name.clone().or_else(|| Some(file.as_ref()?.name.clone())).context("give --name")?;
        let known = fleet.device(&name)?;
        ensure!(
            known.is_none() || self.replace,
            "the fleet has a device called {name}; choose another name, or add --replace if this one takes its place"
        );
        let mut config = self.overrides.resolve(fleet, &name, file, known.as_ref())?;
        let joins = self.join.as_deref().map(|server| kubeconfig::known(fleet, server)).transpose()?;
        if let Some(server) = &joins {
            config.join = Some(format!("https://{}:{API_PORT}", kubeconfig::local_host(server)));
            config.role = if config.role == Role::Single { Role::Agent } else { config.role };
        }
        config.role = self.role.unwrap_or(config.role);
        config.profile = self.profile.unwrap_or(config.profile);
        config.check().map_err(anyhow::Error::msg)?;
        Ok(Wanted { config, joins, keys_of: known.filter(|_| !self.new_keys) })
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
