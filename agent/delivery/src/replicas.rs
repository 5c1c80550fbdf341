//! Copies of the other nodes' modules and compiled code.
//!
//! A module is checked against its digest. Compiled code runs outside the sandbox, so another node's word is not
//! enough: it comes with a *proof*, the beginning of the bundle that brought it, whose index this node checks against
//! its own trusted keys. Code that another node compiled is never copied.
//!
//! ```text
//! <data-dir>/proofs/<sha256>   a bundle file, cut off after its signature
//! ```

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hibernal_bundle::{Blob, Code, Digest, Error as FileError, Index, limits, persist, read_index, write_atomically};
use hibernal_cluster::{Member, Nodes};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::agreement::{Stock, stocks};
use crate::{Delivery, Error, blocking};

/// No bundle's signature lies further in.
const LARGEST_PROOF: u64 = 4 * limits::INDEX;

/// The files that a node offers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Files {
    modules: Vec<Blob>,
    /// Each with its proof.
    code: Vec<(Code, Blob)>,
    /// The modules that were pushed lately, and how long ago. An operator may be about to name them.
    recent: BTreeMap<Digest, Duration>,
}

/// Which modules to copy.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// Those of bundles and of recent pushes.
    Recent,
    /// Also those that operators name, which takes a list of them.
    All,
    /// This one, which is absent or damaged here.
    Only(Digest),
}

/// The files that a node was asked for, and that were not what it had said. Held while files are being copied.
pub(crate) type Duds = tokio::sync::Mutex<HashSet<(String, Digest)>>;

fn code_name(code: &Code) -> String {
    format!("{}-{}.cwasm", code.module.hex(), code.engine)
}

impl Delivery {
    fn folder(&self, name: &str) -> PathBuf {
        self.settings.data_dir.join(name)
    }

    pub(crate) fn offer_files(&self, nodes: &Nodes) {
        ["modules", "code", "proofs", "tags"].iter().for_each(|shelf| nodes.offer(shelf, self.folder(shelf)));
    }

    /// Whether this processor can run the code, under this version of the daemon or under another.
    pub(crate) fn suits_processor(&self, code: &Code) -> bool {
        code.engine.split('.').next() == self.settings.engine_id.split('.').next()
    }

    /// Each proof's path and bytes, and its index if that is signed by a trusted key.
    fn proofs(&self) -> impl Iterator<Item = (PathBuf, Blob, Option<Index>)> {
        fs::read_dir(self.folder("proofs")).into_iter().flatten().flatten().filter_map(|entry| {
            let bytes = fs::read(entry.path()).ok()?;
            let blob = Blob { digest: Digest::of(&bytes), size: bytes.len() as u64 };
            Some((entry.path(), blob, read_index(&bytes[..], &self.settings.trust).ok()))
        })
    }

    /// Keeps the proof of a verified bundle's code, and drops those whose modules are gone.
    pub(crate) fn keep_proof(&self, bundle: &Path) -> Result<(), FileError> {
        for (path, _, index) in self.proofs() {
            if !index.is_some_and(|index| index.code.iter().any(|code| self.store.contains(code.module))) {
                let _ = fs::remove_file(path);
            }
        }
        let mut head = Vec::new();
        crate::admit::open(bundle)?.take(LARGEST_PROOF).read_to_end(&mut head).map_err(FileError::Read)?;
        let lengths = (10..=LARGEST_PROOF.ilog2()).map(|bits| head.len().min(1 << bits));
        let mut cuts = lengths.map(|length| &head[..length]);
        let proof = cuts.find(|cut| read_index(*cut, &self.settings.trust).is_ok()).ok_or(FileError::Truncated)?;
        let (folder, name) = (self.folder("proofs"), Digest::of(proof).hex());
        fs::create_dir_all(&folder).map_err(FileError::file("create", &folder))?;
        if folder.join(&name).exists() { Ok(()) } else { write_atomically(&folder.join(name), proof) }
    }

    pub(crate) fn files(&self) -> Files {
        let modules = self.store.list().unwrap_or_default().into_iter().filter(|file| file.engine.is_none());
        let is_stored = |code: &Code| {
            fs::metadata(self.folder("code").join(code_name(code))).is_ok_and(|file| file.len() == code.file.size)
        };
        let proven = |(_, proof, index): (_, Blob, Option<Index>)| {
            index.into_iter().flat_map(|index| index.code).filter(is_stored).map(move |code| (code, proof))
        };
        Files {
            modules: modules.map(|file| Blob { digest: file.module, size: file.size }).collect(),
            code: self.proofs().flat_map(proven).collect(),
            recent: self.space.recent(),
        }
    }

    /// Whether this module is stored and undamaged, if need be after copying it from another node.
    pub(crate) async fn has_or_copies(self: &Arc<Self>, module: Digest) -> bool {
        if self.has_module(module).await {
            return true;
        }
        let Some((nodes, view)) = self.company() else { return false };
        let (stocks, _) = stocks(nodes, &view).await;
        if let Err(error) = Box::pin(self.copy_files(nodes, &stocks, Reach::Only(module))).await {
            tracing::warn!("cannot copy module {module}: {error}");
        }
        self.has_module(module).await
    }

