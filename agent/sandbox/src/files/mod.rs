//! A guest's file system. It is only in memory, because it holds Secrets.
//!
//! It has three layers, and the first that has a path wins: the files that the guest is given, its scratch folders,
//! and a few of the host's. Only the scratch folders can be written.

mod scratch;
mod system;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;

pub use scratch::Scratch;
pub use system::AUTHORITIES;
pub use tree::FileTree;
use tree::{MAX_PATH_BYTES, below, join, parent};

/// Why a path leads nowhere, or cannot be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum FileError {
    #[error("no such file or folder")]
    NotFound,
    #[error("a part of the path is a file, not a folder")]
    NotFolder,
    #[error("something else is already there")]
    Exists,
    #[error("the path leads out of the file system")]
    Escapes,
    #[error("the path is longer than {MAX_PATH_BYTES} bytes")]
    TooLong,
    #[error("the file system is read-only")]
    ReadOnly,
    #[error("it is a folder")]
    IsFolder,
    #[error("the folder is not empty")]
    NotEmpty,
    #[error("the scratch folder is full")]
    Full,
    #[error("a folder cannot be moved into itself")]
    Invalid,
    #[error("the file is not open for writing")]
    NotWritable,
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn inode(path: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(path.as_bytes()) | 1
}

#[derive(Clone)]
enum Body {
    Folder,
    Fixed(Bytes),
    Scratch(Arc<scratch::File>),
}

/// A file or folder that a guest has found. An open file keeps its content when it is replaced or deleted.
#[derive(Clone)]
pub(crate) struct Node {
    path: Arc<str>,
    body: Body,
    /// When a given file or folder last changed, since 1970.
    replaced: Duration,
    pub(crate) writable: bool,
}

impl Node {
    pub(crate) fn is_folder(&self) -> bool {
        matches!(self.body, Body::Folder)
    }

    pub(crate) fn inode(&self) -> u64 {
        inode(&self.path)
    }

    pub(crate) fn size(&self) -> u64 {
        match &self.body {
            Body::Folder => 0,
            Body::Fixed(content) => content.len() as u64,
            Body::Scratch(file) => file.size(),
        }
    }

    pub(crate) fn modified(&self) -> Duration {
        if let Body::Scratch(file) = &self.body { file.modified() } else { self.replaced }
    }

    /// At most `limit` bytes from `offset`.
    pub(crate) fn read(&self, offset: u64, limit: usize) -> Result<Bytes, FileError> {
        match &self.body {
            Body::Folder => Err(FileError::IsFolder),
            Body::Scratch(file) => Ok(file.read(offset, limit)),
            Body::Fixed(content) => {
                let start = offset.min(content.len() as u64) as usize;
                Ok(content.slice(start..content.len().min(start.saturating_add(limit))))
            }
        }
    }

    fn for_writing(&self) -> Result<&scratch::File, FileError> {
        match &self.body {
            Body::Scratch(file) if self.writable => Ok(file),
            _ => Err(FileError::NotWritable),
        }
    }

    /// Writes all of `bytes` or nothing, at `offset` or else at the end. Returns where they end.
    pub(crate) fn write(&self, offset: Option<u64>, bytes: &[u8]) -> Result<u64, FileError> {
        let offset = offset.unwrap_or_else(|| self.size());
        self.for_writing()?.write(offset, bytes).map(|()| offset + bytes.len() as u64)
    }

    pub(crate) fn resize(&self, size: u64) -> Result<(), FileError> {
        self.for_writing()?.resize(size)
    }
}

/// What a listing says about one thing in a folder.
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) is_folder: bool,
    pub(crate) inode: u64,
}

/// What a guest asks for when it opens a path.
#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    pub(crate) create: bool,
    pub(crate) exclusive: bool,
    pub(crate) truncate: bool,
    pub(crate) write: bool,
    pub(crate) folder: bool,
}

struct Layers {
    tree: FileTree,
    /// When the guest began, and when each given path that has changed since then last did.
    began: Duration,
    replaced: BTreeMap<String, Duration>,
    scratch: Scratch,
}

impl Layers {
    fn node(&self, path: &str) -> Result<Node, FileError> {
        let fixed = |content: Option<Bytes>| content.map_or(Body::Folder, Body::Fixed);
        let body = (self.tree.get(path).map(fixed))
            .or_else(|| Some(self.scratch.get(path)?.map_or(Body::Folder, Body::Scratch)))
            .or_else(|| system::get(path).map(fixed));
        let replaced = self.replaced.get(path).copied().unwrap_or(self.began);
        Ok(Node { path: path.into(), body: body.ok_or(FileError::NotFound)?, replaced, writable: false })
    }

    /// The scratch folder, if what is at `path` is for it to change.
    fn changing(&mut self, path: &str) -> Result<&mut Scratch, FileError> {
        if !self.node(parent(path))?.is_folder() {
            return Err(FileError::NotFolder);
        }
        let is_mounted = self.tree.get(path).is_some() || self.scratch.leads_to_root(path);
        let is_ours = !is_mounted && self.scratch.covers(parent(path)) && self.scratch.get(parent(path)).is_some();
        if is_ours { Ok(&mut self.scratch) } else { Err(FileError::ReadOnly) }
    }
}

