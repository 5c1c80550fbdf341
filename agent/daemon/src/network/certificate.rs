//! The certificate of an operator's TLS ports. It is self-signed, and its key is kept only in memory.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use kube::Client;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::plan::Exposure;
use super::{NetworkArgs, injection};
use crate::operator::Operator;

/// The longest that callers get to learn of a new certificate before it is shown.
const NOTICE: Duration = Duration::from_secs(600);

struct Certificate {
    pem: String,
    key_pem: String,
    config: Arc<ServerConfig>,
    issued: SystemTime,
}

impl Certificate {
    fn issue(exposure: &Exposure, namespace: &str, life: Duration) -> anyhow::Result<Self> {
        let (key, issued) = (rcgen::KeyPair::generate()?, SystemTime::now());
        let names = exposure.services.iter().map(|service| format!("{}.{namespace}", service.name));
        let names = names.flat_map(|name| [format!("{name}.svc"), format!("{name}.svc.cluster.local"), name]);
        let mut params = rcgen::CertificateParams::new(Vec::from_iter(names))?;
        params.distinguished_name.push(rcgen::DnType::CommonName, &exposure.services[0].name);
        // Valid for a caller whose clock is behind.
        params.not_before = rcgen::date_time_ymd(1970, 1, 1);
        params.not_after = params.not_before + issued.duration_since(SystemTime::UNIX_EPOCH)? + life;
        let certificate = params.self_signed(&key)?;
        let mut config = ServerConfig::builder_with_provider(hibernal_net::tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        Ok(Self { pem: certificate.pem(), key_pem: key.serialize_pem(), config: Arc::new(config), issued })
    }

    /// By the wall clock, which callers go by. It jumps on a board that has just learned the time.
    fn age(&self) -> Duration {
        self.issued.elapsed().unwrap_or_default()
    }
}

/// The certificate that is being shown.
#[derive(Default)]
pub struct Certificates(watch::Sender<Option<Arc<Certificate>>>);

/// The same, for a guest that speaks TLS itself.
pub struct CertificateFiles(watch::Receiver<Option<Arc<Certificate>>>);

impl CertificateFiles {
    /// The files of a TLS Secret. It waits for the first certificate.
    pub async fn current(&mut self) -> Vec<(String, Bytes)> {
        let shown = self.0.wait_for(Option::is_some).await.ok().and_then(|shown| shown.clone());
        let files = shown.iter().flat_map(|it| [("tls.crt", &it.pem), ("tls.key", &it.key_pem), ("ca.crt", &it.pem)]);
        files.map(|(name, text)| (name.into(), text.clone().into())).collect()
    }

    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Certificates {
    pub fn files(&self) -> CertificateFiles {
        CertificateFiles(self.0.subscribe())
    }

    /// Waits for the first certificate.
    pub async fn acceptor(&self) -> TlsAcceptor {
        let shown = self.0.subscribe().wait_for(Option::is_some).await.ok().and_then(|shown| shown.clone());
        shown.expect("the sender is borrowed, and there is a value").config.clone().into()
    }

    /// Renews the certificate for ever. Callers are told to trust both the old one and the new one, and only then is
    /// the new one shown.
    pub async fn keep(&self, client: &Client, operator: &Operator, exposure: &Exposure, args: &NetworkArgs) {
        let (life, mut old) = (args.listen_certificate_life, None::<Arc<Certificate>>);
        loop {
            let new = match Certificate::issue(exposure, &operator.namespace, life) {
                Ok(new) => Arc::new(new),
                Err(error) => {
                    tracing::warn!("{}: cannot make a certificate: {error}", operator.key());
                    sleep(args.listen_resync).await;
                    continue;
                }
            };
            old.take_if(|old| old.age() >= life);
            let bundle = [new.pem.as_str(), old.as_ref().map_or("", |old| &old.pem)].concat();
            let show = async {
                if old.is_some() {
                    sleep(NOTICE.min(life / 4)).await;
                }
                self.0.send_replace(Some(new.clone()));
                while new.age() < life / 2 {
                    sleep(args.listen_resync.min(life / 16)).await;
                }
            };
            tokio::select! {
                () = show => {}
                () = injection::keep(client, operator, exposure, &bundle) => {}
            }
            old = Some(new);
        }
    }
}
