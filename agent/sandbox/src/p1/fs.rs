//! The wasip1 calls about files and folders.

use wasmtime::Linker;

use super::abi::{Errno, Mem, Outcome, calls};
use super::descriptors::{Object, RIGHT_TO_WRITE, RIGHTS_TO_READ, filetype};
use super::{StoreData, WASI};
use crate::files::{Access, Node};
use crate::limits::MAX_TRANSFER_BYTES;

const OPEN_CREATE: u32 = 1;
const OPEN_DIRECTORY: u32 = 2;
const OPEN_EXCLUSIVE: u32 = 4;
const OPEN_TRUNCATE: u32 = 8;
pub(super) const FLAG_APPEND: u32 = 1;

fn write_stat(mem: &mut Mem, at: u32, node: &Node) -> Outcome {
    let time = node.modified().as_nanos() as u64;
    mem.write_u64s(at, [1, node.inode(), filetype(node.is_folder()), 1, node.size(), time, time, time])
}

/// The folder that a path starts from, and the path.
fn place<'a>(mem: &'a Mem, host: &'a StoreData, fd: u32, path: u32, len: u32) -> Outcome<(&'a Node, &'a str)> {
    Ok((host.abi.descriptors.node(fd, Errno::NotFolder)?, mem.text(path, len)?))
}

fn find(mem: &Mem, host: &StoreData, fd: u32, path: u32, len: u32) -> Outcome<Node> {
    let (from, path) = place(mem, host, fd, path, len)?;
    Ok(host.launch.files.find(from, path)?)
}

fn remove(mem: &Mem, host: &StoreData, fd: u32, path: u32, len: u32, is_folder: bool) -> Outcome {
    let (from, path) = place(mem, host, fd, path, len)?;
    Ok(host.launch.files.remove(from, path, is_folder)?)
}

/// Writes an `iovec` array at `offset` or else at the end. Counts the bytes, and says where they end.
pub(super) fn write_at(mem: &Mem, node: &Node, offset: Option<u64>, iovecs: u32, count: u32) -> Outcome<(usize, u64)> {
    let parts: Vec<_> = mem.iovecs(iovecs, count, MAX_TRANSFER_BYTES)?.into_iter().map(|part| &mem.0[part]).collect();
    let bytes = parts.concat();
    Ok((bytes.len(), node.write(offset, &bytes)?))
}

/// Reads from `offset` into an `iovec` array, and counts the bytes.
pub(super) fn read_at(mem: &mut Mem, node: &Node, offset: u64, iovecs: u32, count: u32) -> Outcome<usize> {
    let mut buffers = mem.iovecs(iovecs, count, MAX_TRANSFER_BYTES)?;
    let bytes = node.read(offset, buffers.iter().map(ExactSizeIterator::len).sum())?;
    mem.scatter(&mut buffers, &bytes);
    Ok(bytes.len())
}

fn seek(host: &mut StoreData, fd: u32, offset: i64, whence: u32) -> Outcome<u64> {
    let Object::Node { node, position, .. } = &mut host.abi.descriptors.get_mut(fd)?.object else {
        return Err(Errno::NotSeekable);
    };
    let from = [0, *position, node.size()].get(whence as usize).copied();
    *position = from.and_then(|from| from.checked_add_signed(offset)).ok_or(Errno::Invalid)?;
    Ok(*position)
}

