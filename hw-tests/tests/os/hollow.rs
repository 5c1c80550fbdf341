//! Updates that hold nothing but their description. They are quick to make, and real to the CLI and to RAUC.

use std::process::Command;

use anyhow::Result;
use hibernal_hw_tests::{output, repository};
use serde_json::json;

use crate::desk::Desk;

pub async fn install_tools() -> Result<()> {
    let mut install = Command::new(repository().join("scripts/install-appliance-tools"));
    install.args(["disks", "updates"]);
    output(install).await.map(drop)
}

/// Makes `NAME.raucb` with the key of `fleet`. `release` is the version, the board and Kubernetes' version.
pub async fn make(desk: &Desk, name: &str, release: &str, fleet: &str) -> Result<String> {
    install_tools().await?;
    let words: Vec<_> = release.split(' ').collect();
    desk.write("os.json", json!({"version": words[0], "board": words[1], "kubernetes": words[2]}).to_string())?;
    desk.run(&format!(
        "mkdir -p hollow/usr/lib/hibernal; mv os.json hollow/usr/lib/hibernal; head -c 500000 /dev/urandom >hollow/filler
        mksquashfs hollow hollow.squashfs -noappend -quiet -no-progress -all-root
        truncate -s 4M hollow.img
        printf 'label: gpt\n1M,1M,U\n2M,1M,L\n' | sfdisk -q hollow.img
        sfdisk -q --part-label hollow.img 1 hibernal-boot; sfdisk -q --part-label hollow.img 2 hibernal-root-a
        dd if=hollow.squashfs of=hollow.img bs=1M seek=2 conv=notrunc
        hibernal os bundle hollow.img --fleet {fleet} --out {name}.raucb"
    ))
    .await?;
    Ok(format!("{name}.raucb"))
}
