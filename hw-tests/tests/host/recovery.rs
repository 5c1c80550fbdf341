//! The ring comes back by itself from whatever happens to its host, its API server or its disk.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Guest, Process, Ring, compiled, files_under};
use serde_json::Value;
use tokio::time::sleep;

use crate::support::{Lab, fixed, millis, seconds, with_env};

const BOTH_LANGUAGES: [Guest; 3] = [Guest::Rust(0), Guest::Go(0), Guest::Rust(1)];

/// Swaps soon, and has ballast that would show a wrong restore.
fn sleepy() -> Value {
    with_env(fixed(millis(200)), "HEAP_MIB", 1)
}

#[tokio::test]
async fn the_ring_recovers_from_kill_9_of_the_host() -> Result<()> {
    let mut lab = Lab::start().await?;
    let (mut ring, operators) = lab.ring("ring", &BOTH_LANGUAGES, sleepy()).await?;

    // While everything is swapped, with a change made in the host's absence.
    lab.host.swapped(&operators).await?;
    lab.host.kill();
    ring.begin().await?;
    lab.restart_host().await?;
    ring.arrival().await?;

    // With a change under way, and around the swap-outs that follow it.
    for pause in [0, 210, 240] {
        ring.begin().await?;
        sleep(millis(pause)).await;
        lab.restart_host().await?;
        ring.send().await?;
    }
    lab.host.swapped(&operators).await?;
    ring.send().await.map(drop)
}

#[tokio::test]
async fn the_ring_recovers_from_an_api_server_restart() -> Result<()> {
    let mut lab = Lab::start().await?;
    let (mut ring, operators) = lab.ring("ring", &BOTH_LANGUAGES, sleepy()).await?;
    lab.host.swapped(&operators).await?;
    lab.cluster.restart().await?;
    lab.cluster.serves("/apis/ring.hibernal.dev/v1/testresources").await?;
    ring.send().await?;

    // And with a change under way.
    ring.begin().await?;
    lab.cluster.restart().await?;
    ring.arrival().await?;
    lab.undisturbed(&operators).await?;

    // The host's own watch has recovered too.
    lab.probe("newcomer", &[], sleepy()).await?.ready(&lab.cluster).await.map(drop)
}

#[tokio::test]
async fn the_host_may_start_before_the_api_server() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    lab.cluster.stop();
    lab.host.launch()?;
    sleep(seconds(2)).await;
    lab.cluster.resume().await?;
    lab.host.ready(&lab.cluster).await?;
    let (mut ring, _) = lab.ring("ring", &[Guest::Rust(0)], sleepy()).await?;

    // As at every later boot, when the operators exist already.
    lab.cluster.stop();
    lab.host.launch()?;
    lab.cluster.resume().await?;
    lab.cluster.serves("/apis/ring.hibernal.dev/v1/testresources").await?;
    ring.send().await.map(drop)
}

#[tokio::test]
async fn the_ring_recovers_from_files_damaged_while_the_host_was_down() -> Result<()> {
    let mut lab = Lab::start().await?;
    // One module, because the host has to compile it again after each damage to its code.
    let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0); 2], sleepy()).await?;
    type Damage = fn(&Path) -> Result<()>;
    let damages: [(&str, Damage); 4] =
        [("deleting", delete), ("scrambling", scramble), ("halving", halve), ("nicking", nick)];
    for (name, damage) in damages {
        lab.host.swapped(&operators).await?;
        lab.host.kill();
        for folder in ["swap", "code"] {
            damage(&lab.host.data_dir().join(folder))?;
        }
        lab.restart_host().await?;
        ring.send().await.with_context(|| format!("after {name} the files"))?;
    }
    lab.host.swapped(&operators).await?;
    ring.send().await?;

    // Wrong code might happen to run, so check that the nicked entry was really rebuilt.
    let sound = compiled(&lab.host.module_dir().join(Guest::Rust(0).file_name())).await?;
    let rebuilt = lab.host.data_dir().join("code").join(sound.file_name().context("an entry has a name")?);
    assert!(fs::read(rebuilt)? == fs::read(sound)?, "the damaged code is still in the cache");
    Ok(())
}

#[tokio::test]
async fn the_ring_recovers_from_files_damaged_under_the_running_host() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0); 2], sleepy()).await?;
    let data = lab.host.data_dir();

    lab.host.swapped(&operators).await?;
    scramble(&data.join("swap"))?;
    ring.send().await?;
    for operator in &operators {
        assert_eq!(lab.starts(operator), 2, "{} must restart rather than run on wrong memory", operator.name);
    }
    assert!(!lab.host.log().contains("ballast is damaged"), "a guest ran on wrong memory");

    lab.host.swapped(&operators).await?;
    for folder in ["swap", "code"] {
        delete(&data.join(folder))?;
    }
    ring.send().await?;
    lab.host.swapped(&operators).await?;
    ring.send().await?;

    // New operators start and swap as well.
    let mut second = Ring::create(&lab.cluster, "second", 1).await?;
    let url = lab.host.add_guest(Guest::Rust(0)).await?;
    let newcomer = second.operator(0, &url).with(sleepy()).apply(&lab.cluster).await?;
    second.send().await?;
    lab.host.swapped(&[newcomer]).await?;
    second.send().await.map(drop)
}

