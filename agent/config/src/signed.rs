//! A request of the fleet to one device, which may travel on a stick.
//!
//! It is signed with an update key. That can already sign a system, so a request gives it no new power, and a key that
//! signs only bundles cannot make itself trusted again.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::der::pem_body;
use crate::live::Fields;
use crate::sealed::{self, Purpose};
use crate::{Certificate, Config, Error};

/// How the name of a request's file ends.
pub const EXTENSION: &str = "hibreq";
/// How the name of a support bundle ends.
pub const SUPPORT_EXTENSION: &str = "hibsup";
/// The largest request, in bytes.
pub const LARGEST: u64 = 512 << 10;
const FORMAT: u32 = 1;
const MOST_SIGNATURES: usize = 64;

/// What the fleet asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    /// A change of settings.
    Change {
        /// Higher than that of any earlier change, and than the time of flashing in milliseconds since 1970.
        serial: u64,
        /// The new settings. The others stay.
        fields: Fields,
        /// How long a risky change may stay unconfirmed. Without it, it is kept at once.
        trial_seconds: Option<u32>,
    },
    /// A support bundle. Only the fleet can read that, so the request may be used again.
    Support,
}

/// A [`Request`] as it travels, in JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    format: u32,
    /// The name of the device that it is for.
    pub device: String,
    /// In base64, as the signatures are.
    sealed: String,
    signatures: Vec<String>,
}

impl Envelope {
    /// Seals `request` for `device`, and signs it with each of `keys`, which are PEM.
    pub fn sign(device: &Config, request: &Request, keys: &[String]) -> Result<Self, Error> {
        let json = serde_json::to_vec(request).expect("a request has string keys only");
        let sealed = BASE64_STANDARD.encode(sealed::seal(device, Purpose::Request, json)?);
        let mut this = Self { format: FORMAT, device: device.name.clone(), sealed, signatures: Vec::new() };
        let (random, message) = (SystemRandom::new(), this.message());
        for key in keys {
            let sign = || {
                let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &pem_body(key.trim())?, &random);
                pair.ok()?.sign(&random, &message).ok()
            };
            let unfit = "an update key is damaged, or is not a P-256 key in PKCS #8 as `hibernal init` makes it";
            this.signatures.push(BASE64_STANDARD.encode(sign().ok_or_else(|| Error::Invalid(unfit.into()))?));
        }
        Ok(this)
    }

    /// Reads one, and checks nothing but its form.
    pub fn parse(text: &str) -> Result<Self, String> {
        let damaged = |error| format!("this is not a whole request; make it again ({error})");
        let value: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        if value["format"].as_u64() > Some(FORMAT.into()) {
            return Err(format!("the request has format {}; update the device first", value["format"]));
        }
        serde_json::from_value(value).map_err(damaged)
    }

    /// The text of its file.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("strings serialize") + "\n"
    }

    /// The request, if it is for this device and signed by a key that it trusts.
    pub fn open(&self, device: &Config) -> Result<Request, String> {
        if self.device != device.name {
            return Err(format!("the request is for the device {:.80?}, and this is {}", self.device, device.name));
        } else if !self.is_signed_by(&device.update_certificates) {
            return Err("the request is not signed with an update key that this device trusts, or was altered".into());
        }
        let json = BASE64_STANDARD.decode(&self.sealed).ok().and_then(|it| sealed::open(device, Purpose::Request, &it));
        let json = json.ok_or("the request is for another device of this name, which has other keys")?;
        serde_json::from_slice(&json).map_err(|_| "this system does not know such a request; update it first".into())
    }

    /// Whether the key of one of `certificates` has signed it.
    pub fn is_signed_by(&self, certificates: &[Certificate]) -> bool {
        let message = self.message();
        let signatures = self.signatures.iter().take(MOST_SIGNATURES).filter_map(|it| BASE64_STANDARD.decode(it).ok());
        signatures.into_iter().any(|signature| {
            let mut keys = certificates.iter().filter_map(Certificate::public_point);
            keys.any(|key| UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key).verify(&message, &signature).is_ok())
        })
    }

    fn message(&self) -> Vec<u8> {
        format!("hibernal request\n{}\n{}", self.device, self.sealed).into_bytes()
    }
}
