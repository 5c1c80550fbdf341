//! The certificate of an operator's TLS ports. It is self-signed, and its key never leaves the daemon's memory.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::service::Publisher;
use super::{NetworkArgs, injection};

/// The longest that callers get to learn of a new certificate before it is shown.
const NOTICE: Duration = Duration::from_secs(600);

struct Certificate {
    pem: String,
    config: Arc<ServerConfig>,
    issued: SystemTime,
}

impl Certificate {
    fn issue(service: &str, namespace: &str, life: Duration) -> anyhow::Result<Self> {
        let (key, issued, name) = (rcgen::KeyPair::generate()?, SystemTime::now(), format!("{service}.{namespace}"));
        let mut params =
            rcgen::CertificateParams::new([format!("{name}.svc"), format!("{name}.svc.cluster.local"), name])?;
        params.distinguished_name.push(rcgen::DnType::CommonName, service);
        // Valid for a caller whose clock is behind.
        params.not_before = rcgen::date_time_ymd(1970, 1, 1);
        params.not_after = params.not_before + issued.duration_since(SystemTime::UNIX_EPOCH)? + life;
        let certificate = params.self_signed(&key)?;
        let mut config = ServerConfig::builder_with_provider(hibernal_net::tls_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        Ok(Self { pem: certificate.pem(), config: Arc::new(config), issued })
    }

    /// By the wall clock, which callers go by. It jumps on a board that has just learned the time.
    fn age(&self) -> Duration {
        self.issued.elapsed().unwrap_or_default()
    }
}

/// The certificate that is being shown.
#[derive(Default)]
pub struct Certificates(watch::Sender<Option<Arc<ServerConfig>>>);

impl Certificates {
    /// Waits for the first certificate.
    pub async fn acceptor(&self) -> TlsAcceptor {
        let config = self.0.subscribe().wait_for(Option::is_some).await.ok().and_then(|config| config.clone());
        config.expect("the sender is borrowed, and there is a value").into()
    }

    /// Renews the certificate for ever. Callers are told to trust both the old one and the new one, and only then is
    /// the new one shown.
    pub async fn keep(&self, publisher: &Publisher<'_>, args: &NetworkArgs) {
        let (life, mut old) = (args.listen_certificate_life, None::<Certificate>);
        loop {
            let new = match Certificate::issue(&publisher.exposure.service, &publisher.operator.namespace, life) {
                Ok(new) => new,
                Err(error) => {
                    tracing::warn!("{}: cannot make a certificate: {error}", publisher.operator.key());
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
                self.0.send_replace(Some(new.config.clone()));
                while new.age() < life / 2 {
                    sleep(args.listen_resync.min(life / 16)).await;
                }
            };
            tokio::select! {
                () = show => {}
                () = injection::keep(publisher, &bundle) => {}
            }
            old = Some(new);
        }
    }
}
