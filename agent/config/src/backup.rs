//! A device's backup, which `hibernal backup` writes and `hibernal flash --restore` puts on a new disk.
//!
//! Format 1 is a gzip-compressed tar archive:
//!
//! ```text
//! backup.json          a `Description`; always first
//! state.db             the SQLite datastore
//! bundles/NAME/FILE    hibernald's record of each bundle
//! modules/FILE         its modules
//! code/FILE            their compiled code
//! ```

use std::io::{self, BufReader, Read, Write};

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use hibernal_base::name::is_path_segment;
use serde::{Deserialize, Serialize};

/// A backup's name on the boot partition.
pub const FILE: &str = "backup.tar.gz";
/// The datastore's name in a backup. Every other file belongs in the daemon's data directory.
pub const DATASTORE: &str = "state.db";
const DESCRIPTION: &str = "backup.json";
const FORMAT: u32 = 1;
const MOST_FILES: usize = 100_000;
/// Unpacked, in bytes.
const LARGEST: u64 = 32 << 30;

/// What a backup is of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The device's name.
    pub device: String,
    /// When it was made, in seconds since 1970.
    pub time: u64,
    /// The version of the Kubernetes that wrote the datastore, such as `1.34.3`.
    pub kubernetes: String,
}

/// Makes a backup.
pub struct Writer<W: Write> {
    archive: tar::Builder<GzEncoder<W>>,
    time: u64,
}

impl<W: Write> Writer<W> {
    /// Begins a backup in `out`.
    pub fn new(out: W, description: &Description) -> io::Result<Self> {
        let mut text = serde_json::to_value(description)?;
        text["format"] = FORMAT.into();
        let (text, archive) = (format!("{text:#}\n"), tar::Builder::new(GzEncoder::new(out, Compression::default())));
        let mut this = Self { archive, time: description.time };
        this.append(DESCRIPTION, text.len() as u64, text.as_bytes()).map(|()| this)
    }

    /// Adds a file of `size` bytes.
    pub fn add(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        check_name(name)?;
        self.append(name, size, content)
    }

    fn append(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        header.set_mtime(self.time);
        self.archive.append_data(&mut header, name, content)
    }

    /// Ends the backup.
    pub fn finish(self) -> io::Result<W> {
        self.archive.into_inner()?.finish()
    }
}

/// Reads a backup to its end. `begin` sees the description and makes the state with which `file` sees each file's
/// name, size and content. Damage may show only after the last file.
pub fn read<T, E: From<io::Error>>(
    input: impl Read,
    begin: impl FnOnce(&Description) -> Result<T, E>,
    mut file: impl FnMut(&mut T, &str, u64, &mut dyn Read) -> Result<(), E>,
) -> Result<T, E> {
    let mut archive = tar::Archive::new(MultiGzDecoder::new(BufReader::new(input)).take(LARGEST));
    let mut entries = archive.entries()?;
    let first = entries.next().and_then(Result::ok).filter(|first| *first.path_bytes() == *DESCRIPTION.as_bytes());
    let first = first.ok_or_else(|| invalid("it is not a file that `hibernal backup` wrote".into()))?;
    let mut state = begin(&describe(first)?)?;
    let mut has_datastore = false;
    for (entry, count) in entries.zip(1..) {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        check_name(&name)?;
        if !entry.header().entry_type().is_file() {
            Err(invalid(format!("{name} is not a plain file")))?;
        } else if count > MOST_FILES {
            Err(invalid(format!("it has more than {MOST_FILES} files")))?;
        }
        has_datastore |= name == DATASTORE;
        file(&mut state, &name, entry.size(), &mut entry)?;
    }
    // The checksum comes last.
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    match (rest.limit(), has_datastore) {
        (0, _) => Err(invalid(format!("it unpacks to more than {} GiB", LARGEST >> 30)).into()),
        (_, false) => Err(invalid(format!("it has no {DATASTORE}")).into()),
        (_, true) => Ok(state),
    }
}

fn describe(file: impl Read) -> io::Result<Description> {
    let damaged = |error| invalid(format!("its {DESCRIPTION} is damaged: {error}"));
    let value: serde_json::Value = serde_json::from_reader(file.take(1 << 16)).map_err(damaged)?;
    if value["format"] != FORMAT {
        return Err(invalid(format!("it has format {}, which a later release wrote", value["format"])));
    }
    serde_json::from_value(value).map_err(damaged)
}

/// The device unpacks a backup as root, so no name may lead anywhere else.
fn check_name(name: &str) -> io::Result<()> {
    let parts: Vec<_> = name.split('/').collect();
    match parts[..] {
        [DATASTORE] | ["modules" | "code", _] | ["bundles", _, _] if parts.iter().copied().all(is_path_segment) => {
            Ok(())
        }
        _ => Err(invalid(format!("{name:.100?} does not belong in a backup"))),
    }
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backup(names: &[&str]) -> Vec<u8> {
        let description = Description { device: "shed".into(), time: 7, kubernetes: "1.34.3".into() };
        let mut writer = Writer::new(Vec::new(), &description).unwrap();
        names.iter().for_each(|name| writer.append(name, name.len() as u64, name.as_bytes()).unwrap());
        writer.finish().unwrap()
    }

    fn contents(bytes: &[u8]) -> io::Result<Vec<String>> {
        let begin = |description: &Description| Ok(vec![description.device.clone()]);
        read(bytes, begin, |all, _, _, content| io::read_to_string(content).map(|text| all.push(text)))
    }

    #[test]
    fn a_backup_reads_whole_or_not_at_all() {
        let code = format!("code/{0}-x86_64.{0}.cwasm", "0".repeat(64));
        let (bytes, whole) = (backup(&[DATASTORE, &code]), ["shed", DATASTORE, &code]);
        assert_eq!(contents(&bytes).unwrap(), whole);
        let mut random = fastrand::Rng::with_seed(1);
        for at in 0..bytes.len() {
            assert!(contents(&bytes[..at]).is_err(), "cut at {at}");
            let mut altered = bytes.clone();
            altered[at] ^= random.u8(1..);
            assert!(contents(&altered).ok().is_none_or(|found| found == whole), "altered at {at}");
        }
    }

    #[test]
    fn only_a_backups_own_names_pass() {
        for name in ["", "/state.db", "modules", "modules/../x", "bundles/../x", "code/a/b", "swap/a", "code/.a"] {
            assert!(check_name(name).is_err(), "{name}");
        }
        assert!(contents(&backup(&[DATASTORE, "etc/passwd"])).unwrap_err().to_string().contains("does not belong"));
        assert!(contents(&backup(&["modules/a"])).unwrap_err().to_string().contains("no state.db"));
        assert!(contents(b"name: shed").unwrap_err().to_string().contains("not a file that `hibernal backup` wrote"));
    }
}
