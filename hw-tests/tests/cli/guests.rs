//! Tiny guests, and manifests that run a module from the store.

use hibernal_hw_tests::{Operator, digest};
use serde_json::json;

/// Prints `output` every `millis` milliseconds.
pub fn printing(output: &[u8], millis: u64) -> Vec<u8> {
    module(output, millis, "(br $again)")
}

/// Prints `output`, sleeps, and runs the instruction `then`.
fn module(output: &[u8], millis: u64, then: &str) -> Vec<u8> {
    let data: String = output.iter().map(|byte| format!("\\{byte:02x}")).collect();
    let source = format!(
        r#"(module
            (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
            (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
            (memory (export "memory") 1)
            (data (i32.const 256) "{data}")
            (func (export "_start")
                ;; An iovec at 0, and a subscription to the monotonic clock at 64.
                (i32.store (i32.const 0) (i32.const 256))
                (i32.store (i32.const 4) (i32.const {length}))
                (i32.store (i32.const 80) (i32.const 1))
                (i64.store (i32.const 88) (i64.const {nanos}))
                (loop $again
                    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
                    (drop (call $poll (i32.const 64) (i32.const 128) (i32.const 1) (i32.const 8)))
                    {then})))"#,
        length = output.len(),
        nanos = millis * 1_000_000,
    );
    wat::parse_str(source).expect("the source is valid")
}

/// Prints `line`, and sleeps for an hour.
pub fn saying(line: &str) -> Vec<u8> {
    printing(format!("{line}\n").as_bytes(), 3_600_000)
}

/// Prints `line`, and traps.
pub fn trapping(line: &str) -> Vec<u8> {
    module(format!("{line}\n").as_bytes(), 0, "(unreachable)")
}

/// `module` with a custom section of `size` seeded random bytes.
pub fn padded(mut module: Vec<u8>, size: u32) -> Vec<u8> {
    let length = size + 1;
    module.push(0);
    module.extend((0..5).map(|place| (length >> (7 * place)) as u8 & 0x7f | if place < 4 { 0x80 } else { 0 }));
    module.push(0);
    let start = module.len();
    module.resize(start + size as usize, 0);
    fastrand::Rng::with_seed(size.into()).fill(&mut module[start..]);
    module
}

/// Makes `operator` name `module` by digest alone.
pub fn stored(mut operator: Operator, module: &[u8]) -> Operator {
    operator.spec["module"] = json!({"digest": digest(module)});
    operator
}

/// An operator that runs `module` from the store.
pub fn running(namespace: &str, name: &str, module: &[u8]) -> Operator {
    stored(Operator::new(namespace, name, ""), module)
}
