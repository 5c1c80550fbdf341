//! Where the harness finds the product, its tools and its cache.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, ensure};

/// The root of the checkout in which this program runs. Checkouts share the cache, so another may have built it.
pub fn repository() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let here = env::current_dir().unwrap_or_default();
        let found = here.ancestors().find(|dir| dir.join("hw-tests/Cargo.toml").exists());
        found.or(Path::new(env!("CARGO_MANIFEST_DIR")).parent()).expect("this crate is inside a checkout").to_owned()
    });
    &ROOT
}

/// The cache outside the checkout that the Makefile and the scripts also use.
pub fn cache_dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("HIBERNAL_CACHE").unwrap_or_else(|| {
        variable("XDG_CACHE_HOME")
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
            .join("hibernal")
    })
}

/// A file that `make dist` builds, such as `hibernald` or `operators/ring-go.wasm`.
pub fn dist(name: &str) -> Result<PathBuf> {
    let path = repository().join("dist").join(name);
    ensure!(path.exists(), "{} is missing; run `make dist`", path.display());
    Ok(path)
}

/// A program that `scripts/install-tools` knows, such as `kubectl`. Installs it on first use.
pub async fn tool(name: &str) -> Result<PathBuf> {
    let path = cache_dir().join("bin").join(name);
    if !path.exists() {
        let mut install = Command::new(repository().join("scripts/install-tools"));
        install.arg(name);
        crate::output(install).await?;
    }
    Ok(path)
}

/// Every regular file below `dir`. Files that vanish meanwhile are left out.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries
        .flat_map(|entry| match entry.file_type() {
            Ok(kind) if kind.is_dir() => files_under(&entry.path()),
            Ok(kind) if kind.is_file() => vec![entry.path()],
            _ => Vec::new(),
        })
        .collect()
}
