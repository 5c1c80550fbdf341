//! The provider of cryptography, and the configurations of clients and servers.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, VerifierBuilderError, WebPkiClientVerifier};
use rustls::{ClientConfig, Error, RootCertStore, ServerConfig, version};

/// The cryptography of every TLS connection.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but it is the workspace's one provider")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Gives it to the libraries that configure rustls themselves, unless the process has done so.
pub fn install_provider() {
    drop(Arc::unwrap_or_clone(provider()).install_default());
}

fn roots(pem: &[u8]) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    roots
}

/// For one connection to a server whose certificate is from one of `authorities`, which are PEM.
pub fn client(authorities: &[u8]) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots(authorities)).with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Admits the clients whose certificates are from one of `authorities`, which are PEM.
pub fn client_verifier(authorities: &[u8]) -> Result<Arc<dyn ClientCertVerifier>, VerifierBuilderError> {
    WebPkiClientVerifier::builder_with_provider(roots(authorities).into(), provider()).build()
}

/// Shows the certificates in `chain`, which like `key` is PEM. With `clients`, it demands TLS 1.3 and a certificate that
/// they accept.
pub fn server(chain: &str, key: &str, clients: Option<Arc<dyn ClientCertVerifier>>) -> Result<ServerConfig, Error> {
    let builder = ServerConfig::builder_with_provider(provider());
    let builder = match clients {
        Some(clients) => builder.with_protocol_versions(&[&version::TLS13])?.with_client_cert_verifier(clients),
        None => builder.with_safe_default_protocol_versions()?.with_no_client_auth(),
    };
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|error| Error::General(error.to_string()))?;
    let mut tls =
        builder.with_single_cert(CertificateDer::pem_slice_iter(chain.as_bytes()).flatten().collect(), key)?;
    // A resumed session would skip the certificate check.
    tls.session_storage = Arc::new(NoServerSessionStorage {});
    tls.send_tls13_tickets = 0;
    Ok(tls)
}
