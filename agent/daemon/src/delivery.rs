//! Starts what brings modules, bundles and OS updates to the device.

use std::sync::Arc;

use anyhow::Context;
use hibernal_bundle::Trust;
use hibernal_installer::{
    Backups, Clients, Events, History, Installer, OsUpdates, Policy, follow_channel, watch_folder,
};
use hibernal_modules::{Modules, Peers, Registries, Settings};
use hibernal_privileged::Client as Privileged;
use hibernal_runner::compiler::memory_cap;
use hibernal_update::Updater;

use crate::node::Node;
use crate::options::Options;
use crate::tasks::Tasks;

/// The parts that others use.
pub struct Delivery {
    pub modules: Modules,
    pub installer: Arc<Installer>,
    pub os: Arc<OsUpdates>,
    pub backups: Backups,
}

pub fn start(options: &Options, node: &Node, engine: &str, tasks: &mut Tasks) -> anyhow::Result<Delivery> {
    let (args, Node { name, data_dir, client, .. }) = (&options.delivery, node);
    let trust = Trust::read(&args.trust).context("cannot use --trust")?;
    if trust.is_empty() && (args.sideload_dir.is_some() || args.channel.is_some()) {
        tracing::warn!("there is no --trust, so every bundle will be refused");
    }
    let settings = Settings {
        data_dir: data_dir.clone(),
        trust: trust.clone(),
        engine: engine.into(),
        allowed_destinations: args.allow_destination.clone(),
        certificate_authorities: args.download_ca.clone(),
        registries: Registries { plain_http: args.plain_http_registry.clone(), mirrors: args.registry_mirror.clone() },
        quota: args.store_quota.get(),
    };
    let (history, clients) = (History::new(data_dir, name), Clients::new(node.config.clone()));
    let modules = Modules::open(settings, clients.daemon()?, Peers(Some(node.nodes.clone())), history.bundled())?;
    let (events, backups) = (Events::new(clients.clone(), name), Backups::new(data_dir.clone(), modules.store.clone()));
    let policy = Policy {
        timeout: args.install_timeout,
        runs_pods: !args.no_pods,
        values: args.values.clone(),
        privileged: Privileged::of_this_node(),
    };
    let installer = Installer::start(history, modules.clone(), clients, events.clone(), policy);
    let os = Arc::new(OsUpdates::new(Privileged::of_this_node(), events.clone()));

    tasks.spawn("the installer", installer.clone().run());
    tasks.spawn("the module store's quota", modules.quota.clone().collect_regularly());
    if let Some(folder) = args.sideload_dir.clone() {
        tasks.spawn("sideloading", watch_folder(folder, data_dir.clone(), trust, installer.clone(), os.clone()));
    }
    if let Some(url) = args.channel.clone() {
        let (interval, downloads) = (args.channel_interval, modules.downloads.clone());
        tasks.spawn(
            "the channel",
            follow_channel(url, interval, downloads, installer.clone(), os.clone(), events.clone()),
        );
    }
    if let Some(privileged) = Privileged::of_this_node() {
        let (flag, node, store) = (options.compile_memory, name.clone(), modules.store.clone());
        let settings = hibernal_update::Settings {
            node,
            store,
            engine: engine.into(),
            compile_memory: Box::new(move || memory_cap(flag)),
        };
        tasks.spawn("OS updates", Updater::new(settings, client.clone(), os.clone(), events, privileged).run());
    }
    Ok(Delivery { modules, installer, os, backups })
}
