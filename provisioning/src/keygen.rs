//! `hibernal keygen`: a key pair for signing bundles.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_bundle::SigningKey;

use crate::terminal;

/// Make a key pair for signing bundles.
#[derive(clap::Args)]
pub struct Args {
    /// Writes PREFIX.key, which signs and must stay secret, and PREFIX.pub, which devices trust
    #[arg(long, value_name = "PREFIX")]
    out: PathBuf,
}

/// Writes both files, or neither. It never replaces a key: devices in the field may trust no other.
pub fn run(args: Args) -> Result<()> {
    let is_folder = args.out.to_string_lossy().ends_with(std::path::is_separator) || args.out.file_name().is_none();
    ensure!(!is_folder, "--out {} names a folder; add a name for the key files", args.out.display());
    let [private, public] = ["key", "pub"].map(|extension| args.out.with_added_extension(extension));
    for path in [&private, &public] {
        ensure!(!path.exists(), "{} exists; choose another --out, or move it away", path.display());
    }
    let key = SigningKey::generate()?;
    create(&private, &key.to_pem(), 0o600)?;
    create(&public, &key.public().to_pem(), 0o644).inspect_err(|_| drop(fs::remove_file(&private)))?;
    terminal::print(&format!(
        "made key {}\n{}: signs bundles. Whoever has it administers every device that trusts it.\n{}: for --trust",
        key.public().fingerprint(),
        private.display(),
        public.display()
    ))
}

/// Writes a new file with the Unix permissions `mode`.
pub fn create(path: &Path, text: &str, #[cfg_attr(not(unix), allow(unused_variables))] mode: u32) -> Result<()> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
    let failed = || format!("cannot write {}", path.display());
    let mut file = options.write(true).create_new(true).open(path).with_context(failed)?;
    let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    written.inspect_err(|_| drop(fs::remove_file(path))).with_context(failed)
}
