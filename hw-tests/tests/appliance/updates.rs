//! One device through every kind of OS update. A boot takes minutes, so they are one story.

use std::fs;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::Port;
use serde_json::{Value, json};

use crate::machine::{LEAN, Machine, NO_PODS, image};
use crate::ring::{self, patiently};
use crate::systems::{self, FLASHED, NEXT};
use crate::workstation::Workstation;
use crate::{checks, sticks, stub};

/// The versions of the faulty updates.
const PANICS: &str = "101.0.0";
const UNHEALTHY: &str = "102.0.0";
const TOKEN: &str = "/var/lib/rancher/k3s/server/token";
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

#[tokio::test]
async fn updates_are_refused_kept_or_rolled_back() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    ring::bundle(&workstation, "fleet/signing.key", "x86_64").await?;
    let flags = format!("--name shed {NO_PODS} --bundle ring.hib --server {}", port.address());
    workstation.run(&format!("hibernal flash {} disk.img {flags}", image()?)).await?;
    let refusals = make_updates(&workstation).await?;
    let story = async |machine: &mut Machine| {
        systems::reaches(&workstation, "Idle", FLASHED).await?;
        ring::reconciles(&workstation).await?;
        note(&workstation, "kept").await?;
        a_sound_update_is_kept(&workstation, machine).await?;
        wrong_updates_are_refused(&workstation, machine, &refusals).await?;
        the_previous_version_can_be_staged_and_dropped(&workstation).await?;
        a_kernel_that_does_not_boot_is_rolled_back(machine).await?;
        an_unhealthy_system_is_rolled_back_with_its_datastore(&workstation, machine).await
    };
    Machine::new(&workstation, &port, "", LEAN).await?.session(story).await
}

/// Makes every update and both sticks. Gives the files that must be refused, each with the cause.
async fn make_updates(workstation: &Workstation) -> Result<Vec<(String, &'static str)>> {
    let version = workstation.run("kube-apiserver --version").await?;
    let minor: u32 = version.split('.').nth(1).context("no minor version")?.parse()?;
    let release = |version: &str, board: &str, ahead: u32| format!("{version} {board} 1.{}.0", minor + ahead);

    systems::make(workstation, NEXT, &[]).await?;
    // The first process ends at once, at which the kernel panics.
    let arguments = "set arguments=\"console=ttyS0 quiet panic=1 rdinit=/bin/busybox\"\n";
    let panics = systems::make(workstation, PANICS, &[("boot/arguments.cfg", arguments)]).await?;
    let newer =
        json!({"version": UNHEALTHY, "board": "x86_64", "kubernetes": format!("1.{}.0", minor + 1)}).to_string();
    let faults = [
        ("usr/lib/hibernal/os.json", newer.as_str()),
        ("etc/systemd/system/hibernald.service.d/fault.conf", "[Service]\nExecStart=\nExecStart=/bin/sh -c 'exit 3'\n"),
        systems::VERDICT_ON_REQUEST,
    ];
    systems::make(workstation, UNHEALTHY, &faults).await?;
    // Under this name the daemon leaves it to the test.
    workstation.run(&format!("mv {UNHEALTHY}.raucb {UNHEALTHY}.later")).await?;
    systems::stick(workstation, "faulty", &[&panics, "*.later"]).await?;

    workstation.run("hibernal init strangers").await?;
    let mut refusals = Vec::new();
    for (name, release, fleet, cause) in [
        ("unsigned", release("200.0.0", "x86_64", 0), "fleet", "is not signed with this device's update certificate"),
        (
            "foreign",
            release("200.0.0", "x86_64", 0),
            "strangers",
            "is not signed with this device's update certificate",
        ),
        ("relabelled", release("200.0.0", "x86_64", 0), "fleet", "is not signed with this device's update certificate"),
        ("altered", release("200.0.0", "x86_64", 0), "fleet", "was altered or damaged after it was signed"),
        ("older", release("99.0.0", "x86_64", 0), "fleet", "is older than the running"),
        ("board", release("200.0.0", "rpi4", 0), "fleet", "is for the board rpi4"),
        ("skipping", release("200.0.0", "x86_64", 2), "fleet", "Kubernetes cannot skip"),
    ] {
        let file = stub::make(workstation, name, &release, fleet).await?;
        let mut bytes = fs::read(workstation.path(&file))?;
        let signature = u64::from_be_bytes(*bytes.last_chunk().context("it is empty")?) as usize + 8;
        let label = bytes.windows(11).rposition(|text| text == b"version=200").unwrap_or_default();
        match name {
            "unsigned" => bytes.truncate(bytes.len() - signature),
            "relabelled" => bytes[label + 8] = b'3',
            "altered" => bytes[250_000] ^= 1,
            _ => {}
        }
        workstation.write(&file, bytes)?;
        refusals.push((file, cause));
    }
    systems::stick(workstation, "wrong", &refusals.iter().map(|(file, _)| file.as_str()).collect::<Vec<_>>()).await?;
    Ok(refusals)
}

