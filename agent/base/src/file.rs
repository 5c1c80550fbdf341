//! Writing a file so that after a power cut it is either as it was or whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A file operation that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    /// The system's error.
    pub cause: io::Error,
}

impl FileError {
    /// For `map_err`: says which operation, such as "read", failed on which file.
    pub fn on(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let path = path.to_owned();
        move |cause| Self { action, path, cause }
    }
}

/// The folder that a file is in.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Syncs a file and renames it. Makes the folder if need be.
pub fn persist(from: &Path, to: &Path) -> Result<(), FileError> {
    let steps = || {
        File::options().write(true).open(from)?.sync_all()?;
        fs::create_dir_all(folder_of(to))?;
        fs::rename(from, to)?;
        // Windows cannot open a folder, and journals the rename by itself.
        if cfg!(unix) { File::open(folder_of(to))?.sync_all() } else { Ok(()) }
    };
    steps().map_err(FileError::on("write", to))
}

/// Replaces `path` with a file that only its owner can read.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), FileError> {
    replace(path, ".tmp", |file| file.write_all(bytes))
}

/// Replaces `path` with what `fill` writes. Until then the file's name starts with `prefix`, and it is its owner's alone.
pub fn replace(path: &Path, prefix: &str, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), FileError> {
    let mut file = NamedTempFile::with_prefix_in(prefix, folder_of(path)).map_err(FileError::on("write", path))?;
    fill(file.as_file_mut()).map_err(FileError::on("write", path))?;
    persist(file.path(), path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a");
        write_atomically(&path, b"old").unwrap();
        let error = replace(&path, ".a", |file| file.write_all(b"new").and(Err(io::Error::other("full"))));
        assert_eq!(error.unwrap_err().to_string(), format!("cannot write {}: full", path.display()));
        assert_eq!((fs::read(path).unwrap(), folder.path().read_dir().unwrap().count()), (b"old".into(), 1));
    }
}
