//! One device on a [`Disk`] whose power can be cut, and all that it has acknowledged.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, Port, digest};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::machine::{LEAN, Machine, NO_PODS, image};
use crate::ring::{SLOW, patiently};
use crate::volatile::{Disk, Sign};
use crate::workstation::Workstation;
use crate::{checks, ring};

/// The disk that is served. `disk.img` stays as it was flashed, for `hibernal vm` to look at.
pub const LIVE: &str = "live.img";
const SERVED: &str = "-set drive.drive.file=nbd:unix:disk.socket -set drive.drive.cache.no-flush=off";
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

pub struct Site {
    pub workstation: Workstation,
    pub disk: Disk,
    pub random: fastrand::Rng,
    /// The version of the ring's bundle that the device must have.
    pub release: u16,
    /// The ConfigMaps that the API server has said it stored.
    pub notes: Vec<String>,
    pub cuts: u32,
    port: Port,
    machine: Option<Machine>,
}

impl Site {
    /// Flashes a device, with release 1 as its first bundle. It is off.
    pub async fn new(seed: u64) -> Result<Self> {
        let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
        let first = make_release(&workstation, 1).await?;
        let flags = format!("--name shed {NO_PODS} --bundle {first}.hib --server {}", port.address());
        workstation
            .run(&format!("hibernal flash {} disk.img {flags}; cp --sparse=always disk.img {LIVE}", image()?))
            .await?;
        let disk = Disk::serve(&workstation.path(LIVE), &workstation.path("disk.socket"))?;
        let random = fastrand::Rng::with_seed(seed);
        Ok(Self { workstation, disk, random, release: 1, notes: Vec::new(), cuts: 0, port, machine: None })
    }

    /// Puts a newly flashed disk in the place of the device's. It must be off.
    pub async fn replace_disk(&self, flags: &str) -> Result<()> {
        let flash = format!("hibernal flash {} disk.img --yes --server {} {flags}", image()?, self.port.address());
        self.workstation.run(&format!("{flash}; cp --sparse=always disk.img {LIVE}")).await.map(drop)
    }

    /// Where a partition is, counted from 1. The one after the last is the rest of the disk.
    pub async fn partition(&self, number: usize) -> Result<Range<u64>> {
        let table: Value = serde_json::from_str(&self.workstation.run("sfdisk --json disk.img").await?)?;
        let bounds = |entry: &Value| {
            let start = entry["start"].as_u64()?;
            Some(start * 512..(start + entry["size"].as_u64()?) * 512)
        };
        let all = &table["partitiontable"]["partitions"];
        let end = self.workstation.path(LIVE).metadata()?.len();
        bounds(&all[number - 1]).or_else(|| Some(bounds(&all[number - 2])?.end..end)).context("no such partition")
    }

    /// The running machine. It is switched on if it is off.
    pub async fn machine(&mut self) -> Result<&mut Machine> {
        if self.machine.is_none() {
            let mut machine = Machine::new(&self.workstation, &self.port, "", &format!("{LEAN} {SERVED}")).await?;
            machine.monitor("cont", json!({})).await?;
            self.machine = Some(machine);
        }
        self.machine.as_mut().context("it is off")
    }

    /// Runs a script on the device as root.
    pub async fn run(&mut self, script: &str) -> Result<String> {
        self.machine().await?.run(script).await
    }

    /// Makes the power fail at one of the `signs`, or up to `spread` writes later.
    pub fn arm(&mut self, signs: Vec<Sign>, spread: u32) {
        self.disk.arm(signs, self.random.u32(..=spread));
    }

    /// Waits for the power to fail, and leaves the device off.
    pub async fn outage(&mut self, moment: &str) -> Result<()> {
        self.machine().await?;
        let deadline = Instant::now() + SLOW;
        while !self.disk.has_failed() {
            ensure!(Instant::now() < deadline, "the device never came to {moment}");
            sleep(Duration::from_millis(20)).await;
        }
        self.machine = None;
        self.cuts += 1;
        println!("CUT {}: {moment}: {}", self.cuts, self.disk.revive(&mut self.random)?);
        Ok(())
    }

    /// Has the API server store one more object.
    pub async fn note(&mut self) -> Result<()> {
        let name = format!("note-{:08x}", fastrand::u32(..));
        self.workstation.write("note.json", json!({"metadata": {"name": name}}).to_string())?;
        self.workstation.run(&format!("kubectl create --raw {CONFIG_MAPS} -f note.json")).await?;
        self.notes.push(name);
        Ok(())
    }

    /// The version of the ring's bundle, once nothing is changing it.
    pub async fn installed(&mut self) -> Result<u64> {
        self.machine().await?;
        let path = "/apis/manage.hibernal.dev/v1alpha1/bundles/hibernal-test";
        patiently("the device knows its bundle", async || {
            let answer = self.workstation.run(&format!("kubectl get --raw {path} --request-timeout 30s")).await?;
            let status = serde_json::from_str::<Value>(&answer)?["status"].take();
            status["version"].as_u64().filter(|_| status["busy"] == false).with_context(|| status.to_string())
        })
        .await
    }

    /// Switches the device on, and sees that it works and has all that it acknowledged.
    pub async fn comes_back(&mut self) -> Result<()> {
        let (installed, release) = (self.installed().await?, self.release);
        ensure!(installed == u64::from(release), "release {release} was acknowledged, and the device has {installed}");
        patiently("the release's objects, and no other's, are there", async || {
            let list: Value =
                serde_json::from_str(&self.workstation.run(&format!("kubectl get --raw {CONFIG_MAPS}")).await?)?;
            let items = list["items"].as_array().into_iter().flatten();
            let mut names: Vec<_> = items.filter_map(|item| item["metadata"]["name"].as_str()).collect();
            let lost: Vec<_> = self.notes.iter().filter(|note| !names.contains(&note.as_str())).collect();
            let kept = if lost.is_empty() { Ok(()) } else { Err(anyhow::anyhow!("{lost:?} are lost")) };
            names.retain(|name| name.starts_with("release-"));
            ensure!(names == [format!("release-{release}")], "there are {names:?}");
            Ok(kept)
        })
        .await??;
        patiently("the release's module runs", async || {
            let log = self.workstation.run("hibernal logs ring -n hibernal-test").await?;
            log.contains(&Guest::Rust(release).marker()).then_some(()).context(log)
        })
        .await?;
        ring::reconciles(&self.workstation).await?;
        checks::no_unit_has_failed(self.machine().await?).await?;
        println!("BACK after {} cuts, with release {release} and {} notes", self.cuts, self.notes.len());
        Ok(())
    }

    /// Prints the device's logs, and gives `error` back.
    pub async fn explain(self, error: anyhow::Error) -> anyhow::Error {
        match self.machine {
            Some(machine) => machine.explain(error).await,
            None => error,
        }
    }
}

/// Makes a version of the ring's bundle, with a module and a ConfigMap that no other has. Gives the file's stem.
pub async fn make_release(workstation: &Workstation, version: u16) -> Result<String> {
    let (module, name) = (Guest::Rust(version).module()?, format!("release-{version}"));
    workstation.write("ring.yaml", include_str!("ring.yaml").replace("DIGEST", &digest(&module)))?;
    workstation.write("ring.wasm", module)?;
    workstation.write("map.yaml", format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}}}"))?;
    let flags = format!("--name hibernal-test --version {version} --module ring.wasm --precompile x86_64");
    workstation
        .run(&format!("hibernal bundle create --key fleet/signing.key --out {name}.hib {flags} ring.yaml map.yaml"))
        .await?;
    Ok(name)
}
