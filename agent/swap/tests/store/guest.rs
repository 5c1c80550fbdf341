//! A model of a guest, and helpers that the tests share.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hibernal_swap::{Config, DiskClass, Interrupt, LoadError, PAGE, Run, SaveError, Saved, Slot, Store, Terms};
use tempfile::TempDir;

pub const KIB: u64 = 1024;
pub const MIB: u64 = 1024 * KIB;
pub const CLASSES: [DiskClass; 3] = [DiskClass::Ssd, DiskClass::Hdd, DiskClass::Flash];

type Pages = BTreeMap<u64, Vec<u8>>;

/// A folder on a real disk: the system's temporary one may be in RAM.
pub fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A configuration whose rate does not slow a test down.
pub fn config(dir: &Path, class: DiskClass) -> Config {
    Config { disk_class: Some(class), rate: (4096 * MIB).try_into().ok(), ..Config::new(dir) }
}

pub fn open(dir: &Path, class: DiskClass) -> Store {
    Store::open(config(dir, class)).unwrap()
}

pub fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

pub fn disk_usage(dir: &Path) -> u64 {
    files(dir).iter().filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs the calling test again in a process of its own, under `wrapper`. True in that process.
pub fn in_own_process(wrapper: &[&str]) -> bool {
    const INSIDE: &str = "HIBERNAL_SWAP_TEST_INSIDE";
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let mut command = Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    let output = command.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("1 passed"), "under {wrapper:?}:\n{stdout}{stderr}");
    false
}

pub struct Guest {
    pub slot: Slot,
    pub random: Rng,
    /// By address.
    pub pages: Pages,
    /// What the last successful save was given.
    saved: Pages,
}

impl Guest {
    /// A guest with `bytes` of incompressible heap.
    pub fn new(store: &Store, seed: u64, bytes: u64) -> Self {
        let mut guest =
            Self { slot: store.slot(), random: Rng::with_seed(seed), pages: Pages::new(), saved: Pages::new() };
        guest.fill(0, bytes);
        guest
    }

    pub fn fill(&mut self, start: u64, bytes: u64) {
        for address in (start..start + bytes).step_by(PAGE) {
            self.random.fill(self.pages.entry(address).or_insert_with(|| vec![0; PAGE]));
        }
    }

    /// Changes `bytes` in each of the first `pages` pages.
    pub fn touch(&mut self, pages: usize, bytes: usize) {
        for page in self.pages.values_mut().take(pages) {
            let at = self.random.usize(..=PAGE - bytes);
            self.random.fill(&mut page[at..at + bytes]);
        }
    }

    /// Changes, adds or drops pages in one of many ways.
    pub fn mutate(&mut self) {
        let random = &mut self.random;
        let base = [0, 1 << 32, u64::MAX - 300 * PAGE as u64 + 1][random.usize(..3)];
        let (first, most) = (random.u64(..200), [3, 20, 100][random.usize(..3)]);
        let (count, kind) = (random.u64(..=most), random.u8(..8));
        for address in (first..first + count).map(|page| base + page * PAGE as u64) {
            let page = self.pages.entry(address).or_insert_with(|| vec![0; PAGE]);
            let (from, to) = (random.usize(..PAGE), random.usize(..PAGE));
            match kind {
                0 => random.fill(page),
                1 => page.fill(random.u8(..2)),
                2 => random.fill(&mut page[from.min(to)..=from.max(to)]),
                3 => page.iter_mut().step_by(8 + from).for_each(|byte| *byte ^= 1),
                4 => page[[0, PAGE - 1][from % 2]] ^= 1,
                5 if random.bool() => {}
                _ => drop(self.pages.remove(&address)),
            }
        }
    }

    pub fn save(&mut self) -> Result<Saved, SaveError> {
        self.save_with(&Interrupt::new())
    }

    pub fn save_with(&mut self, interrupt: &Interrupt) -> Result<Saved, SaveError> {
        self.save_on(Terms { interrupt, may_rewrite: u64::MAX, partial: false })
    }

    pub fn save_on(&mut self, terms: Terms) -> Result<Saved, SaveError> {
        if terms.partial {
            self.pages = self.saved.clone().into_iter().chain(std::mem::take(&mut self.pages)).collect();
        }
        // A partial save is given what has changed, and a few pages that have not.
        let is_given = |(address, bytes): &(&u64, &Vec<u8>)| {
            !terms.partial || self.saved.get(address) != Some(bytes) || self.random.u8(..8) == 0
        };
        let runs: Vec<_> = self.pages.iter().filter(is_given).map(|(&address, bytes)| Run { address, bytes }).collect();
        let saved = self.slot.save_on(&runs, terms)?;
        self.saved = self.pages.clone();
        Ok(saved)
    }

    /// As [`check`](Self::check), for a few stretches of addresses.
    pub fn check_some(&mut self) {
        let mut edges: Vec<u64> = (0..6).map(|_| self.random.u64(..300) * PAGE as u64).collect();
        edges.sort();
        let ranges: Vec<_> = edges.chunks(2).map(|pair| pair[0]..pair[1]).collect();
        let mut loaded = Pages::new();
        let mut keep = |start: u64, bytes: &[u8]| {
            loaded.extend((start..).step_by(PAGE).zip(bytes.chunks(PAGE).map(<[u8]>::to_vec)));
        };
        self.slot.load_within(&ranges, &mut keep).unwrap();
        assert!(loaded.iter().eq(ranges.into_iter().flat_map(|range| self.saved.range(range))));
    }

    /// Loads, and panics if anything handed over is not from the last successful save.
    pub fn check(&self) -> Result<(), LoadError> {
        let mut expected: BTreeMap<_, _> = self.saved.iter().collect();
        let loaded = self.slot.load(&mut |start, bytes| {
            for (index, page) in bytes.chunks(PAGE).enumerate() {
                let address = start + (index * PAGE) as u64;
                assert!(expected.remove(&address).is_some_and(|saved| saved == page), "wrong page at {address:#x}");
            }
        })?;
        assert!(expected.is_empty(), "{} pages are missing", expected.len());
        assert_eq!(loaded.bytes, (self.saved.len() * PAGE) as u64);
        Ok(())
    }
}
