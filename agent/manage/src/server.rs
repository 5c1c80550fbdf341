//! Starts and stops the API, and keeps its registration and its idea of the front proxy up to date.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::manage::BASE_PATH;
use hibernal_base::Backoff;
use hibernal_base::essential;
use hibernal_cluster::{Nodes, View};
use hibernal_installer::{Backups, Installer, OsUpdates};
use hibernal_modules::Modules;
use hibernal_tls::Identity;
use kube::Client;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::front_proxy::{CONFIG_MAP, FrontProxy, Settings};
use crate::logs::Logs;
use crate::recovery::Recovery;
use crate::registration::{self, Registration};
use crate::routes::{Origin, Routes};
use crate::updates::Updates;
use crate::uploads::Uploads;
use crate::{Error, Operators, listener, relay};

/// The first wait after a failure, and the least time between two checks that refused connections prompt.
const PAUSE: Duration = Duration::from_secs(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(3);

/// Where to serve.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where to listen. With an unspecified IP address, the API server is given the node's current one. With none,
    /// this node answers only what other nodes pass on.
    pub address: Option<SocketAddr>,
    /// How often to check the registration, the node's address, the front proxy's authority and the rights of
    /// those who follow a log. A few reads now and then cost less memory than a watch on each would.
    pub resync: Duration,
}

/// What the API shows and changes.
#[allow(missing_docs, reason = "the types say it")]
pub struct Node {
    pub operators: Arc<dyn Operators>,
    pub modules: Modules,
    pub installer: Arc<Installer>,
    pub os: Arc<OsUpdates>,
    pub backups: Backups,
    pub privileged: Option<hibernal_privileged::Client>,
}

/// The running API.
pub struct Server {
    registration: Option<Registration>,
    tasks: JoinSet<()>,
}

impl Server {
    /// Opens the port, and registers the API in the background as soon as the API server answers.
    pub async fn start(config: Config, client: Client, nodes: Arc<Nodes>, node: Node) -> Result<Self, Error> {
        let (Config { address, resync }, Node { operators, modules, installer, os, backups, privileged }) =
            (config, node);
        let registration = Registration { client: client.clone(), node: nodes.name().to_owned() };
        let routes = Arc::new(Routes {
            nodes: nodes.clone(),
            logs: Logs::new(client.clone(), resync),
            uploads: Uploads::new(modules.clone(), installer.clone()),
            updates: Updates::new(modules, os),
            recovery: Recovery::new(backups, privileged.clone()),
            privileged,
            client,
            operators,
            installer,
        });
        nodes.route(BASE_PATH, {
            let routes = routes.clone();
            move |request| {
                let (caller, routes) = (relay::caller(request.headers()), routes.clone());
                async move { routes.answer(Origin::Node, caller, request).await }
            }
        });
        let mut tasks = JoinSet::new();
        let Some(address) = address else {
            tasks.spawn(withdraw_leftovers(registration));
            return Ok(Self { registration: None, tasks });
        };

        if !address.ip().is_unspecified() && !registration::is_routable(address.ip()) {
            return Err(Error::Unroutable(address));
        }
        let socket = TcpListener::bind(address).await.map_err(|error| Error::Listen(address, error))?;
        let listening = socket.local_addr().map_err(|error| Error::Listen(address, error))?;
        let identity = Identity::generate(&registration::dns_name())?;

        let (front_proxy, trusted) = watch::channel(None);
        let refused = Arc::new(Notify::new());
        let upkeep = Upkeep { registration: registration.clone(), identity, listening, front_proxy };
        tasks.spawn(essential("the management API", listener::serve(socket, trusted, refused.clone(), routes)));
        tasks.spawn(essential("the management API's registration", upkeep.run(nodes, resync, refused)));
        Ok(Self { registration: Some(registration), tasks })
    }

    /// Closes the port and withdraws the registration.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        let Some(registration) = self.registration else { return };
        if let Err(error) = timeout(WITHDRAW_TIMEOUT, registration.withdraw()).await.unwrap_or(Err(Error::Timeout)) {
            tracing::warn!("the management API stays registered: {error}");
        }
    }
}

/// For a daemon that does not serve the API: withdraws a registration that this node left when it was killed.
async fn withdraw_leftovers(registration: Registration) {
    let mut backoff = Backoff::new(PAUSE, CHECK_TIMEOUT);
    while let Err(Error::Kubernetes { source, .. }) = registration.withdraw().await
        && !matches!(&*source, kube::Error::Api(status) if status.code == 403)
    {
        sleep(backoff.pause()).await;
    }
}

struct Upkeep {
    registration: Registration,
    identity: Identity,
    listening: SocketAddr,
    front_proxy: watch::Sender<Option<Arc<FrontProxy>>>,
}

impl Upkeep {
    async fn run(self, nodes: Arc<Nodes>, resync: Duration, refused: Arc<Notify>) {
        let mut reported = None;
        let mut backoff = Backoff::new(PAUSE, resync);
        loop {
            let view = nodes.joined().await;
            let outcome = timeout(CHECK_TIMEOUT, self.check(&view)).await.unwrap_or(Err(Error::Timeout));
            let elsewhere = matches!(outcome, Err(Error::ServedElsewhere(_)));
            outcome.is_ok().then(|| backoff.reset());
            let wait = if outcome.is_ok() { resync } else { backoff.pause() };
            let outcome = outcome.map_err(|error| error.to_string());
            if reported.as_ref() != Some(&outcome) {
                match &outcome {
                    Ok(address) => tracing::info!("the management API is registered at {address}"),
                    Err(error) if elsewhere => tracing::info!("the management API: {error}"),
                    Err(error) if nodes.is_starting() => {
                        tracing::info!("the management API is not registered yet: {error}")
                    }
                    Err(error) => tracing::warn!("the management API is not registered: {error}"),
                }
                reported = Some(outcome);
            }
            let prompted = async { tokio::join!(sleep(PAUSE), refused.notified()) };
            tokio::select! {
                _ = timeout(wait, prompted) => {}
                () = nodes.changed(Some(&view)) => backoff.reset(),
            }
        }
    }

    async fn check(&self, view: &View) -> Result<SocketAddr, Error> {
        let config_map = self.registration.get(CONFIG_MAP).await?;
        let settings = config_map.ok_or_else(|| Error::FrontProxy("it does not exist yet".into()))?;
        let settings = Settings::parse(&settings["data"])?;
        if self.front_proxy.borrow().as_ref().is_none_or(|current| current.settings != settings) {
            self.front_proxy.send_replace(Some(Arc::new(FrontProxy::new(settings, &self.identity)?)));
        }
        self.registration.ensure(view, self.listening, &self.identity.pem()).await
    }
}
