//! Serves `/metrics`, `/healthz` and `/readyz`. Figures are read when they are asked for.

use std::convert::Infallible;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use hibernal_installer::OsUpdates;
use hibernal_runner::{Operator, Phase, Runner};
use hibernal_swap::Store;
use http::{Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::tasks::Tasks;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9479);
const MAX_CONNECTIONS: usize = 32;
/// A connection carries one request, within this time.
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
/// A disk that has not answered for this long has stalled.
const STALLED: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Figures {
    pub runner: Arc<Runner>,
    pub store: Store,
    /// Whether the list of operators has been read.
    pub synced: Arc<AtomicBool>,
    pub data_dir: PathBuf,
    pub os: Arc<OsUpdates>,
}

impl Figures {
    pub fn text(&self) -> String {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self.clone()));
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a String takes any text");
        text
    }
}

impl fmt::Debug for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Figures")
    }
}

fn single(encoder: &mut DescriptorEncoder, name: &str, help: &str, metric: impl EncodeMetric) -> fmt::Result {
    metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
}

fn each<M: EncodeMetric>(
    encoder: &mut DescriptorEncoder,
    operators: &[Arc<Operator>],
    (name, help): (&str, &str),
    read: impl Fn(&Operator) -> M,
) -> fmt::Result {
    let Some(first) = operators.first() else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, read(first).metric_type())?;
    operators.iter().try_for_each(|operator| {
        let labels = [("namespace", operator.id.namespace.as_str()), ("name", operator.id.name.as_str())];
        read(operator).encode(family.encode_family(&labels)?)
    })
}

impl Collector for Figures {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (to, all) = (&mut encoder, &self.runner.operators());
        let gauge = |value: u64| ConstGauge::new(value as i64);
        each(to, all, ("hibernal_operator_resident", "Whether the operator is in memory."), |operator| {
            gauge((operator.phase() == Phase::Running).into())
        })?;
        each(to, all, ("hibernal_operator_ready", "Whether the operator is Ready."), |operator| {
            gauge(operator.is_ready().into())
        })?;
        each(to, all, ("hibernal_swap_ins", "Restores from the swap store."), |operator| {
            ConstCounter::new(operator.counters.swap_ins.load(Relaxed))
        })?;
        each(to, all, ("hibernal_swap_outs", "Completed swap-outs."), |operator| {
            ConstCounter::new(operator.counters.swap_outs.load(Relaxed))
        })?;
        each(to, all, ("hibernal_swap_failures", "Swap-outs that the store refused."), |operator| {
            ConstCounter::new(operator.counters.swap_failures.load(Relaxed))
        })?;
        each(to, all, ("hibernal_operator_restarts", "Ends that nobody asked for."), |operator| {
            ConstCounter::new(u64::from(operator.restarts()))
        })?;
        each(to, all, ("hibernal_operator_cpu_seconds", "CPU time spent in the guest."), |operator| {
            ConstCounter::new(operator.counters.cpu_nanos.load(Relaxed) as f64 / 1e9)
        })?;
        each(to, all, ("hibernal_egress_denials", "Lookups and connections that were denied."), |operator| {
            ConstCounter::new(operator.counters.egress_denials.load(Relaxed))
        })?;
        each(to, all, ("hibernal_listen_refusals", "Connections that the operator could not be given."), |operator| {
            ConstCounter::new(operator.counters.refused_connections.load(Relaxed))
        })?;
        each(to, all, ("hibernal_operator_watch_buffer_bytes", "Watch events held for the operator."), |operator| {
            gauge(operator.buffered_bytes())
        })?;

        let stalled = ConstGauge::new(self.store.waiting_for().as_secs_f64());
        single(to, "hibernal_disk_wait_seconds", "For how long the swap store has waited for the disk.", stalled)?;
        let store = self.store.stats();
        let written = ConstCounter::new(store.written_bytes);
        single(to, "hibernal_swap_written_bytes", "What swapping has written to disk, sled included.", written)?;
        single(to, "hibernal_swap_stored_bytes", "Disk space that the swap store uses.", gauge(store.stored_bytes))?;
        single(to, "hibernal_swap_ram_bytes", "Small changes kept in RAM to spare the disk.", gauge(store.ram_bytes))?;
        if let Some(left) = store.budget_left {
            single(to, "hibernal_flash_budget_left_bytes", "What is left of the daily write budget.", gauge(left))?;
        }
        let resident = gauge(hibernal_runner::memory::resident());
        single(to, "process_resident_memory_bytes", "The resident size of the daemon.", resident)?;
        let available = gauge(hibernal_runner::memory::available());
        single(
            to,
            "hibernal_memory_available_bytes",
            "What the machine and the daemon's cgroups have left.",
            available,
        )?;
        if let Ok(data) = rustix::fs::statvfs(&self.data_dir) {
            let [size, free] = [data.f_blocks, data.f_bavail].map(|blocks| gauge(blocks * data.f_frsize));
            single(to, "hibernal_data_size_bytes", "The size of the data directory's file system.", size)?;
            single(to, "hibernal_data_available_bytes", "What is free of it.", free)?;
        }
        if let Ok(report) = self.os.report() {
            let failed = gauge(report.failure.is_some().into());
            single(to, "hibernal_os_rolled_back", "Whether the last OS update was given up.", failed)?;
        }
        let class = gauge(1);
        let mut family =
            to.encode_descriptor("hibernal_disk_class", "How the disk is treated.", None, class.metric_type())?;
        class.encode(family.encode_family(&[("class", store.class.to_string())])?)
    }
}

fn respond(figures: &Figures, path: &str) -> Response<String> {
    let (status, content_type, body) = match path {
        "/metrics" => (StatusCode::OK, CONTENT_TYPE, figures.text()),
        "/readyz" if !figures.synced.load(Relaxed) => {
            (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "waiting for the API server\n".into())
        }
        "/readyz" if figures.store.waiting_for() >= STALLED => {
            (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "the data directory's disk has stalled\n".into())
        }
        "/healthz" | "/readyz" => (StatusCode::OK, "text/plain", "ok\n".into()),
        _ => (StatusCode::NOT_FOUND, "text/plain", "try /metrics, /healthz or /readyz\n".into()),
    };
    let response = Response::builder().status(status).header(header::CONTENT_TYPE, content_type);
    response.body(body).expect("the parts are constants")
}

/// Only an address that was asked for must be free.
pub async fn start(address: Option<SocketAddr>, figures: Figures, tasks: &mut Tasks) -> anyhow::Result<()> {
    let wanted = address.unwrap_or(DEFAULT_ADDRESS);
    match TcpListener::bind(wanted).await.with_context(|| format!("cannot serve metrics on {wanted}")) {
        Ok(listener) => tasks.spawn("the metrics server", serve(listener, figures)),
        Err(error) if address.is_none() => tracing::warn!("{error:#}; choose another with --metrics-addr"),
        Err(error) => return Err(error),
    }
    Ok(())
}

async fn serve(listener: TcpListener, figures: Figures) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        let figures = figures.clone();
        let service = hyper::service::service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&figures, request.uri().path())))
        });
        tokio::spawn(async move {
            let connection = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service);
            let _ = tokio::time::timeout(CONNECTION_LIFE, connection).await;
            drop(place);
        });
    }
}
