//! Starts the daemon's parts, and stops them on a signal.

use std::fs::{DirBuilder, File};
use std::num::NonZeroU64;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use hibernal_base::layout;
use hibernal_gateway::Upstream;
use hibernal_ingress::Ingress;
use hibernal_manage::Server;
use hibernal_privileged::Client as Privileged;
use hibernal_runner::{Runner, Setup, console, memory, trim};
use hibernal_sandbox::Runtime;
use hibernal_swap::Store;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};

use crate::controller::Controller;
use crate::delivery::{self, Delivery};
use crate::manage::Instances;
use crate::metrics::{self, Figures};
use crate::node::{Membership, Node};
use crate::options::{DiskClass, Options, Required};
use crate::placement::standby;
use crate::systemd;
use crate::tasks::Tasks;

const BLOCKING_THREADS: usize = 12;
/// How long a clean stop may take.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run(required: Required, options: Options) -> anyhow::Result<()> {
    trim::configure_heap();
    console::trace(options.log_level);
    // Each loaded module keeps files open. A core dump would write guests' Secrets to disk.
    let files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // One touched page of a guest would take 2 MiB, and could not be given back alone.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let _lock = lock(&required.data_dir)?;

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = |name, threads| {
        let mut builder = Builder::new_multi_thread();
        builder.thread_name(name).worker_threads(threads).max_blocking_threads(BLOCKING_THREADS).enable_all().build()
    };
    let (control, guests) = (pool("control", cores.min(2))?, pool("guest", cores)?);
    let outcome = control.block_on(serve(required, options, guests.handle().clone()));
    console::flush();
    // Guests need no notice, and freeing them one by one would only delay the exit.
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
    let (node, mut tasks) = (Node::new(required, &options).await?, Tasks::default());
    let (client, nodes, code) = (node.client.clone(), node.nodes.clone(), node.data_dir.join(layout::CODE));
    // On a full disk this fails, and the first compilation tries again and reports it.
    let _ = std::fs::create_dir_all(&code);
    let sandbox = Runtime::new(code).context("cannot start the sandbox")?;
    tasks.spawn("the membership", hibernal_cluster::keep_membership(nodes.clone()));
    let Delivery { modules, installer, os, backups } =
        delivery::start(&options, &node, sandbox.engine_id(), &mut tasks)?;
    let store = open_store(&node.data_dir, &options)?;
    if memory::is_cramped() && store.stats().class != hibernal_swap::DiskClass::Hdd {
        trim::cache_own_code_finely();
    }

    let (runner, reports) = Runner::new(Setup {
        upstream: Upstream::new(&node.config, client.clone())?.fenced(Membership(nodes.clone())),
        ingress: ingress(&node, &options),
        node_name: node.name.clone(),
        config: node.config.clone(),
        client: client.clone(),
        sandbox,
        store: store.clone(),
        modules: modules.clone(),
        before_lookup: {
            let installer = installer.clone();
            Box::new(move || Box::pin(installer.clone().unmixed()))
        },
        guests: guests.clone(),
        module_dirs: options.module_dir.iter().map(std::path::absolute).collect::<Result<_, _>>()?,
        code_dir: options.code_dir,
        log_dir: node.data_dir.join("logs"),
        compile_memory: options.compile_memory,
        memory_budget: options.memory_budget.map(NonZeroU64::get),
        allow_destination: options.delivery.allow_destination.into(),
    });
    let controller = Controller::new(&node, runner.clone());
    let figures = Figures {
        runner: runner.clone(),
        store: store.clone(),
        synced: controller.synced.clone(),
        data_dir: node.data_dir,
        os: os.clone(),
    };
    metrics::start(options.metrics_addr, figures.clone(), &mut tasks).await?;
    let placements = controller.placements.clone();
    let operators =
        Arc::new(Instances { runner: runner.clone(), placements: placements.clone(), node: node.name, figures });
    let managed =
        hibernal_manage::Node { operators, modules, installer, os, backups, privileged: Privileged::of_this_node() };
    let config = hibernal_manage::Config { address: options.manage.manage_addr, resync: options.manage.manage_resync };
    let manage = Server::start(config, client, nodes.clone(), managed).await.context("cannot use --manage-addr")?;
    tracing::info!("hibernald {} started, swapping to {}", env!("CARGO_PKG_VERSION"), store.stats().class);

    tasks.spawn("the status writer", reports);
    tasks.spawn("the memory governor", runner.clone().govern_memory());
    tasks.spawn("the watch of mounted objects", runner.clone().watch_mounted_objects());
    tasks.spawn("the heap trimmer", runner.clone().trim_memory());
    tasks.spawn("the saving of logs", runner.clone().save_logs_of_crashes());
    tasks.spawn("the standby compiler", standby::run(placements, nodes.clone(), runner.clone()));
    tasks.spawn("the controller", controller.run());
    tasks.spawn("the watchdog", systemd::run(guests));
    tokio::select! {
        failure = tasks.failure() => return Err(failure),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    systemd::stopping();
    let saving = tokio::task::spawn_blocking(move || runner.save());
    let _ = tokio::time::timeout(STOP_TIMEOUT, async { tokio::join!(saving, nodes.leave(), manage.stop()) }).await;
    tracing::info!("stopped");
    Ok(())
}

fn ingress(node: &Node, Options { network, manage, .. }: &Options) -> Arc<Ingress> {
    let address = network.listen_addr.or(manage.manage_addr.map(|address| address.ip()));
    Ingress::new(hibernal_ingress::Settings {
        client: node.client.clone(),
        node: node.name.clone(),
        address: address.filter(|address| !address.is_unspecified()),
        resync: network.listen_resync,
        certificate_life: network.listen_certificate_life,
    })
}
