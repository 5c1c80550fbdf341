//! `wasi:filesystem` on the guest's read-only files.

use bytes::Bytes;
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::clocks::wall_clock::Datetime;
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    self, Advice, DescriptorFlags, DescriptorStat, DescriptorType, DirectoryEntry, ErrorCode, MetadataHashValue,
    NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{
    DynInputStream, DynOutputStream, FsError, FsResult, InputStream, Pollable, StreamError, StreamResult,
};

use super::{Host, retype};
use crate::FileError;
use crate::files::{Access, Node};
use crate::limits::MAX_TRANSFER_BYTES;

type Handle = Resource<types::Descriptor>;

/// A folder that is being listed, and how many entries have been read.
struct Listing(Node, usize);

/// The part of a file that has not been read.
struct Remainder(Bytes);

#[async_trait::async_trait]
impl Pollable for Remainder {
    async fn ready(&mut self) {}
}

impl InputStream for Remainder {
    fn read(&mut self, limit: usize) -> StreamResult<Bytes> {
        if self.0.is_empty() {
            return Err(StreamError::Closed);
        }
        Ok(self.0.split_to(limit.min(self.0.len()).min(MAX_TRANSFER_BYTES)))
    }
}

fn code(error: FileError) -> ErrorCode {
    match error {
        FileError::NotFound => ErrorCode::NoEntry,
        FileError::NotFolder => ErrorCode::NotDirectory,
        FileError::Exists => ErrorCode::Exist,
        FileError::Escapes => ErrorCode::NotPermitted,
        FileError::TooLong => ErrorCode::NameTooLong,
        FileError::ReadOnly => ErrorCode::ReadOnly,
        FileError::IsFolder => ErrorCode::IsDirectory,
    }
}

fn kind(node: &Node) -> DescriptorType {
    if node.content.is_some() { DescriptorType::RegularFile } else { DescriptorType::Directory }
}

fn stat(node: &Node) -> DescriptorStat {
    let time = Some(Datetime { seconds: node.modified.as_secs(), nanoseconds: node.modified.subsec_nanos() });
    DescriptorStat {
        type_: kind(node),
        link_count: 1,
        size: node.size(),
        data_access_timestamp: time,
        data_modification_timestamp: time,
        status_change_timestamp: time,
    }
}

fn identity(node: &Node) -> MetadataHashValue {
    MetadataHashValue { lower: node.inode(), upper: 0 }
}

impl Host {
    fn node(&self, handle: &Handle) -> FsResult<&Node> {
        Ok(self.abi.table.get(&retype(handle))?)
    }

    fn find(&self, from: &Handle, path: &str) -> FsResult<Node> {
        Ok(self.launch.files.find(self.node(from)?, path).map_err(code)?)
    }
}

impl preopens::Host for Host {
    fn get_directories(&mut self) -> Result<Vec<(Handle, String)>> {
        Ok(vec![(retype(&self.abi.table.push(self.launch.files.root())?), "/".into())])
    }
}

impl types::Host for Host {
    fn convert_error_code(&mut self, error: FsError) -> Result<ErrorCode> {
        error.downcast()
    }

    fn filesystem_error_code(&mut self, _: Resource<wasmtime::Error>) -> Result<Option<ErrorCode>> {
        Ok(None)
    }
}

/// Calls that would change something.
macro_rules! read_only {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {$(
        async fn $name(&mut self, _: Handle, $(_: $type),*) -> FsResult<$result> {
            Err(ErrorCode::ReadOnly.into())
        }
    )*};
}

impl types::HostDescriptor for Host {
    read_only! {
        link_at(PathFlags, String, Handle, String) -> ();
        remove_directory_at(String) -> ();
        rename_at(String, Handle, String) -> ();
        set_size(u64) -> ();
        set_times(NewTimestamp, NewTimestamp) -> ();
        set_times_at(PathFlags, String, NewTimestamp, NewTimestamp) -> ();
        symlink_at(String, String) -> ();
        unlink_file_at(String) -> ();
        write(Vec<u8>, u64) -> u64;
    }

    fn write_via_stream(&mut self, _: Handle, _: u64) -> FsResult<Resource<DynOutputStream>> {
        Err(ErrorCode::ReadOnly.into())
    }

    fn append_via_stream(&mut self, _: Handle) -> FsResult<Resource<DynOutputStream>> {
        Err(ErrorCode::ReadOnly.into())
    }

