//! Authenticated encryption under a key that exists only in this process.

use std::sync::atomic::{AtomicU64, Ordering};

use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::rand::SystemRandom;

use crate::error::{LoadError, OpenError};

/// What sealing adds to a message.
pub(crate) const TAG: usize = 16;

/// Seals messages. Each gets a serial number, which is its nonce and is needed to open it, so an
/// older message cannot stand in for a newer one.
pub(crate) struct Sealer {
    key: LessSafeKey,
    next_serial: AtomicU64,
}

impl Sealer {
    pub fn new() -> Result<Self, OpenError> {
        let algorithm = if has_aes() { &aead::AES_256_GCM } else { &aead::CHACHA20_POLY1305 };
        let key = ring::rand::generate::<[u8; 32]>(&SystemRandom::new())
            .and_then(|secret| UnboundKey::new(algorithm, &secret.expose()))
            .map_err(|_| OpenError::Key)?;
        Ok(Self { key: LessSafeKey::new(key), next_serial: AtomicU64::new(0) })
    }

    /// Seals `message` in place for one slot, and gives its serial number.
    pub fn seal(&self, slot: u64, message: &mut Vec<u8>) -> u64 {
        let serial = self.next_serial.fetch_add(1, Ordering::Relaxed);
        self.key
            .seal_in_place_append_tag(nonce(serial), Aad::from(slot.to_le_bytes()), message)
            .expect("messages are far below the cipher's limit");
        serial
    }

    pub fn open<'a>(&self, slot: u64, serial: u64, sealed: &'a mut [u8]) -> Result<&'a [u8], LoadError> {
        match self.key.open_in_place(nonce(serial), Aad::from(slot.to_le_bytes()), sealed) {
            Ok(message) => Ok(message),
            Err(_) => Err(LoadError::Damaged("sealed data failed its integrity check")),
        }
    }
}

fn nonce(serial: u64) -> Nonce {
    let mut bytes = [0; aead::NONCE_LEN];
    bytes[..8].copy_from_slice(&serial.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

fn has_aes() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("aes");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_opens_only_for_its_slot_serial_and_key() {
        let sealer = Sealer::new().unwrap();
        let (mut first, mut second) = (b"secret".to_vec(), b"secret".to_vec());
        let (serial, later) = (sealer.seal(1, &mut first), sealer.seal(1, &mut second));
        assert_ne!(first, second);
        assert!(sealer.open(2, serial, &mut first.clone()).is_err());
        assert!(sealer.open(1, later, &mut first.clone()).is_err());
        assert!(Sealer::new().unwrap().open(1, serial, &mut first.clone()).is_err());
        assert_eq!(sealer.open(1, serial, &mut first).unwrap(), b"secret");
    }
}