    pub(crate) async fn copy_files(
        self: &Arc<Self>,
        nodes: &Arc<Nodes>,
        stocks: &[(&Member, Stock)],
        reach: Reach,
    ) -> Result<(), Error> {
        let mut duds = self.duds.lock().await;
        let wanted = match reach {
            Reach::Only(module) => HashSet::from([module]),
            Reach::Recent | Reach::All => {
                let offered = stocks.iter().flat_map(|(_, stock)| stock.files.modules.iter().map(move |m| (stock, m)));
                let mut lacking = false;
                for (stock, module) in offered.filter(|(_, module)| !self.store.contains(module.digest)) {
                    stock.files.recent.get(&module.digest).inspect(|age| self.space.spare(module.digest, **age));
                    lacking = true;
                }
                let operators = if lacking && reach == Reach::All { self.operators().await? } else { Vec::new() };
                let this = self.clone();
                let mut needed = blocking(move || this.in_use(&operators)).await?;
                needed.extend(self.space.recent().into_keys());
                needed
            }
        };
        if reach == Reach::All {
            duds.clear();
        }
        let (_pin, mut outcome) = (self.space.pin(wanted.iter().copied()), Ok(()));

        // Code first: an operator starts as soon as its module is here, and would have it compiled.
        for (peer, stock) in stocks {
            for (code, proof) in stock.files.code.iter().filter(|(code, _)| wanted.contains(&code.module)) {
                let dud = (peer.name.clone(), code.file.digest);
                if self.suits_processor(code)
                    && !self.folder("code").join(code_name(code)).exists()
                    && !duds.contains(&dud)
                {
                    let copied = Copier { delivery: self, nodes, peer }.code(code, *proof).await;
                    outcome = outcome.and(copied.map(|sound| duds.extend((!sound).then_some(dud))));
                }
            }
        }
        for (peer, stock) in stocks {
            for module in stock.files.modules.iter().filter(|module| wanted.contains(&module.digest)) {
                let dud = (peer.name.clone(), module.digest);
                let stored = match reach {
                    Reach::Only(module) => self.has_module(module).await,
                    _ => self.store.contains(module.digest),
                };
                if !stored && !duds.contains(&dud) {
                    let name = format!("{}.wasm", module.digest.hex());
                    let copied =
                        Copier { delivery: self, nodes, peer }.file("modules", &name, *module, limits::MODULE).await;
                    outcome = outcome.and(copied.map(|sound| duds.extend((!sound).then_some(dud))));
                }
            }
        }
        outcome
    }
}

/// Copies files from one other node.
struct Copier<'a> {
    delivery: &'a Arc<Delivery>,
    nodes: &'a Arc<Nodes>,
    peer: &'a Member,
}

impl Copier<'_> {
    /// Returns whether the code was what a trusted key had signed.
    async fn code(&self, code: &Code, proof: Blob) -> Result<bool, Error> {
        let proof_name = proof.digest.hex();
        let Some(file) = self.receive("proofs", &proof_name, proof, LARGEST_PROOF).await? else { return Ok(false) };
        let index = file.reopen().map_err(FileError::Read).and_then(|file| read_index(file, self.delivery.trust()));
        if !index.as_ref().is_ok_and(|index| index.code.contains(code)) {
            let cause = index.err().map_or("its bundle does not list it".into(), |error| error.to_string());
            let (node, module) = (&self.peer.name, code.module);
            tracing::warn!("node {node:?} has code for {module} that this node does not trust: {cause}");
            return Ok(false);
        }
        let path = self.delivery.folder("proofs").join(proof_name);
        blocking(move || persist(file.path(), &path)).await?;
        self.file("code", &code_name(code), code.file, limits::CODE).await
    }

    /// Stores a file under the name that it has on the other node. Returns whether it was the one `expected`.
    async fn file(&self, shelf: &str, name: &str, expected: Blob, limit: u64) -> Result<bool, Error> {
        let Some(file) = self.receive(shelf, name, expected, limit).await? else { return Ok(false) };
        let path = self.delivery.folder(shelf).join(name);
        blocking(move || persist(file.path(), &path)).await?;
        tracing::info!("copied {shelf}/{name} from node {:?}", self.peer.name);
        Ok(true)
    }

    async fn receive(&self, shelf: &str, name: &str, blob: Blob, limit: u64) -> Result<Option<NamedTempFile>, Error> {
        FileError::check_size(name, blob.size, limit)?;
        let (_room, file) = (self.delivery.reserve(blob.size).await?, self.delivery.store.incoming()?);
        let sound = self.nodes.fetch(self.peer, (shelf, name), blob, file.path()).await?;
        if !sound {
            tracing::warn!("{shelf}/{name} of node {:?} is gone or damaged", self.peer.name);
        }
        Ok(sound.then_some(file))
    }
}
