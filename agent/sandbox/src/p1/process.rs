//! The wasip1 calls about the process: arguments, environment, clocks, randomness and exit.

use std::time::SystemTime;

use ring::rand::{SecureRandom, SystemRandom};
use wasmtime::Linker;
use wasmtime_wasi::I32Exit;

use super::abi::{Errno, Mem, Outcome, blocking_calls, calls};
use super::{StoreData, WASI};

const REALTIME: u32 = 0;
const MONOTONIC: u32 = 1;

/// A clock's reading in nanoseconds.
pub(super) fn clock(host: &StoreData, id: u32) -> Outcome<u64> {
    match id {
        REALTIME => Ok(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64),
        MONOTONIC => Ok(host.shared.now()),
        _ => Err(Errno::NotSupported),
    }
}

fn environment(host: &StoreData) -> Vec<String> {
    host.launch.env.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

fn write_sizes(mem: &mut Mem, strings: &[String], count_out: u32, bytes_out: u32) -> Outcome {
    mem.write_u32(count_out, strings.len())?;
    mem.write_u32(bytes_out, strings.iter().map(|string| string.len() + 1).sum())
}

fn write_strings(mem: &mut Mem, strings: &[String], pointers_out: u32, text_out: u32) -> Outcome {
    let (mut pointers, mut text) = (Vec::new(), Vec::new());
    for string in strings {
        pointers.extend(text_out.wrapping_add(text.len() as u32).to_le_bytes());
        text.extend(string.bytes().chain([0]));
    }
    mem.write(pointers_out, &pointers)?;
    mem.write(text_out, &text)
}

pub(super) fn define(linker: &mut Linker<StoreData>) -> wasmtime::Result<()> {
    calls! { linker, WASI, |mem, host|
        args_sizes_get(count: u32, bytes: u32) { write_sizes(&mut mem, &host.launch.args, count, bytes) }
        args_get(pointers: u32, text: u32) { write_strings(&mut mem, &host.launch.args, pointers, text) }
        environ_sizes_get(count: u32, bytes: u32) { write_sizes(&mut mem, &environment(host), count, bytes) }
        environ_get(pointers: u32, text: u32) { write_strings(&mut mem, &environment(host), pointers, text) }
        clock_res_get(id: u32, out: u32) { clock(host, id).and_then(|_| mem.write_u64s(out, [1])) }
        clock_time_get(id: u32, _precision: u64, out: u32) { mem.write_u64s(out, [clock(host, id)?]) }
        proc_raise(_signal: u32) { Err(Errno::NotSupported) }
    }
    blocking_calls! { linker, WASI, |mem, host|
        random_get(buffer: u32, len: u32) {
            const CHUNK_BYTES: u32 = 256 << 10;
            for done in (0..len).step_by(CHUNK_BYTES as usize) {
                if done > 0 {
                    tokio::task::yield_now().await;
                }
                let at = buffer.checked_add(done).ok_or(Errno::Fault)?;
                let chunk = mem.slice_mut(at, CHUNK_BYTES.min(len - done) as usize)?;
                SystemRandom::new().fill(chunk).map_err(|_| Errno::NotSupported)?;
            }
            Ok(())
        }
    }
    // Time slices already share the processor.
    linker.func_wrap(WASI, "sched_yield", || 0u32)?;
    linker.func_wrap(WASI, "proc_exit", |status: i32| -> wasmtime::Result<()> {
        Err(wasmtime::Error::new(I32Exit(status)))
    })?;
    Ok(())
}
