//! Compiled code for the staged system, whose wasmtime may be another.
//!
//! The staged slot's own `hibernald` names its engine and compiles for it, as this daemon's unprivileged child.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use hibernal_api::WasmOperator;
use hibernal_base::Digest;
use hibernal_bundle::Store;
use kube::ResourceExt;
use tokio::process::Command;

/// In a slot: runs its `hibernald` with its libraries.
const PROGRAM: &str = "usr/lib/hibernal/hibernald-in-slot";
/// How many operators a message names.
const NAMED: usize = 20;
const ENGINE_TIMEOUT: Duration = Duration::from_secs(120);

/// The staged system's compiler, and what it has failed to compile.
pub(crate) struct Compiler {
    program: PathBuf,
    store: Store,
    running_engine: String,
    engine: String,
    failed: BTreeMap<Digest, String>,
}

/// What stands between the operators and the staged system.
pub(crate) enum Need {
    Nothing,
    /// This module has not been tried. It is that of these operators.
    Compile(Digest, String),
    /// What the device cannot repair by itself.
    Help(String),
}

impl Compiler {
    pub(crate) async fn of(staged_root: PathBuf, store: Store, running_engine: String) -> Result<Self, String> {
        let program = staged_root.join(PROGRAM);
        let asked = tokio::time::timeout(ENGINE_TIMEOUT, run(Command::new(&program).arg("engine-id"))).await;
        let engine = asked.unwrap_or_else(|_| Err("it does not answer".into()));
        // The id becomes part of a file name.
        match engine {
            Ok(engine) if hibernal_base::name::is_made_of(&engine, "-_.") => {
                Ok(Self { program, store, running_engine, engine, failed: BTreeMap::new() })
            }
            Ok(_) => Err("its hibernald names no engine".into()),
            Err(cause) => Err(format!("its hibernald does not run: {cause}")),
        }
    }

    pub(crate) fn is_the_running_engine(&self) -> bool {
        self.engine == self.running_engine
    }

    /// Every operator that could start on this node today must be able to afterwards, wherever it runs just now.
    pub(crate) fn need(&self, operators: &[WasmOperator]) -> Need {
        let mut lacking = BTreeMap::<Digest, BTreeSet<String>>::new();
        for operator in operators {
            let last = operator.status.as_ref().and_then(|status| status.module_digest.as_ref());
            let Some(module) = operator.spec.module.digest.as_ref().or(last).and_then(|text| text.parse().ok()) else {
                continue;
            };
            let runs =
                self.store.module_path(module).exists() && self.store.code_path(module, &self.running_engine).exists();
            if runs && !self.store.code_path(module, &self.engine).exists() {
                let name = format!("{}/{}", operator.namespace().unwrap_or_default(), operator.name_any());
                lacking.entry(module).or_default().insert(name);
            }
        }
        if let Some((module, names)) = lacking.iter().find(|(module, _)| !self.failed.contains_key(module)) {
            return Need::Compile(*module, list(names.iter().collect()));
        }
        let Some(first) = lacking.keys().next() else { return Need::Nothing };
        Need::Help(format!(
            "there is no code for its engine {} for {}; install their bundles again, precompiled by the new hibernald \
             (compiling on the device failed: {})",
            self.engine,
            list(lacking.values().flatten().collect()),
            self.failed[first]
        ))
    }

    /// Dropping the future ends the child.
    pub(crate) async fn compile(&mut self, module: Digest, memory: u64) {
        let (mut command, out) = (Command::new(&self.program), self.store.code_path(module, &self.engine));
        command.arg("compile").arg("--module").arg(self.store.module_path(module)).arg("--out").arg(&out);
        let ended = run(command.args(["--digest", &module.to_string(), "--confine", &memory.to_string()])).await;
        if !out.exists() {
            let cause = ended.err().unwrap_or_else(|| "the compiler wrote nothing".into());
            self.failed.insert(module, format!("with {} MiB of memory, {cause}", memory >> 20));
        }
    }
}

fn list(names: Vec<&String>) -> String {
    let shown = names.iter().take(NAMED).map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
    if names.len() > NAMED { format!("{shown} and {} more", names.len() - NAMED) } else { shown }
}

async fn run(command: &mut Command) -> Result<String, String> {
    let output = command.env_clear().stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|error| error.to_string())?;
    let line = |bytes| String::from_utf8_lossy(bytes).trim().lines().next().unwrap_or("").chars().take(200).collect();
    let complaint: String = line(&output.stderr);
    if output.status.success() { Ok(line(&output.stdout)) } else { Err(format!("{}: {complaint}", output.status)) }
}
