//! The wasip1 calls that read, write and manage descriptors, and the `hibernal_v1` calls that open sockets.

use wasmtime::Linker;

use super::abi::{Errno, Mem, Outcome, blocking_calls, calls};
use super::descriptors::{ALL_RIGHTS, Descriptor, Object};
use super::{HIBERNAL, StoreData, WASI, fs};
use crate::limits::MAX_TRANSFER_BYTES;

const FLAG_NONBLOCK: u32 = 4;
const SHUT_READ: u32 = 1;
const SHUT_WRITE: u32 = 2;

async fn read(mem: &mut Mem<'_>, host: &mut StoreData, fd: u32, iovecs: u32, count: u32) -> Outcome<usize> {
    let Descriptor { object, nonblocking } = host.abi.descriptors.get_mut(fd)?;
    match object {
        Object::Input => Ok(0),
        Object::Root(_) => Err(Errno::IsFolder),
        Object::Node { node, position, write_only: false, .. } => {
            fs::read_at(mem, node, *position, iovecs, count).inspect(|read| *position += *read as u64)
        }
        Object::Stream(stream) => {
            if !*nonblocking {
                host.shared.wait_for(|cx| stream.poll_readable(cx)).await;
            }
            let mut buffers = mem.iovecs(iovecs, count, MAX_TRANSFER_BYTES)?;
            let room = buffers.iter().map(ExactSizeIterator::len).sum();
            Ok(stream.try_read(room, |bytes| mem.scatter(&mut buffers, bytes))?)
        }
        Object::Output | Object::Listener(_) | Object::Node { .. } => Err(Errno::BadDescriptor),
    }
}

async fn write(mem: &mut Mem<'_>, host: &mut StoreData, fd: u32, iovecs: u32, count: u32) -> Outcome<usize> {
    if let Object::Node { node, position, append, .. } = &mut host.abi.descriptors.get_mut(fd)?.object {
        let written;
        (written, *position) = fs::write_at(mem, node, (!*append).then_some(*position), iovecs, count)?;
        return Ok(written);
    }
    let Descriptor { object, nonblocking } = host.abi.descriptors.get(fd)?;
    if let (Object::Stream(stream), false) = (object, nonblocking) {
        host.shared.wait_for(|cx| stream.poll_writable(cx)).await;
    }
    let parts = mem.iovecs(iovecs, count, MAX_TRANSFER_BYTES)?.into_iter().map(|buffer| &mem.0[buffer]);
    match object {
        Object::Output => Ok(parts.inspect(|part| (host.launch.output)(part)).map(<[u8]>::len).sum()),
        Object::Stream(stream) => {
            stream.opened().transpose()?;
            Ok(stream.try_write(parts)?)
        }
        _ => Err(Errno::BadDescriptor),
    }
}

pub(super) fn define(linker: &mut Linker<StoreData>) -> wasmtime::Result<()> {
    blocking_calls! { linker, WASI, |mem, host|
        fd_read(fd: u32, iovecs: u32, count: u32, out: u32) {
            let bytes = read(&mut mem, host, fd, iovecs, count).await?;
            mem.write_u32(out, bytes)
        }
        fd_write(fd: u32, iovecs: u32, count: u32, out: u32) {
            let bytes = write(&mut mem, host, fd, iovecs, count).await?;
            mem.write_u32(out, bytes)
        }
        sock_recv(fd: u32, iovecs: u32, count: u32, flags: u32, out: u32, flags_out: u32) {
            if flags != 0 {
                return Err(Errno::NotSupported);
            }
            let bytes = read(&mut mem, host, fd, iovecs, count).await?;
            mem.write(flags_out, &[0, 0])?;
            mem.write_u32(out, bytes)
        }
        sock_send(fd: u32, iovecs: u32, count: u32, _flags: u32, out: u32) {
            let bytes = write(&mut mem, host, fd, iovecs, count).await?;
            mem.write_u32(out, bytes)
        }
        sock_accept(fd: u32, flags: u32, out: u32) {
            let Descriptor { object: Object::Listener(listener), nonblocking } = host.abi.descriptors.get(fd)? else {
                return Err(Errno::NotSocket);
            };
            if !nonblocking {
                host.shared.wait_for(|cx| listener.poll_acceptable(cx)).await;
            }
            let stream = listener.try_accept().ok_or(Errno::Again)?;
            mem.write_u32(out, host.abi.descriptors.open(Object::Stream(stream), flags & FLAG_NONBLOCK != 0)?)
        }
    }
    calls! { linker, WASI, |mem, host|
        fd_close(fd: u32) { host.abi.descriptors.close(fd).map(drop) }
        fd_renumber(from: u32, to: u32) {
            host.abi.descriptors.get(to)?;
            if from != to {
                let moved = host.abi.descriptors.close(from)?;
                *host.abi.descriptors.get_mut(to)? = moved;
            }
            Ok(())
        }
        fd_fdstat_get(fd: u32, out: u32) {
            let Descriptor { object, nonblocking } = host.abi.descriptors.get(fd)?;
            let append = if matches!(object, Object::Node { append: true, .. }) { fs::FLAG_APPEND } else { 0 };
            let flags = u64::from(append | if *nonblocking { FLAG_NONBLOCK } else { 0 });
            mem.write_u64s(out, [object.filetype() | flags << 16, object.rights(), ALL_RIGHTS])
        }
        fd_fdstat_set_flags(fd: u32, flags: u32) {
            let Descriptor { object, nonblocking } = host.abi.descriptors.get_mut(fd)?;
            *nonblocking = flags & FLAG_NONBLOCK != 0;
            if let Object::Node { append, .. } = object {
                *append = flags & fs::FLAG_APPEND != 0;
            }
            Ok(())
        }
        fd_fdstat_set_rights(_fd: u32, _rights: u64, _inherited: u64) { Err(Errno::NotSupported) }
        sock_shutdown(fd: u32, how: u32) {
            let Object::Stream(stream) = &host.abi.descriptors.get(fd)?.object else { return Err(Errno::NotSocket) };
            if how & SHUT_READ != 0 {
                stream.close_read();
            }
            if how & SHUT_WRITE != 0 {
                stream.close_write();
            }
            Ok(())
        }
    }
    calls! { linker, HIBERNAL, |mem, host|
        dial(address: u32, len: u32, out: u32) {
            let address = mem.text(address, len)?.parse().map_err(|_| Errno::Invalid)?;
            let stream = host.launch.network.connect(address)?;
            mem.write_u32(out, host.abi.descriptors.open(Object::Stream(stream), true)?)
        }
        listen(port: u32, out: u32) {
            let listener = host.launch.network.listen(port.try_into().map_err(|_| Errno::Invalid)?)?;
            mem.write_u32(out, host.abi.descriptors.open(Object::Listener(listener), true)?)
        }
    }
    Ok(())
}
