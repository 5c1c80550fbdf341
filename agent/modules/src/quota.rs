//! Keeping modules, compiled code and downloads within their quota, by deleting those that nothing needs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hibernal_api::{RequestError, WasmOperator};
use hibernal_base::Digest;
use hibernal_base::file::FileError;
use hibernal_bundle::{Store, Stored};
use kube::api::ListParams;
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::disk::blocking;
use crate::tags::{self, sources};

/// The folder of unfinished downloads.
pub(crate) const DOWNLOADS: &str = "downloads";
/// What must stay free on the disk, for the datastore and for swapping.
const HEADROOM: u64 = 256 << 20;
/// How long a module is spared for the operator that is about to name it.
const GRACE: Duration = Duration::from_secs(3600);
/// The compiler adds to the code cache without asking, so the quota is also checked this often.
const CHECK_EVERY: Duration = Duration::from_secs(600);

/// Room that is promised to a file being received, until this is dropped.
#[derive(Debug)]
pub struct Reservation {
    bytes: u64,
    total: Arc<AtomicU64>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// Spares some modules until it is dropped.
pub type Pin = Arc<Vec<Digest>>;

/// Gives the modules that installed bundles run, or can be rolled back to.
pub type Bundled = Box<dyn Fn() -> Result<HashSet<Digest>, Error> + Send + Sync>;

/// The room in the store, and which modules must stay in it.
pub struct Quota {
    data_dir: PathBuf,
    store: Store,
    limit: u64,
    engine: String,
    client: Client,
    bundled: Bundled,
    reserved: Arc<AtomicU64>,
    spared: Mutex<Spared>,
    deciding: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Spared {
    pins: Vec<Weak<Vec<Digest>>>,
    touched: HashMap<Digest, Instant>,
}

impl Spared {
    fn forget_expired(&mut self) {
        self.pins.retain(|pin| pin.strong_count() > 0);
        self.touched.retain(|_, at| at.elapsed() < GRACE);
    }
}

impl Quota {
    pub(crate) fn new(
        data_dir: PathBuf,
        store: Store,
        limit: u64,
        engine: String,
        client: Client,
        bundled: Bundled,
    ) -> Self {
        let (reserved, spared, deciding) = Default::default();
        Self { data_dir, store, limit, engine, client, bundled, reserved, spared, deciding }
    }

    /// Spares these modules until the result is dropped.
    pub fn pin(&self, modules: impl IntoIterator<Item = Digest>) -> Pin {
        let pin = Arc::new(modules.into_iter().collect());
        let mut spared = self.spared.lock();
        spared.forget_expired();
        spared.pins.push(Arc::downgrade(&pin));
        pin
    }

    /// Spares a module and its code for what is left of an hour after `age`, whether or not an operator names it yet.
    pub fn spare(&self, module: Digest, age: Duration) {
        let mut spared = self.spared.lock();
        spared.forget_expired();
        spared.touched.insert(module, Instant::now().checked_sub(age).unwrap_or_else(Instant::now));
    }

    /// The modules that are spared for an hour, and how much of it has passed.
    pub(crate) fn recent(&self) -> BTreeMap<Digest, Duration> {
        let mut spared = self.spared.lock();
        spared.forget_expired();
        spared.touched.iter().map(|(module, at)| (*module, at.elapsed())).collect()
    }

    /// Makes room for `bytes` more, collecting unused files if it must. If that cannot be enough, it deletes nothing.
    pub async fn reserve(self: &Arc<Self>, bytes: u64) -> Result<Reservation, Error> {
        let _turn = self.deciding.lock().await;
        let (this, reserved) = (self.clone(), self.reserved.load(Ordering::Relaxed));
        let (files, free) = blocking(move || {
            let files = this.store.list().map(|stored| [stored, partial_files(&this.data_dir)].concat());
            (files, free_space(&this.data_dir))
        })
        .await;
        let (files, quota, wanted) = (files?, self.limit, reserved.saturating_add(bytes));
        let over_quota = files.iter().map(|file| file.size).fold(wanted, u64::saturating_add).saturating_sub(quota);
        let over_disk = wanted.saturating_add(HEADROOM).saturating_sub(free);
        let excess = over_quota.max(over_disk);
        if excess > 0 {
            let (this, operators) = (self.clone(), self.operators().await?);
            let collectable = blocking(move || this.collect(files, &operators, excess, bytes == 0)).await?;
            if collectable < excess && bytes > 0 {
                let limit = match over_quota >= over_disk {
                    true => format!("that is {excess} over the --store-quota of {quota}"),
                    false => format!("the disk has {free} free, of which {HEADROOM} must stay so"),
                };
                return Err(Error::NoRoom { wanted: bytes, limit, collectable });
            }
        }
        self.reserved.fetch_add(bytes, Ordering::Relaxed);
        Ok(Reservation { bytes, total: self.reserved.clone() })
    }

