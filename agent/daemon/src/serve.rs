//! Starts the daemon's parts, and stops them on a signal.

use std::fs::{DirBuilder, File};
use std::num::NonZeroU64;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use hibernal_gateway::Upstream;
use hibernal_sandbox::Runtime;
use hibernal_swap::Store;
use kube::config::{KubeConfigOptions, Kubeconfig};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use crate::clock::Clock;
use crate::compiler::Compiler;
use crate::governor::{self, Governor};
use crate::host::{Host, Setup};
use crate::network::Networks;
use crate::options::{DiskClass, Options, Required};
use crate::programs::{self, Programs};
use crate::report::Reports;
use crate::source::Sources;
use crate::trim::{self, Trimmer};
use crate::{console, controller, delivery, manage, memory, metrics, nodes, placement, systemd};

const CONCURRENT_LOOKUPS: usize = 4;
const CONCURRENT_SAVES: usize = 4;
const BLOCKING_THREADS: usize = 12;
/// How long a clean stop may take.
const FAREWELL: Duration = Duration::from_secs(5);

pub fn run(required: Required, options: Options) -> anyhow::Result<()> {
    trim::configure_heap();
    console::trace(options.log_level);
    // Each loaded module keeps two files open. A core dump would write guests' Secrets to disk.
    let files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _lock = lock(&required.data_dir)?;

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = |name, threads| {
        let mut builder = Builder::new_multi_thread();
        builder.thread_name(name).worker_threads(threads).max_blocking_threads(BLOCKING_THREADS).enable_all().build()
    };
    let (control, guests) = (pool("control", cores.min(2))?, pool("guest", cores)?);
    let outcome = control.block_on(serve(required, options, guests.handle().clone()));
    console::flush();
    // Guests need no farewell, and freeing them one by one would only delay the exit.
    std::mem::forget((control, guests));
    outcome
}

/// Makes the data directory, and keeps other daemons out of it for as long as the file is open.
fn lock(data_dir: &Path) -> anyhow::Result<File> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(data_dir).and_then(|()| File::open(data_dir));
    let folder = made.with_context(|| format!("cannot use {data_dir:?} as --data-dir"))?;
    // A daemon that was just killed may take a moment to let go.
    for _ in 0..30 {
        if folder.try_lock().is_ok() {
            return Ok(folder);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    bail!("another hibernald is using {data_dir:?}; stop it, or choose another --data-dir")
}

async fn set_up(Required { kubeconfig, data_dir, node_name }: Required, options: &Options) -> anyhow::Result<Setup> {
    let unusable = || format!("cannot use the kubeconfig {kubeconfig:?}");
    let file = Kubeconfig::read_from(&kubeconfig).with_context(unusable)?;
    let config =
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.with_context(unusable)?;
    let client = kube::Client::try_from(config.clone()).with_context(unusable)?;

    let data_dir = std::path::absolute(data_dir)?;
    let code = data_dir.join("code");
    // On a full disk this fails, and the first compilation tries again and reports it.
    let _ = std::fs::create_dir_all(&code);
    programs::remove_partial_entries(&code);
    let runtime = Runtime::new(code).context("cannot start the sandbox")?;
    let nodes = nodes::start(options, &node_name, data_dir.clone(), &config, client.clone());
    Ok(Setup { node_name, data_dir, config, client, runtime, nodes })
}

fn open_store(data_dir: &Path, options: &Options) -> anyhow::Result<Store> {
    let mut config = hibernal_swap::Config::new(data_dir.join("swap"));
    config.disk_class = match options.disk_class {
        DiskClass::Auto => None,
        DiskClass::Ssd => Some(hibernal_swap::DiskClass::Ssd),
        DiskClass::Hdd => Some(hibernal_swap::DiskClass::Hdd),
        DiskClass::Flash => Some(hibernal_swap::DiskClass::Flash),
    };
    config.quota = options.swap_quota.map(NonZeroU64::get);
    config.rate = options.swap_rate;
    config.flash_daily_budget = options.flash_daily_budget.map_or(config.flash_daily_budget, NonZeroU64::get);
    Store::open(config).context("cannot open the swap store")
}

async fn serve(required: Required, options: Options, guests: Handle) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let setup = set_up(required, &options).await?;
    let delivery = delivery::start(&options.delivery, &setup)?;
    let store = open_store(&setup.data_dir, &options)?;
    if memory::is_cramped() && store.stats().class != hibernal_swap::DiskClass::Hdd {
        trim::cache_own_code_finely();
    }
    let clock = Clock::start();
    let compiler = Compiler::new(options.compile_memory);
    let host = Arc::new(Host {
        upstream: Upstream::new(&setup.config, setup.client.clone())?.fenced(nodes::Fence(setup.nodes.clone())),
        sources: Sources::new(&options.module_dir, delivery.clone())?,
        programs: Programs::new(setup.runtime.clone(), compiler, store.clone(), options.code_dir.clone()),
        store,
        governor: Governor::new(clock, options.memory_budget.map(NonZeroU64::get)),
        networks: Networks::new(&options),
        operators: Default::default(),
        placements: Default::default(),
        reports: Reports::start(setup.client.clone()),
        trimmer: Trimmer::default(),
        control: Handle::current(),
        guests,
        lookups: Semaphore::new(CONCURRENT_LOOKUPS),
        saves: Semaphore::new(CONCURRENT_SAVES),
        synced: false.into(),
        clock,
        setup,
    });
    metrics::start(options.metrics_addr, host.clone()).await?;
    let manage = manage::start(&options.manage, &host, &delivery).await?;
    tracing::info!("hibernald {} started, swapping to {}", env!("CARGO_PKG_VERSION"), host.store.stats().class);
    crate::update::start(&host.setup, options.compile_memory, &delivery);
    tokio::spawn(trim::run(host.clone()));
    tokio::spawn(placement::standby::run(host.clone()));
    tokio::spawn(systemd::run(host.guests.clone()));

    // Neither task returns. If one panics, the daemon must not go on looking healthy.
    tokio::select! {
        ended = tokio::spawn(controller::run(host.clone())) => ended.context("the controller failed")?,
        ended = tokio::spawn(governor::run(host.clone())) => ended.context("the memory governor failed")?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    systemd::stopping();
    let nodes = host.setup.nodes.clone();
    let keep_learning = tokio::task::spawn_blocking(move || {
        for operator in host.operators.all() {
            operator.running().map(|guest| host.store.remember(operator.key(), &guest.learned()));
        }
        host.store.flush();
    });
    let _ = tokio::time::timeout(FAREWELL, async { tokio::join!(keep_learning, nodes.leave(), manage.stop()) }).await;
    tracing::info!("stopped");
    Ok(())
}