async fn a_sound_update_is_kept(workstation: &Workstation, machine: &mut Machine) -> Result<()> {
    machine.run(&format!("echo before >{TOKEN}")).await?;
    let kubeconfig = workstation.read("fleet/kubeconfig")?;
    let day = workstation.run("LC_ALL=C date -u -d '3 days' +%a").await?;
    workstation.run(&format!("hibernal os window 02:00-03:00 --days {day}")).await?;
    ring::managed(workstation).await?;
    let said =
        timed("the update is sent and written", workstation.run(&format!("hibernal os upgrade {NEXT}.raucb"))).await?;
    ensure!(said.contains("waiting for the maintenance window"), "{said}");
    machine.run("! systemctl is-active rauc.service").await?;

    workstation.run("hibernal os window any").await?;
    machine.shows(&format!("Hibernal {NEXT} for")).await?;
    let os = systems::reaches(workstation, "Idle", NEXT).await?;
    ensure!(os["slot"] == "B" && os["previousVersion"] == FLASHED, "{os}");
    machine.run(&format!("grep rauc.slot=B /proc/cmdline && grep '^{NEXT} for' /usr/lib/hibernal/release")).await?;
    ensure!(workstation.read("fleet/kubeconfig")? == kubeconfig);
    ensure!(notes(workstation).await? == ["kept"]);
    ring::works(workstation).await?;
    checks::no_unit_has_failed(machine).await?;
    println!("{}", workstation.run("kubectl get devices").await?);
    Ok(())
}

async fn wrong_updates_are_refused(
    workstation: &Workstation,
    machine: &mut Machine,
    refusals: &[(String, &str)],
) -> Result<()> {
    sticks::plug(machine, "wrong").await?;
    for (file, cause) in refusals {
        let read = format!("cat /var/lib/hibernal/sideload/sd*/{file}.result");
        let outcome = patiently(&format!("{file} has a result"), async || machine.run(&read).await).await?;
        let outcome: Value = serde_json::from_str(&outcome)?;
        println!("{}", outcome["reason"]);
        ensure!(outcome["ok"] == false && outcome["reason"].to_string().contains(cause), "{file}: {outcome}");
    }
    sticks::pull(machine, &["wrong"]).await?;
    let os = systems::reaches(workstation, "Idle", NEXT).await?;
    ensure!(os["previousVersion"] == FLASHED && os["stagedVersion"].is_null(), "the other slot was touched: {os}");
    Ok(())
}

/// Booting the old slot on trial would be one more update, so another node has the turn.
async fn the_previous_version_can_be_staged_and_dropped(workstation: &Workstation) -> Result<()> {
    workstation
        .write("other.yaml", "{apiVersion: hibernal.dev/v1alpha1, kind: Device, metadata: {name: other}, spec: {}}")?;
    let turn = r#"kubectl patch lease hibernal-os-update -n kube-system -p '{"spec": {"holderIdentity": "other"}}'"#;
    workstation.run(&format!("kubectl create --validate=false -f other.yaml; {turn}")).await?;
    workstation.run("hibernal os rollback --node shed --no-wait").await?;
    let os = systems::reaches(workstation, "Waiting", NEXT).await?;
    ensure!(os["stagedVersion"] == FLASHED && os["waitingFor"] == "Turn", "{os}");
    workstation.run("hibernal os cancel --node shed; kubectl delete device other --wait=false").await?;
    systems::reaches(workstation, "Idle", NEXT).await?;
    note(workstation, "later").await
}

