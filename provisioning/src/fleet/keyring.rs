//! The keys that the fleet's devices are to trust.
//!
//! ```text
//! keys/FINGERPRINT.pub, .crt    a signing key or an update certificate that was added, or rotated out
//! keys/FINGERPRINT.key          the secret half of one that was rotated out
//! keys/revoked.json             the fingerprints that no device is to trust
//! ```

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hibernal_base::file::write_atomically;
use hibernal_bundle::{SigningKey, read_text};
use hibernal_config::{Certificate, Config, TrustedKey};

use super::folder::{Fleet, make_folder, read_json, write_json};

const FOLDER: &str = "keys";
const REVOKED: &str = "revoked.json";
const LARGEST_KEY: u64 = 1 << 20;

/// What a key signs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Bundles
    Signing,
    /// OS updates, and requests to devices
    Update,
}

/// Each key of `config`, by its fingerprint.
pub fn fingerprints(config: &Config) -> Vec<(Kind, String)> {
    let signing = config.trusted_keys.iter().map(|key| (Kind::Signing, key.fingerprint()));
    signing.chain(config.update_certificates.iter().map(|key| (Kind::Update, key.fingerprint()))).collect()
}

/// Adds those of `items` that `list` lacks.
pub fn add_new<T: PartialEq>(list: &mut Vec<T>, items: Vec<T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

/// A fleet's keys.
pub struct Keyring<'a>(pub &'a Fleet);

impl Keyring<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.0.top(FOLDER).join(name)
    }

    fn files(&self, extension: &str) -> BTreeSet<PathBuf> {
        let files = self.0.top(FOLDER).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_visible = |path: &PathBuf| !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b".");
        files.filter(|path| is_visible(path) && path.extension().is_some_and(|end| end == extension)).collect()
    }

    /// The fingerprints of those that are revoked.
    pub fn revoked(&self) -> Result<BTreeSet<String>> {
        read_json(&self.path(REVOKED))
    }

    /// The fingerprints of those with which the fleet signs now.
    pub fn current(&self) -> Result<Vec<String>> {
        let mut own = Config::named("");
        (own.trusted_keys, own.update_certificates) =
            (TrustedKey::read(&self.0.public_key())?, self.0.update_certificates()?);
        Ok(fingerprints(&own).into_iter().map(|(_, fingerprint)| fingerprint).collect())
    }

    /// Gives `config` the fleet's keys, and takes the revoked ones away.
    pub fn apply(&self, config: &mut Config) -> Result<()> {
        for file in std::iter::once(self.0.public_key()).chain(self.files("pub")) {
            add_new(&mut config.trusted_keys, TrustedKey::read(&file)?);
        }
        add_new(&mut config.update_certificates, self.0.update_certificates()?);
        for file in self.files("crt") {
            add_new(&mut config.update_certificates, Certificate::read(&file)?);
        }
        let revoked = self.revoked()?;
        config.trusted_keys.retain(|key| !revoked.contains(&key.fingerprint()));
        config.update_certificates.retain(|key| !revoked.contains(&key.fingerprint()));
        Ok(())
    }

    /// The secret update keys for a request to a device that may trust these `certificates`, and the current one.
    pub fn update_keys(&self, certificates: &[Certificate]) -> Result<Vec<String>> {
        let old =
            certificates.iter().map(|it| self.path(&format!("{}.key", it.fingerprint()))).filter(|it| it.exists());
        let files = std::iter::once(self.0.update_identity().0).chain(old);
        Ok(files.map(|file| read_text(&file, LARGEST_KEY)).collect::<Result<_, _>>()?)
    }

    /// Adds the public keys or the certificates in `file`, and gives their fingerprints.
    pub fn add(&self, file: &Path) -> Result<Vec<String>> {
        let keys: Vec<_> = match read_text(file, LARGEST_KEY)?.contains("BEGIN CERTIFICATE") {
            true => Certificate::read(file)?.iter().map(|it| (it.fingerprint(), "crt", it.to_pem())).collect(),
            false => TrustedKey::read(file)?.iter().map(|it| (it.fingerprint(), "pub", it.to_pem())).collect(),
        };
        let revoked = self.revoked()?;
        for (fingerprint, extension, text) in &keys {
            ensure!(!revoked.contains(fingerprint), "the key {fingerprint} has been revoked; make a new one");
            self.write(&format!("{fingerprint}.{extension}"), text)?;
        }
        Ok(keys.into_iter().map(|(fingerprint, ..)| fingerprint).collect())
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        make_folder(&self.0.top(FOLDER))?;
        write_atomically(&self.path(".gitignore"), b"*.key\n")?;
        Ok(write_atomically(&self.path(name), text.as_bytes())?)
    }

    /// Makes a new key to sign with. The old one stays trusted, and its fingerprint is given.
    pub fn rotate(&self, kind: Kind) -> Result<String> {
        self.0.update_certificates()?;
        let _lock = self.0.lock()?;
        let ((secret, public), (new_secret, new_public)) = match kind {
            Kind::Signing => {
                let key = SigningKey::generate()?;
                ((self.0.signing_key(), self.0.public_key()), (key.to_pem(), key.public().to_pem()))
            }
            Kind::Update => {
                let identity = Certificate::generate_for_updates()?;
                (self.0.update_identity(), (identity.key, identity.certificate))
            }
        };
        let old = self.add(&public)?.remove(0);
        // A rotation that was interrupted has saved it, and may have replaced it since.
        if secret.exists() && !self.path(&format!("{old}.key")).exists() {
            self.write(&format!("{old}.key"), &read_text(&secret, LARGEST_KEY)?)?;
        }
        write_atomically(&secret, new_secret.as_bytes())?;
        write_atomically(&public, new_public.as_bytes())?;
        Ok(old)
    }

    /// Keeps the key from every device that is flashed or changed from now on.
    pub fn revoke(&self, fingerprint: &str) -> Result<()> {
        let is_current = self.current()?.iter().any(|current| current == fingerprint);
        ensure!(!is_current, "the fleet signs with {fingerprint}; run `hibernal keys rotate` first");
        let (_lock, mut revoked) = (self.0.lock()?, self.revoked()?);
        revoked.insert(fingerprint.into());
        write_json(&self.path(REVOKED), &revoked)
    }
}
