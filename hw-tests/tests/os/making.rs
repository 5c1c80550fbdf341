//! The update key, `hibernal os bundle`, and publishing to a channel.

use anyhow::Result;
use serde_json::Value;

use crate::stub;
use crate::workstation::Workstation;

#[tokio::test]
async fn rauc_accepts_an_update_under_its_fleets_certificate_at_any_time_and_under_no_other() -> Result<()> {
    let workstation = Workstation::new().await?;
    stub::make(&workstation, "next", "1.2.3 rpi4 1.35.1", "fleet").await?;
    let info = workstation.run("rauc info --keyring fleet/update.crt next.raucb").await?;
    for text in ["'hibernal-rpi4'", "'1.2.3'", "'kubernetes-1.35.1'", "verity", "00:00:00 1970", "00:00:00 9999"] {
        assert!(info.contains(text), "{text} is not in {info}");
    }
    workstation.run("hibernal init other").await?;
    workstation.refuses("rauc info --keyring other/update.crt next.raucb", "signature verification failed").await?;

    assert_eq!(workstation.run("hibernal os bundle stub.img").await?, "hibernal-rpi4-1.2.3.raucb");
    workstation.refuses("hibernal os bundle stub.img --out next.bin", "must end in .raucb").await?;
    workstation.refuses("hibernal os bundle next.raucb", "is not a Hibernal image").await?;
    let before = workstation.run("cksum next.raucb; ls -A").await?;
    workstation
        .refuses("cp other/update.key fleet; hibernal os bundle stub.img --out next.raucb", "rauc failed")
        .await?;
    assert_eq!(workstation.run("cksum next.raucb; ls -A").await?, before);
    Ok(())
}

#[tokio::test]
async fn an_older_fleet_gains_an_update_key_once_and_its_devices_get_the_certificate() -> Result<()> {
    let workstation = Workstation::new().await?;
    let signing =
        workstation.run("rm fleet/update.*; printf /signing.key >fleet/.gitignore; cat fleet/signing.key").await?;
    assert!(workstation.run("hibernal init").await?.starts_with("added update.key"));
    assert_eq!(workstation.run("cat fleet/signing.key").await?, signing);
    assert_eq!(
        workstation.run("stat -c %a fleet/update.key; cat fleet/.gitignore").await?,
        "600\n/signing.key\n/update.key"
    );
    workstation.refuses("hibernal init", "is a fleet folder already").await?;

    let certificate = workstation.read("fleet/update.crt")?;
    workstation.write_on_windows("fleet/update.crt", &certificate)?;
    workstation.run("mkdir boot; hibernal configure boot --name shed --channel https://updates.test/stable").await?;
    let config = hibernal_config::Config::read(&workstation.path("boot/hibernal.yaml"))?;
    assert_eq!(config.update_certificates.iter().map(|it| it.to_pem()).collect::<Vec<_>>(), [certificate]);
    assert_eq!(config.channel.as_deref(), Some("https://updates.test/stable"));
    workstation.refuses("rm fleet/update.crt; hibernal init", "update.crt is missing").await
}

#[tokio::test]
async fn a_channel_keeps_the_newest_update_of_each_board_and_kubernetes_minor_version() -> Result<()> {
    let workstation = Workstation::new().await?;
    for release in ["2.0.0 rpi4 1.35.0", "2.1.0 rpi4 1.35.2", "3.0.0 rpi4 1.36.0", "2.0.0 x86_64 1.35.0"] {
        stub::make(&workstation, "next", release, "fleet").await?;
        workstation.run("hibernal publish next.raucb stable").await?;
    }
    stub::make(&workstation, "next", "2.0.1 rpi4 1.35.0", "fleet").await?;
    workstation.refuses("hibernal publish next.raucb stable", "offers version 2.1.0 already").await?;
    workstation.refuses("truncate -s -9 next.raucb; hibernal publish next.raucb stable", "is cut short").await?;
    let channel: Value = serde_json::from_str(&workstation.read("stable/channel.json")?)?;
    let offers = channel["systems"].as_array().into_iter().flatten();
    let offers: Vec<_> =
        offers.map(|offer| format!("{} {}", offer["board"], offer["version"]).replace('"', "")).collect();
    assert_eq!(offers, ["rpi4 2.1.0", "rpi4 3.0.0", "x86_64 2.0.0"]);
    Ok(())
}
