//! The fleet folder, and `hibernal init`.
//!
//! ```text
//! signing.key, signing.pub      sign bundles; every device trusts the public half
//! update.key, update.crt        sign OS updates; every device trusts the certificate
//! example.yaml                  a device's settings, to copy
//! kubeconfig                    one context for each server
//! keys/                         other keys that devices trust, and those that they no longer may
//! access.json                   who has been granted a role, and the nodes that are revoked
//! rollouts/                     how far each rollout has come
//! devices/inventory.json        the devices' addresses, labels and values, also before they are flashed
//! devices/seen.json             what each said when it last answered
//! devices/NAME/hibernal.yaml    what the device was given, secrets included
//! devices/NAME/kubeconfig
//! devices/NAME/replaced/        what it had before it was given new keys
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_base::file::{folder_of, write_atomically};
use hibernal_bundle::SigningKey;
use hibernal_config::{Certificate, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::terminal;

const SIGNING_KEY: &str = "signing.key";
const PUBLIC_KEY: &str = "signing.pub";
const UPDATE_KEY: &str = "update.key";
const UPDATE_CERTIFICATE: &str = "update.crt";
const DEVICES: &str = "devices";
const LARGEST_JSON: u64 = 1 << 30;

/// Make a fleet folder, with the keys that sign bundles and OS updates
#[derive(clap::Args)]
pub struct InitArgs {
    /// The folder to make [default: that of --fleet, else ./fleet]
    folder: Option<PathBuf>,
}

/// The `--fleet` flag.
#[derive(clap::Args, Clone)]
pub struct FleetFlag {
    /// The fleet folder [default: this folder if it is one, else ./fleet]
    #[arg(long, global = true, value_name = "FOLDER", env = "HIBERNAL_FLEET")]
    fleet: Option<PathBuf>,
}

/// A folder that `hibernal init` made.
pub struct Fleet(PathBuf);

/// Makes the folder, or gives an older one its update key. It never replaces a key.
pub fn init(flag: &FleetFlag, InitArgs { folder }: &InitArgs) -> Result<()> {
    let folder = folder.as_deref().or(flag.fleet.as_deref()).unwrap_or(Path::new("fleet"));
    let fleet = Fleet(folder.into());
    if is_fleet(folder) && fleet.add_update_key()? {
        return terminal::print(&format!("added {UPDATE_KEY} and {UPDATE_CERTIFICATE} to {}", folder.display()));
    }
    let key = SigningKey::generate()?;
    let files = [
        (SIGNING_KEY, key.to_pem()),
        (PUBLIC_KEY, key.public().to_pem()),
        ("example.yaml", include_str!("example.yaml").into()),
        (".gitignore", format!("/{SIGNING_KEY}\n/kubeconfig\n/{DEVICES}/\n")),
    ];
    ensure!(!is_fleet(folder), "{} is a fleet folder already", folder.display());
    for (name, _) in &files {
        ensure!(!folder.join(name).exists(), "{} exists; choose a new folder", folder.join(name).display());
    }
    make_folder(folder)?;
    for (name, text) in &files {
        write_atomically(&folder.join(name), text.as_bytes())?;
    }
    fleet.add_update_key()?;
    terminal::print(&format!(
        "made the fleet folder {} with signing key {}\nKeep it secret and back it up: it administers every device.",
        folder.display(),
        key.public().fingerprint()
    ))
}

impl FleetFlag {
    /// The fleet that the flag names.
    pub fn open(&self) -> Result<Fleet> {
        let usual = Path::new(if is_fleet(Path::new(".")) { "" } else { "fleet" });
        let folder = self.fleet.as_deref().unwrap_or(usual);
        ensure!(
            is_fleet(folder),
            "{} is not a fleet folder: it has no {PUBLIC_KEY}; make one with `hibernal init`, or name one with --fleet",
            folder.display()
        );
        Ok(Fleet(folder.into()))
    }
}

impl Fleet {
    /// A file or a folder at its top.
    pub fn top(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// A file about all devices, which may hold secrets.
    pub fn about_devices(&self, name: &str) -> PathBuf {
        self.0.join(DEVICES).join(name)
    }

    /// The key that signs bundles.
    pub fn signing_key(&self) -> PathBuf {
        self.0.join(SIGNING_KEY)
    }

    /// The key that every device trusts.
    pub fn public_key(&self) -> PathBuf {
        self.0.join(PUBLIC_KEY)
    }

    /// The files of the key that signs OS updates, and of its certificate.
    pub fn update_identity(&self) -> (PathBuf, PathBuf) {
        (self.0.join(UPDATE_KEY), self.0.join(UPDATE_CERTIFICATE))
    }

    /// The certificates that a new device gets. Without one it could never be updated, so an older folder gains one.
    pub fn update_certificates(&self) -> Result<Vec<Certificate>> {
        let (key, certificate) = self.update_identity();
        if self.add_update_key()? {
            terminal::note(&format!("Made {}, which signs OS updates. Keep it secret and back it up.", key.display()));
        }
        Ok(Certificate::read(&certificate)?)
    }

    /// Returns whether the fleet lacked it.
    fn add_update_key(&self) -> Result<bool> {
        let (key, certificate) = self.update_identity();
        if certificate.exists() {
            return Ok(false);
        }
        let _lock = self.lock()?;
        if certificate.exists() {
            return Ok(false);
        }
        ensure!(!key.exists(), "{} is missing; put it back, or delete {UPDATE_KEY} too", certificate.display());
        let ignore = self.0.join(".gitignore");
        let ignored = fs::read_to_string(&ignore).unwrap_or_default();
        if !ignored.lines().any(|line| line.trim_start_matches('/') == UPDATE_KEY) {
            write_atomically(&ignore, format!("{}\n/{UPDATE_KEY}\n", ignored.trim_end()).as_bytes())?;
        }
        let identity = Certificate::generate_for_updates()?;
        write_atomically(&key, identity.key.as_bytes())?;
        write_atomically(&certificate, identity.certificate.as_bytes())?;
        Ok(true)
    }

    /// The kubeconfig with every server's context.
    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    /// One of a device's files.
    pub fn path(&self, device: &str, file: &str) -> PathBuf {
        self.0.join(DEVICES).join(device).join(file)
    }

    /// What a device was last given, if it is in the fleet.
    pub fn device(&self, name: &str) -> Result<Option<Config>> {
        Config::named(name).check().map_err(anyhow::Error::msg)?;
        let path = self.path(name, hibernal_config::FILE);
        Ok(path.exists().then(|| Config::read(&path)).transpose()?)
    }

    /// The same, for a device that must be there.
    pub fn flashed(&self, name: &str) -> Result<Config> {
        let missing = || format!("the fleet has no device called {name}; it has: {}", self.names().join(", "));
        self.device(name)?.with_context(missing)
    }

    /// The devices' names, in order.
    pub fn names(&self) -> Vec<String> {
        let entries = self.0.join(DEVICES).read_dir().into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| Config::named(name).check().is_ok() && self.path(name, hibernal_config::FILE).exists());
        names.sort();
        names
    }

    /// Every device.
    pub fn devices(&self) -> Result<Vec<Config>> {
        self.names().iter().filter_map(|name| self.device(name).transpose()).collect()
    }

    /// The first server of a device's cluster, whose seed has the authorities.
    pub fn founder(&self, device: &Config) -> Result<Config> {
        if device.join.is_none() {
            return Ok(device.clone());
        }
        let found = self.devices()?.into_iter().find(|other| has_joined(device, other));
        found.with_context(|| format!("the fleet no longer has the keys of the cluster that {} joined", device.name))
    }

    /// The fleet's devices in the cluster of `device`.
    pub fn members(&self, device: &Config) -> Result<Vec<Config>> {
        let (first, mut all) = (self.founder(device)?, self.devices()?);
        all.retain(|other| other.name == first.name || has_joined(other, &first));
        Ok(all)
    }

    /// Keeps other runs away from one device's files, until the result is dropped.
    pub fn claim(&self, device: &str) -> Result<File> {
        let lock = lock_file(&self.path(device, ".lock"))?;
        lock.try_lock().ok().with_context(|| format!("another hibernal is working on {device}; wait for it"))?;
        Ok(lock)
    }

    /// Waits until no other run is changing what the devices share, and keeps it so until the result is dropped.
    pub fn lock(&self) -> Result<File> {
        let lock = lock_file(&self.0.join(DEVICES).join(".lock"))?;
        lock.lock().context("cannot lock the fleet folder")?;
        Ok(lock)
    }
}

/// What one of the fleet's JSON files holds, or the default if there is none yet.
pub fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if !path.try_exists()? {
        return Ok(T::default());
    }
    let text = hibernal_bundle::read_text(path, LARGEST_JSON)?;
    serde_json::from_str(&text).with_context(|| format!("{} is damaged", path.display()))
}

/// Replaces such a file.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    make_folder(folder_of(path))?;
    Ok(write_atomically(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes())?)
}

fn has_joined(device: &Config, first: &Config) -> bool {
    let invited =
        first.seed.as_ref().filter(|_| first.join.is_none()).and_then(|seed| seed.for_joining(device.role).ok());
    device.join.is_some() && invited.zip(device.seed.as_ref()).is_some_and(|(invited, own)| invited.token == own.token)
}

fn is_fleet(folder: &Path) -> bool {
    folder.join(PUBLIC_KEY).is_file()
}

fn lock_file(path: &Path) -> Result<File> {
    make_folder(folder_of(path))?;
    File::create(path).with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a folder, and its parents, for the user alone.
pub fn make_folder(path: &Path) -> Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path).with_context(|| format!("cannot make the folder {}", path.display()))
}
