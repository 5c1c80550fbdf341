//! What reaches the disk, and what is refused before anything does.

use anyhow::Result;
use hibernal_config::Config;
use hibernal_hw_tests::Port;

use crate::small_image::desk_with_image;
use crate::workstation::Workstation;

#[tokio::test]
async fn init_keeps_secrets_private_and_never_replaces_a_key() -> Result<()> {
    let workstation = Workstation::new().await?;
    assert_eq!(workstation.run("stat -c %a fleet fleet/signing.key").await?, "700\n600");
    let key = workstation.read("fleet/signing.key")?;
    workstation.refuses("hibernal init", "is a fleet folder already").await?;
    workstation.refuses("rm fleet/signing.pub; hibernal init", "signing.key exists").await?;
    workstation.refuses("hibernal kubeconfig", "make one with `hibernal init`").await?;
    assert_eq!(workstation.read("fleet/signing.key")?, key);
    Ok(())
}

#[tokio::test]
async fn a_flashed_file_is_the_image_with_one_devices_files() -> Result<()> {
    let workstation = desk_with_image().await?;
    workstation.run("hibernal keygen --out partner; gzip -k1 small.img; sha256sum small.img >sum").await?;
    workstation.small_bundle("zebra", "fleet/signing.key").await?;
    workstation.small_bundle("ant", "partner.key").await?;
    workstation.write_on_windows("shed.yaml", "name: shed\nnetwork:\n  address: 192.168.1.20/24\n")?;
    for (image, more) in [("small.img", ""), ("small.img.gz", "--replace --yes")] {
        let flags = "--config shed.yaml --gateway 192.168.1.1 --trust partner.pub --bundle zebra.hib --bundle ant.hib";
        let printed = workstation.run(&format!("hibernal flash {image} disk.img --size 3 {flags} {more}")).await?;
        assert_eq!(printed, "fleet/devices/shed/kubeconfig");
        assert_eq!(
            workstation.run(&format!("stat -c %a disk.img {printed}; stat -c %s disk.img")).await?,
            "600\n600\n3221225472"
        );
        let boot = workstation.boot_partition("disk.img").await?;
        workstation
            .run(&format!(
                "sha256sum -c sum
            cmp -n 1M small.img disk.img
            cmp -i 41M -n 2M small.img disk.img
            dd if=disk.img of=boot.img bs=1M skip=1 count=40
            fsck.vfat -n boot.img
            mtype -i {boot} ::bundles/001-zebra-1.hib | cmp - zebra.hib
            mtype -i {boot} ::bundles/002-ant-1.hib | cmp - ant.hib
            mtype -i {boot} ::hibernal.yaml | cmp - fleet/devices/shed/hibernal.yaml"
            ))
            .await?;
    }
    let config = Config::read(&workstation.path("fleet/devices/shed/hibernal.yaml"))?;
    assert_eq!(config.trust_pem(), workstation.read("fleet/signing.pub")? + &workstation.read("partner.pub")?);
    assert_eq!(config.network.gateway, Some("192.168.1.1".parse()?));
    workstation.run("sed -n 2p fleet/signing.key >secret; ! grep -qFf secret boot.img").await?;
    workstation.refuses("hibernal flash disk.img copy.img --name barn", "is one device's disk").await
}

#[tokio::test]
async fn a_refusal_names_its_cause_and_changes_nothing() -> Result<()> {
    let workstation = desk_with_image().await?;
    workstation
        .run("hibernal keygen --out stranger; echo mine >notes; head -c 42M small.img >cut.img; mkfifo pipe")
        .await?;
    workstation
        .run("gzip -1 <small.img | head -c 50000 >cut.img.gz; printf '\\3757zXZ' >a.img.xz; ln -s gone link")
        .await?;
    workstation.run("cp small.img full.img; head -c 39M /dev/zero >pad; mcopy -i full.img@@1M pad ::").await?;
    workstation.small_bundle("foreign", "stranger.key").await?;
    workstation.small_bundle("own", "fleet/signing.key").await?;
    workstation.write_on_windows("wrong.yaml", "name: shed\nnetwork:\n  adress: 192.168.1.20/24\n")?;
    for (arguments, cause) in [
        ("small.img disk.img --config wrong.yaml", "line 3"),
        ("small.img disk.img --name ../shed", "cannot be a host name"),
        ("small.img disk.img --name shed --address 192.168.1.20", "prefix length"),
        ("small.img disk.img --name shed --trust stranger.key", "holds a private key"),
        ("small.img disk.img --name shed --bundle foreign.hib", "is not trusted"),
        ("small.img disk.img --name shed --bundle own.hib --bundle own.hib", "two of the bundles"),
        ("small.img disk.img --name shed --join barn", "no device called barn"),
        ("small.img disk.img --name shed --size 2", "too small"),
        ("full.img disk.img --name shed --bundle own.hib", "the boot partition has"),
        ("cut.img disk.img --name shed", "cut short"),
        ("cut.img.gz disk.img --name shed", "cannot unpack"),
        ("a.img.xz disk.img --name shed", "unpack it first"),
        ("notes small.img --name shed --yes", "not a Hibernal image"),
        ("small.img ./small.img --name shed --yes", "is the image itself"),
        ("small.img notes --name shed", "add --yes"),
        ("small.img fleet --name shed --yes", "is a folder"),
        ("small.img pipe --name shed --yes", "neither a disk nor a file"),
        ("small.img link --name shed --yes", "no such disk"),
        ("small.img nowhere/disk.img --name shed", "folder does not exist"),
    ] {
        workstation.refuses(&format!("hibernal flash {arguments}"), cause).await?;
    }
    assert_eq!(workstation.read("notes")?, "mine\n");
    assert_eq!(workstation.run("find . -name disk.img -o -name 'hibernal*' -o -name kubeconfig").await?, "");
    Ok(())
}

