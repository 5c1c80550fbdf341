//! The calling convention of wasip1: error numbers, and checked access to guest memory.

use std::io::{self, ErrorKind};
use std::ops::Range;

use hibernal_net::NetError;
use wasmtime::{Caller, Extern, format_err};

use super::StoreData;
use crate::FileError;
use crate::wait::Shared;

/// The most buffers in one vectored read or write, as on Linux.
const MAX_IOVECS: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Errno {
    Access = 2,
    AddressInUse = 3,
    Again = 6,
    BadDescriptor = 8,
    ConnectionRefused = 14,
    ConnectionReset = 15,
    Exists = 20,
    Fault = 21,
    HostUnreachable = 23,
    Invalid = 28,
    IsFolder = 31,
    TooManyFiles = 33,
    NameTooLong = 37,
    NotFound = 44,
    NoSpace = 51,
    NotFolder = 54,
    NotEmpty = 55,
    NotSocket = 57,
    NotSupported = 58,
    NotPermitted = 63,
    Pipe = 64,
    ReadOnly = 69,
    NotSeekable = 70,
    TimedOut = 73,
}

pub(super) type Outcome<T = ()> = Result<T, Errno>;

/// What a call returns to the guest.
pub(super) fn code(outcome: Outcome) -> u32 {
    outcome.map_or_else(|errno| errno as u32, |()| 0)
}

impl From<FileError> for Errno {
    fn from(error: FileError) -> Self {
        match error {
            FileError::NotFound => Self::NotFound,
            FileError::NotFolder => Self::NotFolder,
            FileError::Exists => Self::Exists,
            FileError::Escapes => Self::NotPermitted,
            FileError::TooLong => Self::NameTooLong,
            FileError::ReadOnly => Self::ReadOnly,
            FileError::IsFolder => Self::IsFolder,
            FileError::NotEmpty => Self::NotEmpty,
            FileError::Full => Self::NoSpace,
            FileError::Invalid => Self::Invalid,
            FileError::NotWritable => Self::BadDescriptor,
        }
    }
}

impl From<NetError> for Errno {
    fn from(error: NetError) -> Self {
        match error {
            NetError::Refused => Self::ConnectionRefused,
            NetError::Denied => Self::Access,
            NetError::InUse => Self::AddressInUse,
            NetError::TooManySockets => Self::TooManyFiles,
            NetError::UnknownName | NetError::Unreachable => Self::HostUnreachable,
            NetError::TimedOut => Self::TimedOut,
            NetError::Reset => Self::ConnectionReset,
        }
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        match error.downcast::<NetError>() {
            Ok(error) => error.into(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Self::Again,
            Err(_) => Self::Pipe,
        }
    }
}

/// The guest's linear memory. An address outside it is an error number, never a fault in the host.
///
/// No slice of it may be kept across an `await`, where the guest's pages may be swapped out.
pub(super) struct Mem<'a>(pub(super) &'a mut [u8]);

