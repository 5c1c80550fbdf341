//! The host ports of one operator. They outlast the guest's restarts, so that a restart writes nothing.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hibernal_net::tuned;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::certificate::Certificates;
use super::inlet::Inlet;
use super::plan::{Exposure, Plan, Port};
use super::service::{self, Publisher};
use crate::failure::Failure;
use crate::host::Host;
use crate::operator::{Desired, Operator};

const API_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub struct Door {
    operator: Arc<Operator>,
    exposure: Exposure,
    pub inlet: Inlet,
    pub certificates: Certificates,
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

impl Door {
    /// The operator's door, once a Service leads to it.
    pub async fn open(host: &Arc<Host>, operator: &Arc<Operator>, exposure: Exposure) -> Result<Arc<Self>, Failure> {
        let door = {
            let mut doors = host.networks.doors.lock();
            match doors.get(operator.key()).cloned() {
                Some(door) if door.serves(operator, &exposure) => door,
                previous => {
                    let door = Arc::new(Self {
                        operator: operator.clone(),
                        exposure,
                        inlet: Inlet::new(operator.clone(), host.clock),
                        certificates: Certificates::default(),
                        published: watch::Sender::new(None),
                        closing: CancellationToken::new(),
                        closed: CancellationToken::new(),
                    });
                    doors.insert(operator.key().into(), door.clone());
                    host.control.spawn(door.clone().run(host.clone(), previous));
                    door
                }
            }
        };
        let mut published = door.published.subscribe();
        let outcome = door.closing.run_until_cancelled(published.wait_for(Option::is_some)).await;
        let outcome = outcome.and_then(|outcome| outcome.ok()?.clone());
        outcome.unwrap_or_else(|| Err(Failure::new("ListenFailed", "its ports were closed again"))).map(|()| door)
    }

    fn serves(&self, operator: &Arc<Operator>, exposure: &Exposure) -> bool {
        Arc::ptr_eq(&self.operator, operator) && self.exposure == *exposure && !self.closing.is_cancelled()
    }

    fn is_wanted(&self, desired: &Desired) -> bool {
        let plan = Plan::of(&self.operator.name, &desired.spec);
        !desired.spec.suspend && plan.is_ok_and(|plan| plan.exposure.as_ref() == Some(&self.exposure))
    }

    async fn run(self: Arc<Self>, host: Arc<Host>, previous: Option<Arc<Self>>) {
        if let Some(previous) = previous {
            previous.closing.cancel();
            previous.closed.cancelled().await;
        }
        let publisher = |service| Publisher { setup: &host.setup, operator: &self.operator, service };
        let publishers: Vec<_> = self.exposure.services.iter().map(publisher).collect();
        let mut desired = self.operator.desired.subscribe();
        tokio::select! {
            biased;
            () = self.closing.cancelled() => {}
            _ = desired.wait_for(|desired| !desired.as_ref().is_some_and(|desired| self.is_wanted(desired))) => {}
            () = self.keep(&host, &publishers) => {}
        }
        self.closing.cancel();
        for publisher in &publishers {
            if !matches!(timeout(API_TIMEOUT, Box::pin(publisher.withdraw())).await, Ok(Ok(()))) {
                tracing::warn!("{}: cannot withdraw its Service {}", self.operator.key(), publisher.service.name);
            }
        }
        host.networks.doors.lock().retain(|_, door| !Arc::ptr_eq(door, &self));
        self.closed.cancel();
    }

    /// Keeps the Services and the certificates right, for ever.
    async fn keep(self: &Arc<Self>, host: &Host, publishers: &[Publisher<'_>]) {
        let args = &host.networks.args;
        let service = async {
            let (mut bound, mut retry) = (Vec::from_iter(publishers.iter().map(|_| None)), FIRST_RETRY);
            loop {
                let mut outcome = Ok(());
                for (publisher, bound) in publishers.iter().zip(&mut bound) {
                    let published =
                        timeout(API_TIMEOUT, Box::pin(self.publish(args.listen_addr, publisher, bound))).await;
                    outcome = outcome.and(published.unwrap_or_else(|late| Err(publisher.failed(late))));
                }
                if let (Err(failure), Some(Ok(()))) = (&outcome, &*self.published.borrow()) {
                    tracing::warn!("{}: {}", self.operator.key(), failure.message);
                }
                let pause = if outcome.is_ok() { args.listen_resync } else { retry };
                retry = if outcome.is_ok() { FIRST_RETRY } else { LAST_RETRY.min(retry * 2) };
                self.published.send_replace(Some(outcome));
                sleep(pause).await;
            }
        };
        let certificates = async {
            // A Service of that name that is someone else's must not be given this operator's certificate.
            let _ = self.published.subscribe().wait_for(|outcome| *outcome == Some(Ok(()))).await;
            if self.exposure.ports().any(|port| self.exposure.is_certified(port)) {
                Box::pin(self.certificates.keep(&host.setup.client, &self.operator, &self.exposure, args)).await;
            }
        };
        tokio::join!(service, certificates);
    }

    async fn publish(
        self: &Arc<Self>,
        address: Option<IpAddr>,
        publisher: &Publisher<'_>,
        bound: &mut Option<Bound>,
    ) -> Result<(), Failure> {
        let found = publisher.read().await?;
        let address = service::address(publisher.setup, address).await?;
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
        let failed = |error| Failure::new("ListenFailed", format!("cannot listen on {address}: {error}"));
        let (mut ports, mut accepting) = (Vec::new(), JoinSet::new());
        for port in wanted {
            let listener = match TcpListener::bind(SocketAddr::new(address, found.host_port(port).unwrap_or(0))).await {
                Ok(listener) => listener,
                Err(_) => TcpListener::bind(SocketAddr::new(address, 0)).await.map_err(failed)?,
            };
            ports.push(listener.local_addr().map_err(failed)?.port());
            let (door, port) = (self.clone(), port.clone());
            accepting.spawn(hibernal_cluster::accept(listener, move |socket| door.clone().admit(socket, &port)));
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
            Some(async move { self.inlet.carry(socket, inner, metrics).await })
        }
    }
}
