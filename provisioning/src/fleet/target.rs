//! Where an image goes, a disk or a file, and writing it there.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_base::file::folder_of;
use indicatif::HumanBytes;

#[cfg(target_os = "linux")]
use super::block;
use super::patched::{CHUNK, Patched, read_chunk};
use crate::terminal;

/// The least room for the data partition, which first boot makes after the image.
const DATA_ROOM: u64 = 2 << 30;
/// The data partition's room in a file whose size is not given.
const USUAL_DATA_ROOM: u64 = 6 << 30;
const NO_DISKS_HERE: &str = "disks can be flashed only on Linux; write the image with Etcher, then run `hibernal configure` on its boot partition";

/// A place that has passed every check.
pub struct Target {
    path: PathBuf,
    size: u64,
    /// Open since it was checked. Absent for a file.
    disk: Option<File>,
    /// What writing destroys, if anything.
    loses: Option<String>,
}

impl Target {
    /// Checks that `path` can take an image of `image_size` bytes. A file gets `file_size` bytes.
    pub fn open(path: &Path, image_size: u64, file_size: Option<u64>) -> Result<Self> {
        let check = || {
            let target = Self::classify(path, file_size.unwrap_or(image_size + USUAL_DATA_ROOM))?;
            ensure!(target.disk.is_none() || file_size.is_none(), "--size is for files; a disk is used whole");
            let (size, needed) = (HumanBytes(target.size), HumanBytes(image_size + DATA_ROOM));
            ensure!(size.0 >= needed.0, "{size} is too small: the image and its data need {needed}");
            Ok(target)
        };
        check().with_context(|| format!("cannot flash {}", path.display()))
    }

    fn classify(path: &Path, size: u64) -> Result<Self> {
        ensure!(!path.to_string_lossy().starts_with(r"\\.\"), NO_DISKS_HERE);
        let metadata = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let folder = folder_of(path).canonicalize().context("its folder does not exist")?;
                let among_devices = folder.starts_with("/dev") && !folder.starts_with("/dev/shm");
                ensure!(!among_devices && !path.is_symlink(), "there is no such disk; is it plugged in?");
                return Ok(Self { path: path.into(), size, disk: None, loses: None });
            }
            found => found?,
        };
        let path = path.canonicalize()?;
        if metadata.is_file() {
            #[cfg(target_os = "linux")]
            block::System(Path::new("/")).check_detached(&path)?;
            let loses = format!("the file {} ({})", path.display(), HumanBytes(metadata.len()));
            return Ok(Self { path, size, disk: None, loses: Some(loses) });
        }
        ensure!(!metadata.is_dir(), "it is a folder; for a mounted boot partition, use `hibernal configure`");
        Self::disk(path, &metadata)
    }

    #[cfg(target_os = "linux")]
    fn disk(path: PathBuf, metadata: &fs::Metadata) -> Result<Self> {
        use std::os::unix::fs::{FileTypeExt, MetadataExt};
        ensure!(metadata.file_type().is_block_device(), "it is neither a disk nor a file");
        let block::Disk { model, size, partitions } = block::System(Path::new("/")).inspect(metadata.rdev())?;
        let loses = format!("all of {} ({model}, {}, partitions: {partitions})", path.display(), HumanBytes(size));
        Ok(Self { disk: Some(block::open_exclusively(&path)?), path, size, loses: Some(loses) })
    }

    #[cfg(not(target_os = "linux"))]
    fn disk(_: PathBuf, _: &fs::Metadata) -> Result<Self> {
        bail!(NO_DISKS_HERE)
    }

    /// Asks the user, if writing destroys anything.
    pub fn confirm(&self, yes: bool) -> Result<()> {
        self.loses.as_ref().map_or(Ok(()), |loses| confirm(loses, yes))
    }

    /// Writes the image and reads it back. A file is replaced only once that has worked.
    pub fn write(self, image: &Patched) -> Result<()> {
        let failed = || format!("cannot flash {}", self.path.display());
        let write_file = || {
            let file = tempfile::Builder::new().prefix("hibernal-partial-").tempfile_in(folder_of(&self.path))?;
            file.as_file().set_len(self.size)?;
            copy(image, file.as_file(), true)?;
            verify(image, file.as_file())?;
            anyhow::Ok(hibernal_base::file::persist(file.path(), &self.path)?)
        };
        let write_disk = |disk| {
            // An old partition table, at either end, and an old data partition must not be found again.
            for offset in [0, image.size(), image.size() + CHUNK, self.size - CHUNK] {
                write_at(disk, offset, &vec![0; CHUNK as usize])?;
            }
            disk.sync_all()?;
            copy(image, disk, false)?;
            verify(image, disk)
        };
        self.disk.as_ref().map_or_else(write_file, write_disk).with_context(failed)
    }
}

/// Goes on only if the user agrees to lose what `loses` describes.
pub fn confirm(loses: &str, yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    ensure!(io::stdin().is_terminal(), "this would overwrite {loses}; add --yes to go ahead");
    terminal::confirm(&format!("This overwrites {loses}."))
}

fn offsets(image: &Patched) -> impl Iterator<Item = u64> {
    (0..image.size()).step_by(CHUNK as usize)
}

/// Writes the first chunk last, so that a disk that is pulled out early has no partition table and does not boot.
fn copy(image: &Patched, to: &File, is_blank: bool) -> Result<()> {
    const SYNC_EVERY: u64 = 32 * CHUNK;
    let bar = terminal::progress_bar("writing", image.size());
    for offset in offsets(image).skip(1).chain([0]) {
        // Without this the bar would show the speed of the page cache.
        if offset.is_multiple_of(SYNC_EVERY) && !is_blank {
            to.sync_data()?;
        }
        let chunk = image.chunk(offset).context("cannot read the image")?;
        if !is_blank || chunk.iter().fold(0, |bits, byte| bits | byte) != 0 {
            write_at(to, offset, &chunk)?;
        }
        bar.inc(chunk.len() as u64);
    }
    Ok(to.sync_all()?)
}

fn write_at(mut file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}

fn verify(image: &Patched, written: &File) -> Result<()> {
    // Otherwise the comparison is with memory and not with the medium.
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(written, 0, None, rustix::fs::Advice::DontNeed)?;
    let bar = terminal::progress_bar("verifying", image.size());
    for offset in offsets(image) {
        let found = read_chunk(written, offset, image.size()).context("cannot read it back")?;
        ensure!(
            found == image.chunk(offset).context("cannot read the image")?,
            "what was written at {} reads back differently: the medium is worn out or counterfeit; use another",
            HumanBytes(offset)
        );
        bar.inc(found.len() as u64);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_fails_verification() {
        let [source, medium] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let size = 2 * CHUNK + 512;
        write_at(&source, 0, &vec![7; size as usize]).unwrap();
        let image = Patched::new(source, size);
        copy(&image, &medium, false).unwrap();
        verify(&image, &medium).unwrap();
        write_at(&medium, size - 1, &[8]).unwrap();
        assert!(verify(&image, &medium).unwrap_err().to_string().contains("at 2.00 MiB reads back differently"));
    }
}
