//! A ring that runs in a `hibernald` of its own.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_hw_tests::{Guest, Host, Operator, PATIENCE, Ring, dist, eventually};
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};

use crate::cgroup::Cgroup;
use crate::lab::Lab;
use crate::results::{Latency, Memory};
use crate::usage;

/// The spec of an operator that stays in memory.
pub fn never_swapping() -> Value {
    json!({"idle": {"policy": "Never"}})
}

/// The spec of an operator that swaps out soon after each change.
pub fn quickly_swapping() -> Value {
    json!({"idle": {"policy": "Fixed", "after": "1s"}})
}

/// What the page cache holds when a swapped ring is woken.
#[derive(Clone, Copy, PartialEq)]
pub enum PageCache {
    Warm,
    Cold,
}

/// How long a launch took.
pub struct Start {
    /// Until every operator was Ready.
    pub ready: Duration,
    /// Until a change had gone round.
    pub working: Duration,
}

/// A host, its operators and their ring.
pub struct Hosted<'a> {
    pub ring: Ring,
    pub operators: Vec<Operator>,
    pub host: Host,
    cgroup: Option<Rc<Cgroup>>,
    namespace: String,
    lab: &'a Lab<'a>,
}

impl<'a> Hosted<'a> {
    /// Prepares a host that runs `guests` with `spec`, in place of any earlier host's operators.
    pub async fn prepare(lab: &'a Lab<'a>, guests: &[Guest], spec: Value) -> Result<Self> {
        remove_operators(lab).await?;
        let host = new_host(lab)?;
        let (ring, namespace) = lab.ring(guests.len()).await?;
        let mut operators = Vec::new();
        for (hop, &guest) in guests.iter().enumerate() {
            operators.push(ring.operator(hop, &lab.install(guest, &host).await?));
        }
        let mut hosted = Self { ring, operators, host, cgroup: None, namespace, lab };
        hosted.change(spec).await?;
        Ok(hosted)
    }

    /// Starts the host, or starts it again, in a new cgroup and with a cold page cache.
    pub async fn launch(&mut self, limit_mib: Option<usize>) -> Result<Start> {
        let cgroup = self.lab.cgroup()?;
        if let Some(limit) = limit_mib {
            cgroup.as_ref().context("a memory limit needs a cgroup")?.limit(limit << 20)?;
        }
        self.launch_in(cgroup).await
    }

    /// [`launch`](Self::launch), in a cgroup that has been set up.
    pub async fn launch_in(&mut self, cgroup: Option<Rc<Cgroup>>) -> Result<Start> {
        self.host.kill();
        self.cgroup = cgroup;
        launch(&mut self.host, self.cgroup.as_deref())?;
        let began = Instant::now();
        self.host.ready(&self.lab.cluster).await?;
        self.all_ready().await?;
        let ready = began.elapsed();
        self.lap().await?;
        Ok(Start { ready, working: began.elapsed() })
    }

    /// Merges `spec` into every operator.
    pub async fn change(&mut self, spec: Value) -> Result<()> {
        self.operators = self.operators.drain(..).map(|operator| operator.with(spec.clone())).collect();
        let applied = stream::iter(&self.operators)
            .map(async |operator| self.lab.cluster.apply(&operator.manifest()).await.map(drop));
        applied.buffer_unordered(8).try_collect().await
    }

    /// Sends a change round the ring. A failure carries the end of the host's log.
    pub async fn lap(&mut self) -> Result<Duration> {
        self.ring.send().await.with_context(|| self.log_tail())
    }

    /// Sends changes one after the other.
    pub async fn laps(&mut self, count: usize) -> Result<Latency> {
        let mut latency = Latency::default();
        for _ in 0..count {
            latency.add(self.lap().await?, self.operators.len());
        }
        Ok(latency)
    }

    /// Sends changes that each find every operator swapped out.
    pub async fn waking_laps(&mut self, page_cache: PageCache) -> Result<Latency> {
        let mut latency = Latency::default();
        for _ in 0..self.lab.plan.waking_laps() {
            self.all_swapped().await?;
            if page_cache == PageCache::Cold {
                usage::evict(self.host.dir())?;
            }
            latency.add(self.lap().await?, self.operators.len());
        }
        Ok(latency)
    }

