//! The node's bundles and modules as they are at one moment, for a backup.

use std::fs;
use std::path::{Path, PathBuf};

use hibernal_base::file::FileError;
use hibernal_bundle::Store;
use hibernal_modules::disk::blocking;
use tempfile::TempDir;

use crate::{Error, History};

const SCRATCH: &str = "scratch";

/// Makes the folders of backups.
#[derive(Clone)]
pub struct Backups {
    data_dir: PathBuf,
    store: Store,
}

impl Backups {
    /// Removes what an earlier run left.
    pub fn new(data_dir: PathBuf, store: Store) -> Self {
        drop(fs::remove_dir_all(data_dir.join(SCRATCH)));
        Self { data_dir, store }
    }

    /// A new folder on the store's disk, which is removed when it is dropped, or else at the next start.
    pub fn scratch(&self) -> Result<TempDir, Error> {
        let parent = self.data_dir.join(SCRATCH);
        let made = fs::create_dir_all(&parent).and_then(|()| TempDir::new_in(&parent));
        Ok(made.map_err(FileError::on("create a folder in", &parent))?)
    }

    /// Links every record, module and piece of code into a [`scratch`](Self::scratch) folder, and gives their paths
    /// there, which are those in the data directory. These files are only ever replaced, so the links stay as they are.
    pub async fn freeze(&self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        let (this, folder) = (self.clone(), folder.to_owned());
        blocking(move || {
            let mut files = Vec::new();
            let mut link = |file: &Path| {
                let relative = file.strip_prefix(&this.data_dir).expect("the file is in the data directory");
                let copy = folder.join(relative);
                fs::create_dir_all(copy.parent().expect("a file is in a folder"))?;
                fs::hard_link(file, copy).map(|()| files.push(relative.to_owned()))
            };
            let (history, frozen) = (History::new(&this.data_dir, ""), History::new(&folder, ""));
            for name in history.names() {
                let path = history.record_path(&name);
                // A first install that was cut short may have left a folder with no record.
                if !path.exists() {
                    continue;
                }
                link(&path).map_err(FileError::on("link", &path))?;
                let record = frozen.read(&name)?;
                let manifests = record.releases().map(|release| history.manifests_path(&name, release));
                let manifests: std::collections::BTreeSet<_> = manifests.collect();
                if record.pending.is_some() {
                    return Err(Error::Busy(name));
                }
                manifests.iter().try_for_each(|path| link(path).map_err(FileError::on("link", path)))?;
            }
            for stored in this.store.list()? {
                match link(&stored.path) {
                    // It was unused, and has just been collected.
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                    result => result.map_err(FileError::on("link", &stored.path))?,
                }
            }
            Ok(files)
        })
        .await
    }
}
