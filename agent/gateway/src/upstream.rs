//! The connections to the API server that all guests share.

use std::sync::{Arc, atomic::AtomicUsize};

use http::Uri;
use tokio::sync::Semaphore;

use crate::{
    Error,
    endpoint::{Endpoint, Timing},
    fence::{Fence, Pass},
    pool::{Lease, Pool},
    turns::Traffic,
};

/// A thousand operators may start at once.
const CONCURRENT_TOKEN_REQUESTS: usize = 4;

/// The connections to the API server that all guests share. Cheap to clone.
#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    timing: Timing,
    pool: Pool,
    traffic: Traffic,
    /// The watch events that are held for all guests.
    buffered_bytes: Arc<AtomicUsize>,
    host_client: kube::Client,
    token_requests: Semaphore,
}

impl Upstream {
    /// Prepares to reach the server in `config`, without connecting and without using its credentials.
    ///
    /// `host_client` is used only to request tokens.
    pub fn new(config: &kube::Config, host_client: kube::Client) -> Result<Self, Error> {
        Self::with_timing(config, host_client, Timing::default())
    }

    /// Like [`Upstream::new`], with other deadlines.
    pub fn with_timing(config: &kube::Config, host_client: kube::Client, timing: Timing) -> Result<Self, Error> {
        let endpoint =
            Endpoint::new(config).map_err(|cause| Error::Config { server: config.cluster_url.to_string(), cause })?;
        let token_requests = Semaphore::new(CONCURRENT_TOKEN_REQUESTS);
        let (pool, traffic, buffered_bytes) = Default::default();
        Ok(Self(Arc::new(Shared { endpoint, timing, pool, traffic, buffered_bytes, host_client, token_requests })))
    }

    /// Puts all that is opened from now on behind `fence`. Only the first call counts.
    pub fn fenced(self, fence: impl Fence) -> Self {
        self.0.endpoint.fence.get_or_init(|| Arc::new(fence));
        self
    }

    pub(crate) fn pass(&self) -> Pass {
        self.0.endpoint.pass()
    }

    pub(crate) fn timing(&self) -> &Timing {
        &self.0.timing
    }

    pub(crate) fn traffic(&self) -> &Traffic {
        &self.0.traffic
    }

    pub(crate) fn buffered_bytes(&self) -> Arc<AtomicUsize> {
        self.0.buffered_bytes.clone()
    }

    /// The server's URL for a guest's path and query.
    pub(crate) fn uri(&self, target: &str) -> Result<Uri, http::Error> {
        let Endpoint { authority, path_prefix, .. } = &self.0.endpoint;
        let target = [path_prefix, target].concat();
        Uri::builder().scheme("https").authority(authority.clone()).path_and_query(target).build()
    }

    /// Reserves room for one request, connecting if need be.
    pub(crate) async fn lease(&self) -> Result<Lease, Error> {
        self.0.pool.lease(&self.0.endpoint, self.timing()).await.map_err(|cause| self.unreachable(cause))
    }

    /// Waits for a turn with the host's client.
    pub(crate) async fn with_host_client<F: Future>(&self, call: impl FnOnce(kube::Client) -> F) -> F::Output {
        let _turn = self.0.token_requests.acquire().await;
        call(self.0.host_client.clone()).await
    }

    pub(crate) fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable { server: self.0.endpoint.authority.to_string(), cause }
    }
}
