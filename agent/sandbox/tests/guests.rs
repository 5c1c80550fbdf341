//! Small hand-written guests, stepped directly.

use std::collections::BTreeMap;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use hibernal_base::Digest;
use hibernal_net::Network;
use hibernal_sandbox::*;
use tempfile::TempDir;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

const PAGE: usize = 4096;
/// The way with the most machinery.
const LOADING: Loading = Loading { spill: true, read_ahead: false, cramped: true };

/// Prints the 256 KiB from 64 KiB on, sleeps for a millisecond, and repeats. Part of that range is random.
/// Its data section covers the first two pages, and it overwrites one of them with zeroes.
const PRINTER: &str = r#"
    (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "random_get" (func $random (param i32 i32) (result i32)))
    (memory (export "memory") 6)
    (data (i32.const 65536) "zeroed")
    (data (i32.const 69632) "never touched")
    (func (export "_start") (local $at i32)
        (i64.store (i32.const 65536) (i64.const 0))
        (drop (call $random (i32.const 131072) (i32.const 100000)))
        (i32.store (i32.const 16) (i32.const 1))
        (i64.store (i32.const 24) (i64.const 1000000))
        (loop $again
            (local.set $at (i32.const 65536))
            (loop $print
                (i32.store (i32.const 200) (local.get $at))
                (i32.store (i32.const 204) (i32.const 65536))
                (drop (call $write (i32.const 1) (i32.const 200) (i32.const 1) (i32.const 208)))
                (br_if $print (i32.lt_u (local.tee $at (i32.add (local.get $at) (i32.const 65536))) (i32.const 327680))))
            (drop (call $poll (i32.const 0) (i32.const 100) (i32.const 1) (i32.const 140)))
            (br $again)))"#;

struct Lab {
    folder: TempDir,
    runtime: Arc<Runtime>,
    output: Arc<Mutex<Vec<u8>>>,
}

impl Lab {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { runtime: Runtime::new(folder.path().into()).unwrap(), folder, output: Arc::default() }
    }

    fn compile(&self, wat: &str) -> Digest {
        let path = self.folder.path().join("module.wasm");
        std::fs::write(&path, wat::parse_str(wat).unwrap()).unwrap();
        let digest = module_digest(&path).unwrap();
        compile(&path, Some(digest), Target::NATIVE, &self.runtime.entry(digest)).unwrap();
        digest
    }

    fn start(&self, wat: &str) -> Guest {
        self.start_as(wat, LOADING)
    }

    fn start_as(&self, wat: &str, how: Loading) -> Guest {
        self.launch(Arc::new(self.runtime.load(self.compile(wat), how).unwrap()))
    }

    fn launch(&self, program: Arc<Program>) -> Guest {
        let (output, mut scratch) = (self.output.clone(), Scratch::new(1 << 16));
        scratch.add_root("/tmp").unwrap();
        let launch = Launch {
            args: Vec::new(),
            env: Vec::new(),
            files: Files::new(FileTree::default(), scratch),
            network: Network::new(drop),
            output: Arc::new(move |bytes| output.lock().unwrap().extend(bytes)),
            memory_limit: 1 << 20,
        };
        Guest::new(program, launch)
    }

    fn tables_file(&self) -> PathBuf {
        let is_unnamed =
            |path: &PathBuf| path.read_link().is_ok_and(|it| it.starts_with(self.folder.path()) && !it.exists());
        std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|it| it.path()).find(is_unnamed).unwrap()
    }

    fn printed(&self) -> Vec<u8> {
        std::mem::take(&mut self.output.lock().unwrap())
    }
}

fn settle(guest: &mut Guest) -> Step {
    std::iter::repeat_with(|| guest.step(Waker::noop())).find(|step| *step != Step::Yielded).unwrap()
}

