//! Copies of the other nodes' modules and compiled code.
//!
//! A module is checked against its digest. Compiled code runs outside the sandbox, so another node's word is not
//! enough: it comes with a *proof*, the beginning of the bundle that brought it, whose index this node checks against
//! its own trusted keys. Code that another node compiled is never copied.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hibernal_base::file::persist;
use hibernal_base::{Digest, layout};
use hibernal_bundle::{Blob, Code, Error as BundleError, Index, Store, Trust, limits, read_index};
use hibernal_cluster::Member;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::disk::blocking;
use crate::{Error, INVENTORY_PATH, Peers, Quota, proofs};

/// The files that a node offers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Files {
    modules: Vec<Blob>,
    /// Each with its proof.
    code: Vec<(Code, Blob)>,
    /// The modules that were pushed lately, and how long ago. An operator may be about to name them.
    recent: BTreeMap<Digest, Duration>,
}

/// The part of a node's inventory that is read here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Inventory {
    files: Files,
}

/// Which modules to copy.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Those of bundles and of recent pushes.
    Recent,
    /// Also those that operators name, which takes a list of them.
    All,
    /// This one, which is absent or damaged here.
    Only(Digest),
}

/// Offers this node's files, and copies those of the others.
pub struct Replicas {
    pub(crate) data_dir: PathBuf,
    pub(crate) trust: Trust,
    pub(crate) engine: String,
    pub(crate) store: Store,
    pub(crate) quota: Arc<Quota>,
    pub(crate) peers: Peers,
    /// The files that a node was asked for, and that were not what it had said. Held while files are being copied.
    pub(crate) rejected: tokio::sync::Mutex<HashSet<(String, Digest)>>,
}

impl Replicas {
    /// Whether this processor can run the code, under this version of the daemon or under another.
    pub(crate) fn suits_processor(&self, code: &Code) -> bool {
        code.engine.split('.').next() == self.engine.split('.').next()
    }

    /// What this node offers. It reads the disk.
    pub fn files(&self) -> Files {
        let modules = self.store.list().unwrap_or_default().into_iter().filter(|file| file.engine.is_none());
        let is_stored = |code: &Code| {
            fs::metadata(self.store.code_path(code.module, &code.engine)).is_ok_and(|it| it.len() == code.file.size)
        };
        let proven = |(_, proof, index): (_, Blob, Option<Index>)| {
            index.into_iter().flat_map(|index| index.code).filter(is_stored).map(move |code| (code, proof))
        };
        Files {
            modules: modules.map(|file| Blob { digest: file.module, size: file.size }).collect(),
            code: proofs::all(&self.data_dir, &self.trust).flat_map(proven).collect(),
            recent: self.quota.recent(),
        }
    }

    /// Whether this module is stored and undamaged.
    pub(crate) async fn has(&self, module: Digest) -> bool {
        let path = self.store.module_path(module);
        blocking(move || Digest::of_file(&path).ok()).await == Some(module)
    }

    /// The same, if need be after copying it from another node.
    pub async fn has_or_copies(&self, module: Digest) -> bool {
        let stored = self.has(module).await;
        if stored || self.peers.present().is_none() {
            return stored;
        }
        let (inventories, _) = self.peers.ask::<Inventory>(INVENTORY_PATH).await;
        let offers: Vec<_> = inventories.iter().map(|(peer, inventory)| (peer, &inventory.files)).collect();
        if let Err(error) = Box::pin(self.copy(&offers, Scope::Only(module))).await {
            tracing::warn!("cannot copy module {module}: {error}");
        }
        self.has(module).await
    }

