//! The read-only files that a guest is given, and the arithmetic of paths.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

use bytes::Bytes;

use super::FileError;

/// The longest path, as on Linux.
pub(super) const MAX_PATH_BYTES: usize = 4096;

/// Files and folders by path. Paths have no leading slash, and the root is the empty path.
///
/// A folder that has anything in it needs no entry of its own.
#[derive(Default, PartialEq)]
pub struct FileTree(pub(super) BTreeMap<String, Option<Bytes>>);

impl FileTree {
    /// Whether a file or folder was added at `path`, or below it.
    pub fn has(&self, path: &str) -> bool {
        join("", path).is_ok_and(|path| self.get(&path).is_some())
    }

    /// Adds a folder and those above it.
    pub fn add_folder(&mut self, path: &str) -> Result<(), FileError> {
        let path = join("", path)?;
        self.check_folders(&path)?;
        if !path.is_empty() {
            self.0.insert(path, None);
        }
        Ok(())
    }

    /// Adds a file and the folders above it, or replaces the file that is there.
    pub fn add_file(&mut self, path: &str, content: impl Into<Bytes>) -> Result<(), FileError> {
        let path = join("", path)?;
        if self.get(&path) == Some(None) {
            return Err(FileError::Exists);
        }
        self.check_folders(parent(&path))?;
        self.0.insert(path, Some(content.into()));
        Ok(())
    }

    fn check_folders(&self, mut folder: &str) -> Result<(), FileError> {
        while !folder.is_empty() {
            if let Some(Some(_)) = self.0.get(folder) {
                return Err(FileError::NotFolder);
            }
            folder = parent(folder);
        }
        Ok(())
    }

    /// A file's content, or `Some(None)` for a folder.
    pub(super) fn get(&self, path: &str) -> Option<Option<Bytes>> {
        self.0.get(path).cloned().or_else(|| (path.is_empty() || below(&self.0, path).next().is_some()).then_some(None))
    }
}

pub(super) fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// `path` as seen from `folder`, if it lies below it.
pub(super) fn inside<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    if folder.is_empty() { Some(path) } else { path.strip_prefix(folder)?.strip_prefix('/') }
}

/// The entries below `folder`, at any depth, by their paths from there.
pub(super) fn below<'a, T>(all: &'a BTreeMap<String, T>, folder: &'a str) -> impl Iterator<Item = (&'a str, &'a T)> {
    let first = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    all.range((Included(first), Unbounded)).map_while(move |(path, entry)| Some((inside(folder, path)?, entry)))
}

/// Follows `path` from `folder`. There are no links, so `..` is plain arithmetic.
pub(super) fn join(folder: &str, path: &str) -> Result<String, FileError> {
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
