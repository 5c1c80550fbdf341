//! What GRUB is told about the two root slots. `image/grub.cfg` is the other side of this.
//!
//! The file is a GRUB environment block. Both sides overwrite it in place, and all that changes is in its first
//! sector, so a power cut leaves the old order or the new one. `grub-editenv` would truncate it first.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use hibernal_base::file::write_atomically;
use serde::{Deserialize, Serialize};

/// On the boot partition.
const FILE: &str = "EFI/BOOT/slots.env";
const HEADER: &str = "# GRUB Environment Block\n";
const SIZE: usize = 1024;
/// How often a new system is started before it is given up. With one try, a power cut would undo a sound update.
pub(super) const TRIES: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Slot {
    A,
    B,
}

impl Slot {
    pub(super) fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::A, Self::B].into_iter().find(|slot| slot.to_string() == name)
    }

    pub(super) fn device(self) -> &'static str {
        if self == Self::A { "dev/hibernal/root-a" } else { "dev/hibernal/root-b" }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Whether GRUB is to try the slot that is not the good one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tries {
    None,
    /// GRUB counts down before each try.
    Left(u8),
    /// GRUB found no kernel there that it could start.
    Unloadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Order {
    /// The slot to boot when there is nothing to try.
    pub(super) good: Slot,
    pub(super) tries: Tries,
    /// Whether the other slot may stand in for a good one that can no longer be loaded.
    pub(super) spare: bool,
}

impl Order {
    pub(super) fn settled(good: Slot, spare: bool) -> Self {
        Self { good, tries: Tries::None, spare }
    }

    /// `None` if the file is missing or damaged.
    pub(super) fn read(boot: &Path) -> Option<Self> {
        let text = fs::read_to_string(boot.join(FILE)).ok()?;
        let body = text.strip_prefix(HEADER)?;
        let value = |name: &str| body.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        let tries = match value("tries")? {
            "none" => Tries::None,
            "unloadable" => Tries::Unloadable,
            number => Tries::Left(number.parse().ok()?),
        };
        Some(Self { good: Slot::named(value("good")?)?, tries, spare: value("spare")? == "yes" })
    }

    pub(super) fn write(self, boot: &Path) -> Result<()> {
        let (path, block) = (boot.join(FILE), self.block());
        if !fs::metadata(&path).is_ok_and(|file| file.len() == SIZE as u64) {
            return Ok(write_atomically(&path, block.as_bytes())?);
        }
        let overwrite = |file: File| file.write_all_at(block.as_bytes(), 0).and_then(|()| file.sync_data());
        File::options().write(true).open(&path).and_then(overwrite).context("cannot write the boot order")
    }

    fn block(self) -> String {
        let tries = match self.tries {
            Tries::None => "none".into(),
            Tries::Unloadable => "unloadable".into(),
            Tries::Left(number) => number.to_string(),
        };
        let spare = if self.spare { "yes" } else { "no" };
        format!("{:#<SIZE$}", format!("{HEADER}good={}\ntries={tries}\nspare={spare}\n", self.good))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn an_order_changes_one_sector_of_the_same_file_and_a_damaged_file_is_replaced() {
        let boot = tempfile::tempdir().unwrap();
        let path = boot.path().join(FILE);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "good=B\n").unwrap();
        assert_eq!(Order::read(boot.path()), None);
        Order::settled(Slot::A, false).write(boot.path()).unwrap();
        let inode = path.metadata().unwrap().ino();
        for tries in [Tries::Unloadable, Tries::Left(TRIES), Tries::Left(0), Tries::None] {
            let order = Order { good: Slot::B, tries, spare: true };
            order.write(boot.path()).unwrap();
            assert_eq!((Order::read(boot.path()), path.metadata().unwrap().ino()), (Some(order), inode));
            assert_eq!(fs::read(&path).unwrap()[512..], [b'#'; 512]);
        }
    }
}
