//! Ed25519 keys, in the PEM files that OpenSSL also reads and writes (RFC 8410).

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hibernal_base::Digest;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::{Error, read_text};

/// The DER of an Ed25519 PKCS#8 document, up to its 32-byte seed.
const PRIVATE_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
/// The DER of an Ed25519 SubjectPublicKeyInfo, up to its 32-byte key.
const PUBLIC_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const PRIVATE_LABEL: &str = "PRIVATE KEY";
const PUBLIC_LABEL: &str = "PUBLIC KEY";
const KEY_FILE_LIMIT: u64 = 64 << 10;

/// Comes before the index in the signed message, so that a signature made for another purpose is no bundle's.
const CONTEXT: &[u8] = b"hibernal bundle\n";

/// The secret half of a key pair.
pub struct SigningKey {
    der: Vec<u8>,
    pair: Ed25519KeyPair,
}

impl SigningKey {
    /// Makes a new key from the system's random numbers.
    pub fn generate() -> Result<Self, Error> {
        let mut seed = [0; 32];
        SystemRandom::new().fill(&mut seed).map_err(|_| Error::Invalid("the system gave no random numbers".into()))?;
        Ok(Self::from_seed(seed))
    }

    /// The key that a seed stands for.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self::from_der([PRIVATE_PREFIX, &seed].concat()).expect("any 32 bytes are a seed")
    }

    fn from_der(der: Vec<u8>) -> Option<Self> {
        Some(Self { pair: Ed25519KeyPair::from_pkcs8_maybe_unchecked(&der).ok()?, der })
    }

    /// Reads a `.key` file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = read_text(path, KEY_FILE_LIMIT)?;
        let problem = match pem_blocks(&text, PRIVATE_LABEL).as_deref() {
            Some([der]) => match Self::from_der(der.clone()) {
                Some(key) => return Ok(key),
                None => "the private key is not Ed25519; make one with `hibernal keygen`",
            },
            Some([]) if text.contains(PUBLIC_LABEL) => "this is a public key; sign with the .key file",
            Some([]) => "no unencrypted PEM private key is in this file; make one with `hibernal keygen`",
            Some(_) => "several private keys are in this file; keep one",
            None => "the private key's PEM text is damaged",
        };
        Err(Error::bad_file(path, problem))
    }

    /// The text of a `.key` file.
    pub fn to_pem(&self) -> String {
        pem(PRIVATE_LABEL, &self.der)
    }

    /// The half that devices trust.
    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair.public_key().as_ref().try_into().expect("an Ed25519 key has 32 bytes"))
    }

    /// The `bundle.sig` entry for the bytes of a `bundle.json` entry.
    pub fn sign_index(&self, index: &[u8]) -> Vec<u8> {
        let signature = Signature {
            key: BASE64_STANDARD.encode(self.public().0),
            signature: BASE64_STANDARD.encode(self.pair.sign(&[CONTEXT, index].concat())),
        };
        serde_json::to_vec(&signature).expect("strings serialize")
    }
}

/// The `bundle.sig` entry. Both fields are base64.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Signature {
    key: String,
    signature: String,
}

/// The key that signed `index`, which the caller has yet to trust.
pub(crate) fn signer(index: &[u8], entry: &[u8]) -> Result<PublicKey, Error> {
    let verified = || {
        let entry: Signature = serde_json::from_slice(entry).ok()?;
        let key = PublicKey(BASE64_STANDARD.decode(entry.key).ok()?.try_into().ok()?);
        let signature = BASE64_STANDARD.decode(entry.signature).ok()?;
        UnparsedPublicKey::new(&ED25519, key.0).verify(&[CONTEXT, index].concat(), &signature).ok()?;
        Some(key)
    };
    verified().ok_or(Error::BadSignature)
}

/// The public half of a key pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    /// The text of a `.pub` file.
    pub fn to_pem(&self) -> String {
        pem(PUBLIC_LABEL, &[PUBLIC_PREFIX, &self.0].concat())
    }

    /// A short name for messages: the first 16 digits of the key's SHA-256.
    pub fn fingerprint(&self) -> String {
        Digest::of(&self.0).hex()[..16].to_owned()
    }
}