fn end_of(body: &str) -> End {
    let imports = r#"(import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
        (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))"#;
    let wat = format!(
        r#"(module {imports} (memory (export "memory") 1) (table 1 funcref) (func $main (export "_start") {body}))"#
    );
    let Step::Ended(end) = settle(&mut Lab::new().start(&wat)) else { panic!("the guest blocked") };
    end
}

/// Stands in for the swap store, and counts the pages that it hands back.
#[derive(Default)]
struct SavedPages {
    pages: Mutex<BTreeMap<u64, Vec<u8>>>,
    loaded: AtomicUsize,
    /// Unless it is 0, pages from this address on are damaged.
    intact_below: AtomicU64,
}

impl SavedPages {
    fn take(&self, guest: &mut Guest) {
        for (at, bytes) in guest.dirty_pages().unwrap() {
            self.pages.lock().unwrap().extend((at..).step_by(PAGE).zip(bytes.chunks(PAGE).map(<[u8]>::to_vec)));
        }
        guest.release().unwrap();
        assert_eq!(guest.meter().resident_bytes(), 0);
    }

    /// How many pages it has handed back since the last call.
    fn loads(&self) -> usize {
        self.loaded.swap(0, Relaxed)
    }
}

impl Backing for SavedPages {
    fn load(&self, ranges: &[Range<u64>], write: &mut dyn FnMut(u64, &[u8])) -> io::Result<()> {
        let pages = self.pages.lock().unwrap();
        for (at, bytes) in ranges.iter().flat_map(|range| pages.range(range.clone())) {
            if (1..=*at).contains(&self.intact_below.load(Relaxed)) {
                return Err(io::Error::other("a page is damaged"));
            }
            self.loaded.fetch_add(1, Relaxed);
            write(*at, bytes);
        }
        Ok(())
    }
}

/// Runs a blocked guest from its timer until it blocks again.
fn run_again(guest: &mut Guest, step: &mut Step) {
    let Step::Blocked(Timers { exact: Some(deadline), .. }) = step else { panic!("{step:?}") };
    std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
    *step = settle(guest);
}

#[test]
fn memory_is_the_same_after_its_pages_were_away() {
    for read_ahead in [false, true] {
        let (lab, saved) = (Lab::new(), Arc::new(SavedPages::default()));
        let mut guest = lab.start_as(PRINTER, Loading { read_ahead, ..LOADING });
        assert_eq!(guest.is_paged(), !read_ahead);
        let mut step = settle(&mut guest);
        let before = lab.printed()[..256 << 10].to_vec();
        assert_eq!((&before[..6], &before[PAGE..PAGE + 5]), (&[0; 6][..], &b"never"[..]));

        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            assert!(guest.meter().resident_bytes() > 100_000);
            saved.take(&mut guest);
            let wake = [None, Some(Wake::Work), Some(Wake::Upkeep)][rng.usize(..3)];
            guest.restore(saved.clone(), wake, rng.bool()).unwrap();
            run_again(&mut guest, &mut step);
            let printed = lab.printed();
            assert!(!printed.is_empty() && printed.chunks(before.len()).all(|after| after == before));
        }
    }
}