    async fn create_directory_at(&mut self, this: Handle, path: String) -> FsResult<()> {
        Err(if self.find(&this, &path).is_ok() { ErrorCode::Exist } else { ErrorCode::ReadOnly }.into())
    }

    async fn advise(&mut self, _: Handle, _: u64, _: u64, _: Advice) -> FsResult<()> {
        Ok(())
    }

    async fn sync(&mut self, _: Handle) -> FsResult<()> {
        Ok(())
    }

    async fn sync_data(&mut self, _: Handle) -> FsResult<()> {
        Ok(())
    }

    async fn get_flags(&mut self, _: Handle) -> FsResult<DescriptorFlags> {
        Ok(DescriptorFlags::READ)
    }

    async fn get_type(&mut self, this: Handle) -> FsResult<DescriptorType> {
        self.node(&this).map(kind)
    }

    async fn open_at(
        &mut self,
        this: Handle,
        _: PathFlags,
        path: String,
        how: OpenFlags,
        flags: DescriptorFlags,
    ) -> FsResult<Handle> {
        let access = Access {
            create: how.contains(OpenFlags::CREATE),
            write: how.contains(OpenFlags::TRUNCATE) || flags.contains(DescriptorFlags::WRITE),
            folder: how.contains(OpenFlags::DIRECTORY),
        };
        let node = self.launch.files.open(self.node(&this)?, &path, access).map_err(code)?;
        Ok(retype(&self.abi.table.push(node)?))
    }

    async fn read(&mut self, this: Handle, limit: u64, offset: u64) -> FsResult<(Vec<u8>, bool)> {
        let node = self.node(&this)?;
        let bytes = node.read(offset, limit.min(MAX_TRANSFER_BYTES as u64) as usize).map_err(code)?;
        Ok((bytes.to_vec(), offset.saturating_add(bytes.len() as u64) >= node.size()))
    }

    fn read_via_stream(&mut self, this: Handle, offset: u64) -> FsResult<Resource<DynInputStream>> {
        let remainder = Remainder(self.node(&this)?.read(offset, usize::MAX).map_err(code)?);
        Ok(self.abi.table.push::<DynInputStream>(Box::new(remainder))?)
    }

    async fn read_directory(&mut self, this: Handle) -> FsResult<Resource<types::DirectoryEntryStream>> {
        let folder = self.find(&this, ".")?;
        Ok(retype(&self.abi.table.push(Listing(folder, 0))?))
    }

    async fn readlink_at(&mut self, this: Handle, path: String) -> FsResult<String> {
        self.find(&this, &path).and(Err(ErrorCode::Invalid.into()))
    }

    async fn stat(&mut self, this: Handle) -> FsResult<DescriptorStat> {
        self.node(&this).map(stat)
    }

    async fn stat_at(&mut self, this: Handle, _: PathFlags, path: String) -> FsResult<DescriptorStat> {
        Ok(stat(&self.find(&this, &path)?))
    }

    async fn is_same_object(&mut self, this: Handle, other: Handle) -> Result<bool> {
        Ok(self.node(&this)?.inode() == self.node(&other)?.inode())
    }

    async fn metadata_hash(&mut self, this: Handle) -> FsResult<MetadataHashValue> {
        self.node(&this).map(identity)
    }

    async fn metadata_hash_at(&mut self, this: Handle, _: PathFlags, path: String) -> FsResult<MetadataHashValue> {
        Ok(identity(&self.find(&this, &path)?))
    }

    fn drop(&mut self, this: Handle) -> Result<()> {
        self.abi.table.delete::<Node>(retype(&this))?;
        Ok(())
    }
}

impl types::HostDirectoryEntryStream for Host {
    async fn read_directory_entry(
        &mut self,
        this: Resource<types::DirectoryEntryStream>,
    ) -> FsResult<Option<DirectoryEntry>> {
        let Listing(folder, read) = self.abi.table.get_mut(&retype(&this))?;
        let nodes = self.launch.files.list(folder).map_err(code)?;
        let entry = nodes.get(*read).map(|node| DirectoryEntry { type_: kind(node), name: node.name().into() });
        *read += usize::from(entry.is_some());
        Ok(entry)
    }

    fn drop(&mut self, this: Resource<types::DirectoryEntryStream>) -> Result<()> {
        self.abi.table.delete::<Listing>(retype(&this))?;
        Ok(())
    }
}