/// The keys whose bundles are accepted. With none, every bundle is refused.
#[derive(Clone, Debug, Default)]
pub struct Trust(Vec<PublicKey>);

impl Trust {
    /// Reads `.pub` files, each of which holds one key or more.
    pub fn read(paths: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let mut keys = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            let text = read_text(path, KEY_FILE_LIMIT)?;
            if text.contains(PRIVATE_LABEL) {
                return Err(Error::bad_file(path, "this holds a private key; keep it secret, and trust the .pub file"));
            }
            let blocks = pem_blocks(&text, PUBLIC_LABEL).filter(|blocks| !blocks.is_empty());
            for der in blocks.ok_or_else(|| Error::bad_file(path, "not a PEM public key; see `hibernal keygen`"))? {
                let key = der.strip_prefix(PUBLIC_PREFIX).and_then(|key| key.try_into().ok());
                keys.push(PublicKey(key.ok_or_else(|| Error::bad_file(path, "the public key is not Ed25519"))?));
            }
        }
        Ok(Self(keys))
    }

    /// Whether no key is trusted.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn check(&self, signer: &PublicKey) -> Result<(), Error> {
        if self.0.contains(signer) {
            return Ok(());
        }
        let trusted: Vec<_> = self.0.iter().map(PublicKey::fingerprint).collect();
        Err(Error::Untrusted { signer: signer.fingerprint(), trusted: trusted.join(", ") })
    }
}

impl FromIterator<PublicKey> for Trust {
    fn from_iter<T: IntoIterator<Item = PublicKey>>(keys: T) -> Self {
        Self(keys.into_iter().collect())
    }
}

fn pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64_STANDARD.encode(der))
}

/// The DER of every block with this label, or `None` if one is damaged. White space does not matter.
fn pem_blocks(text: &str, label: &str) -> Option<Vec<Vec<u8>>> {
    let (begin, end) = (format!("-----BEGIN {label}-----"), format!("-----END {label}-----"));
    let decode =
        |rest: &str| BASE64_STANDARD.decode(rest.split_once(&end)?.0.split_whitespace().collect::<String>()).ok();
    text.split(&begin).skip(1).map(decode).collect()
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        file
    }

    #[test]
    fn key_files_survive_windows_editors() {
        let key = SigningKey::generate().unwrap();
        let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saves: [fn(&str) -> Vec<u8>; 4] =
            [|text| text.into(), |text| text.replace('\n', "\r\n").into(), |text| text.trim().into(), utf16];
        for save in saves {
            assert_eq!(SigningKey::read(file(save(&key.to_pem())).path()).unwrap().public(), key.public());
            assert_eq!(Trust::read(&[file(save(&key.public().to_pem()))]).unwrap().0, [key.public()]);
        }
    }

    #[test]
    fn one_file_may_hold_several_trusted_keys() {
        let keys = [1, 2].map(|seed| SigningKey::from_seed([seed; 32]).public());
        let text = format!("old:\n{}new:\n{}", keys[0].to_pem(), keys[1].to_pem());
        assert_eq!(Trust::read(&[file(text)]).unwrap().0, keys);
    }

    #[test]
    fn the_wrong_file_is_explained() {
        let key = SigningKey::from_seed([1; 32]);
        let signing = |text: &str| SigningKey::read(file(text).path()).err().unwrap().to_string();
        let trusting = |text: &str| Trust::read(&[file(text)]).unwrap_err().to_string();
        assert!(signing(&key.public().to_pem()).contains("this is a public key"));
        assert!(signing(&key.to_pem()[..60]).contains("damaged"));
        assert!(signing(&pem(PRIVATE_LABEL, b"rsa")).contains("not Ed25519"));
        assert!(trusting(&key.to_pem()).contains("holds a private key"));
        assert!(trusting("").contains("not a PEM public key"));
        assert!(trusting(&pem(PUBLIC_LABEL, b"rsa")).contains("not Ed25519"));
    }
}
