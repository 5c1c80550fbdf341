//! An ext4 file system in a file, which can rot, stall and fail. It needs root.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;

const BLOCK: u64 = 4096;

/// A mounted disk. Make it in a mount namespace of the test's own, so that a test which is killed leaves none behind.
pub struct LoopDisk {
    image: NamedTempFile,
    folder: PathBuf,
}

fn run(program: &str, flags: &str, paths: &[&Path]) -> Result<String> {
    let output =
        Command::new(program).args(flags.split_whitespace()).args(paths).output().context(program.to_owned())?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

impl LoopDisk {
    /// Mounts a new one of 2 GiB at `folder`.
    pub fn mount(folder: &Path) -> Result<Self> {
        let image = NamedTempFile::with_prefix("hibernal-disk-")?;
        image.as_file().set_len(2 << 30)?;
        fs::create_dir_all(folder)?;
        run("mkfs.ext4", "-q -b 4096", &[image.path()])?;
        run("mount", "-o loop,errors=continue", &[image.path(), folder])?;
        Ok(Self { image, folder: folder.to_owned() })
    }

    /// Holds all writes up, or lets them go on.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        run("fsfreeze", if frozen { "--freeze" } else { "--unfreeze" }, &[&self.folder]).map(drop)
    }

    /// Overwrites the blocks of `file` that `pick` chooses by their numbers, without the file system's knowledge.
    pub fn rot(&self, file: &Path, mut pick: impl FnMut(u64) -> bool) -> Result<()> {
        for line in run("filefrag", "-e -s -b4096", &[file])?.lines() {
            let numbers: Vec<u64> = line
                .split([':', '.'])
                .map_while(|word| word.trim().parse().ok().or(word.is_empty().then_some(0)))
                .collect();
            let [_, first, _, last, place, ..] = numbers[..] else { continue };
            for block in (first..=last).filter(|block| pick(*block)) {
                self.image.as_file().write_all_at(&[0x06; BLOCK as usize], (place + block - first) * BLOCK)?;
            }
        }
        Self::uncache(file)
    }

    /// Drops the pages of `file` that nothing has mapped from the page cache.
    pub fn uncache(file: &Path) -> Result<()> {
        let file = File::open(file)?;
        file.sync_all()?;
        Ok(fadvise(file, 0, None, Advice::DontNeed)?)
    }

    /// Makes all but the first block fail with an I/O error, or work again.
    pub fn set_failing(&self, failing: bool) -> Result<()> {
        let device = run("findmnt", "--noheadings --output SOURCE", &[&self.folder])?;
        let device = File::open(device.trim())?;
        /// `LOOP_GET_STATUS64` and `LOOP_SET_STATUS64` take a `loop_info64`, whose fifth word limits the size.
        type Info = [u64; 29];
        // SAFETY: these are the two calls' numbers and their argument.
        unsafe {
            let mut info = rustix::ioctl::ioctl(&device, rustix::ioctl::Getter::<0x4C05, Info>::new())?;
            info[4] = if failing { BLOCK } else { 0 };
            Ok(rustix::ioctl::ioctl(&device, rustix::ioctl::Setter::<0x4C04, Info>::new(info))?)
        }
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        let _ = self.set_frozen(false);
        let _ = run("umount", "--lazy", &[&self.folder]);
    }
}
