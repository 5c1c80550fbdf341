//! From an operator's `spec.module` to a file in the store.
//!
//! What an `oci://` URL meant for an operator is kept in `<data-dir>/tags/`, so that it restarts on the same
//! module, with or without a network.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use hibernal_api::{ModuleSource, WasmOperator};
use hibernal_bundle::{Digest, limits, persist};
use http::HeaderMap;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use oci_client::Reference;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::ledger::{read_json, write_json};
use crate::oci::{Repository, docker_login, parse_reference};
use crate::quota::sources;
use crate::{Delivery, Error, blocking};

/// The operator that a module is wanted for.
#[derive(Clone, Copy, Debug)]
pub struct Asker<'a> {
    /// Its namespace, which holds its pull secrets.
    pub namespace: &'a str,
    /// Its name.
    pub name: &'a str,
    /// A tag is looked up again only when this changes.
    pub revision: &'a str,
}

/// What a tag meant when an operator last asked.
#[derive(Serialize, Deserialize)]
struct Resolved {
    revision: String,
    module: Digest,
}

impl Delivery {
    /// The stored file and the digest of an operator's module, which is downloaded first if need be. The file has
    /// just been checked against the digest. `file://` URLs are the daemon's own business.
    pub async fn module(self: &Arc<Self>, source: &ModuleSource, asker: Asker<'_>) -> Result<(PathBuf, Digest), Error> {
        let digest = source.digest.as_deref().filter(|digest| !digest.is_empty()).map(str::parse).transpose()?;
        let url = source.url.as_deref().unwrap_or_default();
        let module = match digest {
            _ if url.starts_with("oci://") => self.pull(source, asker, url, digest).await?,
            _ if !url.is_empty() && !url.starts_with("https://") => {
                return Err(Error::Invalid("spec.module.url must begin with file://, https:// or oci://".into()));
            }
            None => {
                return Err(Error::Invalid("spec.module.digest is required, except with file:// and oci://".into()));
            }
            Some(digest) if url.is_empty() => {
                self.has_or_copies(digest).await.then_some(digest).ok_or(Error::MissingModule(digest))?
            }
            Some(digest) => {
                let url = url.parse().map_err(|error| Error::Invalid(format!("spec.module.url: {error}")))?;
                self.fetch(digest, &url, &HeaderMap::new()).await?
            }
        };
        Ok((self.store.module_path(module), module))
    }

    /// Whether this module is stored and undamaged.
    pub(crate) async fn has_module(&self, module: Digest) -> bool {
        let path = self.store.module_path(module);
        blocking(move || Digest::of_file(&path).ok()).await == Some(module)
    }

    async fn fetch(self: &Arc<Self>, module: Digest, url: &Url, headers: &HeaderMap) -> Result<Digest, Error> {
        let turn = self.turn(module).await;
        if !self.has_or_copies(module).await {
            let (file, path) =
                (self.download(&turn, url, headers, limits::MODULE).await?, self.store.module_path(module));
            blocking(move || persist(&file, &path)).await?;
        }
        Ok(module)
    }

    async fn pull(
        self: &Arc<Self>,
        source: &ModuleSource,
        asker: Asker<'_>,
        url: &str,
        expected: Option<Digest>,
    ) -> Result<Digest, Error> {
        let reference = parse_reference(url)?;
        let path = self.tag_path(asker.namespace, asker.name, url);
        let revision = asker.revision.to_owned();
        let file = path.clone();
        let mut before: Option<Resolved> = blocking(move || read_json(&file).ok().flatten()).await;
        if expected.is_none() && before.as_ref().is_none_or(|before| before.revision != revision) {
            before = self.copy_tag(&path, &revision).await.or(before);
        }
        let known = before.as_ref().filter(|before| before.revision == revision).map(|before| before.module);
        if let Some(module) = expected.or(known)
            && self.has_or_copies(module).await
        {
            return Ok(module);
        }

        let pulled = async {
            let plain_http = self.settings.plain_http_registries.iter().any(|host| host == reference.registry());
            let login = self.login(source, asker.namespace, &reference).await?;
            let mut repository = Repository::new(&self.web, reference.clone(), plain_http, login)?;
            let module = repository.module().await?;
            if let Some(expected) = expected.filter(|expected| *expected != module) {
                return Err(Error::Invalid(format!(
                    "{url} holds the module {module}, but spec.module.digest is {expected}"
                )));
            }
            let _pin = self.space.pin([module]);
            self.fetch(module, &repository.url("blobs", &module.to_string()), &repository.headers).await?;
            write_json(path, &Resolved { revision, module }).await?;
            Ok(module)
        };
        match (pulled.await, before.filter(|_| expected.is_none())) {
            (Err(error @ Error::Unreachable { .. }), Some(before)) if self.has_module(before.module).await => {
                tracing::warn!("{error}; {url} keeps meaning {}", before.module);
                Ok(before.module)
            }
            (pulled, _) => pulled,
        }
    }

