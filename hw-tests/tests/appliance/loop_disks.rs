//! `hibernal flash` on a block device: a loop device of the test's own. Needs root.

use anyhow::Result;

use crate::small_image::desk_with_image;
use crate::workstation::Workstation;

/// Detaches its device when dropped.
struct Attached<'a>(&'a Workstation, String);

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        // A failure leaves nothing else to try.
        let _ = self.0.command(&format!("losetup -d {}", self.1)).map(|mut detach| detach.status());
    }
}

#[tokio::test]
async fn a_disk_is_written_only_when_it_is_free_and_the_user_agrees() -> Result<()> {
    let workstation = desk_with_image().await?;
    workstation.run("truncate -s 3G card; mke2fs -qt ext4 card; mkdir mounted").await?;
    workstation
        .run("for mib in 43 3071; do yes | dd of=card bs=1M seek=$mib count=1 conv=notrunc iflag=fullblock; done")
        .await?;
    let attached = Attached(&workstation, workstation.run("losetup --find --show card").await?);
    let disk = &attached.1;
    let flash = format!("hibernal flash small.img {disk} --name shed");

    workstation.refuses(&flash, "(loop").await?;
    workstation.refuses(&format!("{flash} --yes --size 4"), "--size is for files").await?;
    workstation.refuses("hibernal flash small.img card --name shed --yes", &format!("is attached to {disk}")).await?;
    let while_mounted = |then: &str| format!("unshare -m sh -ec 'mount -o ro {disk} mounted; {then}'");
    workstation.refuses(&while_mounted(&format!("{flash} --yes")), "unmount it first").await?;
    // A mount that the CLI cannot see, as in a container.
    let hidden = format!("unshare -m sh -ec \"umount mounted; {flash} --yes\"; true");
    workstation.refuses(&while_mounted(&hidden), "another program is using it").await?;

    workstation.run(&format!("{flash} --yes")).await?;
    workstation
        .run(
            "cmp -n 1M small.img card
        cmp -i 41M -n 2M small.img card
        cmp -i 43M:0 -n 1M card /dev/zero
        cmp -i 3071M:0 -n 1M card /dev/zero
        mtype -i card@@1M ::hibernal.yaml | cmp - fleet/devices/shed/hibernal.yaml",
        )
        .await
        .map(drop)
}