async fn a_kernel_that_does_not_boot_is_rolled_back(machine: &mut Machine) -> Result<()> {
    sticks::plug(machine, "faulty").await?;
    let panics = || machine.console().matches("] Kernel panic").count();
    for tries in 1..=3 {
        patiently("the kernel panics", async || (panics() >= tries).then_some(()).context("not yet")).await?;
    }
    machine.shows(&format!("version {PANICS} was rolled back: its kernel did not boot")).await?;
    ensure!(panics() == 3, "it was tried {} times", panics());
    Ok(())
}

async fn an_unhealthy_system_is_rolled_back_with_its_datastore(
    workstation: &Workstation,
    machine: &mut Machine,
) -> Result<()> {
    switch_at_once(machine, UNHEALTHY).await?;
    machine.shows(&format!("Hibernal {UNHEALTHY} for")).await?;
    patiently("the new system's API server stores a note", async || note(workstation, "doomed").await).await?;
    let failing = "journalctl -b -o cat -u hibernald | grep -q status=3";
    patiently("hibernald fails", async || machine.run(failing).await).await?;
    machine.run(&format!("echo after >{TOKEN}; touch /run/judge")).await?;
    machine.shows(&format!("version {UNHEALTHY} was rolled back: it was not healthy")).await?;

    let os = systems::reaches(workstation, "RolledBack", NEXT).await?;
    println!("{os}");
    let reason = os["failure"]["reason"].as_str().unwrap_or_default();
    ensure!(os["slot"] == "B" && os["failure"]["version"] == UNHEALTHY, "{os}");
    ensure!(reason.contains("not healthy") && reason.contains("hibernald") && reason.contains("datastore is restored"));
    ensure!(notes(workstation).await? == ["kept", "later"] && machine.run(&format!("cat {TOKEN}")).await? == "before");
    ring::reconciles(workstation).await?;
    let result = format!("grep 'was rolled back' /var/lib/hibernal/sideload/sd*/{PANICS}.raucb.result");
    patiently("the stick that stayed in is not tried again", async || machine.run(&result).await).await?;
    checks::no_unit_has_failed(machine).await
}

/// Asks for the two steps as `hibernald` would, which saves waiting for the API server.
async fn switch_at_once(machine: &mut Machine, version: &str) -> Result<()> {
    let find = format!("ls /var/lib/hibernal/sideload/sd*/{version}.later");
    let file = patiently("the stick is mounted", async || machine.run(&find).await).await?;
    // Otherwise the daemon might come up meanwhile, and switch by itself.
    machine.run("systemctl stop hibernald hibernal-access k3s").await?;
    for request in [json!({"InstallOs": {"file": file, "urgent": true, "retry": true}}), json!("SwitchOs")] {
        let answer = machine.run(&format!("echo '{request}' | hibernal-device errand")).await?;
        ensure!(answer.contains(r#"{"Done""#), "{answer}");
    }
    Ok(())
}

async fn note(workstation: &Workstation, name: &str) -> Result<()> {
    workstation.write("note.json", json!({"metadata": {"name": name, "labels": {"note": ""}}}).to_string())?;
    workstation.run(&format!("kubectl create --raw {CONFIG_MAPS} -f note.json --request-timeout 60s")).await.map(drop)
}

async fn notes(workstation: &Workstation) -> Result<Vec<String>> {
    let list = workstation.run(&format!("kubectl get --raw '{CONFIG_MAPS}?labelSelector=note'")).await?;
    let list: Value = serde_json::from_str(&list)?;
    let items = list["items"].as_array().into_iter().flatten();
    Ok(items.filter_map(|item| Some(item["metadata"]["name"].as_str()?.to_owned())).collect())
}

async fn timed<T>(what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let start = std::time::Instant::now();
    work.await.inspect(|_| println!("{:4} s  {what}", start.elapsed().as_secs()))
}