    /// Copies what this node lacks of these nodes' files.
    pub async fn copy(&self, offers: &[(&Member, &Files)], scope: Scope) -> Result<(), Error> {
        let mut rejected = self.rejected.lock().await;
        let wanted = self.wanted(offers, scope).await?;
        if scope == Scope::All {
            rejected.clear();
        }
        let (_pin, mut outcome) = (self.quota.pin(wanted.iter().copied()), Ok(()));
        // Code first: an operator starts as soon as its module is here, and would have it compiled.
        for (peer, files) in offers {
            for (code, proof) in files.code.iter().filter(|(code, _)| wanted.contains(&code.module)) {
                let (offer, path) =
                    ((peer.name.clone(), code.file.digest), self.store.code_path(code.module, &code.engine));
                if self.suits_processor(code) && !path.exists() && !rejected.contains(&offer) {
                    let copied = self.copy_code(peer, code, *proof).await;
                    outcome = outcome.and(copied.map(|sound| rejected.extend((!sound).then_some(offer))));
                }
            }
        }
        for (peer, files) in offers {
            for module in files.modules.iter().filter(|module| wanted.contains(&module.digest)) {
                let (offer, name) = ((peer.name.clone(), module.digest), layout::module_file(module.digest));
                let stored = match scope {
                    Scope::Only(module) => self.has(module).await,
                    _ => self.store.contains(module.digest),
                };
                if !stored && !rejected.contains(&offer) {
                    let copied = self.copy_file(peer, (layout::MODULES, &name), *module, limits::MODULE).await;
                    outcome = outcome.and(copied.map(|sound| rejected.extend((!sound).then_some(offer))));
                }
            }
        }
        outcome
    }

    async fn wanted(&self, offers: &[(&Member, &Files)], scope: Scope) -> Result<HashSet<Digest>, Error> {
        if let Scope::Only(module) = scope {
            return Ok(HashSet::from([module]));
        }
        let mut lacking = false;
        for (_, files) in offers {
            for module in files.modules.iter().filter(|module| !self.store.contains(module.digest)) {
                files.recent.get(&module.digest).inspect(|age| self.quota.spare(module.digest, **age));
                lacking = true;
            }
        }
        let operators = if lacking && scope == Scope::All { self.quota.operators().await? } else { Vec::new() };
        let quota = self.quota.clone();
        let mut needed = blocking(move || quota.in_use(&operators)).await?;
        needed.extend(self.quota.recent().into_keys());
        Ok(needed)
    }

    /// Returns whether the code was what a trusted key had signed.
    async fn copy_code(&self, peer: &Member, code: &Code, proof: Blob) -> Result<bool, Error> {
        let name = proof.digest.hex();
        let Some(file) = self.receive(peer, (proofs::FOLDER, &name), proof, proofs::LARGEST).await? else {
            return Ok(false);
        };
        let index = file.reopen().map_err(BundleError::Read).and_then(|file| read_index(file, &self.trust));
        if !index.as_ref().is_ok_and(|index| index.code.contains(code)) {
            let cause = index.err().map_or("its bundle does not list it".into(), |error| error.to_string());
            tracing::warn!("node {:?} has code for {} that this node does not trust: {cause}", peer.name, code.module);
            return Ok(false);
        }
        let path = self.data_dir.join(proofs::FOLDER).join(name);
        blocking(move || persist(file.path(), &path)).await?;
        self.copy_file(peer, (layout::CODE, &layout::code_file(code.module, &code.engine)), code.file, limits::CODE)
            .await
    }

    /// Stores a file under the name that it has on the other node. Returns whether it was the one `expected`.
    async fn copy_file(
        &self,
        peer: &Member,
        (folder, name): (&str, &str),
        expected: Blob,
        limit: u64,
    ) -> Result<bool, Error> {
        let Some(file) = self.receive(peer, (folder, name), expected, limit).await? else { return Ok(false) };
        let path = self.data_dir.join(folder).join(name);
        blocking(move || persist(file.path(), &path)).await?;
        tracing::info!("copied {folder}/{name} from node {:?}", peer.name);
        Ok(true)
    }

    async fn receive(
        &self,
        peer: &Member,
        (folder, name): (&str, &str),
        blob: Blob,
        limit: u64,
    ) -> Result<Option<NamedTempFile>, Error> {
        let Some(nodes) = &self.peers.0 else { return Ok(None) };
        BundleError::check_size(name, blob.size, limit)?;
        let (_room, file) = (self.quota.reserve(blob.size).await?, self.store.incoming()?);
        let sound = hibernal_cluster::files::fetch(nodes, peer, (folder, name), blob, file.path()).await?;
        if !sound {
            tracing::warn!("{folder}/{name} of node {:?} is gone or damaged", peer.name);
        }
        Ok(sound.then_some(file))
    }
}