    /// The memory now.
    pub fn memory(&self) -> Result<Memory> {
        usage::memory(&[self.host.pid()?], self.cgroup.as_deref())
    }

    /// The settled memory once every operator is swapped out, and its profile.
    pub async fn idle_memory(&self) -> Result<(Memory, BTreeMap<String, f64>)> {
        self.all_swapped().await?;
        let memory = usage::settled(|| self.memory()).await?;
        Ok((memory, usage::profile(self.host.pid()?, &self.host.data_dir())?))
    }

    async fn all_swapped(&self) -> Result<()> {
        eventually("every operator to swap out", async || {
            let metrics = self.host.metrics().await?;
            let resident = metrics.sum("hibernal_operator_resident");
            ensure!(resident == 0.0, "{resident} are resident");
            ensure!(metrics.sum("hibernal_swap_outs_total") >= self.operators.len() as f64, "some never swapped out");
            Ok(())
        })
        .await
    }

    /// Watches, because polling a thousand operators would slow their start.
    async fn all_ready(&self) -> Result<()> {
        let mut changes = watcher(self.api(), watcher::Config::default()).applied_objects().boxed();
        let mut ready = HashSet::new();
        while ready.len() < self.operators.len() {
            let change = tokio::time::timeout(PATIENCE, changes.try_next()).await;
            let change = change.with_context(|| format!("only {} became Ready; {}", ready.len(), self.log_tail()))?;
            let operator = change?.context("the watch ended")?;
            let mut conditions = operator.data["status"]["conditions"].as_array().into_iter().flatten();
            if conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True") {
                ready.insert(operator.name_any());
            }
            ensure!(operator.data["status"]["restarts"].as_u64().unwrap_or(0) == 0, "{}", operator.data["status"]);
        }
        Ok(())
    }

    fn api(&self) -> Api<DynamicObject> {
        Api::namespaced_with(self.lab.cluster.client(), &self.namespace, &operator_resource())
    }

    fn log_tail(&self) -> String {
        let log = self.host.log();
        let lines: Vec<&str> = log.lines().collect();
        format!("hibernald's log ends:\n{}\n", lines[lines.len().saturating_sub(10)..].join("\n"))
    }
}

/// A host with a copy of its own of the program: any other process that ran the same file would take a share of it.
pub fn new_host(lab: &Lab<'_>) -> Result<Host> {
    let mut host = Host::new(&lab.cluster)?;
    host.quiet = true;
    host.args = lab.plan.host_flags.iter().map(OsString::from).collect();
    fs::copy(dist("hibernald")?, host.dir().join("hibernald"))?;
    Ok(host)
}

/// Starts a host from [`new_host`] with a cold page cache, because a page is charged to the cgroup that first reads it.
pub fn launch(host: &mut Host, cgroup: Option<&Cgroup>) -> Result<()> {
    usage::evict(host.dir())?;
    host.wrapper = cgroup.map(Cgroup::wrapper).unwrap_or_default();
    host.wrapper.extend(["sh", "-c", r#"shift && exec "$0" "$@""#].map(OsString::from));
    host.wrapper.push(host.dir().join("hibernald").into());
    host.launch()
}

/// Fails if an operator has restarted, which would make the figures meaningless.
pub async fn check_no_restarts(lab: &Lab<'_>) -> Result<()> {
    let operators = Api::<DynamicObject>::all_with(lab.cluster.client(), &operator_resource());
    for operator in operators.list(&Default::default()).await? {
        let status = &operator.data["status"];
        ensure!(status["restarts"].as_u64().unwrap_or(0) == 0, "{} restarted: {status}", operator.name_any());
    }
    Ok(())
}

fn operator_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("hibernal.dev", "v1alpha1", "WasmOperator"))
}

async fn remove_operators(lab: &Lab<'_>) -> Result<()> {
    let resource = operator_resource();
    let all = Api::<DynamicObject>::all_with(lab.cluster.client(), &resource);
    let operators = all.list_metadata(&Default::default()).await?;
    for namespace in operators.iter().filter_map(ResourceExt::namespace).collect::<HashSet<_>>() {
        let api = Api::<DynamicObject>::namespaced_with(lab.cluster.client(), &namespace, &resource);
        api.delete_collection(&Default::default(), &Default::default()).await?;
    }
    Ok(())
}
