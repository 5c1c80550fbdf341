//! The bundle reader. It trusts nothing until the signature is checked, and then only what the index says.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;

use flate2::bufread::GzDecoder;
use hibernal_base::Hashing;

use crate::index::{INDEX_ENTRY, SIGNATURE_ENTRY};
use crate::{Error, Index, Manifest, Member, PublicKey, Trust, keys, limits, manifest};

const SIGNATURE_LIMIT: u64 = 1 << 10;
/// How much of the file may be read before its signature has been checked.
const UNSIGNED_LIMIT: u64 = 4 * limits::INDEX;
/// How many zeros may follow the last entry. `tar` pads archives to whole records.
const PADDING_LIMIT: u64 = 64 << 10;
const BUFFER: usize = 64 << 10;

/// What a sound bundle holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Contents {
    /// The signed index.
    pub index: Index,
    /// The key that signed it.
    pub signer: PublicKey,
    /// The Kubernetes objects, in the order in which they were given.
    pub manifests: Vec<Manifest>,
}

/// Checks that a trusted key signed the bundle, and that every byte of every entry is what it signed.
pub fn verify(source: impl Read, trust: &Trust) -> Result<Contents, Error> {
    walk(source, Some(trust), |_, body| body.copy_to(io::sink()))
}

/// As [`verify`], but any signer will do. For workstations, which leave trust to the device.
pub fn inspect(source: impl Read) -> Result<Contents, Error> {
    walk(source, None, |_, body| body.copy_to(io::sink()))
}

/// Reads only as far as the signature, which must be by a trusted key. The entries are not checked.
pub fn read_index(source: impl Read, trust: &Trust) -> Result<Index, Error> {
    let meter = Meter::new();
    let mut archive = open(source, &meter, Some(trust))?;
    let mut entries = archive.entries().map_err(|error| meter.explain(error))?.raw(true);
    Ok(signed_index(&mut entries, &meter, Some(trust))?.0)
}

/// Reads a whole bundle, and hands each module and each piece of code to `each`.
pub(crate) fn walk(
    source: impl Read,
    trust: Option<&Trust>,
    mut each: impl FnMut(&Member, Body) -> Result<(), Error>,
) -> Result<Contents, Error> {
    let meter = Meter::new();
    let mut archive = open(source, &meter, trust)?;
    // Raw, because the tar library would otherwise read long-name and PAX entries of any size into memory.
    let mut entries = archive.entries().map_err(|error| meter.explain(error))?.raw(true);
    let (index, signer) = signed_index(&mut entries, &meter, trust)?;
    meter.limit.set(limits::BUNDLE);

    let mut json = Vec::new();
    for member in index.members() {
        let (name, size) = (member.entry_name(), member.blob().size);
        let mut entry = next(&mut entries, &meter)?.ok_or_else(|| Error::Altered(format!("{name} is missing")))?;
        if !is_file_named(&entry, &name) {
            return Err(Error::UnexpectedEntry(name_of(&entry)));
        }
        if entry.size() != size {
            return Err(Error::Altered(format!("{name} has {} bytes, and {size} were signed", entry.size())));
        }
        let body = Body { reader: &mut entry, member: &member, meter: &meter };
        match member {
            Member::Manifests(_) => body.copy_to(&mut json)?,
            _ => each(&member, body)?,
        }
    }
    if let Some(entry) = next(&mut entries, &meter)? {
        return Err(Error::UnexpectedEntry(name_of(&entry)));
    }
    check_end(archive.into_inner(), &meter)?;

    let manifests: Vec<Manifest> = serde_json::from_slice(&json)
        .map_err(|error| Error::Invalid(format!("manifests.json: {:?}", error.to_string())))?;
    manifest::check_set(&manifests)?;
    Ok(Contents { index, signer, manifests })
}

/// The bytes of one entry, not yet checked.
pub(crate) struct Body<'a> {
    reader: &'a mut dyn Read,
    member: &'a Member,
    meter: &'a Meter,
}

impl Body<'_> {
    /// Copies the entry. What was written may be used only if this succeeds.
    pub(crate) fn copy_to(self, destination: impl Write) -> Result<(), Error> {
        let mut hashing = Hashing::new(destination);
        let mut reader = BufReader::with_capacity(BUFFER, self.reader);
        let mut copied = 0;
        loop {
            let chunk = reader.fill_buf().map_err(|error| self.meter.explain(error))?;
            let length = chunk.len();
            if length == 0 {
                break;
            }
            hashing.write_all(chunk).map_err(Error::Write)?;
            reader.consume(length);
            copied += length as u64;
        }
        if copied < self.member.blob().size {
            return Err(Error::Truncated);
        }
        if hashing.finish() != self.member.blob().digest {
            return Err(Error::Altered(format!("{} does not have its signed digest", self.member.entry_name())));
        }
        Ok(())
    }
}

type Unzipped<'m, R> = GzDecoder<BufReader<Metered<'m, R>>>;

