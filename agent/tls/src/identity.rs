//! A self-signed certificate. Its key is never stored, so every start makes a new one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::{ClientConfig, Error, ServerConfig, version};

use crate::{KeyHolder, provider};

/// A key and its certificate.
pub struct Identity {
    certificate: rcgen::Certificate,
    key: rcgen::KeyPair,
}

impl Identity {
    /// Makes a key, and a certificate for `dns_name` that never expires.
    pub fn generate(dns_name: &str) -> Result<Self, rcgen::Error> {
        Self::issue(dns_name, vec![dns_name.to_owned()], None)
    }

    /// Makes a key, and a certificate that expires after `life`.
    pub fn issue(common_name: &str, dns_names: Vec<String>, life: Option<Duration>) -> Result<Self, rcgen::Error> {
        let (key, mut params) = (rcgen::KeyPair::generate()?, rcgen::CertificateParams::new(dns_names)?);
        params.distinguished_name.push(rcgen::DnType::CommonName, common_name);
        // Valid whatever a peer's clock says: a board without a battery starts in 1970.
        params.not_before = rcgen::date_time_ymd(1970, 1, 1);
        let now = params.not_before + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        params.not_after = life.map_or(rcgen::date_time_ymd(9999, 12, 31), |life| now + life);
        Ok(Self { certificate: params.self_signed(&key)?, key })
    }

    /// The certificate.
    pub fn der(&self) -> &CertificateDer<'static> {
        self.certificate.der()
    }

    /// The certificate, as text.
    pub fn pem(&self) -> String {
        self.certificate.pem()
    }

    /// The key, as text.
    pub fn key_pem(&self) -> String {
        self.key.serialize_pem()
    }

    fn key(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.key.serialize_der()).into()
    }

    /// Shows this certificate. With `clients`, it demands TLS 1.3 and a certificate that they accept.
    pub fn server(&self, clients: Option<Arc<dyn ClientCertVerifier>>) -> Result<ServerConfig, Error> {
        crate::server(&self.pem(), &self.key_pem(), clients)
    }

    /// Shows this certificate to any server. The caller must check its [digest](crate::peer_digest) before it sends.
    pub fn client(&self) -> Result<ClientConfig, Error> {
        ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(KeyHolder::shared())
            .with_client_auth_cert(vec![self.der().clone()], self.key())
    }
}