    /// Checks the quota for ever.
    pub async fn collect_regularly(self: Arc<Self>) {
        loop {
            sleep(CHECK_EVERY).await;
            if let Err(error) = self.reserve(0).await {
                tracing::debug!("cannot collect unused modules: {error}");
            }
        }
    }

    pub(crate) async fn operators(&self) -> Result<Vec<WasmOperator>, Error> {
        let list = Api::all(self.client.clone()).list(&ListParams::default()).await;
        Ok(list.map_err(RequestError::to("list the operators, to learn which modules are unused"))?.items)
    }

    /// The modules that a bundle or one of `operators` runs by digest, or can be rolled back to.
    pub(crate) fn in_use(&self, operators: &[WasmOperator]) -> Result<HashSet<Digest>, Error> {
        let mut needed = (self.bundled)()?;
        for operator in operators {
            let started = operator.status.as_ref().and_then(|status| status.module_digest.clone());
            let named = sources(operator).filter_map(|source| source.digest).chain(started);
            needed.extend(named.filter_map(|digest| digest.parse::<Digest>().ok()));
        }
        Ok(needed)
    }

    /// Deletes unused files worth `excess` bytes, and returns how many bytes were unused. If there are too few, it
    /// deletes them only if `anyway`.
    fn collect(&self, files: Vec<Stored>, operators: &[WasmOperator], excess: u64, anyway: bool) -> Result<u64, Error> {
        // Held to the end: whoever pins a module and then finds it stored may rely on it.
        let mut spared = self.spared.lock();
        spared.forget_expired();
        let mut needed: HashSet<Digest> = spared.touched.keys().copied().collect();
        for pin in spared.pins.iter().filter_map(Weak::upgrade) {
            needed.extend(pin.iter());
        }
        needed.extend(self.in_use(operators)?);
        needed.extend(tags::in_use(&self.data_dir, &self.store, operators));

        let unused = unused(files, &needed, &self.engine);
        let collectable = unused.iter().map(|file| file.size).sum();
        let mut left = if collectable >= excess || anyway { excess } else { 0 };
        for file in unused {
            if left == 0 {
                break;
            }
            match std::fs::remove_file(&file.path) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    return Err(FileError::on("remove", &file.path)(error).into());
                }
                _ => tracing::info!("collected {}", file.path.display()),
            }
            left = left.saturating_sub(file.size);
        }
        Ok(collectable)
    }
}

/// The files that may go, oldest first. Another engine's code for a needed module goes last, because going back
/// to the previous system image would use it.
fn unused(mut files: Vec<Stored>, needed: &HashSet<Digest>, engine: &str) -> Vec<Stored> {
    files.retain(|file| !needed.contains(&file.module) || file.engine.as_ref().is_some_and(|other| other != engine));
    files.sort_by_key(|file| (needed.contains(&file.module), file.modified));
    files
}

fn free_space(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

fn partial_files(data_dir: &Path) -> Vec<Stored> {
    let describe = |entry: std::fs::DirEntry| {
        let module = Digest::from_hex(entry.file_name().to_str()?.strip_suffix(".part")?)?;
        let metadata = entry.metadata().ok()?;
        Some(Stored {
            path: entry.path(),
            module,
            engine: None,
            size: metadata.len(),
            modified: metadata.modified().ok()?,
        })
    };
    std::fs::read_dir(data_dir.join(DOWNLOADS)).into_iter().flatten().flatten().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn what_is_needed_stays_and_the_rest_goes_oldest_first() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let needed: HashSet<_> = (0..8).filter(|_| rng.bool()).map(|n| Digest::of(&[n])).collect();
            let files: Vec<_> = (0..rng.usize(..30))
                .map(|n| Stored {
                    path: n.to_string().into(),
                    module: Digest::of(&[rng.u8(..8)]),
                    engine: [None, Some("this".into()), Some("other".into())][rng.usize(..3)].clone(),
                    size: 1,
                    modified: UNIX_EPOCH + Duration::from_secs(rng.u64(..100)),
                })
                .collect();
            let going = unused(files.clone(), &needed, "this");
            let (strays, foreign) = going.split_at(files.iter().filter(|file| !needed.contains(&file.module)).count());
            assert!(strays.iter().all(|file| !needed.contains(&file.module)), "seed {seed}");
            assert!(strays.is_sorted_by_key(|file| file.modified), "seed {seed}");
            assert!(foreign.iter().all(|file| file.engine.as_deref() == Some("other")), "seed {seed}");
        }
    }
}
