//! `--restore`: a backup for a new disk to start from.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_config::backup::{self, Description, Writer};
use hibernal_config::{Config, Role};
use tempfile::NamedTempFile;

use crate::terminal::{self, inert};

/// Reads all of the backup, as the device will. Gives the copy to flash if that is to be `without_modules`.
pub fn check(path: &Path, config: &Config, without_modules: bool) -> Result<Option<NamedTempFile>> {
    ensure!(config.role == Role::Single, "--restore: only a device with the role single can start from a backup");
    let begin = |description: &Description| {
        let Description { device, time, kubernetes } = description;
        ensure!(*device == config.name, "it is a backup of {}, not of {}", inert(device), config.name);
        let time = jiff::Timestamp::from_second(i64::try_from(*time)?)?;
        terminal::note(&inert(&format!(
            "The backup is of {time}. It needs Kubernetes {kubernetes} or the next minor."
        )));
        Ok(without_modules.then(|| Writer::new(NamedTempFile::new()?, description)).transpose()?)
    };
    let read = || {
        let copy = backup::read(File::open(path)?, begin, |copy, name, size, content| match copy {
            Some(copy) if !name.starts_with("modules/") && !name.starts_with("code/") => {
                Ok(copy.add(name, size, content)?)
            }
            _ => Ok(io::copy(content, &mut io::sink()).map(drop)?),
        })?;
        anyhow::Ok(copy.map(Writer::finish).transpose()?)
    };
    read().with_context(|| format!("cannot restore {}", path.display()))
}
