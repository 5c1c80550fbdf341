//! A certificate that a device trusts: one that signs OS updates, or an authority of the web.

use std::fmt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hibernal_base::Digest;
use hibernal_bundle::read_text;
use rcgen::KeyUsagePurpose::{DigitalSignature, KeyCertSign};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair};

use crate::der::nth;
use crate::scalar::Scalar;
use crate::{Error, Identity};

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
const LARGEST_FILE: u64 = 1 << 20;

/// An X.509 certificate. It displays as its PEM body, on one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate(Vec<u8>);

impl Certificate {
    /// Makes a key, and a certificate that is valid from 1970 to 9999, so that no clock is wrong for it.
    pub fn generate_for_updates() -> Result<Identity, Error> {
        let failed = |cause: rcgen::Error| Error::Invalid(format!("cannot make the update certificate: {cause}"));
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(failed)?;
        let mut params = CertificateParams::default();
        params.not_before = rcgen::date_time_ymd(1970, 1, 1);
        params.not_after = rcgen::date_time_ymd(9999, 12, 31);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![DigitalSignature, KeyCertSign];
        // OpenSSL looks certificates up by name, so two fleets' must differ in it.
        let name = format!("Hibernal updates {:.12}", Digest::of(key.public_key_raw()).hex());
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        Ok(Identity { certificate: params.self_signed(&key).map_err(failed)?.pem(), key: key.serialize_pem() })
    }

    /// The certificates in a PEM file, of which there must be one.
    pub fn read(path: &Path) -> Result<Vec<Self>, Error> {
        let invalid = |problem: String| Error::Invalid(format!("{}: {problem}", path.display()));
        let text = read_text(path, LARGEST_FILE)?;
        let bodies = text.split(BEGIN).skip(1).map(|block| block.split(END).next().unwrap_or_default());
        let all = bodies.map(Self::parse).collect::<Result<Vec<_>, _>>().map_err(invalid)?;
        if all.is_empty() { Err(invalid(format!("it has no {BEGIN}"))) } else { Ok(all) }
    }

    /// A short name: the first 16 digits of its SHA-256.
    pub fn fingerprint(&self) -> String {
        Digest::of(&self.0).hex()[..16].to_owned()
    }

    /// Its key as a point, if that is a P-256 key.
    pub(crate) fn public_point(&self) -> Option<[u8; 65]> {
        let signed = yasna::parse_der(&self.0, |certificate| nth(certificate, 0)).ok()?;
        yasna::parse_der(&signed, |signed| nth(signed, 6)).ok()?.last_chunk().copied()
    }

    /// The text of a `.crt` file.
    pub fn to_pem(&self) -> String {
        let lines: Vec<_> = self.0.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("{BEGIN}\n{}\n{END}\n", lines.join("\n"))
    }
}

impl Scalar for Certificate {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains("PRIVATE KEY") {
            return Err("this is a private key; keep it secret, and give the text of the .crt file".into());
        }
        if text.matches(BEGIN).count() > 1 {
            return Err("these are several certificates; give each as an entry of its own".into());
        }
        let body: String = text.replace(BEGIN, "").replace(END, "").split_whitespace().collect();
        // What is signed, the algorithm and the signature. A key's first field is a number.
        let is_certificate = |der: &Vec<u8>| {
            let fields = yasna::parse_der(der, |fields| fields.collect_sequence_of(|field| field.read_der()));
            fields.is_ok_and(|fields| fields.iter().map(|field| field[0]).eq([0x30, 0x30, 0x03]))
        };
        let der = BASE64_STANDARD.decode(body).ok().filter(is_certificate);
        der.map(Self).ok_or_else(|| "this is not a whole certificate; give the text of the .crt file".into())
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_read_however_it_was_pasted_and_a_key_or_a_part_is_not() {
        let Identity { certificate: pem, key } = Certificate::generate_for_updates().unwrap();
        let certificate = Certificate::parse(&pem).unwrap();
        assert_eq!(certificate.to_pem(), pem);
        for spelling in [pem.replace('\n', "\r\n"), pem.replace('\n', " "), certificate.to_string()] {
            assert_eq!(Certificate::parse(&spelling).as_ref(), Ok(&certificate));
        }
        let bare_key: String = key.lines().filter(|line| !line.starts_with('-')).collect();
        for wrong in [&key, &bare_key, &pem.repeat(2), &certificate.to_string()[..200], ""] {
            assert!(Certificate::parse(wrong).is_err());
        }
    }
}
