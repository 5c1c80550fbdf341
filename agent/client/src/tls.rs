//! The TLS settings of a context. Go accepts two things that rustls does not, and old clusters have both.

use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_api::cause;
use kube::Config;
use kube::client::ConfigExt;
use kube::config::AuthInfo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use secrecy::ExposeSecret;

use crate::config::{certificates, data_or_file};

/// Settings that check the server, and prove nothing to it.
pub fn anonymous_tls(config: &Config) -> Result<ClientConfig> {
    with_plugin(config, AuthInfo::default())
}

/// The same with the user's certificate. It is not parsed, so that it may be X.509 v1, as `openssl x509 -req` made them.
pub(crate) fn tls(config: &Config) -> Result<ClientConfig> {
    let user = &config.auth_info;
    let (data, file) = (user.client_certificate_data.as_deref(), user.client_certificate.as_deref());
    let Some(chain) = data_or_file("client-certificate", data, file)? else {
        return with_plugin(
            config,
            AuthInfo { exec: user.exec.clone(), token: user.token.clone(), ..AuthInfo::default() },
        );
    };
    let data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key = data_or_file("client-key", data, user.client_key.as_deref())?;
    let key = PrivateKeyDer::from_pem_slice(&key.context("it has a client-certificate, but no client-key")?);
    let key =
        hibernal_tls::provider().key_provider.load_private_key(key.ok().context("its client-key holds no PEM key")?);
    let key = key.ok().context("its client-key is not RSA of 2,048 to 4,096 bits, P-256, P-384 or Ed25519")?;
    let identity = CertifiedKey::new(certificates("client-certificate", &chain)?, key);
    let mut tls = anonymous_tls(config)?;
    tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    Ok(tls)
}

/// kube's settings, with the certificate that the user's plugin gives, if any.
fn with_plugin(config: &Config, auth_info: AuthInfo) -> Result<ClientConfig> {
    hibernal_tls::install_provider();
    let mut config = config.clone();
    config.auth_info = auth_info;
    let tls = config.rustls_client_config();
    let mut tls = tls.map_err(|error| anyhow::Error::msg(cause(&error))).context("cannot set up TLS")?;
    if let Some(authorities) = config.root_cert.clone().filter(|all| !all.is_empty() && !config.accept_invalid_certs) {
        tls.dangerous().set_certificate_verifier(Arc::new(Verifier::new(authorities)?));
    }
    Ok(tls)
}

/// Also accepts a server whose own certificate is one of the authorities.
#[derive(Debug)]
struct Verifier {
    authorities: Vec<Vec<u8>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl Verifier {
    fn new(authorities: Vec<Vec<u8>>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().map(|der| der.as_slice().into()));
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), hibernal_tls::provider()).build()?;
        Ok(Self { authorities, chains })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(own, intermediates, name, ocsp, now) {
            // Its dates are checked before either of these is found.
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::Other(_)))
                if self.authorities.iter().any(|authority| authority == own.as_ref()) =>
            {
                verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn a_server_that_is_its_own_authority_needs_its_name_and_its_dates() {
        let [own, stranger] = [(); 2].map(|()| {
            let mut params = CertificateParams::new(["site.test".into()]).unwrap();
            (params.is_ca, params.not_after) = (IsCa::Ca(BasicConstraints::Unconstrained), date_time_ymd(2020, 1, 1));
            params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
        });
        let verifier = Verifier::new(vec![own.to_vec()]).unwrap();
        let accepts = |certificate, name: &'static str, year: u64| {
            let now = UnixTime::since_unix_epoch(Duration::from_secs((year - 1970) * 365 * 86_400));
            verifier.verify_server_cert(certificate, &[], &name.try_into().unwrap(), &[], now).is_ok()
        };
        assert!(accepts(&own, "site.test", 2010));
        assert!(
            !accepts(&own, "other.test", 2010)
                && !accepts(&own, "site.test", 2030)
                && !accepts(&stranger, "site.test", 2010)
        );
    }
}
