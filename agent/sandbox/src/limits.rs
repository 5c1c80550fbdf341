//! The memory limit, and the caps on what a guest can make the host hold.

use wasmtime::ResourceLimiter;

/// The largest module that is accepted.
pub const MAX_MODULE_BYTES: u64 = 512 << 20;
/// The most open files, streams and pollables.
pub(crate) const MAX_HANDLES: usize = 4096;

/// The most bytes that one call of a component may pass to the host or ask it for.
pub(crate) const MAX_CALL_BYTES: usize = 16 << 20;

/// The most bytes that one read or write moves. Callers loop, and can be interrupted in between.
pub(crate) const MAX_TRANSFER_BYTES: usize = 64 << 10;

/// Ends a guest that asks for more than its limit, as the kernel ends a container.
#[derive(Debug, thiserror::Error)]
#[error("it asked for {wanted} bytes, over its memory limit of {limit} bytes")]
pub(crate) struct OverLimit {
    wanted: u64,
    limit: u64,
}

/// Counts all of a guest's memories and tables against one limit.
pub(crate) struct Limiter {
    used: u64,
    limit: u64,
}

impl Limiter {
    pub(crate) fn new(limit: u64) -> Self {
        Self { used: 0, limit }
    }

    fn grow(&mut self, current: usize, desired: usize, maximum: Option<usize>, unit: u64) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        let wanted = self.used.saturating_add((desired.saturating_sub(current) as u64).saturating_mul(unit));
        if wanted > self.limit {
            return Err(wasmtime::Error::new(OverLimit { wanted, limit: self.limit }));
        }
        self.used = wanted;
        Ok(true)
    }
}

impl ResourceLimiter for Limiter {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>() as u64)
    }

    fn instances(&self) -> usize {
        128
    }

    fn tables(&self) -> usize {
        64
    }

    // Each reserves 4 GiB of the host's addresses.
    fn memories(&self) -> usize {
        8
    }
}
