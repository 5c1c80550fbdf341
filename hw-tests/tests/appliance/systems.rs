//! OS updates of the test image: making one, offering it, and reading what has become of it.

use std::{env, fs};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::repository;
use serde_json::Value;

use crate::machine::variant;
use crate::ring::patiently;
use crate::workstation::Workstation;

/// The test image's own version.
pub const FLASHED: &str = env!("CARGO_PKG_VERSION");
/// The version of a sound update.
pub const NEXT: &str = "100.0.0";

/// On a loaded machine, an emulated control plane may need more than the usual quarter of an hour.
const EMULATED: (&str, &str) = (
    "etc/systemd/system/hibernal-os-trial.service.d/emulated.conf",
    "[Service]\nExecStart=\nExecStart=/usr/bin/hibernal-device judge-os --patience=1500\n",
);

/// The verdict waits until the test makes `/run/judge`, and then not for long.
pub const VERDICT_ON_REQUEST: (&str, &str) = (
    "etc/systemd/system/hibernal-os-trial.service.d/test.conf",
    "[Service]\nExecStartPre=/bin/sh -c 'until [ -e /run/judge ]; do sleep 1; done'\n\
    ExecStart=\nExecStart=/usr/bin/hibernal-device judge-os --patience=10\n",
);

/// Builds the test image as `version`, with `files` over its root, and signs it. Gives the update's file name.
pub async fn make(workstation: &Workstation, version: &str, files: &[(&str, &str)]) -> Result<String> {
    let layer = workstation.path(&format!("layer-{version}"));
    for (path, text) in [EMULATED].iter().chain(files) {
        fs::create_dir_all(layer.join(path).parent().context("no folder")?)?;
        fs::write(layer.join(path), text)?;
    }
    let programs = env::current_exe()?.ancestors().nth(2).context("the test is not in cargo's folder")?.to_owned();
    let (build, name) = (repository().join("image/debian/build"), format!("{version}.raucb"));
    let settings = format!("OS_VERSION={version} IMAGE_LAYER='{}'", layer.display());
    workstation
        .run(&format!(
            "{settings} '{}' x86_64 {} '{}' next.img; hibernal os bundle next.img --out {name}; rm next.img",
            build.display(),
            variant(),
            programs.display()
        ))
        .await?;
    Ok(name)
}

/// Makes the FAT stick `name`, for `sticks::plug`, with these files on it.
pub async fn stick(workstation: &Workstation, name: &str, files: &[&str]) -> Result<()> {
    let (stick, all) = (format!("{name}.stick"), files.join(" "));
    let size = format!("$(($(du -cm --apparent-size {all} | tail -n 1 | cut -f 1) + 64))M");
    workstation
        .run(&format!("rm -f {stick}; truncate -s {size} {stick}; mkfs.vfat {stick}; mcopy -i {stick} {all} ::"))
        .await?;
    Ok(())
}

/// Waits until the Device `shed` is in `phase` and runs `version`. Gives its `status.os`.
pub async fn reaches(workstation: &Workstation, phase: &str, version: &str) -> Result<Value> {
    patiently(&format!("the device is {phase} in {version}"), async || {
        let device =
            workstation.run("kubectl get --raw /apis/hibernal.dev/v1alpha1/devices/shed --request-timeout 30s").await?;
        let os = serde_json::from_str::<Value>(&device)?["status"]["os"].take();
        ensure!(os["phase"] == phase && os["version"] == version, "{os}");
        Ok(os)
    })
    .await
}
