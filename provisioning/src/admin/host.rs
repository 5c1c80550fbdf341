//! Choosing devices by name, and reaching one through its API server or else its rescue port.

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, stream};
use hibernal_config::{RESCUE_PORT, Role};
use http::uri::Authority;
use http::{Method, Uri};
use kube::config::Kubeconfig;
use serde::de::DeserializeOwned;

use crate::cluster::{AT_ONCE, Cluster, Clusters};
use crate::fleet::{Fleet, kubeconfig};
use crate::names;
use crate::output::{Change, Output, Results};
use crate::remote::device::{DeviceError, request};
use crate::terminal::explain;

/// The `--rescue` flag.
#[derive(clap::Args)]
pub struct Reach {
    /// Where the device's rescue port is [default: port 9482 of its address]
    #[arg(long, value_name = "HOST[:PORT]")]
    rescue: Option<Authority>,
}

/// The flags of a command that asks devices and prints their answers.
#[derive(clap::Args)]
pub struct Which {
    /// The devices [default: the context's]
    #[arg(value_parser = names::parse)]
    pub devices: Vec<String>,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    pub output: Output,
}

/// The devices that a command acts on.
pub struct Targets<'a> {
    clusters: &'a Clusters,
    fleet: Option<&'a Fleet>,
    kubeconfig: Kubeconfig,
    rescue: Option<Authority>,
    /// Their names.
    pub names: Vec<String>,
}

/// A way to a device.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// Through Kubernetes and `hibernald`.
    ApiServer,
    /// Straight to the device.
    Rescue,
}

/// One device.
pub struct Host {
    /// Its name.
    pub name: String,
    /// Its API server, which for an agent is on another device.
    pub cluster: Cluster,
    /// Its rescue port, unless that is on the API server's host.
    rescue: Option<Authority>,
}

impl<'a> Targets<'a> {
    /// The devices with these `names`, or else those that the flags choose, or else the current context's.
    pub fn new(clusters: &'a Clusters, fleet: Option<&'a Fleet>, names: &[String], reach: &Reach) -> Result<Self> {
        let kubeconfig = clusters.load(fleet)?;
        let names = match clusters.device_selector()? {
            _ if !names.is_empty() => {
                ensure!(!clusters.is_open_ended(), "name devices or select them, not both");
                names.to_vec()
            }
            Some(selector) => {
                let fleet = clusters.fleet.open()?;
                let (flashed, mut selected) = (fleet.names(), fleet.select(selector)?);
                selected.retain(|name| flashed.contains(name));
                ensure!(!selected.is_empty(), "no device with these labels has been flashed");
                selected
            }
            None => clusters.select(&kubeconfig)?,
        };
        ensure!(reach.rescue.is_none() || names.len() == 1, "--rescue is for one device");
        Ok(Self { clusters, fleet, kubeconfig, rescue: reach.rescue.clone(), names })
    }

    /// The same, but with no flag it is all of the fleet's.
    pub fn or_all(clusters: &'a Clusters, fleet: &'a Fleet, reach: &Reach) -> Result<Self> {
        let all = if clusters.chooses_devices() { Vec::new() } else { fleet.names() };
        if all.is_empty() && !clusters.chooses_devices() {
            return Ok(Self {
                clusters,
                fleet: Some(fleet),
                kubeconfig: Kubeconfig::default(),
                rescue: None,
                names: all,
            });
        }
        Self::new(clusters, Some(fleet), &all, reach)
    }

    /// Runs `work` on each. One that fails does not stop the others.
    pub async fn each<T>(&self, work: impl AsyncFn(&Host) -> Result<T>) -> Results<T> {
        let several = self.names.len() > 1 || self.clusters.is_open_ended();
        let run = async |name: &String| (name.clone(), async { work(&self.host(name, several)?).await }.await);
        let mut each: Vec<_> = stream::iter(&self.names).map(run).buffer_unordered(AT_ONCE).collect().await;
        each.sort_by_key(|(name, _)| self.names.iter().position(|other| other == name));
        Results { several, each }
    }

