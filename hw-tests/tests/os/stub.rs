//! Updates that hold nothing but their description. They are quick to make, and real to the CLI and to RAUC.

use std::process::Command;

use anyhow::Result;
use hibernal_hw_tests::{output, repository};
use serde_json::json;

use crate::workstation::Workstation;

pub async fn install_tools() -> Result<()> {
    let mut install = Command::new(repository().join("scripts/install-appliance-tools"));
    install.args(["disks", "updates"]);
    output(install).await.map(drop)
}

/// Makes `NAME.raucb` with the key of `fleet`. `release` is the version, the board and Kubernetes' version.
pub async fn make(workstation: &Workstation, name: &str, release: &str, fleet: &str) -> Result<String> {
    install_tools().await?;
    let words: Vec<_> = release.split(' ').collect();
    workstation
        .write("os.json", json!({"version": words[0], "board": words[1], "kubernetes": words[2]}).to_string())?;
    workstation
        .run(&format!(
            "mkdir -p stub/usr/lib/hibernal; mv os.json stub/usr/lib/hibernal; head -c 500000 /dev/urandom >stub/filler
        mksquashfs stub stub.squashfs -noappend -quiet -no-progress -all-root
        truncate -s 4M stub.img
        printf 'label: gpt\n1M,1M,U\n2M,1M,L\n' | sfdisk -q stub.img
        sfdisk -q --part-label stub.img 1 hibernal-boot; sfdisk -q --part-label stub.img 2 hibernal-root-a
        dd if=stub.squashfs of=stub.img bs=1M seek=2 conv=notrunc
        hibernal os bundle stub.img --fleet {fleet} --out {name}.raucb"
        ))
        .await?;
    Ok(format!("{name}.raucb"))
}
