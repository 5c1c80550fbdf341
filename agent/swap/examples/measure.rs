//! Measures the swap store, and sled holding the same bytes: `measure DIR store|idle|sled VALUE_KIB`.

use std::error::Error;
use std::path::Path;
use std::time::{Duration, Instant};

use hibernal_swap::{Config, Interrupt, PAGE, Run, Saved, Slot, Store};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const GUESTS: usize = 100;

fn main() -> Result {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [dir, what, rest @ ..] = &args[..] else { return Err("usage: measure DIR store|idle|sled VALUE_KIB".into()) };
    let dir = tempfile::tempdir_in(dir)?;
    match (what.as_str(), rest) {
        ("store", []) => bulk_in_store(dir.path()),
        ("sled", [kib]) => bulk_in_sled(dir.path(), kib.parse::<std::num::NonZeroUsize>()?.get() << 10),
        ("idle", []) => idle(dir.path()),
        _ => Err("usage: measure DIR store|idle|sled VALUE_KIB".into()),
    }
}

/// The number after `name` in a file under /proc/self.
fn figure(file: &str, name: &str) -> Result<f64> {
    let text = std::fs::read_to_string(Path::new("/proc/self").join(file))?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.ok_or("no such figure")?.parse()?)
}

/// Anonymous memory and bytes written so far, in MiB.
fn usage() -> Result<(f64, f64)> {
    Ok((figure("status", "RssAnon:")? / 1024.0, figure("io", "write_bytes:")? / MIB as f64))
}

fn report_bulk(before: (f64, f64)) -> Result {
    let (ram, written) = usage()?;
    println!(
        "300 MiB stored: {:.1} MiB of RAM, {:.2} bytes written per byte",
        ram - before.0,
        (written - before.1) / 300.0
    );
    Ok(())
}

fn save(slot: &mut Slot, bytes: &[u8]) -> Result<Saved> {
    Ok(slot.save(&[Run { address: 0, bytes }], &Interrupt::new())?)
}

fn bulk_in_store(dir: &Path) -> Result {
    let mut heap = vec![1; 3 * MIB];
    let before = usage()?;
    let store = Store::open(Config::new(dir))?;
    let mut slots: Vec<_> = (0..GUESTS).map(|_| store.slot()).collect();
    let began = Instant::now();
    for slot in &mut slots {
        fastrand::fill(&mut heap);
        save(slot, &heap)?;
    }
    println!("class {}, saved in {:.1?}", store.stats().class, began.elapsed());
    report_bulk(before)
}

fn bulk_in_sled(dir: &Path, value_size: usize) -> Result {
    let before = usage()?;
    let db = sled::Config::new().path(dir).cache_capacity(256 << 10).flush_every_ms(None).open()?;
    let mut value = vec![0; value_size];
    for key in 0..300 * MIB / value_size {
        fastrand::fill(&mut value);
        db.insert(key.to_be_bytes(), &value[..])?;
    }
    db.flush()?;
    report_bulk(before)
}

/// Guests of 300 KiB, two fifths of it incompressible, wake 100 times each. Every wake changes 96
/// bytes in each of 12 pages, within the same 400 bytes of the page.
fn idle(dir: &Path) -> Result {
    let store = Store::open(Config::new(dir))?;
    let mut memory = vec![0; 300 << 10];
    let mut slots: Vec<_> = (0..GUESTS).map(|_| store.slot()).collect();
    for slot in &mut slots {
        memory.chunks_mut(80).for_each(|record| fastrand::fill(&mut record[..28]));
        save(slot, &memory)?;
    }
    let before = usage()?;
    let (mut loads, mut saves) = (Vec::new(), Vec::new());
    for wake in 0..100 * GUESTS {
        let (slot, began) = (&mut slots[wake % GUESTS], Instant::now());
        slot.load(&mut |address, bytes| memory[address as usize..][..bytes.len()].copy_from_slice(bytes))?;
        loads.push(began.elapsed());
        memory
            .chunks_mut(PAGE)
            .step_by(6)
            .take(12)
            .for_each(|page| fastrand::fill(&mut page[fastrand::usize(..304)..][..96]));
        let began = Instant::now();
        save(slot, &memory)?;
        saves.push(began.elapsed());
    }
    let median = |mut times: Vec<Duration>| *times.select_nth_unstable(50 * GUESTS).1;
    let stats = store.stats();
    println!("class {}: median load {:.0?}, median save {:.0?}", stats.class, median(loads), median(saves));
    println!("10,000 wakes: {:.1} MiB written, {} KiB of patches in RAM", usage()?.1 - before.1, stats.ram_bytes >> 10);
    Ok(())
}
