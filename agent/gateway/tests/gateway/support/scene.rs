//! An operator's surroundings.

use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_gateway::{Activity, Gateway, Identity, Timing, Upstream};
use hibernal_hw_tests::ControlPlane;
use http::Request;
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    net::TcpListener,
    task::JoinSet,
};

use super::{Events, JSON, Relay, object, version};

/// A namespace whose `default` ServiceAccount may do anything to its ConfigMaps, and a gateway that acts as it.
pub struct Scene {
    pub namespace: String,
    pub user: String,
    /// The binding that gives the right to ConfigMaps.
    pub binding: Value,
    pub relay: Relay,
    pub gateway: Gateway,
    /// A stock client that speaks to the gateway.
    pub guest: kube::Client,
    activity: Arc<Mutex<Vec<Activity>>>,
    _listener: JoinSet<()>,
}

impl Scene {
    pub async fn new(cluster: &ControlPlane, timing: Timing) -> Result<Self> {
        let namespace = format!("scene-{:08x}", fastrand::u32(..));
        cluster.namespace(&namespace).await?;
        let user = format!("system:serviceaccount:{namespace}:default");
        let binding = cluster.grant(&user, Some(&namespace), "", "configmaps", &["*"]).await?;

        let relay = Relay::start(cluster).await?;
        let upstream = Upstream::with_timing(&relay.config(cluster), cluster.client(), timing)?;
        let activity = Arc::<Mutex<Vec<_>>>::default();
        let log = activity.clone();
        let identity = Identity { namespace: namespace.clone(), service_account: "default".into() };
        let gateway = Gateway::open(upstream, identity, move |seen| log.lock().push(seen)).await?;

        // Stock clients need an address.
        let socket = TcpListener::bind("127.0.0.1:0").await?;
        let mut config = kube::Config::new(format!("http://{}", socket.local_addr()?).parse()?);
        config.default_retry = false;
        let (mut listener, served) = (JoinSet::new(), gateway.clone());
        listener.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = socket.accept().await {
                stream.set_nodelay(true).unwrap();
                connections.spawn(served.serve(stream));
            }
        });
        let guest = config.try_into()?;
        Ok(Self { namespace, user, binding, relay, gateway, guest, activity, _listener: listener })
    }

    pub fn identity(&self) -> Identity {
        Identity { namespace: self.namespace.clone(), service_account: "default".into() }
    }

    pub fn path(&self, resource: &str) -> String {
        format!("/api/v1/namespaces/{}/{resource}", self.namespace)
    }

    /// Lets the guest use Secrets too.
    pub async fn grant_secrets(&self, cluster: &ControlPlane) -> Result<()> {
        cluster.grant(&self.user, Some(&self.namespace), "", "secrets", &["*"]).await.map(drop)
    }

    /// What the gateway has reported since the last call.
    pub fn take_activity(&self) -> Vec<Activity> {
        std::mem::take(&mut self.activity.lock())
    }

    /// Writes new contents of about `size` bytes to an object, as an administrator. Returns its version.
    pub async fn write(&self, cluster: &ControlPlane, resource: &str, name: &str, size: usize) -> Result<u64> {
        let text = format!("{}{}", fastrand::u64(..), "x".repeat(size * 3 / 4));
        Ok(version(&cluster.apply(&object(resource, &self.namespace, name, json!({}), &text)).await?))
    }

    /// Changes a small ConfigMap.
    pub async fn touch(&self, cluster: &ControlPlane, name: &str) -> Result<u64> {
        self.write(cluster, "configmaps", name, 0).await
    }

    /// Watches ConfigMaps through the gateway, in JSON.
    pub async fn watch(&self, query: &str) -> Result<Events> {
        Events::open(&self.guest, &format!("{}?watch=true&{query}", self.path("configmaps")), JSON).await
    }

    /// The JSON body of the answer to one request, which must lead the gateway to close the connection.
    pub async fn exchange_json(&self, request: impl AsRef<[u8]>) -> Result<Value> {
        let answer = exchange(&self.gateway, request).await?;
        let (_, body) = answer.split_once("\r\n\r\n").context("the answer has no body")?;
        serde_json::from_str(body).context(answer.clone())
    }
}

/// A guest connection that buffers little.
pub fn connect(gateway: &Gateway) -> DuplexStream {
    let (guest, host) = tokio::io::duplex(256);
    tokio::spawn(gateway.serve(host));
    guest
}

/// Sends bytes on a new connection, and returns all that comes back before it closes.
pub async fn exchange(gateway: &Gateway, request: impl AsRef<[u8]>) -> Result<String> {
    let (mut reader, mut writer) = tokio::io::split(connect(gateway));
    let mut answer = Vec::new();
    tokio::try_join!(writer.write_all(request.as_ref()), reader.read_to_end(&mut answer))?;
    Ok(String::from_utf8_lossy(&answer).into_owned())
}

/// The status code and JSON body of an answer.
pub async fn call(client: &kube::Client, request: http::request::Builder, body: &Value) -> Result<(u16, Value)> {
    let body = if body.is_null() { Body::empty() } else { body.to_string().into_bytes().into() };
    let (parts, body) = client.send(request.body(body)?).await?.into_parts();
    Ok((parts.status.as_u16(), serde_json::from_slice(&body.collect_bytes().await?)?))
}

pub async fn get(client: &kube::Client, target: &str) -> Result<(u16, Value)> {
    call(client, Request::get(target), &Value::Null).await
}
