//! `wasi:filesystem` on the guest's files.

use wasmtime::Result;
use wasmtime::component::{HasData, Resource, ResourceTable};
use wasmtime_wasi::p2::bindings::clocks::wall_clock::Datetime;
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    self, Advice, DescriptorFlags, DescriptorStat, DescriptorType, DirectoryEntry, ErrorCode, MetadataHashValue,
    NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{DynInputStream, DynOutputStream, FsError, FsResult};

use super::fs_streams::{Reader, Writer};
use super::retype;
use crate::files::{Access, Node};
use crate::limits::MAX_TRANSFER_BYTES;
use crate::{FileError, Files};

type Handle = Resource<types::Descriptor>;

/// A folder that is being listed, and the last name that was read.
struct Listing(Node, String);

fn code(error: FileError) -> ErrorCode {
    match error {
        FileError::NotFound => ErrorCode::NoEntry,
        FileError::NotFolder => ErrorCode::NotDirectory,
        FileError::Exists => ErrorCode::Exist,
        FileError::Escapes => ErrorCode::NotPermitted,
        FileError::TooLong => ErrorCode::NameTooLong,
        FileError::ReadOnly => ErrorCode::ReadOnly,
        FileError::IsFolder => ErrorCode::IsDirectory,
        FileError::NotEmpty => ErrorCode::NotEmpty,
        FileError::Full => ErrorCode::InsufficientSpace,
        FileError::Invalid => ErrorCode::Invalid,
        FileError::NotWritable => ErrorCode::BadDescriptor,
    }
}

fn kind(is_folder: bool) -> DescriptorType {
    if is_folder { DescriptorType::Directory } else { DescriptorType::RegularFile }
}

fn stat(node: &Node) -> DescriptorStat {
    let modified = node.modified();
    let time = Some(Datetime { seconds: modified.as_secs(), nanoseconds: modified.subsec_nanos() });
    DescriptorStat {
        type_: kind(node.is_folder()),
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

/// What the file system uses of a store.
pub(super) struct Filesystem<'a> {
    pub(super) table: &'a mut ResourceTable,
    pub(super) files: &'a Files,
}

impl HasData for Filesystem<'static> {
    type Data<'a> = Filesystem<'a>;
}

impl Filesystem<'_> {
    fn node(&self, handle: &Handle) -> FsResult<&Node> {
        Ok(self.table.get(&retype(handle))?)
    }

    fn find(&self, from: &Handle, path: &str) -> FsResult<Node> {
        Ok(self.files.find(self.node(from)?, path).map_err(code)?)
    }

    fn writer(&mut self, file: &Handle, offset: Option<u64>) -> FsResult<Resource<DynOutputStream>> {
        let node = Some(self.node(file)?).filter(|node| node.writable).ok_or(ErrorCode::BadDescriptor)?.clone();
        Ok(self.table.push::<DynOutputStream>(Box::new(Writer(node, offset)))?)
    }
}

impl preopens::Host for Filesystem<'_> {
    fn get_directories(&mut self) -> Result<Vec<(Handle, String)>> {
        Ok(vec![(retype(&self.table.push(self.files.root())?), "/".into())])
    }
}

impl types::Host for Filesystem<'_> {
    fn convert_error_code(&mut self, error: FsError) -> Result<ErrorCode> {
        error.downcast()
    }

    fn filesystem_error_code(&mut self, error: Resource<wasmtime::Error>) -> Result<Option<ErrorCode>> {
        Ok(self.table.get(&error)?.downcast_ref().copied().map(code))
    }
}

/// There are no links, and times cannot be set.
macro_rules! unsupported {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {$(
        async fn $name(&mut self, _: Handle, $(_: $type),*) -> FsResult<$result> {
            Err(ErrorCode::Unsupported.into())
        }
    )*};
}

