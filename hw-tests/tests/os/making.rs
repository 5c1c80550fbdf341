//! The update key, `hibernal os bundle`, and publishing to a channel.

use anyhow::Result;
use serde_json::Value;

use crate::desk::Desk;
use crate::hollow;

#[tokio::test]
async fn rauc_accepts_an_update_under_its_fleets_certificate_at_any_time_and_under_no_other() -> Result<()> {
    let desk = Desk::new().await?;
    hollow::make(&desk, "next", "1.2.3 rpi4 1.35.1", "fleet").await?;
    let info = desk.run("rauc info --keyring fleet/update.crt next.raucb").await?;
    for text in ["'hibernal-rpi4'", "'1.2.3'", "'kubernetes-1.35.1'", "verity", "00:00:00 1970", "00:00:00 9999"] {
        assert!(info.contains(text), "{text} is not in {info}");
    }
    desk.run("hibernal init other").await?;
    desk.refuses("rauc info --keyring other/update.crt next.raucb", "signature verification failed").await?;

    assert_eq!(desk.run("hibernal os bundle hollow.img").await?, "hibernal-rpi4-1.2.3.raucb");
    desk.refuses("hibernal os bundle hollow.img --out next.bin", "must end in .raucb").await?;
    desk.refuses("hibernal os bundle next.raucb", "is not a Hibernal image").await?;
    let before = desk.run("cksum next.raucb; ls -A").await?;
    desk.refuses("cp other/update.key fleet; hibernal os bundle hollow.img --out next.raucb", "rauc failed").await?;
    assert_eq!(desk.run("cksum next.raucb; ls -A").await?, before);
    Ok(())
}

#[tokio::test]
async fn an_older_fleet_gains_an_update_key_once_and_its_devices_get_the_certificate() -> Result<()> {
    let desk = Desk::new().await?;
    let signing = desk.run("rm fleet/update.*; printf /signing.key >fleet/.gitignore; cat fleet/signing.key").await?;
    assert!(desk.run("hibernal init").await?.starts_with("added update.key"));
    assert_eq!(desk.run("cat fleet/signing.key").await?, signing);
    assert_eq!(desk.run("stat -c %a fleet/update.key; cat fleet/.gitignore").await?, "600\n/signing.key\n/update.key");
    desk.refuses("hibernal init", "is a fleet folder already").await?;

    let certificate = desk.read("fleet/update.crt")?;
    desk.write_on_windows("fleet/update.crt", &certificate)?;
    desk.run("mkdir boot; hibernal configure boot --name shed --channel https://updates.test/stable").await?;
    let config = hibernal_config::Config::read(&desk.path("boot/hibernal.yaml"))?;
    assert_eq!(config.update_certificates.iter().map(|it| it.to_pem()).collect::<Vec<_>>(), [certificate]);
    assert_eq!(config.channel.as_deref(), Some("https://updates.test/stable"));
    desk.refuses("rm fleet/update.crt; hibernal init", "update.crt is missing").await
}

#[tokio::test]
async fn a_channel_keeps_the_newest_update_of_each_board_and_kubernetes_minor_version() -> Result<()> {
    let desk = Desk::new().await?;
    for release in ["2.0.0 rpi4 1.35.0", "2.1.0 rpi4 1.35.2", "3.0.0 rpi4 1.36.0", "2.0.0 x86_64 1.35.0"] {
        hollow::make(&desk, "next", release, "fleet").await?;
        desk.run("hibernal publish next.raucb stable").await?;
    }
    hollow::make(&desk, "next", "2.0.1 rpi4 1.35.0", "fleet").await?;
    desk.refuses("hibernal publish next.raucb stable", "offers version 2.1.0 already").await?;
    desk.refuses("truncate -s -9 next.raucb; hibernal publish next.raucb stable", "is cut short").await?;
    let channel: Value = serde_json::from_str(&desk.read("stable/channel.json")?)?;
    let offers = channel["systems"].as_array().into_iter().flatten();
    let offers: Vec<_> =
        offers.map(|offer| format!("{} {}", offer["board"], offer["version"]).replace('"', "")).collect();
    assert_eq!(offers, ["rpi4 2.1.0", "rpi4 3.0.0", "x86_64 2.0.0"]);
    Ok(())
}
