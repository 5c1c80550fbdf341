//! What a device takes of its memory and of its disk's life. This is `make test-footprint`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, Port, digest, eventually_within};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::machine::{LEAN, Machine, NO_PODS, image};
use crate::node::{ROOMY, is_ready};
use crate::operators::APPLY;
use crate::ring::{self, SLOW, patiently};
use crate::workstation::Workstation;
use crate::{checks, sticks, systems};

const MOST_MEMORY_MIB: u64 = 320;
const MOST_DAILY_MIB: f64 = 200.0;
const BACKUPS_A_DAY: f64 = 4.0;
const USED_MIB: &str = "awk '/^MemTotal/ { all = $2 } /^MemAvailable/ { print int((all - $2) / 1024) }' /proc/meminfo";
const MINUTE: Duration = Duration::from_secs(60);

fn length() -> Duration {
    MINUTE * std::env::var("MINUTES").ok().and_then(|text| text.parse().ok()).unwrap_or(30)
}

#[tokio::test]
async fn the_operators_only_profile_runs_23_operators_in_512_mib() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    let flags = format!("--name shed {NO_PODS} --server {}", port.address());
    workstation.run(&format!("hibernal flash {} disk.img {flags}", image()?)).await?;
    let guests: Vec<_> = (0..20).map(Guest::Rust).chain((0..3).map(Guest::Go)).collect();
    make_chain(&workstation, &guests).await?;
    let story = async |machine: &mut Machine| {
        ring::managed(&workstation).await?;
        idle_memory(machine).await?;
        a_bundle_with_pods_is_refused(&workstation).await?;
        sticks::plug(machine, "chain").await?;
        sticks::installed(machine, "chain").await?;
        sticks::pull(machine, &["chain"]).await?;

        let run = "systemctl show --value -p InvocationID hibernald";
        let (began, mut laps, first_run) = (Instant::now(), 0, machine.run(run).await?);
        while began.elapsed() < length() {
            let next = Instant::now() + MINUTE;
            lap(&workstation, guests.len(), laps).await?;
            laps += 1;
            tokio::time::sleep_until(next).await;
            println!("{} MiB in use", machine.run(USED_MIB).await?);
        }
        let used = idle_memory(machine).await?;
        let rows: Vec<Value> = serde_json::from_str(&workstation.run("hibernal ls -A -o json").await?)?;
        let sound = rows.iter().filter(|row| row["ready"] == true && row["restarts"] == 0).count();
        println!(
            "{laps} laps in {} s; {sound} operators are Ready and have never restarted",
            began.elapsed().as_secs()
        );
        ensure!(machine.run(run).await? == first_run, "the daemon or the machine has restarted");
        machine.run("grep -x 'oom_kill 0' /proc/vmstat").await?;
        checks::no_unit_has_failed(machine).await?;
        ensure!(sound == guests.len() && used <= MOST_MEMORY_MIB, "{used} MiB are in use, by {rows:?}");
        Ok(())
    };
    Machine::new(&workstation, &port, "", &format!("{LEAN} -m 512")).await?.session(story).await
}

#[tokio::test]
async fn an_idle_full_node_spares_its_disk() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    ring::bundle(&workstation, "fleet/signing.key", "x86_64").await?;
    let flags = format!("--name shed --address 10.0.2.15/24 --bundle ring.hib --server {}", port.address());
    workstation.run(&format!("hibernal flash {} disk.img {flags}", image()?)).await?;
    let story = async |machine: &mut Machine| {
        is_ready(&workstation, "shed").await?;
        ring::works(&workstation).await?;
        let resolver = "kubectl wait -n kube-system deployment/coredns --for condition=Available";
        patiently("CoreDNS runs", async || workstation.run(resolver).await).await?;
        // A backup is counted as often as it runs, wherever its timer would fall.
        machine.run("systemctl stop hibernal-backup.timer && systemctl start hibernal-node").await?;
        sleep(2 * MINUTE).await;
        let start = written_mib(machine).await?;
        sleep(length()).await;
        let idle = written_mib(machine).await? - start;
        machine.run("systemctl start hibernal-backup").await?;
        let backup = written_mib(machine).await? - start - idle;
        let daily = idle * (24 * 60 * MINUTE).div_duration_f64(length()) + BACKUPS_A_DAY * backup;
        println!("{idle:.2} MiB in {:?} and {backup:.2} MiB for a backup make {daily:.0} MiB a day", length());
        idle_memory(machine).await?;
        ensure!(daily <= MOST_DAILY_MIB, "it writes {daily:.0} MiB a day");
        checks::no_unit_has_failed(machine).await
    };
    Machine::new(&workstation, &port, "", &format!("{LEAN} {ROOMY}")).await?.session(story).await
}

