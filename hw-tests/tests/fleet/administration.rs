//! Keys, grants and channels, as far as they need no device.

use anyhow::{Context, Result};
use hibernal_config::Config;
use hibernal_config::signed::{Envelope, Request};
use hibernal_hw_tests::repository;

use crate::workstation::Workstation;

const ADD: &str = "hibernal configure \"$(mktemp -dp .)\"";

fn record(workstation: &Workstation, name: &str) -> Result<Config> {
    Ok(Config::read(&workstation.path(&format!("fleet/devices/{name}/hibernal.yaml")))?)
}

/// What `device` makes of the request that `command` puts on a stick.
async fn after(workstation: &Workstation, device: &Config, command: &str) -> Result<Config> {
    let script =
        format!("rm -rf stick; mkdir stick; hibernal {command} --stick stick >&2; cat stick/{}-*", device.name);
    let envelope = Envelope::parse(&workstation.run(&script).await?).map_err(anyhow::Error::msg)?;
    let Request::Change { fields, .. } = envelope.open(device).map_err(anyhow::Error::msg)? else { panic!() };
    let changed = hibernal_config::live::with(device, &fields).map_err(anyhow::Error::msg)?;
    assert!(envelope.is_signed_by(&changed.update_certificates));
    Ok(changed)
}

#[tokio::test]
async fn new_keys_keep_the_old_ones_and_the_address_and_say_what_is_still_trusted() -> Result<()> {
    let workstation = Workstation::new().await?;
    workstation.run(&format!("{ADD} --name shed --server shed.example:7443")).await?;
    let old = workstation.run("cd fleet/devices/shed; cat hibernal.yaml kubeconfig").await?;
    let said = workstation.run(&format!("{ADD} --name shed --replace --new-keys 2>&1")).await?;
    assert!(said.contains("still trusts the fleet's signing key") && said.contains("hibernal keys rotate"), "{said}");
    assert_eq!(workstation.run("cd fleet/devices/shed/replaced/*; cat hibernal.yaml kubeconfig").await?, old);
    assert!(!old.contains(&record(&workstation, "shed")?.seed.context("no seed")?.token));
    assert!(workstation.read("fleet/kubeconfig")?.contains("https://shed.example:7443"));
    Ok(())
}

#[tokio::test]
async fn a_device_that_missed_a_rotation_takes_the_revocation_and_is_listed_until_it_is_seen() -> Result<()> {
    let workstation = Workstation::new().await?;
    workstation.run(&format!("{ADD} --name shed")).await?;
    let (flashed, listed) =
        (record(&workstation, "shed")?, "hibernal keys ls | tail -n +2 | awk '{ print $3, $4 }' | sort | xargs");
    let (signing, update) = (flashed.trusted_keys[0].fingerprint(), flashed.update_certificates[0].fingerprint());
    workstation.refuses(&format!("hibernal keys revoke {signing} --stick ."), "keys rotate").await?;
    workstation.refuses("hibernal keys revoke 0123 --stick .", "neither the fleet nor a device").await?;
    workstation.run(&format!("hibernal keys rotate --stick .; hibernal keys rotate update --stick .; hibernal keys revoke {signing} --stick .")).await?;
    let told = after(&workstation, &flashed, &format!("keys revoke {update}")).await?;
    workstation.run(&format!("{ADD} --name barn")).await?;
    let new = record(&workstation, "barn")?;
    assert_eq!((&told.trusted_keys, &told.update_certificates), (&new.trusted_keys, &new.update_certificates));
    assert!(new.trusted_keys.len() == 1 && new.trusted_keys != flashed.trusted_keys);
    assert_eq!(workstation.run(listed).await?, "current all current all revoked shed revoked shed");
    workstation.refuses(&format!("{ADD} --name loft --trust fleet/keys/{signing}.pub"), "has been revoked").await
}