/// Fills 200 pages. Then, each millisecond, it counts in one of them and prints the count.
const COUNTER: &str = r#"
    (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
    (memory (export "memory") 14)
    (func (export "_start")
        (memory.fill (i32.const 65536) (i32.const 1) (i32.const 819200))
        (i32.store (i32.const 16) (i32.const 1))
        (i64.store (i32.const 24) (i64.const 1000000))
        (i64.store (i32.const 200) (i64.const 0x1_00000100))
        (loop $again
            (drop (call $poll (i32.const 0) (i32.const 100) (i32.const 1) (i32.const 140)))
            (i32.store8 (i32.const 500000) (i32.add (i32.load8_u (i32.const 500000)) (i32.const 1)))
            (i32.store8 (i32.const 256) (i32.load8_u (i32.const 500000)))
            (drop (call $write (i32.const 1) (i32.const 200) (i32.const 1) (i32.const 208)))
            (br $again)))"#;

#[test]
fn a_wake_brings_back_only_what_it_reaches_and_the_next_has_that_in_advance() {
    let (lab, saved) = (Lab::new(), Arc::new(SavedPages::default()));
    let mut guest = lab.start(COUNTER);
    let mut step = settle(&mut guest);
    let two = 2 * rustix::param::page_size() / PAGE;
    for expected in [(0, two), (two, 0), (two, 0)] {
        saved.take(&mut guest);
        guest.restore(saved.clone(), Some(Wake::Work), true).unwrap();
        let in_advance = saved.loads();
        run_again(&mut guest, &mut step);
        assert_eq!((in_advance, saved.loads()), expected);
    }
    let counts = lab.printed();
    assert!(counts.len() >= 3 && counts.iter().zip(2..=u8::MAX).all(|(count, expected)| *count == expected));
}

#[test]
fn a_guest_that_reaches_a_lost_page_ends_and_has_no_further_effect() {
    let (lab, saved) = (Lab::new(), Arc::new(SavedPages::default()));
    let mut guest = lab.start(COUNTER);
    let mut step = settle(&mut guest);
    lab.printed();
    saved.take(&mut guest);
    // Its first page, which has what it prints, is intact. The one that it counts in is not.
    let first = saved.pages.lock().unwrap().first_key_value().map(|(at, _)| *at).unwrap();
    saved.intact_below.store(first + 65536, Relaxed);
    guest.restore(saved, None, true).unwrap();
    run_again(&mut guest, &mut step);
    assert_eq!((step, lab.printed()), (Step::Ended(End::MemoryLost("a page is damaged".into())), Vec::new()));
}

#[test]
fn a_guest_can_leave_memory_in_the_middle_of_computing() {
    // Adds 1 to a word in each of 200 pages, round after round, and traps if one is not what it should be.
    const SWEEPER: &str = r#"
        (import "wasi_snapshot_preview1" "random_get" (func $call (param i32 i32) (result i32)))
        (memory (export "memory") 14)
        (func (export "_start") (local $at i32) (local $round i32)
            (drop (call $call (i32.const 0) (i32.const 0)))
            (loop $again
                (if (i32.ne (i32.load (local.get $at)) (local.get $round)) (then unreachable))
                (i32.store (local.get $at) (i32.add (local.get $round) (i32.const 1)))
                (local.set $at (i32.rem_u (i32.add (local.get $at) (i32.const 4096)) (i32.const 819200)))
                (local.set $round (i32.add (local.get $round) (i32.eqz (local.get $at))))
                (br $again)))"#;
    let (mut guest, saved) = (Lab::new().start(SWEEPER), Arc::new(SavedPages::default()));
    for _ in 0..50 {
        assert_eq!(guest.step(Waker::noop()), Step::Yielded);
        saved.take(&mut guest);
        guest.restore(saved.clone(), None, true).unwrap();
    }
    assert!(saved.loads() > 0);
}

#[test]
fn a_guest_can_leave_memory_in_the_middle_of_a_host_call() {
    const DRAWER: &str = r#"
        (import "wasi_snapshot_preview1" "random_get" (func $random (param i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
        (memory (export "memory") 14)
        (func (export "_start") (call $exit (call $random (i32.const 0) (i32.const 900000))))"#;
    let (mut guest, saved, mut yields) = (Lab::new().start(DRAWER), Arc::new(SavedPages::default()), 0);
    let end = loop {
        match guest.step(Waker::noop()) {
            Step::Yielded => yields += 1,
            end => break end,
        }
        saved.take(&mut guest);
        guest.restore(saved.clone(), None, true).unwrap();
    };
    assert_eq!((end, yields >= 3), (Step::Ended(End::Exited(0)), true));
}

#[test]
fn a_page_from_elsewhere_is_refused_and_the_guest_can_still_be_dropped() {
    struct Stray(Vec<u8>);
    impl Backing for Stray {
        fn load(&self, _: &[Range<u64>], write: &mut dyn FnMut(u64, &[u8])) -> io::Result<()> {
            write(self.0.as_ptr() as u64, &[1; PAGE]);
            Ok(())
        }
    }

    let (mut guest, stray) = (Lab::new().start(PRINTER), Arc::new(Stray(vec![0; PAGE])));
    settle(&mut guest);
    guest.release().unwrap();
    assert!(guest.restore(stray.clone(), None, true).unwrap_err().to_string().contains("outside"));
    assert_eq!(stray.0, [0; PAGE]);
}

#[test]
fn a_spinning_guest_yields() {
    let mut guest = Lab::new().start(r#"(module (func (export "_start") (loop (br 0))))"#);
    assert_eq!([(); 3].map(|()| guest.step(Waker::noop())), [Step::Yielded, Step::Yielded, Step::Yielded]);
}

#[test]
fn each_way_to_end_is_told_apart() {
    assert_eq!(end_of(""), End::Exited(0));
    assert_eq!(end_of("(call $exit (i32.const 3))"), End::Exited(3));
    for (body, cause) in [
        ("unreachable", "unreachable"),
        ("(call $main)", "call stack exhausted"),
        ("(drop (i32.load (i32.const -1)))", "out of bounds"),
        ("(drop (memory.grow (i32.const 16)))", "over its memory limit of 1048576 bytes"),
        ("(drop (table.grow (ref.null func) (i32.const 1000000)))", "over its memory limit"),
    ] {
        let end = end_of(body).to_string();
        assert!(end.contains(cause), "{body}: {end}");
    }
}

#[test]
fn a_bad_pointer_is_an_error_number() {
    const FAULT: i32 = 21;
    let write = "(call $write (i32.const 1) (i32.const -4) (i32.const 1) (i32.const 0))";
    assert_eq!(end_of(&format!("(call $exit {write})")), End::Exited(FAULT));
}

#[test]
fn what_cannot_run_is_named_when_it_is_loaded() {
    let lab = Lab::new();
    for (wat, cause) in [
        (r#"(module (import "env" "launch" (func)) (func (export "_start")))"#, "env::launch"),
        ("(module)", "_start"),
        (r#"(component (import "wasi:gpu/draw" (instance (export "now" (func)))))"#, "wasi:gpu/draw"),
        ("(component)", "wasi:cli/run"),
    ] {
        let Err(LoadError::Link(error)) = lab.runtime.load(lab.compile(wat), LOADING) else {
            panic!("{wat} was linked")
        };
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn any_damage_to_compiled_code_is_found_before_it_runs() {
    let lab = Lab::new();
    let digest = lab.compile(PRINTER);
    let (entry, other) =
        (lab.runtime.entry(digest), lab.runtime.entry(lab.compile(r#"(module (func (export "_start")))"#)));
    let sound = std::fs::read(&entry).unwrap();
    let refused = |bytes: &[u8]| {
        std::fs::write(&entry, bytes).unwrap();
        matches!(lab.runtime.load(digest, LOADING), Err(LoadError::NotCached { .. }))
    };
    for seed in 0..200 {
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), sound.clone());
        let at = if rng.bool() { rng.usize(..bytes.len()) } else { bytes.len() - rng.usize(1..64) };
        if rng.bool() {
            bytes[at] ^= rng.u8(1..)
        } else {
            bytes.truncate(at)
        }
        assert!(refused(&bytes), "seed {seed}");
    }
    assert!(refused(&std::fs::read(other).unwrap()), "another module's code was accepted");
    assert!(!refused(&sound));
}

#[test]
fn code_that_is_overwritten_under_a_guest_never_runs() {
    let lab = Lab::new();
    let entry = lab.runtime.entry(lab.compile(PRINTER));
    let mut guest = lab.start(PRINTER);
    settle(&mut guest);
    // Longer than the file system's clock tick.
    std::thread::sleep(Duration::from_millis(20));
    let mut file = std::fs::File::options().write(true).open(entry).unwrap();
    let bytes = file.seek(SeekFrom::End(0)).unwrap();
    file.rewind().and_then(|()| file.write_all(&vec![0xCC; bytes as usize])).unwrap();
    assert!(matches!(guest.step(Waker::noop()), Step::Ended(End::CodeDamaged(_))));
}

#[test]
fn code_can_be_compiled_for_the_other_processor_but_not_loaded() {
    let lab = Lab::new();
    let digest = lab.compile(PRINTER);
    let other = if Target::NATIVE == Target::X86_64 { Target::Aarch64 } else { Target::X86_64 };
    compile(&lab.folder.path().join("module.wasm"), None, other, &lab.runtime.entry(digest)).unwrap();
    assert!(matches!(lab.runtime.load(digest, LOADING), Err(LoadError::NotCached { .. })));
    assert_eq!(engine_id(Target::NATIVE).unwrap(), lab.runtime.engine_id());
    assert_ne!(engine_id(other).unwrap(), lab.runtime.engine_id());
}

#[test]
fn programs_that_come_and_go_do_not_disturb_each_other() {
    let lab = Lab::new();
    let mut rng = fastrand::Rng::with_seed(7);
    // Enough functions for wasmtime's tables to leave the heap.
    let module = |status: usize| {
        let functions: String = (0..600 * status).map(|n| format!("(func (export \"f{n}\"))")).collect();
        format!(
            r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32))) {functions}
                (func (export "_start") (call $exit (i32.const {status}))))"#
        )
    };
    let mut guests = Vec::new();
    for _ in 0..24 {
        let status = rng.usize(1..4);
        guests.push((status, lab.start(&module(status))));
        while guests.len() > rng.usize(1..6) {
            let (status, mut guest) = guests.swap_remove(rng.usize(..guests.len()));
            assert_eq!(settle(&mut guest), Step::Ended(End::Exited(status as i32)));
        }
    }
}

/// Flips a bit in every page of `file` from `start` on, as a disk would: its size and its time stay.
fn rot(file: &std::path::Path, start: u64) {
    let file = std::fs::File::options().read(true).write(true).open(file).unwrap();
    let metadata = file.metadata().unwrap();
    for at in (start..metadata.len()).step_by(PAGE) {
        let mut byte = [0];
        file.read_exact_at(&mut byte, at).and_then(|()| file.write_all_at(&[byte[0] ^ 1], at)).unwrap();
    }
    file.set_modified(metadata.modified().unwrap()).unwrap();
}

#[test]
fn code_data_or_tables_that_rot_under_a_sleeping_guest_end_it_and_no_other() {
    for (part, wake) in ["code", "data", "tables"].into_iter().flat_map(|it| [(it, None), (it, Some(Wake::Work))]) {
        let (lab, saved) = (Lab::new(), Arc::new(SavedPages::default()));
        let (entry, mut guest) = (lab.runtime.entry(lab.compile(PRINTER)), lab.start(PRINTER));
        let mut step = settle(&mut guest);
        for _ in 0..2 {
            saved.take(&mut guest);
            guest.restore(saved.clone(), wake, true).unwrap();
            run_again(&mut guest, &mut step);
        }
        saved.take(&mut guest);
        let code = std::fs::read(&entry).unwrap();
        match part {
            "code" => rot(&entry, 0),
            "data" => rot(&entry, code.windows(13).position(|it| it == b"never touched").unwrap() as u64),
            _ => rot(&lab.tables_file(), 0),
        }
        lab.printed();
        guest.restore(saved, wake, true).unwrap();
        run_again(&mut guest, &mut step);
        assert!(matches!(step, Step::Ended(End::CodeDamaged(_))), "{part}, {wake:?}: {step:?}");
        assert!(!lab.printed().windows(12).any(|it| it == b"ever touched"), "{part}: damaged data got out");
        drop(guest);
        assert_eq!(Arc::strong_count(&lab.output), 1, "{part}, {wake:?}: its store was leaked");
        assert!(matches!(settle(&mut Lab::new().start(PRINTER)), Step::Blocked(_)));
        assert!(matches!(end_of("(drop (i32.load (i32.const -4)))"), End::Trapped { .. }));
    }
}

#[test]
fn data_that_rots_after_loading_never_starts_a_guest() {
    let lab = Lab::new();
    let digest = lab.compile(PRINTER);
    let (entry, program) = (lab.runtime.entry(digest), Arc::new(lab.runtime.load(digest, LOADING).unwrap()));
    rot(&entry, std::fs::read(&entry).unwrap().windows(13).position(|it| it == b"never touched").unwrap() as u64);
    // The check at loading counts for this long.
    std::thread::sleep(Duration::from_secs(1));
    assert!(matches!(settle(&mut lab.launch(program)), Step::Ended(End::CodeDamaged(_))));
}

#[test]
fn a_guest_is_freed_though_its_tables_have_rotted_unnoticed() {
    let lab = Lab::new();
    let mut guest = lab.start(PRINTER);
    settle(&mut guest);
    SavedPages::default().take(&mut guest);
    rot(&lab.tables_file(), 0);
    drop(guest);
    assert_eq!(Arc::strong_count(&lab.output), 1);
}

#[test]
fn a_descriptor_keeps_its_mode_and_can_begin_to_append() {
    // Each `store8` notes one outcome. The iovec at 16 is the path's first byte, and 200 takes results.
    let wat = r#"(module
        (import "wasi_snapshot_preview1" "path_open" (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_pread" (func $pread (param i32 i32 i32 i64 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_tell" (func $tell (param i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_fdstat_get" (func $stat (param i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_fdstat_set_flags" (func $set (param i32 i32) (result i32)))
        (memory (export "memory") 1)
        (data (i32.const 0) "tmp/a")
        (data (i32.const 16) "\00\00\00\00\01\00\00\00" "\64\00\00\00\05\00\00\00")
        (func $with (param $rights i64) (result i32)
            (drop (call $open (i32.const 3) (i32.const 0) (i32.const 0) (i32.const 5) (i32.const 1) (local.get $rights)
                (i64.const 0) (i32.const 0) (i32.const 200)))
            (i32.load (i32.const 200)))
        (func $mode (param $fd i32) (result i32)
            (drop (call $stat (local.get $fd) (i32.const 200)))
            (i32.and (i32.load (i32.const 208)) (i32.const 66)))
        (func (export "_start") (local $writer i32)
            (drop (call $write (call $with (i64.const 64)) (i32.const 16) (i32.const 1) (i32.const 200)))
            (local.set $writer (call $with (i64.const 64)))
            (i32.store8 (i32.const 100) (call $read (local.get $writer) (i32.const 16) (i32.const 1) (i32.const 200)))
            (i32.store8 (i32.const 101) (call $pread (local.get $writer) (i32.const 16) (i32.const 1) (i64.const 0) (i32.const 200)))
            (i32.store8 (i32.const 102) (call $mode (local.get $writer)))
            (i32.store8 (i32.const 103) (call $mode (call $with (i64.const 2))))
            (drop (call $set (local.get $writer) (i32.const 1)))
            (drop (call $write (local.get $writer) (i32.const 16) (i32.const 1) (i32.const 200)))
            (drop (call $tell (local.get $writer) (i32.const 104)))
            (drop (call $write (i32.const 1) (i32.const 24) (i32.const 1) (i32.const 200)))))"#;
    let (lab, bad_descriptor, to_write, to_read) = (Lab::new(), 8, 64, 2);
    assert_eq!(settle(&mut lab.start(wat)), Step::Ended(End::Exited(0)));
    assert_eq!(lab.printed(), [bad_descriptor, bad_descriptor, to_write, to_read, 2]);
}
