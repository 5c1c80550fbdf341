//! A ring of operators, each of which copies a `TestResource` from one namespace to the next.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use kube::Client;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{ControlPlane, Guest, Host, Operator, PATIENCE};

const GROUP: &str = "ring.hibernal.dev";
/// The name of the object that travels.
const OBJECT: &str = "token";

/// The namespaces and rights of a ring, and the means to send changes round it.
///
/// Operator `i` lives in the namespace `NAME` and copies from stop `i` to stop `i + 1`. The harness closes the ring: it
/// writes to the first stop and watches the last.
pub struct Ring {
    name: String,
    hops: usize,
    client: Client,
    sent: i64,
    arrived: watch::Receiver<(i64, Instant)>,
    _watcher: AbortOnDropHandle<()>,
}

impl Ring {
    /// Installs the CRD, the namespaces and the ServiceAccount `ring` for `hops` operators.
    pub async fn create(cluster: &ControlPlane, name: &str, hops: usize) -> Result<Self> {
        cluster.apply(&crd()).await?;
        cluster.namespace(name).await?;
        let user = cluster.service_account(name, "ring").await?;
        cluster.grant(&user, None, GROUP, "testresources", &["get", "list", "watch", "create", "patch"]).await?;
        let stops = stream::iter(0..=hops).map(async |stop| {
            let metadata = json!({"name": stop_name(name, stop)});
            cluster.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.map(drop)
        });
        stops.buffer_unordered(8).try_collect::<()>().await?;
        cluster.serves(&format!("/apis/{GROUP}/v1/testresources")).await?;

        let (report, arrived) = watch::channel((0, Instant::now()));
        let last = api(cluster.client(), &stop_name(name, hops));
        let watcher = AbortOnDropHandle::new(tokio::spawn(report_arrivals(last, report)));
        Ok(Self { name: name.into(), hops, client: cluster.client(), sent: 0, arrived, _watcher: watcher })
    }

    /// Watches the last stop afresh, as is needed after the datastore has been restored.
    pub fn watch_again(&mut self) {
        let report;
        (report, self.arrived) = watch::channel((0, Instant::now()));
        self._watcher = AbortOnDropHandle::new(tokio::spawn(report_arrivals(self.objects(self.hops), report)));
    }

    /// The namespace of a stop, from 0 to the number of hops.
    pub fn namespace(&self, stop: usize) -> String {
        stop_name(&self.name, stop)
    }

    /// The `TestResource`s at a stop.
    pub fn objects(&self, stop: usize) -> Api<DynamicObject> {
        api(self.client.clone(), &self.namespace(stop))
    }

    /// The environment of the operator for `hop`, whether native or a guest.
    pub fn env(&self, hop: usize) -> [(&'static str, String); 2] {
        [("IN_NAMESPACE", self.namespace(hop)), ("OUT_NAMESPACE", self.namespace(hop + 1))]
    }

    /// The manifest of the operator for `hop`, which runs the module at `url`.
    pub fn operator(&self, hop: usize, url: &str) -> Operator {
        let env = self.env(hop).map(|(name, value)| json!({"name": name, "value": value}));
        Operator::new(&self.name, &format!("ring-{hop}"), url).with(json!({"serviceAccountName": "ring", "env": env}))
    }

    /// Runs one of `guests` for each hop, with `spec` merged as by [`Operator::with`], and waits until all are ready.
    pub async fn deploy(
        &self,
        cluster: &ControlPlane,
        host: &Host,
        guests: &[Guest],
        spec: Value,
    ) -> Result<Vec<Operator>> {
        let mut operators = Vec::new();
        for (hop, &guest) in guests.iter().enumerate() {
            operators.push(self.operator(hop, &host.add_guest(guest).await?).with(spec.clone()));
        }
        for operator in &operators {
            cluster.apply(&operator.manifest()).await?;
        }
        for operator in &operators {
            operator.ready(cluster).await?;
        }
        Ok(operators)
    }

    /// Sends a change and waits for it. Returns the time from before the write until the last stop reported it.
    pub async fn send(&mut self) -> Result<Duration> {
        let start = Instant::now();
        self.begin().await?;
        Ok(self.arrival().await?.duration_since(start))
    }

    /// Writes a new nonce to the first stop, and returns it.
    pub async fn begin(&mut self) -> Result<i64> {
        self.begin_with_padding(0).await
    }

    /// [`begin`](Self::begin), with an object that is larger by so many bytes. They are not passed on.
    pub async fn begin_with_padding(&mut self, bytes: usize) -> Result<i64> {
        self.sent += 1;
        let mut object = json!({
            "apiVersion": format!("{GROUP}/v1"),
            "kind": "TestResource",
            "metadata": {"name": OBJECT},
            "spec": {"nonce": self.sent},
        });
        if bytes > 0 {
            object["padding"] = "x".repeat(bytes).into();
        }
        let params = PatchParams::apply("hibernal-tests").force();
        self.objects(0).patch(OBJECT, &params, &Patch::Apply(object)).await.context("sending a change")?;
        Ok(self.sent)
    }

    /// Waits until the newest change is at the last stop, and returns when it was seen there.
    pub async fn arrival(&mut self) -> Result<Instant> {
        let sent = self.sent;
        if let Ok(seen) = tokio::time::timeout(PATIENCE, self.arrived.wait_for(|&(nonce, _)| nonce == sent)).await {
            return Ok(seen?.1);
        }
        for stop in 1..=self.hops {
            if self.nonce_at(stop).await? != Some(sent) {
                bail!("after {PATIENCE:?}, {}/ring-{} has not passed on change {sent}", self.name, stop - 1);
            }
        }
        bail!("change {sent} arrived, but the harness's own watch did not report it")
    }

    /// The nonce at a stop, if the object is there.
    pub async fn nonce_at(&self, stop: usize) -> Result<Option<i64>> {
        Ok(self.objects(stop).get_opt(OBJECT).await?.as_ref().and_then(nonce))
    }

    /// Deletes the object at a stop. The operator before it does not watch there, so only a requeue brings it back.
    pub async fn remove_at(&self, stop: usize) -> Result<()> {
        self.objects(stop).delete(OBJECT, &Default::default()).await?;
        Ok(())
    }
}

fn stop_name(ring: &str, stop: usize) -> String {
    format!("{ring}-{stop}")
}

fn nonce(object: &DynamicObject) -> Option<i64> {
    object.data["spec"]["nonce"].as_i64()
}

fn api(client: Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client, namespace, &ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", "TestResource")))
}

async fn report_arrivals(last: Api<DynamicObject>, report: watch::Sender<(i64, Instant)>) {
    let mut changes = watcher(last, watcher::Config::default()).applied_objects().boxed();
    while let Some(change) = changes.next().await {
        match change.ok().as_ref().and_then(nonce) {
            Some(nonce) => drop(report.send_replace((nonce, Instant::now()))),
            // The API server is away, and the watcher tries again when polled.
            None => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    }
}

fn crd() -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("testresources.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": "TestResource", "plural": "testresources"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {
                "type": "object",
                "properties": {
                    "spec": {"type": "object", "properties": {"nonce": {"type": "integer", "format": "int64"}}},
                    "padding": {"type": "string"},
                },
            }}}],
        },
    })
}