#[tokio::test]
async fn on_a_terminal_it_asks_and_shows_progress() -> Result<()> {
    let workstation = desk_with_image().await?;
    workstation.write("disk.img", "mine")?;
    let flash = "TERM=xterm script -qec 'stty cols 100; hibernal flash small.img disk.img --name shed' /dev/null";
    workstation.refuses(&format!("echo | {flash} >&2"), "nothing was written").await?;
    assert_eq!(workstation.read("disk.img")?, "mine");
    let screen = workstation.run(&format!("echo yes | {flash}")).await?;
    for expected in ["This overwrites the file", "writing", "shed is ready to boot"] {
        assert!(screen.contains(expected), "{screen}");
    }
    Ok(())
}

#[tokio::test]
async fn configure_puts_the_same_files_in_a_folder() -> Result<()> {
    let workstation = Workstation::new().await?;
    workstation.small_bundle("first", "fleet/signing.key").await?;
    workstation.run("mkdir boot; echo 'name: wrong' >boot/Hibernal.yaml.txt").await?;
    let configure = "hibernal configure boot --config fleet/example.yaml --bundle first.hib";
    workstation.refuses(configure, "would overwrite boot/Hibernal.yaml.txt").await?;
    workstation.run(&format!("{configure} --yes; cmp first.hib boot/bundles/001-first-1.hib")).await?;
    let found = hibernal_config::find(&workstation.path("boot"))?.expect("a configuration");
    assert_eq!(Config::read(&found)?, Config::read(&workstation.path("fleet/devices/shed/hibernal.yaml"))?);
    Ok(())
}

/// A script stands in for QEMU here, and prints its arguments. The appliance tests run the real one.
#[tokio::test]
async fn vm_flashes_a_machine_and_gives_it_no_way_out() -> Result<()> {
    let (workstation, port) = (desk_with_image().await?, Port::reserve()?);
    let vm = format!("PATH=.:$PATH hibernal vm --firmware code,4m.fd --port {}", port.address().port());
    workstation.refuses(&vm, "name an image").await?;
    workstation.refuses(&format!("{vm} small.img"), "no UEFI loader").await?;
    workstation.write("qemu-system-aarch64", "#!/bin/sh\necho \"$@\"")?;
    workstation.run("chmod +x qemu-*; mmd -i small.img@@1M ::EFI ::EFI/BOOT").await?;
    workstation.run("mcopy -i small.img@@1M qemu-* ::EFI/BOOT/BOOTAA64.EFI").await?;

    let printed = workstation.run(&format!("{vm} small.img -- -snapshot")).await?;
    let network = format!("restrict=on,hostfwd=tcp:{}-:6443", port.address());
    for expected in ["devices/vm/kubeconfig\n", &network, "code,,4m.fd", "devices/vm/disk.img", " -snapshot"] {
        assert!(printed.contains(expected), "{printed}");
    }
    assert!(workstation.run(&format!("{vm} --online")).await?.contains("restrict=off"));
    workstation.refuses(&format!("{vm} small.img"), "add --yes").await?;
    workstation.run(&format!("rm fleet/devices/vm/disk.img; {vm} small.img")).await?;
    workstation
        .refuses(&format!("hibernal flash small.img a.img --name shed; {vm} small.img --name shed"), "real device")
        .await
}
