//! An image with the real layout that is quick to flash, and does not boot.

use anyhow::Result;
use hibernal_hw_tests::repository;

use crate::workstation::Workstation;

/// A workstation with the image `small.img`, which ends in 1 MiB of random bytes and its second partition table.
pub async fn desk_with_image() -> Result<Workstation> {
    let workstation = Workstation::new().await?;
    workstation.run(&format!("'{}/scripts/install-appliance-tools' disks", repository().display())).await?;
    workstation
        .run(
            "truncate -s 43M small.img
        printf 'label: gpt\n1M,40M,U\n41M,1M,L\n' | sfdisk -q small.img
        sfdisk -q --part-label small.img 1 hibernal-boot
        mkfs.vfat -F 32 -s 1 -n HIBERNAL --offset 2048 small.img 40960
        mmd -i small.img@@1M ::bundles
        dd if=/dev/urandom of=small.img bs=1M seek=41 count=1 conv=notrunc iflag=fullblock",
        )
        .await?;
    Ok(workstation)
}
