//! OS updates: the release that one holds, and which may follow which.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The largest update, in bytes.
pub const LARGEST_UPDATE: u64 = 1 << 30;
/// How the name of an update's file ends.
pub const EXTENSION: &str = "raucb";
/// The root file system's name inside an update.
pub const IMAGE_FILE: &str = "root.img";
/// Where a system keeps its [`Release`].
pub const RELEASE_FILE: &str = "usr/lib/hibernal/os.json";
/// RAUC's own limit, and the eight bytes of its length.
const LARGEST_SIGNATURE: u64 = (64 << 10) + 8;
/// RAUC's `compatible` is this and the board.
const COMPATIBLE: &str = "hibernal-";
/// RAUC's `build` is this and the Kubernetes version. Older RAUCs drop the manifest's `meta` sections.
const BUILD: &str = "kubernetes-";

/// Three numbers, such as `1.12.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// The first two numbers.
    pub fn minor(self) -> (u32, u32) {
        (self.0, self.1)
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |part: &str| part.parse().ok().filter(|number: &u32| number.to_string() == part);
        match text.splitn(4, '.').map(number).collect::<Vec<_>>()[..] {
            [Some(major), Some(minor), Some(patch)] => Ok(Self(major, minor, patch)),
            _ => Err(format!("{:?} is not a version such as 1.2.0", text.chars().take(40).collect::<String>())),
        }
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// One built system.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Release {
    /// Its version. Higher is newer.
    pub version: Version,
    /// The board that it is for.
    pub board: String,
    /// The version of its Kubernetes.
    pub kubernetes: Version,
}

impl Release {
    /// The `[update]` section of a RAUC manifest.
    pub fn to_manifest(&self) -> String {
        let Self { version, board, kubernetes } = self;
        format!("[update]\ncompatible={COMPATIBLE}{board}\nversion={version}\nbuild={BUILD}{kubernetes}\n")
    }

    /// Reads what `rauc info --output-format=json` prints.
    pub fn from_rauc_info(json: &str) -> Result<Self, String> {
        let info: serde_json::Value =
            serde_json::from_str(json).map_err(|error| format!("RAUC's description is unreadable: {error}"))?;
        Self::from_fields(|name| info[name].as_str())
    }

    /// What an update says of itself, unverified, for a workstation that may not have RAUC. The manifest is plain
    /// text inside the signature, which ends the file.
    pub fn of_update(path: &Path) -> Result<Self, String> {
        let mut tail = Vec::new();
        let read = File::open(path).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LARGEST_SIGNATURE)))?;
            file.take(LARGEST_SIGNATURE).read_to_end(&mut tail)
        });
        read.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let signature = tail.split_last_chunk().and_then(|(rest, length)| {
            rest.get(rest.len().checked_sub(u64::from_be_bytes(*length).try_into().ok()?)?..)
        });
        let text = String::from_utf8_lossy(signature.unwrap_or_default());
        let (_, section) = text.split_once("[update]\n").ok_or_else(|| {
            format!("{} is not a signed OS update, or is cut short; make one with `hibernal os bundle`", path.display())
        })?;
        Self::from_fields(|name| section.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')))
    }

    fn from_fields<'a>(value: impl Fn(&str) -> Option<&'a str>) -> Result<Self, String> {
        let field = |name: &str, prefix: &str| {
            let text = value(name).and_then(|text| text.strip_prefix(prefix));
            text.ok_or("this RAUC bundle was not made by `hibernal os bundle`")
        };
        let board = field("compatible", COMPATIBLE)?.to_owned();
        check_board(&board)?;
        Ok(Self { version: field("version", "")?.parse()?, board, kubernetes: field("build", BUILD)?.parse()? })
    }

    /// Why a device that runs `running` must not update to this release, if it must not.
    pub fn check_follows(&self, running: &Self) -> Result<(), String> {
        let (Self { version, board, kubernetes: new }, old) = (self, running.kubernetes);
        if *board != running.board {
            Err(format!("the update is for the board {board}, and this device is {}", running.board))
        } else if *version == running.version {
            Err(format!("the device runs version {version} already"))
        } else if *version < running.version {
            Err(format!("the update's version {version} is older than the running {}", running.version))
        } else if new.minor() < old.minor() {
            Err(format!("the update's Kubernetes {new} is of an older minor version than the running {old}"))
        } else if new.0 != old.0 || new.1 - old.1 > 1 {
            let next = format!("{}.{}", old.0, u64::from(old.1) + 1);
            Err(format!("Kubernetes cannot skip from {old} to {new}; first install a release that has {next}"))
        } else {
            Ok(())
        }
    }
}

/// Fails unless `name` can be a board's name, which also goes into file names and manifests.
pub fn check_board(name: &str) -> Result<(), String> {
    if name.len() <= 32 && hibernal_base::name::is_made_of(name, "-_") {
        Ok(())
    } else {
        Err(format!("{name:?} is not a board's name"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(text: &str) -> Release {
        let [version, board, kubernetes] = text.split(' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
        Release { version: version.parse().unwrap(), board: board.into(), kubernetes: kubernetes.parse().unwrap() }
    }

    #[test]
    fn only_a_newer_release_for_this_board_that_skips_no_minor_follows() {
        let check = |text| release(text).check_follows(&release("1.9.0 rpi4 1.34.3"));
        for accepted in ["1.10.0 rpi4 1.34.3", "1.9.1 rpi4 1.35.9", "2.0.0 rpi4 1.34.0"] {
            assert_eq!(check(accepted), Ok(()), "{accepted}");
        }
        for (refused, cause) in [
            ("2.0.0 x86_64 1.34.3", "for the board x86_64"),
            ("1.9.0 rpi4 1.34.3", "already"),
            ("1.8.99 rpi4 1.34.3", "older than the running 1.9.0"),
            ("2.0.0 rpi4 1.36.0", "a release that has 1.35"),
            ("2.0.0 rpi4 2.0.0", "cannot skip"),
            ("2.0.0 rpi4 1.33.9", "older minor"),
        ] {
            assert!(check(refused).unwrap_err().contains(cause), "{refused}");
        }
    }

    #[test]
    fn a_version_has_one_spelling() {
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..9)).map(|_| rng.choice(*b"00119...+ v").unwrap() as char).collect();
            if let Ok(version) = text.parse::<Version>() {
                assert_eq!(version.to_string(), text);
                accepted += 1;
            }
        }
        assert!(accepted > 10);
    }
}
