//! Feeds a parser: in an ordinary test with seeded changes to its samples, and under `make fuzz` from libFuzzer.

/// Calls `check`, which panics if the parser misbehaves, with `samples` and with inputs that are made from them.
pub fn fuzz(samples: &[Vec<u8>], check: fn(&[u8])) {
    #[cfg(fuzzing)]
    libfuzzer::run(samples, check);

    samples.iter().for_each(|sample| check(sample));
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut input = samples[rng.usize(..samples.len())].clone();
        for _ in 0..rng.usize(1..8) {
            let at = rng.usize(..input.len());
            input[at] = rng.u8(..);
        }
        input.truncate(rng.usize(..input.len() * 4));
        assert!(std::panic::catch_unwind(|| check(&input)).is_ok(), "seed {seed}");
    }
}

#[cfg(fuzzing)]
mod libfuzzer {
    use std::ffi::{CString, c_char, c_int};
    use std::sync::OnceLock;
    use std::{env, fs};

    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(
            count: &mut c_int,
            words: &mut *const *const c_char,
            test: extern "C" fn(*const u8, usize) -> c_int,
        ) -> c_int;
    }

    static CHECK: OnceLock<fn(&[u8])> = OnceLock::new();

    /// A panic aborts here, and libFuzzer then saves the input.
    extern "C" fn test(input: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer lends that many bytes for the call.
        CHECK.get().expect("it was set")(unsafe { std::slice::from_raw_parts(input, length) });
        0
    }

    /// Ends the process. The present folder holds the corpus, and `FUZZ_FLAGS` are libFuzzer's.
    pub(super) fn run(samples: &[Vec<u8>], check: fn(&[u8])) {
        CHECK.get_or_init(|| check);
        samples
            .iter()
            .enumerate()
            .for_each(|(at, sample)| fs::write(format!("sample-{at}"), sample).expect("it is ours"));
        let line = format!("fuzz . {}", env::var("FUZZ_FLAGS").unwrap_or_default());
        let words: Vec<_> = line.split_whitespace().flat_map(CString::new).collect();
        let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
        // SAFETY: these are that many strings, which outlive the call.
        unsafe { LLVMFuzzerRunDriver(&mut (pointers.len() as c_int), &mut pointers.as_ptr(), test) };
    }
}
