//! A certificate that lives as long as the process, and TLS between nodes that know each other's by digest.

use std::sync::Arc;

use hibernal_bundle::Digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ServerConfig};
use rustls::{ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme, version};

/// The cryptography of every TLS connection.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but it is the workspace's one provider")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// A self-signed certificate. Its key never leaves memory, so every start makes a new one.
pub struct Identity {
    certificate: rcgen::Certificate,
    key: rcgen::KeyPair,
}

impl Identity {
    /// Makes a key, and a certificate for `dns_name`.
    pub fn generate(dns_name: &str) -> Result<Self, rcgen::Error> {
        let key = rcgen::KeyPair::generate()?;
        let mut params = rcgen::CertificateParams::new([dns_name.to_owned()])?;
        params.distinguished_name.push(rcgen::DnType::CommonName, dns_name);
        // Valid whatever the clock says: a board without a battery starts in 1970.
        params.not_before = rcgen::date_time_ymd(1970, 1, 1);
        params.not_after = rcgen::date_time_ymd(9999, 12, 31);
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

    fn key(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.key.serialize_der()).into()
    }

    /// Shows this certificate, and demands of every connection one that `clients` accepts.
    pub fn server(&self, clients: Arc<dyn ClientCertVerifier>) -> Result<ServerConfig, Error> {
        let mut tls = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&version::TLS13])?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![self.der().clone()], self.key())?;
        // A resumed session would skip the certificate check.
        tls.session_storage = Arc::new(NoServerSessionStorage {});
        tls.send_tls13_tickets = 0;
        Ok(tls)
    }

    /// Shows this certificate to a server. The caller must check what the server has [`shown`] before it sends anything.
    pub(crate) fn client(&self) -> Result<ClientConfig, Error> {
        ClientConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(KeyHolder::shared())
            .with_client_auth_cert(vec![self.der().clone()], self.key())
    }
}

/// The digest of the certificate whose key the other end has proved that it holds.
pub(crate) fn shown(connection: &CommonState) -> Option<Digest> {
    Some(Digest::of(connection.peer_certificates()?.first()?))
}

/// Checks only that the other end holds its certificate's key. Whose certificate that is, the Leases say.
#[derive(Debug)]
pub(crate) struct KeyHolder(WebPkiSupportedAlgorithms);

impl KeyHolder {
    pub(crate) fn shared() -> Arc<Self> {
        Arc::new(Self(provider().signature_verification_algorithms))
    }
}

/// The methods that the two kinds of verifier have in common.
macro_rules! check_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.0)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.0.supported_schemes()
        }
    };
}

impl ServerCertVerifier for KeyHolder {
    check_signatures!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for KeyHolder {
    check_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}
