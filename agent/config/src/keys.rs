//! Keys, as the file spells them.

use std::fmt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hibernal_bundle::{Trust, read_text};

use crate::Error;
use crate::scalar::Scalar;

const BEGIN: &str = "-----BEGIN PUBLIC KEY-----";
const END: &str = "-----END PUBLIC KEY-----";
/// How the base64 of every Ed25519 public key starts.
const ED25519: &str = "MCowBQYDK2VwAyEA";

/// A WireGuard key. It displays in base64, as `wg` prints it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(pub [u8; 32]);

/// A public key that signs bundles. It displays as the middle line of its `.pub` file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrustedKey(String);

fn decode_32_bytes(text: &str) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(text).ok()?.try_into().ok()
}

impl Key {
    /// Makes a private key.
    pub fn generate() -> Result<Self, Error> {
        random_bytes().map(Self)
    }
}

impl Scalar for Key {
    fn parse(text: &str) -> Result<Self, String> {
        let problem = "this is not a WireGuard key, which has 44 characters and ends in =";
        decode_32_bytes(text).map(Self).ok_or_else(|| problem.into())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

impl TrustedKey {
    /// The keys in a `.pub` file.
    pub fn read(path: &Path) -> Result<Vec<Self>, Error> {
        Trust::read(&[path])?;
        let text = read_text(path, u32::MAX.into())?;
        let bodies = text.split(BEGIN).skip(1).filter_map(|block| Some(block.split_once(END)?.0));
        bodies.map(|body| Self::parse(body).map_err(Error::Invalid)).collect()
    }

    /// The short name that messages about bundles give it.
    pub fn fingerprint(&self) -> String {
        let key = decode_32_bytes(&self.0[ED25519.len()..]).expect("it was checked when it was read");
        hibernal_base::Digest::of(&key).hex()[..16].to_owned()
    }

    /// The text of a `.pub` file.
    pub fn to_pem(&self) -> String {
        format!("{BEGIN}\n{}\n{END}\n", self.0)
    }
}

impl Scalar for TrustedKey {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains("PRIVATE KEY") {
            return Err("this is a private key; keep it secret, and give the text of the .pub file".into());
        }
        let body: String = text.replace(BEGIN, "").replace(END, "").split_whitespace().collect();
        match body.strip_prefix(ED25519).and_then(decode_32_bytes) {
            Some(_) => Ok(Self(body)),
            None => Err(format!("this is not a public key; give the line of a .pub file that starts with {ED25519}")),
        }
    }
}

impl fmt::Display for TrustedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A certificate and its private key.
pub struct Identity {
    /// The certificate, in PEM.
    pub certificate: String,
    /// The PKCS #8 key, in PEM.
    pub key: String,
}

/// 32 bytes from the system's random numbers.
pub(crate) fn random_bytes() -> Result<[u8; 32], Error> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    random.map(ring::rand::Random::expose).map_err(|_| Error::Invalid("the system gave no random numbers".into()))
}
