//! Requests to `hibernald`'s management API, which the API server passes on.

use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_api::manage::{BASE_PATH, BundleStatus, InstanceStatus, List, Object};
use http::{Method, Request};
use serde::de::DeserializeOwned;

use crate::cluster::{Cluster, Scope};

/// Why a request to the management API failed.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// Nothing is registered.
    #[error(
        "the management API is off: the device may still be starting, or else hibernald is stopped or has no --manage-addr"
    )]
    Off,
    /// It is registered, and the API server cannot get through.
    #[error(
        "the management API does not answer ({0}); hibernald may be starting, \
         and `kubectl describe apiservice v1alpha1.manage.hibernal.dev` says more"
    )]
    Unavailable(String),
    /// The request did not get to the API server and back.
    #[error(transparent)]
    Link(anyhow::Error),
    /// The thing asked for is not there.
    #[error("{0}")]
    NotFound(String),
    /// The API server or the daemon said no.
    #[error(transparent)]
    Refused(anyhow::Error),
}

impl DeviceError {
    /// Whether the same request may succeed a moment later, if the API has been seen to work.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Off | Self::Unavailable(_) | Self::Link(_))
    }
}

/// A request for `path`, under the API's own.
pub fn request(method: Method, path: &str, body: Vec<u8>) -> Request<Vec<u8>> {
    let content_type = if method == Method::PATCH { "application/octet-stream" } else { "application/json" };
    let request = Request::builder().method(method).uri(format!("{BASE_PATH}{path}"));
    request.header(http::header::CONTENT_TYPE, content_type).body(body).expect("names are checked when they are parsed")
}

impl Cluster {
    /// Makes a request of the management API.
    pub async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, body: Vec<u8>) -> Result<T, DeviceError> {
        match self.client.request(request(method, path, body)).await {
            Ok(answer) => Ok(answer),
            Err(error) => Err(self.classify(error).await),
        }
    }

    /// Finds out what a failure of the management API means.
    pub async fn classify(&self, error: kube::Error) -> DeviceError {
        match &error {
            kube::Error::Api(status) if status.code == 404 => {
                match self.client.request_text(request(Method::GET, "", Vec::new())).await {
                    Err(kube::Error::Api(discovery)) if discovery.code == 404 => DeviceError::Off,
                    _ => DeviceError::NotFound(status.message.trim().to_owned()),
                }
            }
            // The API server sheds load with 429 and a time to come back. The daemon's 429 is final.
            kube::Error::Api(status)
                if matches!(status.code, 500 | 502..=504)
                    || (status.code == 429 && status.reason != "TooManyRequests") =>
            {
                DeviceError::Unavailable(status.message.trim().to_owned())
            }
            kube::Error::Service(_) | kube::Error::HyperError(_) => DeviceError::Link(self.diagnose(error)),
            _ => DeviceError::Refused(self.diagnose(error)),
        }
    }

    /// The live state of the operators in `scope`, on the nodes that answer.
    pub async fn instance_list(&self, scope: Scope) -> Result<List<InstanceStatus>> {
        let namespace =
            self.namespace_in(scope).map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
        Ok(self.ask(Method::GET, &format!("{namespace}/instances"), Vec::new()).await?)
    }

    /// [`instance_list`](Self::instance_list), with a warning for each node that does not answer.
    pub async fn instances(&self, scope: Scope) -> Result<Vec<Object<InstanceStatus>>> {
        let list = self.instance_list(scope).await?;
        list.warnings.iter().for_each(|warning| self.warn(warning));
        Ok(list.items)
    }

    /// The live state of one operator.
    pub async fn instance(&self, name: &str) -> Result<InstanceStatus> {
        let path = format!("/namespaces/{}/instances/{name}", self.namespace);
        Ok(self.ask::<Object<_>>(Method::GET, &path, Vec::new()).await?.status)
    }

    /// The bundles that the device knows.
    pub async fn bundles(&self) -> Result<Vec<BundleStatus>> {
        let list: List<_> = self.ask(Method::GET, "/bundles", Vec::new()).await?;
        Ok(list.items.into_iter().map(|bundle| bundle.status).collect())
    }

    /// A bundle's status once the device has finished changing it.
    pub async fn settled_bundle(&self, name: &str) -> Result<BundleStatus> {
        let mut reconnect = Reconnect::new();
        loop {
            match self.ask::<Object<BundleStatus>>(Method::GET, &format!("/bundles/{name}"), Vec::new()).await {
                Ok(bundle) if !bundle.status.busy => return Ok(bundle.status),
                Ok(_) => reconnect.poll().await,
                Err(error) => {
                    reconnect.outlast(error).await.context("cannot learn the outcome; see `hibernal ls bundles`")?
                }
            }
        }
    }
}

/// Waits out a link or a daemon that is away, for a while.
pub struct Reconnect {
    failures: u32,
    failing_since: Option<tokio::time::Instant>,
}

impl Reconnect {
    const LIMIT: Duration = Duration::from_secs(120);
    const PAUSE: Duration = Duration::from_millis(400);

    /// No request has failed yet.
    pub fn new() -> Self {
        Self { failures: 0, failing_since: None }
    }

    /// Notes progress.
    pub fn renew(&mut self) {
        *self = Self::new();
    }

    /// Notes that the device is at work, and gives it a moment.
    pub async fn poll(&mut self) {
        self.renew();
        tokio::time::sleep(Self::PAUSE).await;
    }

    /// Pauses before another try, or gives `error` back if there should be none.
    pub async fn outlast(&mut self, error: DeviceError) -> Result<(), DeviceError> {
        if !error.may_pass() || self.failing_since.get_or_insert_with(tokio::time::Instant::now).elapsed() > Self::LIMIT
        {
            return Err(error);
        }
        tokio::time::sleep(Self::PAUSE * (1 << self.failures.min(3))).await;
        self.failures += 1;
        Ok(())
    }
}
