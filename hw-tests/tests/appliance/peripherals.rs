//! Disks and networks that people have. This is `make test-peripherals`, which needs root.

use std::fs;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Authority, Port, digest};
use serde_json::json;

use crate::machine::{LEAN, Machine, NO_PODS, image};
use crate::operators::{self, APPLY};
use crate::proxy::Proxy;
use crate::ring::{self, patiently};
use crate::server::Server;
use crate::workstation::Workstation;
use crate::{checks, tunnel};

/// Its name and password have what wpa_supplicant's file and YAML would both misread.
const WIFI: &str = "name: shed\nwifi: {ssid: 'Shed \"1\"', password: 'open #sesame', country: de}";

/// Flashes `disk.img`, and gives QEMU's flags that attach it as the drive `real`. `blank.img` takes the usual disk's place.
async fn flash(workstation: &Workstation, flags: &str) -> Result<&'static str> {
    // An SD card's size is a power of two.
    let flash = format!("hibernal flash {} disk.img --size 8 {NO_PODS} {flags}", image()?);
    workstation.run(&format!("{flash}; cp --sparse=always disk.img blank.img")).await?;
    Ok("-drive if=none,id=real,format=raw,cache=unsafe,discard=unmap,file=disk.img -set drive.drive.file=null-co://")
}

async fn runs_from(machine: &mut Machine, disk: &str) -> Result<()> {
    machine.shows("shed.local").await?;
    machine.run(&format!("grep '^/dev/{disk}p4 /var ' /proc/mounts")).await.map(drop)
}

#[tokio::test]
async fn a_pc_boots_from_a_card_and_joins_wpa2_and_wpa3() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    workstation.write("shed.yaml", WIFI)?;
    let drive = flash(&workstation, "--config shed.yaml").await?;
    // The device would erase the space for its data partition, which takes QEMU's card a quarter of an hour.
    let data = "sfdisk -q --relocate gpt-bak-std disk.img
        echo start=2GiB,type=4d21b016-b534-45c2-a9fb-5c16e091fd2d,name=hibernal-data | sfdisk -qa disk.img
        mke2fs -qFt ext4 -E offset=$((2 << 30)) disk.img 6000M";
    workstation.run(data).await?;
    // QEMU's firmware has no driver for a card, so QEMU loads the slot's kernel in its place and GRUB's.
    let slot = "sfdisk -qlo start,uuid disk.img | awk 'NR == 3 { print $1 * 512, tolower($2) }'";
    let slot = workstation.run(slot).await?;
    let (offset, uuid) = slot.split_once(' ').context("no slot")?;
    workstation.run(&format!("unsquashfs -q -n -o {offset} -d slot disk.img boot")).await?;
    let arguments = workstation.read("slot/boot/arguments.cfg")?;
    let arguments =
        format!("{} root=PARTUUID={uuid} rauc.slot=A", arguments.split('"').nth(1).context("no arguments")?);
    let card = format!(
        "{LEAN} {drive} -device sdhci-pci -device sd-card,drive=real -set device.disk.bootindex=9 \
        -kernel slot/boot/kernel -initrd slot/boot/initramfs -append '{arguments}'"
    );
    let story = async |machine: &mut Machine| {
        runs_from(machine, "mmcblk0").await?;
        machine.run("systemctl stop k3s hibernald hibernal-access").await?;
        joins_each_kind_of_network(machine).await
    };
    Machine::named("shed", "blank.img", &workstation, &port, "", &card).await?.session(story).await
}

/// A second simulated radio is the access point, with a DHCP server.
async fn joins_each_kind_of_network(machine: &mut Machine) -> Result<()> {
    let prepare = r#"systemctl mask --runtime hibernal-wifi@wlan1
        printf '[Match]\nName=wlan1\n[Network]\nAddress=192.0.2.1/24\nDHCPServer=yes\n' >/run/systemd/network/05-ap.network
        networkctl reload && modprobe mac80211_hwsim radios=2"#;
    machine.run(prepare).await?;
    for (kind, protection) in [("WPA-PSK", 0), ("SAE", 2)] {
        let network = format!(r#"ssid="Shed "1""\npsk="open #sesame"\nkey_mgmt={kind}\nieee80211w={protection}"#);
        let settings = format!(r"network={{\nmode=2\nfrequency=2412\nproto=RSN\npairwise=CCMP\n{network}\n}}\n");
        let start = format!("systemd-run --unit ap-{kind} wpa_supplicant -i wlan1 -c /run/ap.conf");
        machine.run(&format!("printf '{settings}' >/run/ap.conf && {start}")).await?;
        let joined =
            format!("journalctl -u ap-{kind} | grep AP-STA-CONNECTED && ip address show wlan0 | grep 'inet 192.0.2.'");
        patiently(&format!("it has joined with {kind}, and has a lease"), async || machine.run(&joined).await).await?;
        machine.run(&format!("systemctl stop ap-{kind}")).await?;
    }
    machine.run("journalctl -u hibernal-wifi@wlan0 | grep alpha2=DE").await.map(drop)
}

#[tokio::test]
async fn a_pc_boots_from_nvme_and_downloads_through_a_proxy_with_a_private_authority() -> Result<()> {
    let workstation = Workstation::new().await?;
    tunnel::leave_the_network(&workstation).await?;
    let (port, authority) = (Port::reserve()?, Authority::new("site")?);
    let module = wat::parse_str(r#"(module (memory (export "memory") 1) (func (export "_start")))"#)?;
    fs::create_dir(workstation.path("site"))?;
    workstation.write("site/a.wasm", &module)?;
    workstation.write("site.pem", authority.identity().certificate)?;
    let server = Server::files(&authority, workstation.path("site"), usize::MAX).await?;
    let proxy = Proxy::start(server.address).await?;
    // QEMU's NAT shows the namespace's loopback address as 10.0.2.2.
    let site = format!("--proxy http://a:b@10.0.2.2:{} --ca site.pem", proxy.address.port());
    let drive =
        flash(&workstation, &format!("--name shed --address 10.0.2.15/24 --server {} {site}", port.address())).await?;
    let spec = json!({"module": {"url": "https://site.test/a.wasm", "digest": digest(&module)}});
    let kind = "apiVersion: hibernal.dev/v1alpha1\nkind: WasmOperator";
    workstation.write("a.yaml", format!("{kind}\nmetadata: {{name: a}}\nspec: {spec}"))?;
    let story = async |machine: &mut Machine| {
        runs_from(machine, "nvme0n1").await?;
        ring::answers(&workstation).await?;
        workstation.run(&format!("{APPLY} a.yaml")).await?;
        let ran = "kubectl get wasmoperator a -o yaml | grep 'exited with status 0'";
        patiently("the module is downloaded and has run", async || workstation.run(ran).await).await?;
        ensure!(proxy.was_used() && server.requests() == ["/a.wasm whole"], "{:?}", server.requests());
        operators::a_webhook_is_called(&workstation).await?;
        checks::no_unit_has_failed(machine).await
    };
    let nvme = format!("{LEAN} {drive} -device nvme,drive=real,serial=1,bootindex=1");
    Machine::named("shed", "blank.img", &workstation, &port, "--online", &nvme).await?.session(story).await
}
