//! The store with its parts put together, and adding to it from an upload or a bundle.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hibernal_base::{Digest, layout};
use hibernal_bundle::{Index, Member, Store, Trust};
use ipnet::IpNet;
use tempfile::NamedTempFile;

use crate::disk::blocking;
use crate::web::Web;
use crate::{Bundled, Downloads, Error, Peers, Quota, Registries, Replicas, Resolver, proofs, tags};

/// Where modules are kept, and where they may come from.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Holds the module store and the code cache.
    pub data_dir: PathBuf,
    /// The keys whose compiled code is taken.
    pub trust: Trust,
    /// The id of the engine that runs here.
    pub engine: String,
    /// Addresses that may be downloaded from although they are loopback, link-local or the node's own.
    pub allowed_destinations: Vec<IpNet>,
    /// PEM files of certificate authorities to trust beside the system's.
    pub certificate_authorities: Vec<PathBuf>,
    /// How registries are reached.
    pub registries: Registries,
    /// The most bytes that modules, code and downloads may take together.
    pub quota: u64,
}

/// One node's modules. Clones share them.
#[derive(Clone)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Modules {
    pub store: Store,
    pub quota: Arc<Quota>,
    pub downloads: Arc<Downloads>,
    pub replicas: Arc<Replicas>,
    pub resolver: Arc<Resolver>,
}

impl Modules {
    /// Opens the store, and offers its files to `peers`. `client` is the daemon's own.
    pub fn open(settings: Settings, client: kube::Client, peers: Peers, bundled: Bundled) -> Result<Self, Error> {
        let Settings { data_dir, trust, engine, registries, .. } = settings;
        let (store, web) =
            (Store::open(&data_dir), Web::new(settings.allowed_destinations, &settings.certificate_authorities)?);
        let quota = Arc::new(Quota::new(
            data_dir.clone(),
            store.clone(),
            settings.quota,
            engine.clone(),
            client.clone(),
            bundled,
        ));
        let downloads = Arc::new(Downloads::new(&data_dir, web, quota.clone()));
        if let Some(nodes) = &peers.0 {
            for folder in [layout::MODULES, layout::CODE, proofs::FOLDER, tags::FOLDER] {
                hibernal_cluster::files::offer(nodes, folder, data_dir.join(folder));
            }
        }
        let rejected = Default::default();
        let replicas =
            Arc::new(Replicas { data_dir, trust, engine, store: store.clone(), quota: quota.clone(), peers, rejected });
        let resolver = Resolver { downloads: downloads.clone(), replicas: replicas.clone(), registries, client };
        Ok(Self { store, quota, downloads, replicas, resolver: resolver.into() })
    }

    /// The keys whose bundles are installed.
    pub fn trust(&self) -> &Trust {
        &self.replicas.trust
    }

    /// The nodes that the modules are shared with.
    pub fn peers(&self) -> &Peers {
        &self.replicas.peers
    }

    /// Whether this module is stored and undamaged. If so, it is spared for an hour.
    pub async fn touch(&self, module: Digest) -> bool {
        let _pin = self.quota.pin([module]);
        let stored = self.replicas.has(module).await;
        if stored {
            self.quota.spare(module, Duration::ZERO);
        }
        stored
    }

    /// Stores a file from [`Store::incoming`] if it has this digest, and spares it for an hour. Returns when the other
    /// nodes have it too, or have had their time.
    pub async fn add(&self, file: NamedTempFile, module: Digest) -> Result<(), Error> {
        let (store, _pin) = (self.store.clone(), self.quota.pin([module]));
        blocking(move || store.add_module(file.path(), module)).await?;
        self.quota.spare(module, Duration::ZERO);
        self.peers().share().await;
        Ok(())
    }

    /// Stores a verified bundle's modules and code, unless the store has them undamaged. An OS update needs the code for
    /// this processor's next engine, and other nodes may have other processors.
    pub async fn import(&self, path: &Path, index: &Index) -> Result<(), Error> {
        let (alone, engine) = (self.peers().present().is_none(), &self.replicas.engine);
        let useful =
            |member: &Member| !matches!(member, Member::Code(code) if alone && !self.replicas.suits_processor(code));
        let (store, mut wanted) = (self.store.clone(), index.members().filter(useful).collect::<Vec<_>>());
        if !index.code.is_empty() && index.code.iter().all(|code| code.engine != *engine) {
            tracing::warn!("bundle {} has no code for this engine, {engine}, so the device compiles it", index.name);
        }
        wanted = blocking(move || wanted.into_iter().filter(|member| store.lacks(member)).collect()).await;
        if !wanted.is_empty() {
            let _room = self.quota.reserve(wanted.iter().map(|member| member.blob().size).sum()).await?;
            let (this, path) = (self.clone(), path.to_owned());
            let imported =
                blocking(move || this.store.import(hibernal_bundle::open_file(&path)?, this.trust(), &wanted)).await?;
            if imported.index != *index {
                return Err(Error::Invalid("the bundle was replaced while it was being installed".into()));
            }
        }
        let (this, path) = (self.replicas.clone(), path.to_owned());
        if !index.code.is_empty()
            && let Err(error) = blocking(move || proofs::keep(&this.data_dir, &this.trust, &this.store, &path)).await
        {
            tracing::warn!("other nodes will have to compile the modules of bundle {}: {error}", index.name);
        }
        Ok(())
    }
}
