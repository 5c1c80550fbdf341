//! Why a bundle, a key or a manifest was refused.

use std::io;
use std::path::{Path, PathBuf};

use hibernal_base::file::FileError;
use hibernal_base::{Digest, InvalidDigest};

/// A refusal or a failure. Its text is the whole cause, and quotes whatever came from the input.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no key to check a signature with.
    #[error("no signing key is trusted, so every bundle is refused; name a public key with --trust")]
    NoTrust,
    /// The input does not begin as a bundle does.
    #[error("not a signed bundle: {0}; make one with `hibernal bundle create`")]
    NotABundle(String),
    /// The index has no signature after it.
    #[error("the bundle is unsigned: bundle.sig does not follow bundle.json; make it with `hibernal bundle create`")]
    Unsigned,
    /// The signature is by a key that is not trusted.
    #[error("the bundle's signature is by key {signer}, which is not trusted; sign it with a trusted key ({trusted})")]
    Untrusted {
        /// The signer's fingerprint.
        signer: String,
        /// The trusted keys' fingerprints.
        trusted: String,
    },
    /// The index is not what was signed.
    #[error("the signature does not match the bundle's index: the bundle was altered after it was signed")]
    BadSignature,
    /// A later version of the format.
    #[error("the bundle has format {0}, and this program reads formats 1 and 2; update it, or use an older `hibernal`")]
    Format(u64),
    /// The input ended early.
    #[error("the bundle is truncated; copy it again, and eject the medium before pulling it out")]
    Truncated,
    /// The input differs from its signed index, or its compression is broken.
    #[error("the bundle is damaged or was altered: {0}; copy it again")]
    Altered(String),
    /// An entry that the index does not list at this place, or one that is not a plain file.
    #[error("the bundle holds the unexpected entry {0:?}; only the plain files that its index lists are allowed")]
    UnexpectedEntry(String),
    /// Something is past one of the [`limits`](crate::limits).
    #[error("{what} is too large: the limit is {limit} bytes")]
    TooLarge {
        /// What was too large.
        what: String,
        /// The limit in bytes.
        limit: u64,
    },
    /// A value breaks a rule of the format.
    #[error("{0}")]
    Invalid(String),
    /// A file's text cannot be used.
    #[error("{}: {problem}", path.display())]
    BadFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// Bytes do not have the digest that they should.
    #[error("the content has digest {actual}, not the expected {expected}")]
    DigestMismatch {
        /// The digest that was asked for.
        expected: Digest,
        /// The digest of the bytes.
        actual: Digest,
    },
    /// The bundle's medium failed.
    #[error("cannot read the bundle: {0}")]
    Read(io::Error),
    /// The destination failed.
    #[error("cannot write: {0}")]
    Write(io::Error),
    /// A file operation failed.
    #[error(transparent)]
    File(#[from] FileError),
    /// Text that should be a digest is none.
    #[error(transparent)]
    Digest(#[from] InvalidDigest),
}

impl Error {
    /// For `map_err`: says which operation failed on which file.
    pub fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let failed = FileError::on(action, path);
        move |cause| failed(cause).into()
    }

    pub(crate) fn bad_file(path: &Path, problem: impl Into<String>) -> Self {
        Self::BadFile { path: path.to_owned(), problem: problem.into() }
    }

    /// Fails if `size` is past `limit`.
    pub fn check_size(what: impl std::fmt::Display, size: u64, limit: u64) -> Result<(), Self> {
        if size > limit { Err(Self::TooLarge { what: what.to_string(), limit }) } else { Ok(()) }
    }
}
