//! A folder of operators, each both as a module and as a program, and the changes that they are timed on.
//! docs/performance.md describes its `workload.yaml`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{ControlPlane, eventually_within};
use serde::Deserialize;
use serde_json::Value;

/// Stands for the number of a change.
const NUMBER: &str = "${N}";
const POLL: Duration = Duration::from_millis(20);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    #[serde(skip)]
    pub folder: PathBuf,
    /// What installs the programs as Pods, and whatever else they need before the first change.
    pub manifests: Vec<PathBuf>,
    pub programs: Vec<Program>,
    changes: Vec<Change>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Program {
    pub namespace: String,
    pub deployment: String,
    pub module: PathBuf,
    pub native: PathBuf,
    /// The processes share one network, so these move their ports apart.
    #[serde(default)]
    pub native_args: Vec<String>,
    /// Where each container port has moved.
    #[serde(default)]
    pub native_ports: BTreeMap<u16, u16>,
    pub go_mem_limit: Option<String>,
}

/// It has been handled once the object that `result` names contains the text `contains`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Change {
    apply: Value,
    result: Value,
    contains: String,
}

impl Workload {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("workload.yaml");
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let workload: Self = serde_saphyr::from_str(&text).with_context(|| format!("in {}", path.display()))?;
        ensure!(!workload.programs.is_empty() && !workload.changes.is_empty(), "{path:?} needs programs and changes");
        let programs = workload.programs.iter().flat_map(|program| [&program.module, &program.native]);
        for file in programs.chain(&workload.manifests) {
            ensure!(folder.join(file).is_file(), "{path:?} names {file:?}, which is not a file there");
        }
        Ok(Self { folder: std::path::absolute(folder)?, ..workload })
    }

    /// How many kinds of change it goes through in turn.
    pub fn kinds(&self) -> usize {
        self.changes.len()
    }

    /// Makes change `number`, and gives the time until it has been handled.
    pub async fn change(&self, cluster: &ControlPlane, number: usize) -> Result<Duration> {
        let Change { apply, result, contains } = &self.changes[number % self.changes.len()];
        let fill = |text: &str| text.replace(NUMBER, &number.to_string());
        let object = |template: &Value| serde_json::from_str::<Value>(&fill(&template.to_string()));
        let (began, result, contains) = (Instant::now(), object(result)?, fill(contains));
        cluster.apply(&object(apply)?).await?;
        while !cluster.get(&result).await.is_ok_and(|found| found.to_string().contains(&contains)) {
            tokio::time::sleep(POLL).await;
        }
        Ok(began.elapsed())
    }
}

/// Applies `manifests`, again and again while they are refused: some need a kind or a webhook that others bring.
pub async fn install(cluster: &ControlPlane, manifests: &[PathBuf], patience: Duration) -> Result<()> {
    for manifest in manifests {
        let path = manifest.to_str().context("a manifest's path is not UTF-8")?;
        let apply = async || cluster.kubectl(&["apply", "--server-side", "--validate=false", "-f", path]).await;
        eventually_within(patience, &format!("{path} to be accepted"), apply).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Workload> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("workload.yaml"), text)?;
        ["ring.yaml", "ring-go.wasm", "ring-go"].iter().try_for_each(|name| fs::write(folder.path().join(name), ""))?;
        Workload::read(folder.path())
    }

    const EXAMPLE: &str = include_str!("../../../../fixtures/workload/workload.yaml");

    #[test]
    fn the_example_reads_however_it_was_saved() -> Result<()> {
        for text in [EXAMPLE.to_owned(), format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))] {
            let workload = read(&text)?;
            assert_eq!((workload.programs.len(), workload.kinds()), (2, 2));
        }
        Ok(())
    }

    #[test]
    fn a_mistake_is_named() {
        for (from, to, cause) in
            [("native: ring-go", "native: absent", "absent"), ("goMemLimit", "memLimit", "memLimit")]
        {
            let error = format!("{:#}", read(&EXAMPLE.replace(from, to)).err().expect("it is refused"));
            assert!(error.contains(cause), "{error}");
        }
    }
}