pub(super) fn define(linker: &mut Linker<StoreData>) -> wasmtime::Result<()> {
    calls! { linker, WASI, |mem, host|
        fd_prestat_get(fd: u32, out: u32) {
            let Object::Root(_) = host.abi.descriptors.get(fd)?.object else { return Err(Errno::BadDescriptor) };
            mem.write(out, &[0, 0, 0, 0, 1, 0, 0, 0])
        }
        fd_prestat_dir_name(fd: u32, out: u32, len: u32) {
            let Object::Root(_) = host.abi.descriptors.get(fd)?.object else { return Err(Errno::BadDescriptor) };
            if len == 0 { Err(Errno::NameTooLong) } else { mem.write(out, b"/") }
        }
        path_open(fd: u32, _lookup: u32, path: u32, len: u32, flags: u32, rights: u64, _inherited: u64, fdflags: u32, out: u32) {
            let access = Access {
                create: flags & OPEN_CREATE != 0,
                exclusive: flags & OPEN_EXCLUSIVE != 0,
                truncate: flags & OPEN_TRUNCATE != 0,
                write: rights & RIGHT_TO_WRITE != 0,
                folder: flags & OPEN_DIRECTORY != 0,
            };
            let (from, path) = place(&mem, host, fd, path, len)?;
            let (node, append) = (host.launch.files.open(from, path, access)?, fdflags & FLAG_APPEND != 0);
            let write_only = access.write && rights & RIGHTS_TO_READ == 0;
            mem.write_u32(out, host.abi.descriptors.open(Object::Node { node, position: 0, append, write_only }, false)?)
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
            if host.abi.descriptors.get(fd)?.object.rights() & RIGHTS_TO_READ == 0 {
                return Err(Errno::BadDescriptor);
            }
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
            let listing = host.launch.files.list(host.abi.descriptors.node(fd, Errno::NotFolder)?)?;
            let mut entries = Vec::new();
            for (next, listed) in (1..).zip(&listing).skip(cookie as usize) {
                let length_and_type = listed.name.len() as u64 | filetype(listed.is_folder) << 32;
                entries.extend([next, listed.inode, length_and_type].map(u64::to_le_bytes).as_flattened());
                entries.extend(listed.name.as_bytes());
            }
            // A full buffer, even with a cut entry, is how the guest knows to ask again.
            entries.truncate(size as usize);
            mem.write(buffer, &entries)?;
            mem.write_u32(out, entries.len())
        }
        fd_advise(fd: u32, _offset: u64, _len: u64, _advice: u32) { host.abi.descriptors.get(fd).map(drop) }
        fd_sync(fd: u32) { host.abi.descriptors.get(fd).map(drop) }
        fd_datasync(fd: u32) { host.abi.descriptors.get(fd).map(drop) }

        fd_allocate(fd: u32, offset: u64, len: u64) {
            let node = host.abi.descriptors.node(fd, Errno::BadDescriptor)?;
            Ok(node.resize(node.size().max(offset.saturating_add(len)))?)
        }
        fd_filestat_set_size(fd: u32, size: u64) { Ok(host.abi.descriptors.node(fd, Errno::BadDescriptor)?.resize(size)?) }
        fd_pwrite(fd: u32, iovecs: u32, count: u32, offset: u64, out: u32) {
            let node = host.abi.descriptors.node(fd, Errno::NotSeekable)?;
            let (written, _) = write_at(&mem, node, Some(offset), iovecs, count)?;
            mem.write_u32(out, written)
        }
        path_create_directory(fd: u32, path: u32, len: u32) {
            let (from, path) = place(&mem, host, fd, path, len)?;
            Ok(host.launch.files.create_folder(from, path)?)
        }
        path_remove_directory(fd: u32, path: u32, len: u32) { remove(&mem, host, fd, path, len, true) }
        path_unlink_file(fd: u32, path: u32, len: u32) { remove(&mem, host, fd, path, len, false) }
        path_rename(fd: u32, old: u32, old_len: u32, to: u32, new: u32, new_len: u32) {
            Ok(host.launch.files.rename(place(&mem, host, fd, old, old_len)?, place(&mem, host, to, new, new_len)?)?)
        }

        fd_filestat_set_times(_fd: u32, _accessed: u64, _modified: u64, _flags: u32) { Err(Errno::NotSupported) }
        path_filestat_set_times(_fd: u32, _lookup: u32, _path: u32, _len: u32, _accessed: u64, _modified: u64, _flags: u32) {
            Err(Errno::NotSupported)
        }
        path_link(_fd: u32, _lookup: u32, _old: u32, _old_len: u32, _to: u32, _new: u32, _new_len: u32) { Err(Errno::NotSupported) }
        path_symlink(_old: u32, _old_len: u32, _fd: u32, _new: u32, _new_len: u32) { Err(Errno::NotSupported) }
    }
    Ok(())
}
