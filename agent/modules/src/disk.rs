//! File work from async code.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hibernal_base::file::{FileError, write_atomically};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// Runs file work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work)).await
}

/// A task's result, or its panic. A task is cancelled only when the runtime stops, which ends this one too.
pub async fn joined<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}

/// What a file holds, or nothing if it is absent.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    match fs::read(path) {
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
            Error::Invalid(format!("{} is damaged ({error}); restore it, or delete its folder", path.display()))
        }),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(FileError::on("read", path)(error).into()),
    }
}

/// Replaces a file durably. Makes its folder if need be.
pub async fn write_json(path: PathBuf, value: &(impl Serialize + Sync)) -> Result<(), Error> {
    let bytes = serde_json::to_vec(value).expect("records serialize");
    blocking(move || {
        let folder = path.parent().expect("the path is under the data directory");
        fs::create_dir_all(folder).map_err(FileError::on("create", folder))?;
        Ok(write_atomically(&path, &bytes)?)
    })
    .await
}
