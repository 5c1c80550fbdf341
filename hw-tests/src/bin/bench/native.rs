//! A ring of native processes, each from its own copy of the program, as separate images would be.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{Process, Ring};
use kube::config::Kubeconfig;
use serde_json::json;

use crate::cgroup::Cgroup;
use crate::lab::Lab;
use crate::results::{Memory, Shape};
use crate::usage;

/// The language of a ring operator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    Rust,
    /// Built for size.
    SmallRust,
    Go,
}

/// Running processes and their ring.
pub struct Native {
    pub ring: Ring,
    processes: Vec<Process>,
    cgroup: Option<Rc<Cgroup>>,
}

impl Native {
    /// Starts the processes with a cold page cache, and waits until a change has gone round.
    pub async fn start(lab: &Lab<'_>, language: Language, shape: Shape) -> Result<Self> {
        Self::start_in(lab, language, shape, lab.cgroup()?).await
    }

    /// [`start`](Self::start), in a cgroup that has been set up.
    pub async fn start_in(lab: &Lab<'_>, language: Language, shape: Shape, cgroup: Option<Rc<Cgroup>>) -> Result<Self> {
        let (ring, namespace) = lab.ring(shape.operators).await?;
        let scratch = lab.folder(&namespace)?;
        let kubeconfig = scratch.join("kubeconfig");
        write_kubeconfig(lab, &namespace, &kubeconfig).await?;
        let programs = copies(lab, language, shape.operators)?;

        let log = scratch.join("log");
        let mut native = Self { ring, processes: Vec::new(), cgroup };
        for (hop, program) in programs.into_iter().enumerate() {
            let mut words: Vec<OsString> = native.cgroup.as_deref().map(Cgroup::wrapper).unwrap_or_default();
            words.push(program.into());
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).env_clear().envs(native.ring.env(hop));
            command.env("HOME", &scratch).env("KUBECONFIG", &kubeconfig).env("HEAP_MIB", shape.heap_mib.to_string());
            native.processes.push(Process::spawn(command, &log)?);
        }
        native.ring.send().await.with_context(|| {
            let log = fs::read_to_string(&log).unwrap_or_default();
            format!("the native {language:?} ring last printed {:?}", log.lines().last().unwrap_or_default())
        })?;
        Ok(native)
    }

    /// The memory now.
    pub fn memory(&self) -> Result<Memory> {
        usage::memory(&self.processes.iter().map(Process::pid).collect::<Vec<_>>(), self.cgroup.as_deref())
    }
}

/// Lets the processes act as the ring's ServiceAccount, so that the API server does the same work as for a guest.
async fn write_kubeconfig(lab: &Lab<'_>, namespace: &str, path: &Path) -> Result<()> {
    let token = lab.cluster.kubectl(&["create", "token", "ring", "--namespace", namespace]).await?;
    let mut kubeconfig = serde_json::to_value(Kubeconfig::read_from(lab.cluster.kubeconfig())?)?;
    kubeconfig["users"][0]["user"] = json!({"token": token.trim()});
    Ok(fs::write(path, kubeconfig.to_string())?)
}

/// Returns `count` copies of the program, none of them in the page cache.
fn copies(lab: &Lab<'_>, language: Language, count: usize) -> Result<Vec<PathBuf>> {
    let folder = lab.folder(&format!("{language:?}"))?;
    let original = env::current_exe()?.with_file_name(match language {
        Language::Rust => "ring-rust",
        Language::SmallRust => "ring-rust-small",
        Language::Go => "ring-go",
    });
    ensure!(original.exists(), "{} is missing; `make bench` builds it", original.display());
    let copies: Vec<PathBuf> = (0..count).map(|index| folder.join(format!("ring-{index}"))).collect();
    for copy in copies.iter().filter(|copy| !copy.exists()) {
        fs::copy(&original, copy)?;
    }
    usage::evict(&folder)?;
    Ok(copies)
}