/// As QEMU counts it, once the device has written out what it holds.
async fn written_mib(machine: &mut Machine) -> Result<f64> {
    machine.run("sync").await?;
    let drives = machine.monitor("query-blockstats", json!({})).await?;
    let disk = drives.as_array().into_iter().flatten().find(|drive| drive["device"] == "drive");
    Ok(disk.and_then(|disk| disk["stats"]["wr_bytes"].as_f64()).context("no disk")? / f64::from(1 << 20))
}

/// The most of total less available, in MiB, in the second of two quiet minutes. Prints what it is made of.
async fn idle_memory(machine: &mut Machine) -> Result<u64> {
    let samples = machine.run(&format!("sleep 60; for _ in 1 2 3 4 5 6; do sleep 10; {USED_MIB}; done")).await?;
    let parts = "grep -E '^(Mem|Anon|Swap[TF]|SUnreclaim)' /proc/meminfo; cat /sys/block/zram0/mm_stat 2>/dev/null
        awk '/^Name/ { name = $2 } /^RssAnon/ && $2 > 3000 { print name, $2, $3 }' /proc/[0-9]*/status 2>/dev/null; true";
    println!("MiB in use: {}\n{}", samples.replace('\n', " "), machine.run(parts).await?);
    samples.lines().filter_map(|line| line.parse().ok()).max().context("no samples")
}

async fn a_bundle_with_pods_is_refused(workstation: &Workstation) -> Result<()> {
    let create = "hibernal bundle create --key fleet/signing.key --name web --version 1 --out web.hib web.yaml";
    workstation
        .run(&format!("kubectl create deployment web --image web --dry-run=client -o yaml >web.yaml; {create}"))
        .await?;
    workstation.refuses("hibernal push web.hib", "needs Pods, and this device runs only operators").await
}

/// Makes the stick `chain`, whose bundle has each guest copy from one namespace to the next, under the default policy.
async fn make_chain(workstation: &Workstation, guests: &[Guest]) -> Result<()> {
    let mut objects: Value = serde_saphyr::from_str(include_str!("ring.yaml"))?;
    let objects = objects["items"].as_array_mut().context("no items")?;
    let (mut operator, mut flags) = (objects.pop().context("no operator")?, String::new());
    operator["spec"]["idle"] = json!({});
    for (hop, guest) in guests.iter().enumerate() {
        let (module, file) = (guest.module()?, guest.file_name());
        operator["metadata"]["name"] = format!("ring-{hop}").into();
        operator["spec"]["module"]["digest"] = digest(&module).into();
        let variable = |name, stop| json!({"name": name, "value": format!("stop-{stop}")});
        operator["spec"]["env"] = json!([variable("IN_NAMESPACE", hop), variable("OUT_NAMESPACE", hop + 1)]);
        objects.push(operator.clone());
        workstation.write(&file, module)?;
        flags += &format!(" --module {file}");
    }
    let namespace =
        |stop| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": format!("stop-{stop}")}});
    objects.extend((0..=guests.len()).map(namespace));
    workstation.write("chain.json", json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())?;
    let create = "hibernal bundle create --key fleet/signing.key --name chain --version 1 --out chain.hib";
    workstation.run(&format!("{create} --precompile x86_64 {flags} chain.json")).await?;
    systems::stick(workstation, "chain", &["chain.hib"]).await
}

/// Sends a change through all the operators.
async fn lap(workstation: &Workstation, hops: usize, nonce: u32) -> Result<()> {
    let token = "apiVersion: ring.hibernal.dev/v1\nkind: TestResource\nmetadata: {name: token}";
    workstation.write("token.yaml", format!("{token}\nspec: {{nonce: {nonce}}}"))?;
    let began = Instant::now();
    workstation.run(&format!("{APPLY} token.yaml -n stop-0")).await?;
    let arrived = format!("kubectl wait testresource/token -n stop-{hops} --for jsonpath={{.spec.nonce}}={nonce}");
    eventually_within(SLOW, "a lap", async || workstation.run(&arrived).await).await?;
    println!("lap {nonce}: {} s", began.elapsed().as_secs());
    Ok(())
}