impl types::HostDescriptor for Filesystem<'_> {
    unsupported! {
        link_at(PathFlags, String, Handle, String) -> ();
        set_times(NewTimestamp, NewTimestamp) -> ();
        set_times_at(PathFlags, String, NewTimestamp, NewTimestamp) -> ();
        symlink_at(String, String) -> ();
    }

    async fn write(&mut self, this: Handle, bytes: Vec<u8>, offset: u64) -> FsResult<u64> {
        Ok(self.node(&this)?.write(Some(offset), &bytes).map_err(code)? - offset)
    }

    fn write_via_stream(&mut self, this: Handle, offset: u64) -> FsResult<Resource<DynOutputStream>> {
        self.writer(&this, Some(offset))
    }

    fn append_via_stream(&mut self, this: Handle) -> FsResult<Resource<DynOutputStream>> {
        self.writer(&this, None)
    }

    async fn set_size(&mut self, this: Handle, size: u64) -> FsResult<()> {
        Ok(self.node(&this)?.resize(size).map_err(code)?)
    }

    async fn create_directory_at(&mut self, this: Handle, path: String) -> FsResult<()> {
        Ok(self.files.create_folder(self.node(&this)?, &path).map_err(code)?)
    }

    async fn remove_directory_at(&mut self, this: Handle, path: String) -> FsResult<()> {
        Ok(self.files.remove(self.node(&this)?, &path, true).map_err(code)?)
    }

    async fn unlink_file_at(&mut self, this: Handle, path: String) -> FsResult<()> {
        Ok(self.files.remove(self.node(&this)?, &path, false).map_err(code)?)
    }

    async fn rename_at(&mut self, this: Handle, old: String, other: Handle, new: String) -> FsResult<()> {
        Ok(self.files.rename((self.node(&this)?, &old), (self.node(&other)?, &new)).map_err(code)?)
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

    async fn get_flags(&mut self, this: Handle) -> FsResult<DescriptorFlags> {
        Ok(match self.node(&this)? {
            node if node.is_folder() => DescriptorFlags::READ | DescriptorFlags::MUTATE_DIRECTORY,
            node if node.writable => DescriptorFlags::READ | DescriptorFlags::WRITE,
            _ => DescriptorFlags::READ,
        })
    }

    async fn get_type(&mut self, this: Handle) -> FsResult<DescriptorType> {
        Ok(kind(self.node(&this)?.is_folder()))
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
            exclusive: how.contains(OpenFlags::EXCLUSIVE),
            truncate: how.contains(OpenFlags::TRUNCATE),
            write: flags.contains(DescriptorFlags::WRITE),
            folder: how.contains(OpenFlags::DIRECTORY),
        };
        let node = self.files.open(self.node(&this)?, &path, access).map_err(code)?;
        Ok(retype(&self.table.push(node)?))
    }

    async fn read(&mut self, this: Handle, limit: u64, offset: u64) -> FsResult<(Vec<u8>, bool)> {
        let node = self.node(&this)?;
        let bytes = node.read(offset, limit.min(MAX_TRANSFER_BYTES as u64) as usize).map_err(code)?;
        Ok((bytes.to_vec(), offset.saturating_add(bytes.len() as u64) >= node.size()))
    }

    fn read_via_stream(&mut self, this: Handle, offset: u64) -> FsResult<Resource<DynInputStream>> {
        let node = Some(self.node(&this)?).filter(|node| !node.is_folder()).ok_or(ErrorCode::IsDirectory)?.clone();
        Ok(self.table.push::<DynInputStream>(Box::new(Reader(node, offset)))?)
    }

    async fn read_directory(&mut self, this: Handle) -> FsResult<Resource<types::DirectoryEntryStream>> {
        let folder = self.find(&this, ".")?;
        Ok(retype(&self.table.push(Listing(folder, String::new()))?))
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
        self.table.delete::<Node>(retype(&this))?;
        Ok(())
    }
}

impl types::HostDirectoryEntryStream for Filesystem<'_> {
    async fn read_directory_entry(
        &mut self,
        this: Resource<types::DirectoryEntryStream>,
    ) -> FsResult<Option<DirectoryEntry>> {
        let Listing(folder, last) = self.table.get_mut(&retype(&this))?;
        let next = self.files.list(folder).map_err(code)?.into_iter().find(|listed| listed.name > *last);
        Ok(next.map(|listed| {
            last.clone_from(&listed.name);
            DirectoryEntry { type_: kind(listed.is_folder), name: listed.name }
        }))
    }

    fn drop(&mut self, this: Resource<types::DirectoryEntryStream>) -> Result<()> {
        self.table.delete::<Listing>(retype(&this))?;
        Ok(())
    }
}
