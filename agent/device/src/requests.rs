//! The fleet's signed requests on a USB stick. This runs as the daemon's user, whether or not the daemon does.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hibernal_api::manage::Outcome;
use hibernal_base::file::write_atomically;
use hibernal_config::live::{Phase, State};
use hibernal_config::signed::{self, Envelope};
use hibernal_privileged::{Client as Privileged, Request};

use crate::root::{SHARED, files_in};
use crate::{Root, stick};

const MOST_FILES: usize = 5000;

/// Answers the requests at the top of the stick `name`, in the order of their files' names.
#[tokio::main(flavor = "current_thread")]
pub async fn run(root: &Root, name: &str) -> Result<()> {
    let (privileged, device) = (Privileged::in_folder(root.path(SHARED)), root.read("proc/sys/kernel/hostname")?);
    let (mut files, device) = (files_in(&stick::mount_point(root, name)?), device.trim());
    files
        .retain(|file| file.is_file() && file.extension().is_some_and(|it| it.eq_ignore_ascii_case(signed::EXTENSION)));
    files.truncate(MOST_FILES);
    let read = |file: &Path| Ok::<_, anyhow::Error>(hibernal_bundle::read_text(file, signed::LARGEST)?);
    let is_own = |file: &Path| read(file).is_ok_and(|text| Envelope::parse(&text).is_ok_and(|it| it.device == device));
    // One stick may go round many sites. If it has nothing for this one, the refusal of a file says so.
    match files.iter().any(|file| is_own(file)) {
        true => files.retain(|file| is_own(file)),
        false => files.truncate(1),
    }
    for file in files {
        let (result, support) =
            (file.with_added_extension(format!("{device}.result")), file.with_extension(signed::SUPPORT_EXTENSION));
        let earlier = read(&result).ok().and_then(|text| serde_json::from_str::<Outcome>(&text).ok());
        // A stick that stays in is read at each boot, and the refusal of a replay would hide that the change was made.
        if earlier.is_some_and(|outcome| outcome.ok) && !support.exists() {
            continue;
        }
        let outcome = match async { answer(&privileged, read(&file)?, &support).await }.await {
            Ok(done) => Outcome::new(true, done, None),
            Err(error) => Outcome::new(false, format!("{error:#}"), None),
        };
        eprintln!("{file:?}: {}", outcome.reason);
        // The stick may be read-only.
        let written = write(&result, format!("{:#}\n", serde_json::json!(outcome)).as_bytes());
        written.unwrap_or_else(|error| eprintln!("{error:#}"));
    }
    Ok(())
}

async fn answer(privileged: &Privileged, envelope: String, support: &Path) -> Result<String> {
    let bytes = privileged.fetch(&Request::Signed { envelope }).await?;
    let Ok(mut state) = serde_json::from_slice::<State>(&bytes) else {
        write(support, &bytes)?;
        return Ok("the support bundle is beside this file".into());
    };
    while state.phase == Phase::Applying {
        tokio::time::sleep(Duration::from_secs(3)).await;
        state = serde_json::from_slice(&privileged.fetch(&Request::Settings).await?).context("no settings")?;
    }
    let done = match state.phase {
        Phase::Trial => "the new settings are on trial, and go back unless `hibernal config confirm` keeps them",
        Phase::Kept => "the new settings are in effect",
        Phase::Applying | Phase::Undone => bail!("the new settings were not confirmed, and have gone back"),
    };
    Ok(state.note.map_or(done.into(), |note| format!("{done}, but {note}")))
}

/// The technician reads it as another user. FAT has no permissions to set.
fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_atomically(path, bytes)?;
    let _ = fs::set_permissions(path, PermissionsExt::from_mode(0o644));
    Ok(())
}
