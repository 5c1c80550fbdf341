//! Bytes that only one device and its fleet folder can read.
//!
//! They are a random nonce and then ChaCha20-Poly1305, under a key that HKDF derives from a secret in the device's seed.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};

use crate::keys::random_bytes;
use crate::{Config, Error};

/// What the bytes are. Each has a key of its own.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A request to the device.
    Request,
    /// The device's support bundle.
    Support,
}

fn key(device: &Config, purpose: Purpose) -> Result<LessSafeKey, Error> {
    let seed = device.seed.as_ref().ok_or_else(|| Error::Invalid(format!("{} has no seed", device.name)))?;
    // The agents of a cluster share their token.
    let secret = seed.daemon.as_ref().map_or(&seed.token, |own| &own.key);
    let salt = match purpose {
        Purpose::Request => "hibernal request",
        Purpose::Support => "hibernal support bundle",
    };
    let (extracted, name) =
        (Salt::new(HKDF_SHA256, salt.as_bytes()).extract(secret.as_bytes()), [device.name.as_bytes()]);
    Ok(LessSafeKey::new(extracted.expand(&name, &CHACHA20_POLY1305).expect("a key is short").into()))
}

/// Encrypts `bytes`.
pub fn seal(device: &Config, purpose: Purpose, mut bytes: Vec<u8>) -> Result<Vec<u8>, Error> {
    let nonce = *random_bytes()?.first_chunk::<NONCE_LEN>().expect("a nonce is shorter");
    let sealed =
        key(device, purpose)?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut bytes);
    sealed.expect("the limit is 256 GiB");
    Ok([&nonce[..], &bytes].concat())
}

/// What was sealed, unless it was for another device or purpose, or has been altered.
pub fn open(device: &Config, purpose: Purpose, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, bytes) = sealed.split_first_chunk()?;
    let (key, mut bytes) = (key(device, purpose).ok()?, bytes.to_vec());
    Some(key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut bytes).ok()?.to_vec())
}
