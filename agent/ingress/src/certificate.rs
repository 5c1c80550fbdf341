//! The certificate of an operator's TLS ports. It is self-signed, and its key is kept only in memory.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hibernal_api::OperatorId;
use hibernal_tls::Identity;
use rustls::ServerConfig;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use crate::{Exposure, Settings, injection};

/// The longest that callers get to learn of a new certificate before it is shown.
const NOTICE: Duration = Duration::from_secs(600);

struct Certificate {
    identity: Identity,
    config: Arc<ServerConfig>,
    issued: SystemTime,
}

impl Certificate {
    fn issue(exposure: &Exposure, namespace: &str, life: Duration) -> anyhow::Result<Self> {
        let names = exposure.services.iter().map(|service| format!("{}.{namespace}", service.name));
        let names = names.flat_map(|name| [format!("{name}.svc"), format!("{name}.svc.cluster.local"), name]);
        let identity = Identity::issue(&exposure.services[0].name, names.collect(), Some(life))?;
        Ok(Self { config: identity.server(None)?.into(), identity, issued: SystemTime::now() })
    }

    /// By the wall clock, which callers go by. It jumps on a board that has just learned the time.
    fn age(&self) -> Duration {
        self.issued.elapsed().unwrap_or_default()
    }
}

/// The certificate that is being shown.
#[derive(Default)]
pub struct Certificates(watch::Sender<Option<Arc<Certificate>>>);

/// The certificate that is being shown, for a guest that speaks TLS itself.
pub struct CertificateFiles(watch::Receiver<Option<Arc<Certificate>>>);

impl CertificateFiles {
    /// The files of a TLS Secret. It waits for the first certificate.
    pub async fn current(&mut self) -> Vec<(String, Bytes)> {
        let shown = self.0.wait_for(Option::is_some).await.ok().and_then(|shown| shown.clone());
        let files = |Certificate { identity, .. }: &_| {
            [("tls.crt", identity.pem()), ("tls.key", identity.key_pem()), ("ca.crt", identity.pem())]
        };
        shown.as_deref().into_iter().flat_map(files).map(|(name, text)| (name.into(), text.into())).collect()
    }

    /// Waits for the next certificate.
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
    pub async fn keep(&self, settings: &Settings, operator: &OperatorId, exposure: &Exposure) {
        let (life, mut old) = (settings.certificate_life, None::<Arc<Certificate>>);
        loop {
            let new = match Certificate::issue(exposure, &operator.namespace, life) {
                Ok(new) => Arc::new(new),
                Err(error) => {
                    tracing::warn!("{operator}: cannot make a certificate: {error}");
                    sleep(settings.resync).await;
                    continue;
                }
            };
            old.take_if(|old| old.age() >= life);
            let bundle = String::from_iter([&new].into_iter().chain(&old).map(|one| one.identity.pem()));
            let show = async {
                if old.is_some() {
                    sleep(NOTICE.min(life / 4)).await;
                }
                self.0.send_replace(Some(new.clone()));
                while new.age() < life / 2 {
                    sleep(settings.resync.min(life / 16)).await;
                }
            };
            tokio::select! {
                () = show => {}
                () = injection::keep(&settings.client, operator, exposure, &bundle) => {}
            }
            old = Some(new);
        }
    }
}
