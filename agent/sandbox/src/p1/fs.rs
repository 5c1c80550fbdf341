//! The wasip1 calls about files and folders.

use wasmtime::Linker;

use super::abi::{Errno, Mem, Outcome, calls};
use super::descriptors::{Object, filetype};
use super::{Host, WASI};
use crate::files::{Access, Node};
use crate::limits::MAX_TRANSFER_BYTES;

const OPEN_CREATE: u32 = 1;
const OPEN_DIRECTORY: u32 = 2;
const OPEN_TRUNCATE: u32 = 8;
const RIGHT_TO_WRITE: u64 = 1 << 6;

fn write_stat(mem: &mut Mem, at: u32, node: &Node) -> Outcome {
    let time = node.modified.as_nanos() as u64;
    mem.write_u64s(at, [1, node.inode(), filetype(node), 1, node.size(), time, time, time])
}

fn find(mem: &Mem, host: &Host, fd: u32, path: u32, path_len: u32) -> Outcome<Node> {
    Ok(host.launch.files.find(host.abi.descriptors.node(fd, Errno::NotFolder)?, mem.text(path, path_len)?)?)
}

/// Reads from `offset` into an `iovec` array, and counts the bytes.
pub(super) fn read_at(mem: &mut Mem, node: &Node, offset: u64, iovecs: u32, count: u32) -> Outcome<usize> {
    let mut buffers = mem.iovecs(iovecs, count, MAX_TRANSFER_BYTES)?;
    let bytes = node.read(offset, buffers.iter().map(ExactSizeIterator::len).sum())?;
    mem.scatter(&mut buffers, &bytes);
    Ok(bytes.len())
}

fn seek(host: &mut Host, fd: u32, offset: i64, whence: u32) -> Outcome<u64> {
    let Object::Node { node, position } = &mut host.abi.descriptors.get_mut(fd)?.object else {
        return Err(Errno::NotSeekable);
    };
    let from = [0, *position, node.size()].get(whence as usize).copied();
    *position = from.and_then(|from| from.checked_add_signed(offset)).ok_or(Errno::Invalid)?;
    Ok(*position)
}

pub(super) fn define(linker: &mut Linker<Host>) -> wasmtime::Result<()> {
    calls! { linker, WASI, |mem, host|
        fd_prestat_get(fd: u32, out: u32) {
            let Object::Root(_) = host.abi.descriptors.get(fd)?.object else { return Err(Errno::BadDescriptor) };
            mem.write(out, &[0, 0, 0, 0, 1, 0, 0, 0])
        }
        fd_prestat_dir_name(fd: u32, out: u32, len: u32) {
            let Object::Root(_) = host.abi.descriptors.get(fd)?.object else { return Err(Errno::BadDescriptor) };
            if len == 0 { Err(Errno::NameTooLong) } else { mem.write(out, b"/") }
        }
        path_open(fd: u32, _lookup: u32, path: u32, len: u32, flags: u32, rights: u64, _inherited: u64, _fdflags: u32, out: u32) {
            let access = Access {
                create: flags & OPEN_CREATE != 0,
                write: flags & OPEN_TRUNCATE != 0 || rights & RIGHT_TO_WRITE != 0,
                folder: flags & OPEN_DIRECTORY != 0,
            };
            let from = host.abi.descriptors.node(fd, Errno::NotFolder)?;
            let node = host.launch.files.open(from, mem.text(path, len)?, access)?;
            mem.write_u32(out, host.abi.descriptors.open(Object::Node { node, position: 0 }, false)?)
        }
        path_filestat_get(fd: u32, _lookup: u32, path: u32, len: u32, out: u32) {
            let node = find(&mem, host, fd, path, len)?;
            write_stat(&mut mem, out, &node)
        }
        path_readlink(fd: u32, path: u32, len: u32, _buffer: u32, _size: u32, _out: u32) {
            find(&mem, host, fd, path, len).and(Err(Errno::Invalid))
        }
        fd_filestat_get(fd: u32, out: u32) {
            match &host.abi.descriptors.get(fd)?.object {
                Object::Root(node) | Object::Node { node, .. } => write_stat(&mut mem, out, node),
                other => mem.write_u64s(out, [0, 0, other.filetype(), 1, 0, 0, 0, 0]),
            }
        }
        fd_pread(fd: u32, iovecs: u32, count: u32, offset: u64, out: u32) {
            let read = read_at(&mut mem, host.abi.descriptors.node(fd, Errno::NotSeekable)?, offset, iovecs, count)?;
            mem.write_u32(out, read)
        }
        fd_seek(fd: u32, offset: i64, whence: u32, out: u32) {
            mem.write_u64s(out, [seek(host, fd, offset, whence)?])
        }
        fd_tell(fd: u32, out: u32) {
            mem.write_u64s(out, [seek(host, fd, 0, 1)?])
        }
        fd_readdir(fd: u32, buffer: u32, size: u32, cookie: u64, out: u32) {
            let nodes = host.launch.files.list(host.abi.descriptors.node(fd, Errno::NotFolder)?)?;
            let mut entries = Vec::new();
            for (next, node) in (1..).zip(&nodes).skip(cookie as usize) {
                let length_and_type = node.name().len() as u64 | filetype(node) << 32;
                entries.extend([next, node.inode(), length_and_type].map(u64::to_le_bytes).as_flattened());
                entries.extend(node.name().as_bytes());
            }
            // A full buffer, even with a cut entry, is how the guest knows to ask again.
            entries.truncate(size as usize);
            mem.write(buffer, &entries)?;
            mem.write_u32(out, entries.len())
        }
        fd_advise(fd: u32, _offset: u64, _len: u64, _advice: u32) { host.abi.descriptors.get(fd).map(drop) }
        fd_sync(fd: u32) { host.abi.descriptors.get(fd).map(drop) }
        fd_datasync(fd: u32) { host.abi.descriptors.get(fd).map(drop) }

        fd_allocate(_fd: u32, _offset: u64, _len: u64) { Err(Errno::ReadOnly) }
        fd_filestat_set_size(_fd: u32, _size: u64) { Err(Errno::ReadOnly) }
        fd_filestat_set_times(_fd: u32, _accessed: u64, _modified: u64, _flags: u32) { Err(Errno::ReadOnly) }
        fd_pwrite(_fd: u32, _iovecs: u32, _count: u32, _offset: u64, _out: u32) { Err(Errno::BadDescriptor) }
        path_create_directory(fd: u32, path: u32, len: u32) {
            Err(if find(&mem, host, fd, path, len).is_ok() { Errno::Exists } else { Errno::ReadOnly })
        }
        path_filestat_set_times(_fd: u32, _lookup: u32, _path: u32, _len: u32, _accessed: u64, _modified: u64, _flags: u32) {
            Err(Errno::ReadOnly)
        }
        path_link(_fd: u32, _lookup: u32, _old: u32, _old_len: u32, _to: u32, _new: u32, _new_len: u32) { Err(Errno::ReadOnly) }
        path_remove_directory(_fd: u32, _path: u32, _len: u32) { Err(Errno::ReadOnly) }
        path_rename(_fd: u32, _old: u32, _old_len: u32, _to: u32, _new: u32, _new_len: u32) { Err(Errno::ReadOnly) }
        path_symlink(_old: u32, _old_len: u32, _fd: u32, _new: u32, _new_len: u32) { Err(Errno::ReadOnly) }
        path_unlink_file(_fd: u32, _path: u32, _len: u32) { Err(Errno::ReadOnly) }
    }
    Ok(())
}
