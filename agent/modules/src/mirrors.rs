//! Where a registry's repositories are looked for: at its mirrors in turn, and then at the registry itself.

use std::str::FromStr;

use hibernal_bundle::oci::Reference;
use url::{Position, Url};

use crate::Error;

/// A server that stands in for a registry. It is read from `REGISTRY=URL`.
#[derive(Clone, Debug)]
pub struct Mirror {
    /// `*` is every registry that has no mirror of its own.
    registry: String,
    url: Url,
}

impl FromStr for Mirror {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.split_once('=').and_then(|(registry, url)| Some((registry, url.parse::<Url>().ok()?)));
        let parsed = parsed.filter(|(_, url)| matches!(url.scheme(), "http" | "https") && url.username().is_empty());
        let (registry, url) = parsed.ok_or("write it like docker.io=https://mirror.example.com, with no login")?;
        Ok(Self { registry: registry.into(), url })
    }
}

/// How registries are reached.
#[derive(Clone, Debug, Default)]
pub struct Registries {
    /// Those that are spoken to without TLS.
    pub plain_http: Vec<String>,
    /// In the order in which they are tried.
    pub mirrors: Vec<Mirror>,
}

/// One server that may have a repository.
pub(crate) struct Source {
    /// What is wanted, under this server's name. That keeps a registry's login from its mirrors.
    pub(crate) reference: Reference,
    /// The repository's URL.
    pub(crate) base: Url,
}

impl Registries {
    /// As in containerd, a mirror's path takes the place of `/v2`, and `ns` tells it which registry is meant.
    pub(crate) fn mirrors_of(&self, wanted: &Reference) -> Vec<Source> {
        let of = |registry| self.mirrors.iter().filter(move |mirror| mirror.registry == registry);
        let registry = if of(wanted.registry()).next().is_some() { wanted.registry() } else { "*" };
        let source = |Mirror { url, .. }: &Mirror| {
            let (host, repository) = (url[Position::BeforeHost..Position::AfterPort].into(), wanted.repository());
            let prefix = Some(url.path().trim_end_matches('/')).filter(|path| !path.is_empty()).unwrap_or("/v2");
            let mut base = url.clone();
            base.set_path(&format!("{prefix}/{repository}/"));
            if host != wanted.registry() {
                base.query_pairs_mut().append_pair("ns", wanted.registry());
            }
            // The name under which the mirror grants access.
            let repository = base.path().trim_start_matches("/v2/").trim_matches('/').into();
            let reference = match wanted.digest() {
                Some(digest) => Reference::with_digest(host, repository, digest.into()),
                None => Reference::with_tag(host, repository, wanted.tag().unwrap_or("latest").into()),
            };
            Source { reference, base }
        };
        of(registry).map(source).collect()
    }

    pub(crate) fn origin_of(&self, wanted: &Reference) -> Result<Source, Error> {
        let scheme = if self.plain_http.iter().any(|host| host == wanted.registry()) { "http" } else { "https" };
        let base = format!("{scheme}://{}/v2/{}/", wanted.resolve_registry(), wanted.repository());
        let base = base.parse().map_err(|error| Error::Invalid(format!("{base:?} is not a URL: {error}")))?;
        Ok(Source { reference: wanted.clone(), base })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_has_its_own_mirrors_or_else_the_common_ones() {
        let mirrors = ["a.test=http://a.test", "a.test=https://m.test:5000/v2/hub/", "*=https://all.test"];
        let registries = Registries { mirrors: mirrors.map(|it| it.parse().unwrap()).into(), ..Default::default() };
        let tried = |wanted: &str| {
            let sources = registries.mirrors_of(&wanted.parse().unwrap());
            Vec::from_iter(sources.iter().map(|source| format!("{} {}", source.reference, source.base)))
        };
        let own =
            ["a.test/x/y:v1 http://a.test/v2/x/y/", "m.test:5000/hub/x/y:v1 https://m.test:5000/v2/hub/x/y/?ns=a.test"];
        assert_eq!(tried("a.test/x/y:v1"), own);
        assert_eq!(tried("b.test/y:v1"), ["all.test/y:v1 https://all.test/v2/y/?ns=b.test"]);
        for wrong in ["a.test", "a.test=m.test", "a.test=ftp://m.test", "a.test=https://me:secret@m.test"] {
            assert!(wrong.parse::<Mirror>().is_err(), "{wrong}");
        }
    }
}