fn follow(from: &Node, path: &str) -> Result<String, FileError> {
    if from.is_folder() { join(&from.path, path) } else { Err(FileError::NotFolder) }
}

/// The file system of a running guest. Clones share it.
#[derive(Clone)]
pub struct Files(Arc<Mutex<Layers>>);

impl Files {
    /// A file system that shows `tree`, and in which `scratch` can be written.
    pub fn new(tree: FileTree, scratch: Scratch) -> Self {
        Self(Arc::new(Mutex::new(Layers { tree, began: now(), replaced: BTreeMap::new(), scratch })))
    }

    /// Changes every given file at once. Those that stay the same keep their time, so that watchers do not stir.
    pub fn replace(&self, tree: FileTree) {
        let mut layers = self.0.lock();
        let (old, now) = (std::mem::take(&mut layers.tree), now());
        for path in old.0.keys().chain(tree.0.keys()).filter(|path| old.0.get(*path) != tree.0.get(*path)) {
            layers.replaced.extend([path, parent(path)].map(|path| (path.to_owned(), now)));
        }
        layers.replaced.retain(|path, _| tree.get(path).is_some());
        layers.tree = tree;
    }

    /// At most `limit` bytes of the file that the guest sees at `path`.
    pub fn read(&self, path: &str, limit: usize) -> Result<Bytes, FileError> {
        self.find(&self.root(), path)?.read(0, limit)
    }

    pub(crate) fn root(&self) -> Node {
        Node { path: "".into(), body: Body::Folder, replaced: self.0.lock().began, writable: false }
    }

    pub(crate) fn find(&self, from: &Node, path: &str) -> Result<Node, FileError> {
        self.0.lock().node(&follow(from, path)?)
    }

    pub(crate) fn open(&self, from: &Node, path: &str, access: Access) -> Result<Node, FileError> {
        let (path, mut layers) = (follow(from, path)?, self.0.lock());
        let node = match layers.node(&path) {
            Ok(_) if access.create && access.exclusive => return Err(FileError::Exists),
            Err(FileError::NotFound) if access.create && !access.folder => {
                layers.changing(&path)?.create(path.clone(), false)?;
                layers.node(&path)?
            }
            found => found?,
        };
        match &node.body {
            Body::Fixed(_) | Body::Scratch(_) if access.folder => return Err(FileError::NotFolder),
            Body::Folder if access.write || access.truncate => return Err(FileError::IsFolder),
            Body::Fixed(_) if access.write || access.truncate => return Err(FileError::ReadOnly),
            Body::Scratch(file) if access.truncate => file.resize(0)?,
            _ => {}
        }
        Ok(Node { writable: access.write, ..node })
    }

    pub(crate) fn create_folder(&self, from: &Node, path: &str) -> Result<(), FileError> {
        let (path, mut layers) = (follow(from, path)?, self.0.lock());
        if layers.node(&path).is_ok() {
            return Err(FileError::Exists);
        }
        layers.changing(&path)?.create(path, true).map(drop)
    }

    pub(crate) fn remove(&self, from: &Node, path: &str, is_folder: bool) -> Result<(), FileError> {
        let (path, mut layers) = (follow(from, path)?, self.0.lock());
        layers.node(&path)?;
        layers.changing(&path)?.remove(&path, is_folder)
    }

    pub(crate) fn rename(&self, (from, old): (&Node, &str), (to, new): (&Node, &str)) -> Result<(), FileError> {
        let (old, new, mut layers) = (follow(from, old)?, follow(to, new)?, self.0.lock());
        layers.changing(&old)?;
        layers.changing(&new)?.rename(&old, &new)
    }

    /// What is directly in `folder`, by name.
    pub(crate) fn list(&self, folder: &Node) -> Result<Vec<Listed>, FileError> {
        let (folder, layers) = (follow(folder, "")?, self.0.lock());
        let system = system::below(&folder);
        let paths = below(&layers.tree.0, &folder).map(|(path, content)| (path, content.is_none()));
        let paths = (paths.chain(below(&layers.scratch.roots, &folder).map(|(path, ())| (path, true))))
            .chain(below(&layers.scratch.entries, &folder).map(|(path, file)| (path, file.is_none())))
            .chain(system.iter().map(|(path, is_folder)| (path.as_str(), *is_folder)));
        let mut found = BTreeMap::new();
        for (path, is_folder) in paths {
            let (name, is_folder) = path.split_once('/').map_or((path, is_folder), |(name, _)| (name, true));
            found.entry(name).or_insert(is_folder);
        }
        let listed = |(name, is_folder): (&str, bool)| {
            let inode = inode(format!("{folder}/{name}").trim_start_matches('/'));
            Listed { name: name.into(), is_folder, inode }
        };
        Ok(found.into_iter().map(listed).collect())
    }
}
