//! From an operator's `spec.module` to a file in the store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hibernal_api::{ModuleSource, RequestError};
use hibernal_base::Digest;
use hibernal_base::file::persist;
use hibernal_bundle::limits;
use hibernal_bundle::oci::{Reference, docker_logins, parse_reference};
use http::HeaderMap;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use url::Url;

use crate::disk::{blocking, read_json, write_json};
use crate::mirrors::Source;
use crate::quota::Pin;
use crate::registry::Repository;
use crate::tags::{self, Resolved};
use crate::{Downloads, Error, Registries, Replicas};

/// The operator that a module is wanted for.
#[derive(Clone, Copy, Debug)]
pub struct Requester<'a> {
    /// Its namespace, which holds its pull secrets.
    pub namespace: &'a str,
    /// Its name.
    pub name: &'a str,
    /// A tag is looked up again only when this changes.
    pub revision: &'a str,
}

/// Finds the modules that operators name.
pub struct Resolver {
    pub(crate) downloads: Arc<Downloads>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) registries: Registries,
    pub(crate) client: Client,
}

impl Resolver {
    /// The stored file and the digest of an operator's module, which is downloaded first if need be. The file has
    /// just been checked against the digest. `file://` URLs are the caller's own business.
    pub async fn module(&self, source: &ModuleSource, requester: Requester<'_>) -> Result<(PathBuf, Digest), Error> {
        let digest = source.digest.as_deref().filter(|digest| !digest.is_empty()).map(str::parse).transpose()?;
        let url = source.url.as_deref().unwrap_or_default();
        let module = match digest {
            _ if url.starts_with("oci://") => self.pull(source, requester, url, digest).await?,
            _ if !url.is_empty() && !url.starts_with("https://") => {
                return Err(Error::Invalid("spec.module.url must begin with file://, https:// or oci://".into()));
            }
            None => {
                return Err(Error::Invalid("spec.module.digest is required, except with file:// and oci://".into()));
            }
            Some(digest) if url.is_empty() => {
                self.replicas.has_or_copies(digest).await.then_some(digest).ok_or(Error::Missing(digest))?
            }
            Some(digest) => {
                let url = url.parse().map_err(|error| Error::Invalid(format!("spec.module.url: {error}")))?;
                self.fetch(digest, &url, &HeaderMap::new()).await?
            }
        };
        Ok((self.replicas.store.module_path(module), module))
    }

    async fn fetch(&self, module: Digest, url: &Url, headers: &HeaderMap) -> Result<Digest, Error> {
        let turn = self.downloads.turn(module).await;
        if !self.replicas.has_or_copies(module).await {
            let (file, path) = (
                self.downloads.download(&turn, url, headers, limits::MODULE).await?,
                self.replicas.store.module_path(module),
            );
            blocking(move || persist(&file, &path)).await?;
        }
        Ok(module)
    }

    async fn pull(
        &self,
        source: &ModuleSource,
        requester: Requester<'_>,
        url: &str,
        expected: Option<Digest>,
    ) -> Result<Digest, Error> {
        let reference = parse_reference(url).map_err(|error| Error::Invalid(error.to_string()))?;
        let path = tags::path(&self.replicas.data_dir, requester.namespace, requester.name, url);
        let revision = requester.revision.to_owned();
        let file = path.clone();
        let mut before: Option<Resolved> = blocking(move || read_json(&file).ok().flatten()).await;
        if expected.is_none() && before.as_ref().is_none_or(|before| before.revision != revision) {
            before = self.copy_tag(&path, &revision).await.or(before);
        }
        let known = before.as_ref().filter(|before| before.revision == revision).map(|before| before.module);
        if let Some(module) = expected.or(known)
            && self.replicas.has_or_copies(module).await
        {
            return Ok(module);
        }

        let pulled = async {
            let (module, _pin) = self.pull_anywhere(source, requester.namespace, &reference, expected).await?;
            write_json(path, &Resolved { revision, module }).await?;
            Ok(module)
        };
        match (pulled.await, before.filter(|_| expected.is_none())) {
            (Err(error @ Error::Unreachable { .. }), Some(before)) if self.replicas.has(before.module).await => {
                tracing::warn!("{error}; {url} keeps meaning {}", before.module);
                Ok(before.module)
            }
            (pulled, _) => pulled,
        }
    }

