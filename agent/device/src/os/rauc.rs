//! RAUC, which verifies an update and writes it to the slot that is not running.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use hibernal_bundle::os::{IMAGE_FILE, LARGEST_UPDATE, Release};

use crate::root::make_folder;
use crate::{Root, tool};

/// The certificates that the configuration trusts, as `/etc/rauc/system.conf` names them.
pub(super) const KEYRING: &str = "run/hibernal/update.crt";
const MOUNTS: &str = "run/hibernal/rauc";

/// Checks the signature, and reads the manifest that it covers.
pub(super) fn inspect(root: &Root, file: &Path) -> Result<Release> {
    let metadata = fs::metadata(file).with_context(|| format!("cannot read {file:?}"))?;
    ensure!(file.is_absolute() && metadata.is_file(), "{file:?} is not a file");
    ensure!(metadata.len() <= LARGEST_UPDATE, "the update is larger than {} MiB", LARGEST_UPDATE >> 20);
    ensure!(
        root.read(KEYRING).is_ok_and(|keyring| !keyring.is_empty()),
        "this device was configured without updateCertificates, so it takes no OS update"
    );
    let mut info = Command::new("rauc");
    info.args(["info", "--output-format=json", "--keyring"]).arg(root.path(KEYRING)).arg(file);
    let json = tool::run(&mut info).map_err(|error| {
        anyhow!("the update is not signed with this device's update certificate, or is damaged ({})", gist(&error))
    })?;
    Release::from_rauc_info(&json).map_err(anyhow::Error::msg)
}

/// Reads the whole image through dm-verity. Installing would notice an altered block too, but only after it has
/// overwritten the previous system.
pub(super) fn verify(root: &Root, file: &Path) -> Result<()> {
    let altered = |cause: String| anyhow!("the update was altered or damaged after it was signed ({cause})");
    let (prefix, bundle) = (root.path(MOUNTS), root.path(MOUNTS).join("bundle"));
    make_folder(&prefix)?;
    let unmount = || tool::run(Command::new("umount").arg(&bundle));
    // A step that was killed may have left one.
    let _ = unmount();
    let mounted = tool::run(Command::new("rauc").arg("mount").arg("--mount").arg(&prefix).arg(file));
    mounted.map_err(|error| altered(gist(&error)))?;
    let image = File::open(bundle.join(IMAGE_FILE));
    let read = image.and_then(|image| io::copy(&mut BufReader::with_capacity(1 << 20, image), &mut io::sink()));
    unmount()?;
    read.map(drop).map_err(|error| altered(error.to_string()))
}

/// Writes the other slot, and tells `progress` the percentage.
pub(super) fn install(file: &Path, mut progress: impl FnMut(u8)) -> Result<()> {
    let mut command = Command::new("rauc");
    command.arg("install").arg(file).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot run rauc")?;
    let mut cause = "see the device's journal".to_owned();
    for line in BufReader::new(child.stdout.take().expect("it is piped")).lines().map_while(Result::ok) {
        if let Some(error) = line.strip_prefix("LastError: ") {
            cause = error.into();
        } else if let Some(percent) = line.split_once('%').and_then(|(number, _)| number.trim().parse().ok()) {
            progress(percent);
        }
    }
    let status = child.wait()?;
    // D-Bus started the service, and nothing else would give its memory back.
    let _ = tool::systemctl(&["stop", "rauc.service"]);
    ensure!(status.success(), "RAUC could not write the slot: {cause}");
    Ok(())
}

/// RAUC says what it is doing, and last why it stopped.
fn gist(error: &anyhow::Error) -> String {
    format!("{error:#}").lines().last().unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use hibernal_bundle::os::Version;
    use hibernal_config::Certificate;

    use super::*;
    use crate::root::scratch;

    #[test]
    fn only_a_manifest_that_the_trusted_key_signed_is_believed() {
        let (_folder, root) = scratch();
        let release = Release { version: Version(2, 0, 0), board: "rpi4".into(), kubernetes: Version(1, 35, 1) };
        let [ours, theirs] = [(); 2].map(|()| Certificate::generate_for_updates().unwrap());
        let manifest =
            format!("{}[bundle]\nformat=verity\n[image.root]\nfilename={IMAGE_FILE}\n", release.to_manifest());
        let image: String = std::iter::repeat_with(fastrand::alphanumeric).take(20_000).collect();
        for (path, text) in [("in/manifest.raucm", &manifest), ("in/root.img", &image), ("key", &ours.key)] {
            root.write(path, text).unwrap();
        }
        root.write("crt", &ours.certificate).unwrap();
        let sign = ["bundle", "--key=key", "--cert=crt", "in", "next.raucb"];
        tool::run(Command::new("rauc").args(sign).current_dir(root.path(""))).unwrap();
        let file = root.path("next.raucb");
        let refusal = || inspect(&root, &file).unwrap_err().to_string();

        assert!(refusal().contains("without updateCertificates"));
        root.write(KEYRING, &theirs.certificate).unwrap();
        assert!(refusal().contains("is not signed with"));
        root.write(KEYRING, &(theirs.certificate + &ours.certificate)).unwrap();
        assert_eq!(inspect(&root, &file).unwrap(), release);
        assert_eq!(Release::of_update(&file), Ok(release));

        let signed = fs::read(&file).unwrap();
        let mut relabelled = signed.clone();
        relabelled[signed.windows(9).rposition(|text| text == b"version=2").unwrap() + 8] = b'3';
        for wrong in [&relabelled[..], &signed[..signed.len() - 1], &signed[..4096], &[]] {
            fs::write(&file, wrong).unwrap();
            assert!(refusal().contains("is not signed with"));
        }
    }
}