#[tokio::test]
async fn a_grant_is_never_the_same_user_twice_and_a_revoked_nodes_name_is_not_used_again() -> Result<()> {
    let workstation = Workstation::new().await?;
    workstation
        .run(&format!(
            "{ADD} --name shed --address 192.0.2.1/24; {ADD} --name barn --join shed; {ADD} --name loft --join shed"
        ))
        .await?;
    let shed = record(&workstation, "shed")?;
    let first = after(&workstation, &shed, "access grant ada --role admin").await?.access.people;
    workstation.refuses("hibernal access grant ada --role viewer --stick . --out other", "has a grant already").await?;
    assert!(after(&workstation, &shed, "access revoke ada").await?.access.people.is_empty());
    let second = after(&workstation, &shed, "access grant ada --role admin --out again").await?.access.people;
    assert!(first.len() == 1 && second.len() == 1 && first != second);

    let nodes = after(&workstation, &shed, "access revoke barn --node").await?.access.nodes;
    assert_eq!(nodes.context("no list")?, ["loft", "shed"]);
    workstation.run("hibernal access ls | grep '^barn *revoked node *- *shed'").await?;
    workstation.refuses(&format!("{ADD} --name barn --replace"), "was revoked").await?;
    workstation.refuses("hibernal access revoke shed --node", "is a server").await?;
    workstation.refuses("hibernal config apply shed --address 192.0.2.9/24 --stick .", "barn has joined shed").await
}

#[tokio::test]
async fn the_first_releases_record_is_listed_and_changed_as_it_is() -> Result<()> {
    let (workstation, released) =
        (Workstation::new().await?, repository().join("hw-tests/fixtures/33794a9/hibernal.yaml"));
    workstation
        .run(&format!(
            "mkdir -p fleet/devices/shed; cp '{}' fleet/devices/shed; hibernal kubeconfig",
            released.display()
        ))
        .await?;
    workstation
        .run("hibernal fleet ls --offline -o json | grep 192.0.2.20/24; hibernal keys ls; hibernal access ls")
        .await?;
    assert_eq!(workstation.read("fleet/devices/shed/hibernal.yaml")?, std::fs::read_to_string(&released)?);
    // The fixture has no secret update key, so the device is taken to trust this fleet's.
    let update_certificates = hibernal_config::Certificate::read(&workstation.path("fleet/update.crt"))?;
    let device = Config { update_certificates, ..Config::read(&released)? };
    let changed = after(&workstation, &device, "config apply --value 'a=b\n\"c\"' --address 192.0.2.21/24").await?;
    assert_eq!((&*changed.values["a"], &changed.channel, &changed.seed), ("b\n\"c\"", &device.channel, &device.seed));
    assert_eq!(record(&workstation, "shed")?.values, changed.values);
    assert!(workstation.read("fleet/kubeconfig")?.contains("https://192.0.2.21:6443"));
    Ok(())
}

#[tokio::test]
async fn what_a_channel_offers_is_promoted_and_withdrawn() -> Result<()> {
    let workstation = Workstation::new().await?;
    for name in ["one", "two"] {
        workstation.small_bundle(name, "fleet/signing.key").await?;
        workstation.run(&format!("hibernal publish {name}.hib beta")).await?;
    }
    let offers = async |script: &str| {
        workstation
            .run(&format!("{script} >&2; hibernal channel ls stable | tail -n +2 | cut -d ' ' -f 1 | xargs"))
            .await
    };
    assert_eq!(offers("hibernal channel promote beta stable two").await?, "two");
    assert_eq!(offers("hibernal channel promote beta stable").await?, "two one");
    assert_eq!(offers("cmp one.hib stable/one-*; hibernal channel withdraw stable two").await?, "one");
    workstation.refuses("hibernal channel withdraw stable two", "does not offer \"two\"").await?;
    workstation
        .refuses(
            "echo >>beta/$(ls beta | grep two); hibernal channel promote beta stable two",
            "not what the channel lists",
        )
        .await
}