impl Mem<'_> {
    fn range(&self, at: u32, bytes: usize) -> Outcome<Range<usize>> {
        let end = (at as usize).checked_add(bytes).filter(|end| *end <= self.0.len());
        let range = at as usize..end.ok_or(Errno::Fault)?;
        // A system call would not fault pages in, and what is lost must not be passed on.
        let (base, mut is_lost) = (self.0.as_ptr() as usize, false);
        Shared::with_current(|shared| {
            shared.pager.as_ref().map(|pager| pager.reach(base + range.start..base + range.end));
            is_lost = shared.lost().is_some();
        });
        if is_lost { Err(Errno::Fault) } else { Ok(range) }
    }

    pub(super) fn slice(&self, at: u32, bytes: usize) -> Outcome<&[u8]> {
        Ok(&self.0[self.range(at, bytes)?])
    }

    pub(super) fn slice_mut(&mut self, at: u32, bytes: usize) -> Outcome<&mut [u8]> {
        let range = self.range(at, bytes)?;
        Ok(&mut self.0[range])
    }

    pub(super) fn text(&self, at: u32, bytes: u32) -> Outcome<&str> {
        std::str::from_utf8(self.slice(at, bytes as usize)?).map_err(|_| Errno::Invalid)
    }

    pub(super) fn write(&mut self, at: u32, bytes: &[u8]) -> Outcome {
        self.slice_mut(at, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn write_u32(&mut self, at: u32, value: usize) -> Outcome {
        self.write(at, &(value as u32).to_le_bytes())
    }

    /// Writes a structure whose fields each start on a multiple of eight bytes.
    pub(super) fn write_u64s<const N: usize>(&mut self, at: u32, values: [u64; N]) -> Outcome {
        self.write(at, values.map(u64::to_le_bytes).as_flattened())
    }

    /// The non-empty buffers of an `iovec` array, cut to `limit` bytes in all.
    pub(super) fn iovecs(&self, at: u32, count: u32, mut limit: usize) -> Outcome<Vec<Range<usize>>> {
        if count > MAX_IOVECS {
            return Err(Errno::Invalid);
        }
        let mut buffers = Vec::new();
        for iovec in self.slice(at, count as usize * 8)?.as_chunks::<8>().0 {
            let buffer = self.range(u32_at(iovec, 0), (u32_at(iovec, 4) as usize).min(limit))?;
            limit -= buffer.len();
            buffers.extend(Some(buffer).filter(|buffer| !buffer.is_empty()));
        }
        Ok(buffers)
    }

    /// Fills `buffers` from the front with `bytes`, and leaves in them what room remains.
    pub(super) fn scatter(&mut self, buffers: &mut [Range<usize>], mut bytes: &[u8]) {
        for buffer in buffers {
            let (part, rest) = bytes.split_at(bytes.len().min(buffer.len()));
            self.0[buffer.start..][..part.len()].copy_from_slice(part);
            buffer.start += part.len();
            bytes = rest;
        }
    }
}

pub(super) fn u32_at(record: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| record[offset + index]))
}

pub(super) fn u64_at(record: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| record[offset + index]))
}

/// The calling guest's memory and state.
pub(super) fn split<'a>(caller: &'a mut Caller<'_, StoreData>) -> wasmtime::Result<(Mem<'a>, &'a mut StoreData)> {
    let memory = caller.data().abi.memory.or_else(|| caller.get_export("memory").and_then(Extern::into_memory));
    let memory = memory.ok_or_else(|| format_err!("the module makes system calls but exports no `memory`"))?;
    let (bytes, host) = memory.data_and_store_mut(caller);
    host.abi.memory = Some(memory);
    if let Some(cause) = host.shared.lost() {
        return Err(format_err!("{cause}"));
    }
    // Every call that can block comes through here, so a blocked guest's memory is always known.
    *host.shared.exported.lock() = bytes.as_ptr() as usize..bytes.as_ptr() as usize + bytes.len();
    Ok((Mem(bytes), host))
}

/// Defines imports that return an error number. Each body sees the guest's memory and state under the given names.
macro_rules! calls {
    ($linker:expr, $module:expr, |$mem:ident, $host:ident| $($name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        $linker.func_wrap($module, stringify!($name), |mut caller: wasmtime::Caller<'_, StoreData>, $($arg: $type),*| {
            #[allow(unused_mut, unused_variables)]
            let (mut $mem, $host) = $crate::p1::abi::split(&mut caller)?;
            #[allow(unused_mut)]
            let mut call = || -> $crate::p1::abi::Outcome { $body };
            wasmtime::Result::<u32>::Ok($crate::p1::abi::code(call()))
        })?;
    )*};
}

/// As [`calls`], for imports that may block.
macro_rules! blocking_calls {
    ($linker:expr, $module:expr, |$mem:ident, $host:ident| $($name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        $linker.func_wrap_async($module, stringify!($name), |mut caller, ($($arg,)*): ($($type,)*)| {
            Box::new(async move {
                #[allow(unused_mut, unused_variables)]
                let (mut $mem, $host) = $crate::p1::abi::split(&mut caller)?;
                let outcome: $crate::p1::abi::Outcome = async { $body }.await;
                wasmtime::Result::<u32>::Ok($crate::p1::abi::code(outcome))
            })
        })?;
    )*};
}

pub(super) use blocking_calls;
pub(super) use calls;