    fn host(&self, name: &str, several: bool) -> Result<Host> {
        let name = names::parse(name).ok().context("the context is not named after a device; name one")?;
        let has_context = |name: &str| self.kubeconfig.contexts.iter().any(|context| context.name == name);
        let record = self.fleet.and_then(|fleet| fleet.device(&name).ok()?);
        let agent = record.filter(|record| record.role == Role::Agent);
        let context = match (&agent, self.fleet) {
            _ if has_context(&name) => name.clone(),
            (Some(agent), Some(fleet)) if !self.clusters.chooses_devices() || several => fleet.founder(agent)?.name,
            _ => self.clusters.select(&self.kubeconfig)?.remove(0),
        };
        let mut cluster = self.clusters.connect(&self.kubeconfig, &context, several)?;
        cluster.context.clone_from(&name);
        let own = agent.and_then(|agent| kubeconfig::usual_server(&agent).parse::<Uri>().ok()?.host()?.parse().ok());
        Ok(Host { name, cluster, rescue: self.rescue.clone().or(own) })
    }
}

impl Host {
    /// What a command reports of it.
    pub fn report(&self, outcome: Result<String>) -> Vec<Change> {
        vec![Change::new(format!("device/{}", self.name), outcome)]
    }

    /// The same device, with its API server at `url`.
    pub fn with_server(&self, url: &url::Url) -> Result<Self> {
        let url = url.as_str().parse()?;
        let cluster = self.cluster.redirected(|config| config.cluster_url = url)?;
        Ok(Self { name: self.name.clone(), cluster, rescue: self.rescue.clone() })
    }

    /// Makes a request under `hosts/NAME/`, and gives the answer and the way that it came.
    pub async fn ask(&self, method: Method, path: &str, body: &str) -> Result<(String, Route)> {
        // The rescue port would take the caller for who they are, not for who they act as.
        let may_fall_back = self.cluster.config().auth_info.impersonate.is_none();
        match self.ask_by(Route::ApiServer, method.clone(), path, body).await {
            Err(first) if first.may_pass() && may_fall_back => {
                let first = explain(&first.into());
                let answer = self.ask_by(Route::Rescue, method, path, body).await.map_err(|second| match second {
                    DeviceError::Link(cause) => {
                        anyhow!("{first}; nor does the rescue port answer, which admits only the fleet's own kubeconfigs: {}", explain(&cause))
                    }
                    other => other.into(),
                })?;
                self.cluster.warn(&format!("this came by the rescue port, because {first}"));
                Ok((answer, Route::Rescue))
            }
            answer => Ok((answer?, Route::ApiServer)),
        }
    }

    /// The same by one way, on a new connection.
    pub async fn ask_by(&self, route: Route, method: Method, path: &str, body: &str) -> Result<String, DeviceError> {
        let cluster = self.connect(route).map_err(DeviceError::Refused)?;
        match cluster.client.request_text(request(method, &format!("/hosts/{}/{path}", self.name), body.into())).await {
            Ok(text) => Ok(text),
            Err(kube::Error::Api(status)) if status.code == 405 => {
                Err(DeviceError::Refused(anyhow!("the device's system is too old for this; run `hibernal os upgrade`")))
            }
            Err(error) => Err(cluster.classify(error).await),
        }
    }

    /// [`ask`](Self::ask), for an answer in JSON.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<(T, Route)> {
        let (text, route) = self.ask(Method::GET, path, "").await?;
        Ok((serde_json::from_str(&text).context("the device's answer is not understood")?, route))
    }

    fn connect(&self, route: Route) -> Result<Cluster> {
        let host = self.rescue.as_ref().map(Authority::host).or(self.cluster.config().cluster_url.host());
        let port = self.rescue.as_ref().and_then(Authority::port_u16).unwrap_or(RESCUE_PORT);
        let rescue: Uri = format!("https://{}:{port}", host.unwrap_or_default()).parse()?;
        self.cluster.redirected(|config| {
            if route == Route::Rescue {
                (config.cluster_url, config.tls_server_name) = (rescue, Some(self.name.clone()));
            }
        })
    }
}