    /// What the tag meant to another node for this revision, so that it keeps its meaning when the operator moves.
    async fn copy_tag(&self, path: &Path, revision: &str) -> Option<Resolved> {
        let theirs = format!("/files/{}/{}", tags::FOLDER, path.file_name()?.display());
        let (answers, _) = self.replicas.peers.ask::<Resolved>(&theirs).await;
        let (_, found) = answers.into_iter().find(|(_, tag)| tag.revision == revision)?;
        write_json(path.to_owned(), &found).await.unwrap_or_else(|error| tracing::warn!("{error}"));
        Some(found)
    }

    async fn pull_anywhere(
        &self,
        source: &ModuleSource,
        namespace: &str,
        reference: &Reference,
        expected: Option<Digest>,
    ) -> Result<(Digest, Pin), Error> {
        for mirror in self.registries.mirrors_of(reference) {
            match self.pull_from(source, namespace, &mirror, expected).await {
                Err(error) => tracing::warn!("a mirror did not give oci://{reference}: {error}"),
                pulled => return pulled,
            }
        }
        self.pull_from(source, namespace, &self.registries.origin_of(reference)?, expected).await
    }

    /// Tries each login in turn.
    async fn pull_from(
        &self,
        source: &ModuleSource,
        namespace: &str,
        server: &Source,
        expected: Option<Digest>,
    ) -> Result<(Digest, Pin), Error> {
        let (logins, unusable) = self.logins(source, namespace, &server.reference).await;
        let mut logins = logins.into_iter();
        let mut pulled = self.pull_as(server, logins.next(), expected).await;
        // A registry answers a wrong login with 401, 403 or 404.
        while let (Err(Error::Download { .. } | Error::Unauthorized { .. }), Some(login)) = (&pulled, logins.next()) {
            pulled = self.pull_as(server, Some(login), expected).await;
        }
        match (pulled, unusable) {
            (Err(Error::Download { .. } | Error::Unauthorized { .. }), Some(secret)) => Err(secret),
            (pulled, _) => pulled,
        }
    }

    async fn pull_as(
        &self,
        server: &Source,
        login: Option<String>,
        expected: Option<Digest>,
    ) -> Result<(Digest, Pin), Error> {
        let (reference, mut repository) = (&server.reference, Repository::new(&self.downloads.web, server, login));
        let module = repository.module().await?;
        if let Some(expected) = expected.filter(|expected| *expected != module) {
            return Err(Error::Invalid(format!(
                "oci://{reference} holds the module {module}, but spec.module.digest is {expected}"
            )));
        }
        let (pin, url, mut reached) =
            (self.replicas.quota.pin([module]), repository.url("blobs", &module.to_string()), None);
        loop {
            let fetched = self.fetch(module, &url, &repository.headers).await;
            // A token may last for less time than a slow link needs. It is renewed for as long as that helps.
            let received = Some(self.downloads.received(module).await);
            if !matches!(fetched, Err(Error::Unauthorized { .. }))
                || std::mem::replace(&mut reached, received) >= received
            {
                return fetched.map(|module| (module, pin));
            }
            repository.renew().await?;
        }
    }

    /// The logins for this registry in the operator's pull secrets, in their order, and why one of those is of no use.
    async fn logins(
        &self,
        source: &ModuleSource,
        namespace: &str,
        reference: &Reference,
    ) -> (Vec<String>, Option<Error>) {
        let (mut logins, mut unusable) = (Vec::new(), None);
        for secret in &source.pull_secrets {
            match self.logins_in(namespace, &secret.name, reference).await {
                Ok(found) => logins.extend(found),
                Err(error) => unusable = unusable.or(Some(error)),
            }
        }
        (logins, unusable)
    }

    async fn logins_in(&self, namespace: &str, name: &str, reference: &Reference) -> Result<Vec<String>, Error> {
        let invalid = |problem| Error::Invalid(format!("the pull secret {name:?} {problem}"));
        // The name goes into a request path, which must not leave the operator's namespace.
        if !hibernal_base::name::is_subdomain(name) {
            return Err(invalid("is not a Secret's name"));
        }
        let secret = Api::<Secret>::namespaced(self.client.clone(), namespace).get(name).await;
        let data = secret.map_err(RequestError::to(format!("read the pull secret {name:?}")))?.data.unwrap_or_default();
        let config = data.get(".dockerconfigjson").or(data.get(".dockercfg"));
        let logins = config.and_then(|config| docker_logins(&config.0, reference).ok());
        logins.ok_or_else(|| {
            invalid("has no valid .dockerconfigjson; make it with `kubectl create secret docker-registry`")
        })
    }
}
