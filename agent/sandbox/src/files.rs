//! A guest's file system: read-only, and only in memory, because it holds Secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::RwLock;

/// The longest path, as on Linux.
const MAX_PATH_BYTES: usize = 4096;

/// Why a path leads nowhere, or cannot be added.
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
}

/// Files and folders by path. Paths have no leading slash, and the root is the empty path.
#[derive(Default, PartialEq)]
pub struct FileTree {
    files: BTreeMap<String, Bytes>,
    folders: BTreeSet<String>,
}

impl FileTree {
    /// Adds a folder and those above it.
    pub fn add_folder(&mut self, path: &str) -> Result<(), FileError> {
        let mut folder = String::new();
        for part in join("", path)?.split('/').filter(|part| !part.is_empty()) {
            folder = join(&folder, part)?;
            if self.files.contains_key(&folder) {
                return Err(FileError::NotFolder);
            }
            self.folders.insert(folder.clone());
        }
        Ok(())
    }

    /// Adds a file and the folders above it, or replaces the file that is there.
    pub fn add_file(&mut self, path: &str, content: impl Into<Bytes>) -> Result<(), FileError> {
        let path = join("", path)?;
        if path.is_empty() || self.folders.contains(&path) {
            return Err(FileError::Exists);
        }
        self.add_folder(parent(&path))?;
        self.files.insert(path, content.into());
        Ok(())
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Follows `path` from `folder`. There are no links, so `..` is plain arithmetic.
fn join(folder: &str, path: &str) -> Result<String, FileError> {
    if folder.len() + path.len() > MAX_PATH_BYTES {
        return Err(FileError::TooLong);
    }
    let mut parts = Vec::new();
    for part in folder.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop().ok_or(FileError::Escapes)?),
            name => parts.push(name),
        }
    }
    Ok(parts.join("/"))
}

/// A file or folder that a guest has found. An open file keeps its content when the tree is replaced.
#[derive(Clone)]
pub(crate) struct Node {
    path: Arc<str>,
    /// `None` for a folder.
    pub(crate) content: Option<Bytes>,
    /// When the tree was last replaced, since 1970.
    pub(crate) modified: Duration,
}

impl Node {
    pub(crate) fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub(crate) fn inode(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(self.path.as_bytes()) | 1
    }

    pub(crate) fn size(&self) -> u64 {
        self.content.as_ref().map_or(0, |content| content.len() as u64)
    }

    /// At most `limit` bytes from `offset`.
    pub(crate) fn read(&self, offset: u64, limit: usize) -> Result<Bytes, FileError> {
        let content = self.content.as_ref().ok_or(FileError::IsFolder)?;
        let start = offset.min(content.len() as u64) as usize;
        Ok(content.slice(start..content.len().min(start.saturating_add(limit))))
    }
}

/// What a guest asks for when it opens a path.
pub(crate) struct Access {
    pub(crate) create: bool,
    pub(crate) write: bool,
    pub(crate) folder: bool,
}

/// The file system of a running guest. Clones share it.
#[derive(Clone)]
pub struct Files(Arc<RwLock<(FileTree, Duration)>>);

impl Files {
    /// A file system that shows `tree`.
    pub fn new(tree: FileTree) -> Self {
        Self(Arc::new(RwLock::new((tree, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))))
    }

    /// Changes every file at once.
    pub fn replace(&self, tree: FileTree) {
        let mut current = self.0.write();
        if current.0 != tree {
            *current = (tree, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        }
    }

    pub(crate) fn root(&self) -> Node {
        Node { path: "".into(), content: None, modified: self.0.read().1 }
    }

    pub(crate) fn find(&self, from: &Node, path: &str) -> Result<Node, FileError> {
        if from.content.is_some() {
            return Err(FileError::NotFolder);
        }
        let path = join(&from.path, path)?;
        let (tree, modified) = &*self.0.read();
        let content = tree.files.get(&path).cloned();
        if content.is_none() && !path.is_empty() && !tree.folders.contains(&path) {
            return Err(FileError::NotFound);
        }
        Ok(Node { path: path.into(), content, modified: *modified })
    }

    pub(crate) fn open(&self, from: &Node, path: &str, access: Access) -> Result<Node, FileError> {
        match self.find(from, path) {
            Err(FileError::NotFound) if access.create => Err(FileError::ReadOnly),
            Ok(node) if access.folder && node.content.is_some() => Err(FileError::NotFolder),
            Ok(_) if access.write => Err(FileError::ReadOnly),
            found => found,
        }
    }

    /// What is directly in `folder`, in a stable order.
    pub(crate) fn list(&self, folder: &Node) -> Result<Vec<Node>, FileError> {
        if folder.content.is_some() {
            return Err(FileError::NotFolder);
        }
        let (tree, modified) = &*self.0.read();
        let folders = tree.folders.iter().map(|path| (path, None));
        let files = tree.files.iter().map(|(path, content)| (path, Some(content)));
        let inside = folders.chain(files).filter(|(path, _)| parent(path) == &*folder.path);
        Ok(inside
            .map(|(path, content)| Node { path: path.as_str().into(), content: content.cloned(), modified: *modified })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(content: &'static str) -> FileTree {
        let mut tree = FileTree::default();
        tree.add_file("/etc/app/config", content).unwrap();
        tree.add_folder("/etc/empty/").unwrap();
        tree
    }

    #[test]
    fn paths_resolve_inside_the_tree_only() {
        let files = Files::new(tree("one"));
        let size = |path| files.find(&files.root(), path).map(|node| node.size());
        assert_eq!(size("etc//./empty/../app/config"), Ok(3));
        assert_eq!(size("etc/passwd"), Err(FileError::NotFound));
        assert_eq!(size("etc/../../etc/passwd"), Err(FileError::Escapes));
        let etc = files.find(&files.root(), "etc").unwrap();
        assert_eq!(files.list(&etc).unwrap().iter().map(Node::name).collect::<Vec<_>>(), ["app", "empty"]);
    }

    #[test]
    fn files_and_folders_cannot_replace_each_other() {
        assert_eq!(tree("").add_file("/etc/app", ""), Err(FileError::Exists));
        assert_eq!(tree("").add_file("/etc/app/config/more", ""), Err(FileError::NotFolder));
    }

    #[test]
    fn an_open_file_keeps_its_content_and_a_new_one_sees_the_change() {
        let files = Files::new(tree("one"));
        let open = files.find(&files.root(), "etc/app/config").unwrap();
        files.replace(tree("two"));
        assert_eq!(open.read(1, usize::MAX).unwrap(), "ne");
        assert_eq!(files.find(&files.root(), "etc/app/config").unwrap().read(0, 2).unwrap(), "tw");
        assert_eq!(open.read(u64::MAX, 1).unwrap(), "");
    }
}
