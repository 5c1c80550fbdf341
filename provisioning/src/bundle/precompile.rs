//! Native code for a bundle, made by running `hibernald`, which alone has the compiler.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_base::Digest;
use hibernal_bundle::Builder;
use tempfile::TempDir;

use crate::terminal;

/// A processor that devices have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    /// Intel and AMD.
    #[value(name = "x86_64", alias = "amd64")]
    #[serde(alias = "amd64")]
    X86_64,
    /// 64-bit ARM.
    #[value(alias = "arm64")]
    #[serde(alias = "arm64")]
    Aarch64,
}

impl Target {
    fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }
}

/// `program`, or else the `hibernald` beside this program, or else the one on the `PATH`.
pub fn hibernald(program: Option<PathBuf>) -> PathBuf {
    let beside = || Some(env::current_exe().ok()?.with_file_name("hibernald")).filter(|path| path.is_file());
    program.or_else(beside).unwrap_or_else(|| "hibernald".into())
}

/// A `hibernald`, and the folder for its output, which must live until the bundle is written.
pub struct Compiler {
    program: PathBuf,
    scratch: TempDir,
}

impl Compiler {
    /// Uses the program that [`hibernald`] finds.
    pub fn new(program: Option<PathBuf>) -> Result<Self> {
        Ok(Self { program: hibernald(program), scratch: TempDir::new().context("cannot make a temporary folder")? })
    }

    /// The engines that [`add_code`](Self::add_code) would compile for, in its order.
    pub fn engines(&self, targets: &[Target]) -> Result<Vec<String>> {
        BTreeSet::from_iter(targets).into_iter().map(|target| self.engine(*target)).collect()
    }

    fn engine(&self, target: Target) -> Result<String> {
        Ok(self.run(Command::new(&self.program).args(["engine-id", "--target", target.name()]))?.trim().to_owned())
    }

    /// Compiles each module for each target, one at a time: a Go module takes gigabytes.
    pub fn add_code(&self, builder: &mut Builder, modules: &[(Digest, &Path)], targets: &[Target]) -> Result<()> {
        for target in BTreeSet::from_iter(targets) {
            let (engine, target) = (self.engine(*target)?, target.name());
            for (digest, module) in modules {
                let _working = terminal::spinner(&format!("compiling {} for {target}", module.display()));
                let out = self.scratch.path().join(format!("{}-{target}.cwasm", digest.hex()));
                let mut command = Command::new(&self.program);
                command.args(["compile", "--target", target, "--module"]).arg(std::path::absolute(module)?);
                self.run(command.arg("--out").arg(&out))
                    .with_context(|| format!("cannot precompile {} for {target}", module.display()))?;
                builder.code(*digest, &engine, &out)?;
            }
        }
        Ok(())
    }

    fn run(&self, command: &mut Command) -> Result<String> {
        let program = self.program.display();
        let output = command.output().with_context(|| format!("--precompile cannot run {program}; set --hibernald"))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{program} ended with {}: {}", output.status, errors.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