fn open<'m, R: Read>(
    source: R,
    meter: &'m Meter,
    trust: Option<&Trust>,
) -> Result<tar::Archive<Unzipped<'m, R>>, Error> {
    if trust.is_some_and(Trust::is_empty) {
        return Err(Error::NoTrust);
    }
    let mut buffered = BufReader::with_capacity(BUFFER, Metered { source, meter });
    match buffered.fill_buf().map_err(|error| meter.explain(error))? {
        [] | [0x1f] | [0x1f, 0x8b, ..] => Ok(tar::Archive::new(GzDecoder::new(buffered))),
        _ => Err(Error::NotABundle("it is not gzip-compressed".into())),
    }
}

fn signed_index<R: Read>(
    entries: &mut tar::Entries<R>,
    meter: &Meter,
    trust: Option<&Trust>,
) -> Result<(Index, PublicKey), Error> {
    let index = match next(entries, meter)? {
        Some(entry) if is_file_named(&entry, INDEX_ENTRY) => read_small(entry, limits::INDEX, meter)?,
        Some(entry) => {
            return Err(Error::NotABundle(format!("it begins with {:?}, not {INDEX_ENTRY}", name_of(&entry))));
        }
        None => return Err(Error::NotABundle("the archive is empty".into())),
    };
    let signature = next(entries, meter)?.filter(|entry| is_file_named(entry, SIGNATURE_ENTRY));
    let signer = keys::signer(&index, &read_small(signature.ok_or(Error::Unsigned)?, SIGNATURE_LIMIT, meter)?)?;
    if let Some(trust) = trust {
        trust.check(&signer)?;
    }
    Ok((Index::parse(&index)?, signer))
}

fn next<'a, R: Read>(entries: &mut tar::Entries<'a, R>, meter: &Meter) -> Result<Option<tar::Entry<'a, R>>, Error> {
    entries.next().transpose().map_err(|error| meter.explain(error))
}

fn name_of(entry: &tar::Entry<impl Read>) -> String {
    String::from_utf8_lossy(&entry.path_bytes()).into_owned()
}

fn is_file_named(entry: &tar::Entry<impl Read>, name: &str) -> bool {
    entry.header().entry_type().is_file() && *entry.path_bytes() == *name.as_bytes()
}

fn read_small(mut entry: tar::Entry<impl Read>, limit: u64, meter: &Meter) -> Result<Vec<u8>, Error> {
    Error::check_size(name_of(&entry), entry.size(), limit)?;
    let mut bytes = vec![0; entry.size() as usize];
    entry.read_exact(&mut bytes).map_err(|error| meter.explain(error))?;
    Ok(bytes)
}

/// Reads through the gzip checksum, and refuses anything that rides along after the archive.
fn check_end(mut unzipped: Unzipped<impl Read>, meter: &Meter) -> Result<(), Error> {
    let mut padding = Vec::new();
    (&mut unzipped).take(PADDING_LIMIT).read_to_end(&mut padding).map_err(|error| meter.explain(error))?;
    let only_padding = (padding.len() as u64) < PADDING_LIMIT && padding.iter().all(|byte| *byte == 0);
    if only_padding && unzipped.get_mut().fill_buf().map_err(|error| meter.explain(error))?.is_empty() {
        return Ok(());
    }
    Err(Error::Altered("data follows the end of the archive".into()))
}

/// What happened at the source, which the errors of the gzip and tar layers above it do not tell.
struct Meter {
    read: Cell<u64>,
    limit: Cell<u64>,
    ended: Cell<bool>,
    failure: Cell<Option<io::Error>>,
}

impl Meter {
    fn new() -> Self {
        Self { read: Cell::new(0), limit: Cell::new(UNSIGNED_LIMIT), ended: Cell::new(false), failure: Cell::new(None) }
    }

    fn explain(&self, error: io::Error) -> Error {
        match (self.failure.take(), self.limit.get()) {
            (Some(failure), _) => Error::Read(failure),
            (None, limit) if self.read.get() > limit => {
                let what = if limit == UNSIGNED_LIMIT { "the part before the signature" } else { "the bundle" };
                Error::TooLarge { what: what.into(), limit }
            }
            _ if self.ended.get() => Error::Truncated,
            _ => Error::Altered(error.to_string().escape_debug().collect()),
        }
    }
}

struct Metered<'m, R> {
    source: R,
    meter: &'m Meter,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let meter = self.meter;
        let length = loop {
            match self.source.read(buffer) {
                Ok(length) => break length,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    meter.failure.set(Some(error));
                    return Err(ErrorKind::Other.into());
                }
            }
        };
        meter.ended.set(length == 0);
        meter.read.set(meter.read.get() + length as u64);
        if meter.read.get() > meter.limit.get() { Err(ErrorKind::FileTooLarge.into()) } else { Ok(length) }
    }
}

/// Opens a bundle file, unless its size alone rules it out.
pub fn open_file(path: &Path) -> Result<File, Error> {
    let file = File::open(path).map_err(Error::Read)?;
    Error::check_size("the bundle", file.metadata().map_err(Error::Read)?.len(), limits::BUNDLE)?;
    Ok(file)
}
