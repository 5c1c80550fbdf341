//! The host ports of one operator. They outlast the guest's restarts, so that a restart writes nothing.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::{Failure, Reason};
use hibernal_base::Backoff;
use hibernal_net::{Entrance, tuned};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::certificate::{CertificateFiles, Certificates};
use crate::exposure::{Exposure, Port};
use crate::proxy::Proxy;
use crate::service::{self, Publisher};
use crate::{Owner, Settings};

const API_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(10);

/// The host ports of one operator.
pub struct Ports {
    owner: Arc<dyn Owner>,
    exposure: Exposure,
    proxy: Proxy,
    certificates: Certificates,
    /// How the last try to publish the Services ended.
    published: watch::Sender<Option<Result<(), Failure>>>,
    closing: CancellationToken,
    closed: CancellationToken,
}

/// Listening sockets, which close when this is dropped.
struct Bound {
    address: IpAddr,
    ports: Vec<u16>,
    _accepting: JoinSet<()>,
}

impl Ports {
    pub(crate) fn new(owner: Arc<dyn Owner>, exposure: Exposure) -> Self {
        let (certificates, published, closing, closed) = Default::default();
        Self { proxy: Proxy::new(owner.clone()), owner, exposure, certificates, published, closing, closed }
    }

    /// Sends new connections to a guest.
    pub fn lead_to(&self, entrance: Entrance) {
        *self.proxy.guest.lock() = entrance;
    }

    /// The ports' certificate, for a guest that speaks TLS itself.
    pub fn certificate(&self) -> CertificateFiles {
        self.certificates.files()
    }

    /// Waits for the first try to publish the Services, and gives the outcome of the latest.
    pub(crate) async fn published(&self) -> Result<(), Failure> {
        let mut published = self.published.subscribe();
        let outcome = self.closing.run_until_cancelled(published.wait_for(Option::is_some)).await;
        let outcome = outcome.and_then(|outcome| outcome.ok()?.clone());
        outcome.unwrap_or_else(|| Err(Failure::new(Reason::ListenFailed, "its ports were closed again")))
    }

    pub(crate) fn serves(&self, owner: &Arc<dyn Owner>, exposure: &Exposure) -> bool {
        Arc::ptr_eq(&self.owner, owner) && self.exposure == *exposure && !self.closing.is_cancelled()
    }

    pub(crate) async fn run(self: &Arc<Self>, settings: &Settings, previous: Option<Arc<Self>>) {
        if let Some(previous) = previous {
            previous.closing.cancel();
            previous.closed.cancelled().await;
        }
        let publisher = |service| Publisher { settings, operator: self.owner.id(), service };
        let publishers: Vec<_> = self.exposure.services.iter().map(publisher).collect();
        tokio::select! {
            biased;
            () = self.closing.cancelled() => {}
            () = self.owner.drops(&self.exposure) => {}
            () = self.keep(settings, &publishers) => {}
        }
        self.closing.cancel();
        for publisher in &publishers {
            if !matches!(timeout(API_TIMEOUT, Box::pin(publisher.withdraw())).await, Ok(Ok(()))) {
                tracing::warn!("{}: cannot withdraw its Service {}", self.owner.id(), publisher.service.name);
            }
        }
        self.closed.cancel();
    }

    /// Keeps the Services and the certificates right, for ever.
    async fn keep(self: &Arc<Self>, settings: &Settings, publishers: &[Publisher<'_>]) {
        let service = async {
            let (mut bound, mut backoff) =
                (Vec::from_iter(publishers.iter().map(|_| None)), Backoff::new(FIRST_RETRY, LAST_RETRY));
            loop {
                let mut outcome = Ok(());
                for (publisher, bound) in publishers.iter().zip(&mut bound) {
                    let published = timeout(API_TIMEOUT, Box::pin(self.publish(publisher, bound))).await;
                    outcome = outcome.and(published.unwrap_or_else(|late| Err(publisher.failed(late))));
                }
                if let (Err(failure), Some(Ok(()))) = (&outcome, &*self.published.borrow()) {
                    tracing::warn!("{}: {}", self.owner.id(), failure.message);
                }
                outcome.is_ok().then(|| backoff.reset());
                let pause = if outcome.is_ok() { settings.resync } else { backoff.pause() };
                self.published.send_replace(Some(outcome));
                sleep(pause).await;
            }
        };
        let certificates = async {
            // A Service of that name that is someone else's must not be given this operator's certificate.
            let _ = self.published.subscribe().wait_for(|outcome| *outcome == Some(Ok(()))).await;
            if self.exposure.ports().any(|port| self.exposure.is_certified(port)) {
                Box::pin(self.certificates.keep(settings, self.owner.id(), &self.exposure)).await;
            }
        };
        tokio::join!(service, certificates);
    }

    async fn publish(self: &Arc<Self>, publisher: &Publisher<'_>, bound: &mut Option<Bound>) -> Result<(), Failure> {
        let found = publisher.read().await?;
        let address = service::address(publisher.settings).await?;
        let bound = match bound.take_if(|bound| bound.address == address) {
            Some(same) => bound.insert(same),
            None => bound.insert(self.bind(address, &publisher.service.ports, &found).await?),
        };
        publisher.write(&found, address, &bound.ports).await
    }

    /// Takes the ports that the Service already leads to, if they are free.
    async fn bind(
        self: &Arc<Self>,
        address: IpAddr,
        wanted: &[Port],
        found: &service::Found,
    ) -> Result<Bound, Failure> {
        let failed = |error| Failure::new(Reason::ListenFailed, format!("cannot listen on {address}: {error}"));
        let (mut ports, mut accepting) = (Vec::new(), JoinSet::new());
        for port in wanted {
            let listener = match TcpListener::bind(SocketAddr::new(address, found.host_port(port).unwrap_or(0))).await {
                Ok(listener) => listener,
                Err(_) => TcpListener::bind(SocketAddr::new(address, 0)).await.map_err(failed)?,
            };
            ports.push(listener.local_addr().map_err(failed)?.port());
            let (this, port) = (self.clone(), port.clone());
            let accept = hibernal_net::accept(listener, move |socket| this.clone().admit(socket, &port));
            accepting.spawn(hibernal_base::essential("an operator's port", accept));
        }
        Ok(Bound { address, ports, _accepting: accepting })
    }

    /// Does the TLS handshake first, so that a port scan wakes nobody.
    fn admit(
        self: Arc<Self>,
        socket: TcpStream,
        &Port { inner, tls, metrics, .. }: &Port,
    ) -> impl Future<Output = Option<impl Future<Output = ()> + use<>>> + use<> {
        let socket = tuned(socket);
        async move {
            let socket = match tls {
                true => Either::Left(Box::new(self.certificates.acceptor().await.accept(socket).await.ok()?)),
                false => Either::Right(socket),
            };
            Some(async move { self.proxy.carry(socket, inner, metrics).await })
        }
    }
}
