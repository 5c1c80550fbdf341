//! Seeded power cuts. This is `make test-power-cuts`.
//!
//! The cuts form one chain on one disk: the boot that recovers from a cut is the scene of the next. `PHASES` picks
//! some of the [`PHASES`], and `SEED` decides at which write each cut falls and what the disk's cache loses.

use std::env;

use anyhow::{Result, anyhow, ensure};
use hibernal_hw_tests::Guest;
use serde_json::Value;

use crate::ring::patiently;
use crate::site::{Site, make_release};
use crate::systems::{self, NEXT};
use crate::volatile::{Sign, writes};
use crate::{recovery, sticks};

const PHASES: [&str; 5] = ["first-boot", "sideload", "swap", "update", "recovery"];

#[tokio::test]
async fn the_device_comes_back_from_every_cut_with_all_that_it_acknowledged() -> Result<()> {
    let setting = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let seed = setting("SEED").map_or(Ok(1), |seed| seed.parse())?;
    let phases = setting("PHASES").unwrap_or(PHASES.join(","));
    let phases: Vec<_> = phases.split(',').collect();
    ensure!(phases.iter().all(|phase| PHASES.contains(phase)), "PHASES takes some of {}", PHASES.join(","));
    println!("seed {seed}, phases {phases:?}");

    let mut site = Site::new(seed).await?;
    let chain = async {
        if phases.contains(&"first-boot") {
            first_boot(&mut site).await?;
        }
        site.comes_back().await?;
        for phase in &phases {
            match *phase {
                "sideload" => sideload(&mut site).await?,
                "swap" => swap(&mut site).await?,
                "update" => update(&mut site).await?,
                "recovery" => recovery::phase(&mut site).await?,
                _ => {}
            }
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = chain => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    match outcome {
        Ok(()) => Ok(()),
        Err(error) => Err(site.explain(error).await),
    }
}

/// Each boot gets one step further than the last.
async fn first_boot(site: &mut Site) -> Result<()> {
    let steps = [
        ("making the data partition", Sign::Within(site.partition(4).await?), 6),
        ("entering it in the partition table", writes("EFI PART"), 2),
        ("storing the authorities", writes("PRIVATE KEY"), 20),
        ("storing the configuration", writes("agentToken"), 2),
        ("wiping the boot partition", Sign::Erases("PRIVATE KEY".into()), 1),
        ("renaming the slots", writes("EFI PART"), 3),
        ("making the datastore", writes("CREATE TABLE kine"), 4),
    ];
    for (moment, sign, spread) in steps {
        // A late cut may have let the last boot finish this step too.
        site.arm(vec![sign, writes("/registry/")], spread);
        site.outage(moment).await?;
    }
    site.arm(vec![writes("/registry/serviceaccounts/hibernal-test/ring")], 10);
    site.outage("installing the first bundle").await
}

async fn sideload(site: &mut Site) -> Result<()> {
    type Moment = (&'static str, Option<fn(u16) -> Sign>, u32);
    let moments: [Moment; 4] = [
        ("storing a stick's module", Some(|version| writes(&Guest::Rust(version).marker())), 3),
        ("applying its objects", Some(|version| writes(&format!("/configmaps/default/release-{version}"))), 6),
        ("committing the install", Some(|_| writes(r#""step":{"prune""#)), 4),
        ("just after the acknowledgement", None, 0),
    ];
    for (moment, sign, spread) in moments {
        let version = site.release + 1;
        let stick = make_release(&site.workstation, version).await?;
        sticks::make(&site.workstation, &stick, "fat", false).await?;
        site.note().await?;
        if let Some(sign) = sign {
            site.arm(vec![sign(version)], spread);
        }
        sticks::plug(site.machine().await?, &stick).await?;
        if sign.is_none() {
            sticks::installed(site.machine().await?, &stick).await?;
            site.note().await?;
            site.disk.fail();
        }
        site.outage(moment).await?;

        // The stick is gone when the power returns. An install that it has no result for may hold or not, but whole.
        let result = site.workstation.run(&format!("mtype -i {stick}.stick ::{stick}.hib.result")).await;
        let acknowledged = sign.is_none() || result.is_ok_and(|result| result.contains(r#""ok": true"#));
        if acknowledged || site.installed().await? == u64::from(version) {
            site.release = version;
        }
        site.comes_back().await?;
    }
    Ok(())
}

async fn swap(site: &mut Site) -> Result<()> {
    for (moment, spread) in [("writing an operator's memory", 0), ("indexing what was swapped out", 6)] {
        site.note().await?;
        site.arm(vec![Sign::Noise], spread);
        // A new instance has all of its memory to write. The command may outlast the power.
        let restart = site.workstation.command("exec hibernal restart ring -n hibernal-test")?;
        let _restart = hibernal_hw_tests::Process::spawn(restart, &site.workstation.path("restart.log"))?;
        site.outage(moment).await?;
        site.comes_back().await?;
    }

    let instance = "kubectl get --raw /apis/manage.hibernal.dev/v1alpha1/namespaces/hibernal-test/instances/ring";
    let asleep = format!("{instance} | grep Swapped");
    patiently("the operator is swapped out", async || site.workstation.run(&asleep).await).await?;
    site.note().await?;
    site.arm(vec![writes("/hibernal-test-out/last-words")], 1);
    let object =
        "{apiVersion: ring.hibernal.dev/v1, kind: TestResource, metadata: {name: last-words}, spec: {nonce: 1}}";
    site.workstation.write("wake.yaml", object)?;
    site.workstation.run("kubectl create --validate=false -n hibernal-test -f wake.yaml").await?;
    site.outage("just after swapping in").await?;
    site.comes_back().await?;
    let copy = "kubectl get testresource last-words -n hibernal-test-out";
    patiently("the interrupted work is done", async || site.workstation.run(copy).await).await.map(drop)
}

async fn update(site: &mut Site) -> Result<()> {
    let file = systems::make(&site.workstation, NEXT, &[]).await?;
    systems::stick(&site.workstation, "update", &[&file]).await?;
    let old = verdict(site).await?;

    site.note().await?;
    site.arm(vec![Sign::Within(site.partition(3).await?)], 60);
    sticks::plug(site.machine().await?, "update").await?;
    site.outage("writing the other slot").await?;
    site.comes_back().await?;
    let now = verdict(site).await?;
    ensure!(now["version"] == old["version"] && now["stagedVersion"].is_null(), "half a system counts: {now}");

    // From here the device must carry on by itself, without the stick.
    site.note().await?;
    let steps = [
        ("arming the switch", "tries=3", 1),
        ("counting a try in GRUB", "tries=2", 0),
        ("starting the system on trial", "/registry/", 20),
        ("marking the slot good", "good=B", 1),
    ];
    for (position, (moment, text, spread)) in steps.into_iter().enumerate() {
        site.arm(vec![writes(text)], spread);
        if position == 0 {
            sticks::plug(site.machine().await?, "update").await?;
        }
        site.outage(moment).await?;
    }
    site.comes_back().await?;
    let now = verdict(site).await?;
    println!("{now}");
    // The last three cuts may have spent all three tries.
    let spent = now["failure"]["reason"].as_str().is_some_and(|reason| reason.contains("lost power"));
    ensure!(now["version"] == NEXT || (spent && now["version"] == old["version"]), "{now}");
    Ok(())
}

/// The state of the operating system, once no update is under way.
async fn verdict(site: &Site) -> Result<Value> {
    patiently("no update is under way", async || {
        let device = site.workstation.run("kubectl get --raw /apis/hibernal.dev/v1alpha1/devices/shed").await?;
        let os = serde_json::from_str::<Value>(&device)?["status"]["os"].take();
        ensure!(os["phase"] == "Idle" || os["phase"] == "RolledBack", "{os}");
        Ok(os)
    })
    .await
}
