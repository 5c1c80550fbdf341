//! What a trial runs: a ring or a workload, in Hibernal or as processes.

use std::fs;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use hibernal_hw_tests::{ADDRESS, Guest, Host, Process, dist, eventually_within, output};
use serde_json::json;

use super::pods::Pod;
use super::workload::{Workload, install};
use crate::cgroup::Cgroup;
use crate::hosted::{self, Hosted};
use crate::lab::Lab;
use crate::native::{Language, Native};
use crate::results::{Memory, Shape, Side};
use crate::usage;

/// How long a workload may take to start, which includes handling a change of each kind.
pub const START: Duration = Duration::from_secs(120);

pub enum Subject<'a> {
    HostedRing(Box<Hosted<'a>>),
    NativeRing(Native),
    HostedWorkload(&'a Workload, Host),
    NativeWorkload(&'a Workload, Vec<Process>),
}

impl<'a> Subject<'a> {
    /// Starts a ring of distinct Rust operators in `cgroup`, and waits until a change has gone round.
    pub async fn ring(lab: &'a Lab<'a>, side: Side, operators: usize, cgroup: Rc<Cgroup>) -> Result<Self> {
        if side != Side::Hibernal {
            let shape = Shape { operators, modules: operators, heap_mib: 0 };
            return Ok(Self::NativeRing(Native::start_in(lab, Language::SmallRust, shape, Some(cgroup)).await?));
        }
        let guests: Vec<_> = (0..operators as u16).map(Guest::Rust).collect();
        let mut hosted = Hosted::prepare(lab, &guests, json!({})).await?;
        hosted.launch_in(Some(cgroup)).await?;
        Ok(Self::HostedRing(Box::new(hosted)))
    }

    /// Starts a workload in `cgroup`, and waits until it has handled a change of each kind.
    pub async fn workload(lab: &Lab<'_>, side: Side, workload: &'a Workload, cgroup: &Cgroup) -> Result<Self> {
        let subject = if side == Side::Hibernal {
            Self::HostedWorkload(workload, host(lab, workload, cgroup).await?)
        } else {
            let manifests: Vec<_> = workload.manifests.iter().map(|file| workload.folder.join(file)).collect();
            let (folder, limits_go_memory) = (&workload.folder, side == Side::Gomemlimit);
            let pods = workload.programs.iter().map(async |program| {
                let started = Pod { program, folder, limits_go_memory }.start(lab, cgroup, START).await;
                started.with_context(|| format!("starting {}", program.deployment))
            });
            let (processes, ()) = tokio::try_join!(try_join_all(pods), install(&lab.cluster, &manifests, START))?;
            Self::NativeWorkload(workload, processes)
        };
        for number in 0..workload.kinds() {
            let first = async || tokio::time::timeout(START, workload.change(&lab.cluster, number)).await?;
            eventually_within(START, &format!("change {number}"), first).await?;
        }
        Ok(subject)
    }

    /// Makes the next change, which is the trial's change `number`, and gives the time until it has been handled.
    pub async fn change(&mut self, lab: &Lab<'_>, number: usize) -> Result<Duration> {
        match self {
            Self::HostedRing(hosted) => hosted.ring.send().await,
            Self::NativeRing(native) => native.ring.send().await,
            Self::HostedWorkload(workload, _) | Self::NativeWorkload(workload, _) => {
                workload.change(&lab.cluster, workload.kinds() + number).await
            }
        }
    }

    /// The memory now. It fails if a process has ended.
    pub fn memory(&self, cgroup: &Cgroup) -> Result<Memory> {
        match self {
            Self::HostedRing(hosted) => hosted.memory(),
            Self::NativeRing(native) => native.memory(),
            Self::HostedWorkload(_, host) => usage::memory(&[host.pid()?], Some(cgroup)),
            Self::NativeWorkload(_, processes) => {
                usage::memory(&processes.iter().map(Process::pid).collect::<Vec<_>>(), Some(cgroup))
            }
        }
    }
}

/// Starts a host with private copies of its program and of the compiled code, and installs the converted manifests.
async fn host(lab: &Lab<'_>, workload: &Workload, cgroup: &Cgroup) -> Result<Host> {
    let mut host = hosted::new_host(lab)?;
    host.args.push(format!("--listen-addr={ADDRESS}").into());
    let mut convert = Command::new(dist("hibernal")?);
    convert.arg("convert");
    for program in &workload.programs {
        let module = workload.folder.join(&program.module).canonicalize()?;
        host.seed_code(&module).await?;
        host.args.extend(["--module-dir".into(), module.parent().context("a file has a folder")?.into()]);
        convert.arg("--module").arg(format!("{}={}", program.deployment, module.display()));
    }
    convert.args(workload.manifests.iter().map(|file| workload.folder.join(file)));
    let converted = host.dir().join("converted.yaml");
    fs::write(&converted, output(convert).await?)?;

    hosted::launch(&mut host, Some(cgroup))?;
    host.ready(&lab.cluster).await?;
    install(&lab.cluster, &[converted], START).await?;
    Ok(host)
}