    /// What the tag meant to another node for this revision, so that it keeps its meaning when the operator moves.
    async fn copy_tag(&self, path: &Path, revision: &str) -> Option<Resolved> {
        let ((nodes, view), theirs) = (self.company()?, format!("/files/tags/{}", path.file_name()?.display()));
        let answers = join_all(view.peers().filter(|peer| peer.available).map(|peer| nodes.get(peer, &theirs))).await;
        let found: Resolved =
            answers.into_iter().flatten().flatten().find(|tag: &Resolved| tag.revision == revision)?;
        write_json(path.to_owned(), &found).await.unwrap_or_else(|error| tracing::warn!("{error}"));
        Some(found)
    }

    /// The first login for this registry in the operator's pull secrets.
    async fn login(
        &self,
        source: &ModuleSource,
        namespace: &str,
        reference: &Reference,
    ) -> Result<Option<String>, Error> {
        for name in source.pull_secrets.iter().map(|secret| &secret.name) {
            let invalid = |problem| Error::Invalid(format!("the pull secret {name:?} {problem}"));
            // The name goes into a request path, which must not leave the operator's namespace.
            if name.starts_with('.') || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.') {
                return Err(invalid("is not a Secret's name"));
            }
            let secret = Api::<Secret>::namespaced(self.identities.daemon()?, namespace).get(name).await;
            let data = secret.map_err(Error::api(format!("read the pull secret {name:?}")))?.data.unwrap_or_default();
            let login = data.get(".dockerconfigjson").and_then(|config| docker_login(&config.0, reference).ok());
            let problem = "has no valid .dockerconfigjson; make it with `kubectl create secret docker-registry`";
            if let Some(login) = login.ok_or_else(|| invalid(problem))? {
                return Ok(Some(login));
            }
        }
        Ok(None)
    }

    fn tag_path(&self, namespace: &str, name: &str, url: &str) -> PathBuf {
        let key = format!("{namespace}/{name}/{url}");
        self.settings.data_dir.join("tags").join(format!("{}.json", Digest::of(key.as_bytes()).hex()))
    }

    /// The modules that these operators' tags mean. A tag that no operator has, and whose module is gone, is forgotten.
    pub(crate) fn tags_in_use(&self, operators: &[WasmOperator]) -> Vec<Digest> {
        let paths = |operator: &WasmOperator| {
            let (namespace, name) = (operator.namespace().unwrap_or_default(), operator.name_any());
            let urls = sources(operator).filter_map(|source| source.url);
            urls.map(|url| self.tag_path(&namespace, &name, &url)).collect::<Vec<_>>()
        };
        let used: Vec<_> = operators.iter().flat_map(paths).collect();
        let mut modules = Vec::new();
        for entry in fs::read_dir(self.settings.data_dir.join("tags")).into_iter().flatten().flatten() {
            match read_json::<Resolved>(&entry.path()) {
                Ok(Some(tag)) if used.contains(&entry.path()) => modules.push(tag.module),
                Ok(Some(tag)) if !self.store.contains(tag.module) => drop(fs::remove_file(entry.path())),
                _ => {}
            }
        }
        modules
    }
}