#[tokio::test]
async fn the_ring_recovers_from_code_overwritten_under_its_guests() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut swapped_ring, swapped) = lab.ring("swapped", &[Guest::Rust(0)], sleepy()).await?;
    let (mut resident_ring, _) = lab.ring("resident", &[Guest::Rust(0)], fixed(seconds(3600))).await?;
    lab.host.swapped(&swapped).await?;

    scramble(&lab.host.data_dir().join("code"))?;
    swapped_ring.send().await?;
    resident_ring.send().await.map(drop)
}

#[tokio::test]
async fn the_ring_works_on_a_full_disk_and_swaps_again_when_there_is_room() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    lab.host.add_guest(Guest::Rust(0)).await?;
    let disk = SmallDisk::mount(&mut lab).await?;
    lab.restart_host().await?;
    let spec = with_env(fixed(millis(200)), "HEAP_MIB", 3);
    let (mut ring, old) = lab.ring("old", &[Guest::Rust(0); 2], spec.clone()).await?;
    lab.host.swapped(&old).await?;

    // Swapped operators wake, and a new one starts. It cannot be swapped, so it stays resident.
    disk.fill()?;
    let (mut new_ring, new) = lab.ring("new", &[Guest::Rust(0)], spec).await?;
    for _ in 0..5 {
        sleep(millis(400)).await;
        ring.send().await?;
        new_ring.send().await?;
    }
    assert_eq!(lab.host.metrics().await?.swap_outs(&new[0])?, 0, "the disk was not full");
    let all = [old, new].concat();
    lab.undisturbed(&all).await?;

    // The host also starts on a full disk.
    lab.host.kill();
    delete(&disk.path.join("swap"))?;
    disk.fill()?;
    lab.restart_host().await?;
    ring.send().await?;

    fs::remove_file(disk.filler())?;
    lab.host.swapped(&all).await?;
    ring.send().await?;
    new_ring.send().await.map(drop)
}

/// A tmpfs over the host's data folder, in a mount namespace of the test's own.
struct SmallDisk {
    /// The data folder as the host sees it.
    path: PathBuf,
    _namespace: Process,
}

impl SmallDisk {
    async fn mount(lab: &mut Lab) -> Result<Self> {
        let data = lab.host.data_dir();
        // The shell stays in the folder that the mount covers, so it can copy the seeded code out of it.
        let script = r#"cd "$0" && mount -t tmpfs -o size=96m small "$0" && cp -R code "$0" && touch "$0/mounted" &&
            exec sleep infinity"#;
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(&data);
        let mut namespace = Process::spawn(command, &lab.host.dir().join("unshare.log"))?;
        let pid = namespace.pid();
        let path = PathBuf::from(format!("/proc/{pid}/root{}", data.display()));
        namespace.serving("the small disk", async || Ok(fs::remove_file(path.join("mounted"))?)).await?;

        let enter = ["nsenter", "--target", &pid.to_string(), "--user", "--mount", "--preserve-credentials"];
        lab.host.wrapper = enter.map(Into::into).into();
        Ok(Self { path, _namespace: namespace })
    }

    fn filler(&self) -> PathBuf {
        self.path.join("filler")
    }

    fn fill(&self) -> Result<()> {
        let mut filler = File::options().create(true).append(true).open(self.filler())?;
        let error = (0..100_000).find_map(|_| filler.write_all(&[1; 4096]).err()).context("the disk is not small")?;
        ensure!(error.kind() == ErrorKind::StorageFull, "filling the disk: {error}");
        Ok(())
    }
}

fn delete(folder: &Path) -> Result<()> {
    fs::remove_dir_all(folder).with_context(|| format!("deleting {}", folder.display()))
}

/// Overwrites every byte.
fn scramble(folder: &Path) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(6);
    each_file(folder, |file, length| {
        let mut noise = vec![0; length as usize];
        random.fill(&mut noise);
        file.write_all_at(&noise, 0)
    })
}

fn halve(folder: &Path) -> Result<()> {
    each_file(folder, |file, length| file.set_len(length / 2))
}

/// Flips one bit in each file.
fn nick(folder: &Path) -> Result<()> {
    each_file(folder, |file, length| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, length / 4)?;
        file.write_all_at(&[byte[0] ^ 1], length / 4)
    })
}

/// Changes each file below `folder` that is not empty, in place.
fn each_file(folder: &Path, mut change: impl FnMut(&File, u64) -> std::io::Result<()>) -> Result<()> {
    for path in files_under(folder) {
        let file = File::options().read(true).write(true).open(&path)?;
        let length = file.metadata()?.len();
        if length > 0 {
            change(&file, length).with_context(|| format!("damaging {}", path.display()))?;
        }
    }
    Ok(())
}
