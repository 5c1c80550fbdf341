//! What every scenario shares: the API server, private copies of programs and modules, and the results file.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{ControlPlane, Guest, Host, Ring, compiled, output, repository};
use tempfile::TempDir;

use crate::cgroup::Cgroup;
use crate::options::Plan;
use crate::results::{Origin, Results, Row, Shape, Table};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// The setting of one run.
pub struct Lab<'a> {
    pub plan: &'a Plan,
    pub cluster: ControlPlane,
    has_cgroups: bool,
    origin: Origin,
    rings: Cell<usize>,
    scratch: TempDir,
}

impl<'a> Lab<'a> {
    /// Starts the API server and installs Hibernal's CRDs.
    pub async fn start(plan: &'a Plan) -> Result<Self> {
        // A file that cannot be merged into should fail now, not after an hour.
        Results::load(&plan.out)?;
        let scratch = TempDir::with_prefix("hibernal-bench-")?;
        ensure!(
            rustix::fs::statfs(scratch.path())?.f_type != TMPFS_MAGIC,
            "{} is in memory, so nothing would reach a disk; set TMPDIR to a folder on one",
            env::temp_dir().display()
        );
        let trial = Cgroup::create(plan.cgroup.as_deref());
        let has_cgroups = trial.inspect_err(|error| eprintln!("Measuring PSS only: {error:#}")).is_ok();

        let cluster = ControlPlane::start().await?;
        Host::start(&cluster, &[]).await?.quiet = true;
        let origin = origin(&cluster, plan).await?;
        Ok(Self { plan, cluster, has_cgroups, origin, rings: Cell::new(0), scratch })
    }

    /// A new cgroup, where they can be made.
    pub fn cgroup(&self) -> Result<Option<Rc<Cgroup>>> {
        self.has_cgroups.then(|| Cgroup::create(self.plan.cgroup.as_deref()).map(Rc::new)).transpose()
    }

    /// A new ring, and the namespace of its ServiceAccount.
    pub async fn ring(&self, hops: usize) -> Result<(Ring, String)> {
        let name = format!("ring{}", self.rings.replace(self.rings.get() + 1));
        Ok((Ring::create(&self.cluster, &name, hops).await?, name))
    }

    /// A folder that lasts for the run.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.scratch.path().join(name);
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    /// Writes a module and compiles it. Gives its entry in the cache that tests share.
    pub async fn prepare(&self, guest: Guest) -> Result<PathBuf> {
        let module = self.folder("modules")?.join(guest.file_name());
        fs::write(&module, guest.module()?)?;
        compiled(&module).await
    }

    /// Gives `host` a module and its compiled code, and returns the module's URL.
    ///
    /// Hosts run one at a time, so they share one copy through hard links.
    pub async fn install(&self, guest: Guest, host: &Host) -> Result<String> {
        let name = guest.file_name();
        let code = self.folder(&format!("{name}.code"))?;
        let module = self.folder("modules")?.join(&name);
        if code.read_dir()?.next().is_none() {
            let entry = self.prepare(guest).await?;
            fs::copy(&entry, code.join(entry.file_name().context("a cache entry has a name")?))?;
        }
        let installed = host.module_dir().join(&name);
        if !installed.exists() {
            fs::hard_link(&module, &installed)?;
            let cache = host.data_dir().join("code");
            fs::create_dir_all(&cache)?;
            for entry in code.read_dir()? {
                let entry = entry?;
                fs::hard_link(entry.path(), cache.join(entry.file_name()))?;
            }
        }
        Ok(format!("file://{}", installed.display()))
    }

    /// Saves one row of the results.
    pub fn record<T>(&self, table: Table<T>, shape: Shape, figures: T) -> Result<()> {
        Results::merge(&self.plan.out, table, Row { shape, origin: self.origin.clone(), figures })
    }
}

async fn origin(cluster: &ControlPlane, plan: &Plan) -> Result<Origin> {
    let value_in = |file: &str, name: &str| {
        let text = fs::read_to_string(Path::new("/proc").join(file)).ok()?;
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    let kibibytes = value_in("meminfo", "MemTotal").and_then(|total| total.strip_suffix(" kB")?.parse::<f64>().ok());
    let mut describe = Command::new("git");
    describe.arg("-C").arg(repository()).args(["describe", "--always", "--dirty"]);
    let version = cluster.client().apiserver_version().await?.git_version;
    Ok(Origin {
        date: jiff::Timestamp::now().strftime("%F").to_string(),
        commit: output(describe).await.map_or_else(|_| "unknown".into(), |commit| commit.trim().into()),
        machine: format!(
            "{} cores of {}, {:.0} GiB, Linux {}",
            std::thread::available_parallelism()?,
            value_in("cpuinfo", "model name").unwrap_or_else(|| env::consts::ARCH.into()),
            kibibytes.context("/proc/meminfo has no total")? / f64::from(1 << 20),
            rustix::system::uname().release().to_string_lossy(),
        ),
        control_plane: format!("Kubernetes {version}, as {}", cluster.kind()),
        host_flags: plan.host_flags.clone(),
    })
}
