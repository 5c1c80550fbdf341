//! Trying and applying all of a version's objects.

use std::time::Duration;

use hibernal_bundle::{Contents, Manifest};
use kube::Client;
use tokio::time::{Instant, sleep, timeout};

use crate::health::Health;
use crate::order::{RBAC, Stage, in_order};
use crate::ready::Trial;
use crate::webhooks::{is_admitted, servers};
use crate::{Error, Objects};

/// How long a workstation may take over a push's objects. The device waits longer than this before it undoes them.
pub const APPLY_LIMIT: Duration = Duration::from_secs(120);

/// Asks the API server whether `client` could apply the bundle's objects, and changes nothing.
pub async fn check(client: &Client, bundle: &Contents) -> Result<(), Error> {
    Objects::new(client.clone(), &bundle.index.name).try_all(&bundle.manifests, bundle.index.version).await
}

/// Applies the objects of a push that the device has begun.
pub async fn apply(client: &Client, bundle: &Contents) -> Result<(), Error> {
    let mut objects = Objects::new(client.clone(), &bundle.index.name);
    let all = objects.apply_all(&bundle.manifests, bundle.index.version, APPLY_LIMIT);
    timeout(APPLY_LIMIT, all).await.map_err(|_| Error::Late(APPLY_LIMIT.as_secs()))?
}

/// Applies objects as version 0 of the bundle `name`, which no device records. A later install takes them over.
pub async fn apply_objects(client: &Client, name: &str, manifests: &[Manifest]) -> Result<(), Error> {
    Objects::new(client.clone(), name).apply_all(manifests, 0, 5 * APPLY_LIMIT).await
}

impl Objects {
    /// A strict dry run of every object, as far as one is possible before the bundle's own objects exist.
    pub async fn try_all(&mut self, manifests: &[Manifest], version: u64) -> Result<(), Error> {
        for manifest in in_order(manifests) {
            // The installed version's webhook may be the very thing that this one mends.
            if manifests.iter().any(|other| other.defines(manifest)) || is_admitted(manifests, manifest) {
                continue;
            }
            let brought = |other: &Manifest| {
                let role = &manifest.value()["roleRef"];
                (other.is("", "Namespace") && other.name() == manifest.namespace())
                    || (other.group_version().0 == RBAC && role["kind"] == other.kind() && role["name"] == other.name())
            };
            match self.send(manifest, version, true).await {
                Err(error) if error.api_code() == Some(404) && manifests.iter().any(brought) => {}
                result => drop(result?),
            }
        }
        Ok(())
    }

    /// Applies every object, and marks it as that of `version`. The bundle's webhooks have `limit` to answer.
    pub async fn apply_all(&mut self, manifests: &[Manifest], version: u64, limit: Duration) -> Result<(), Error> {
        self.apply_unadmitted(manifests, version).await?;
        self.apply_admitted(manifests, version, limit).await
    }

    /// Applies all but what waits for the bundle's webhooks. Programs come late, so that they start with all they need.
    pub async fn apply_unadmitted(&mut self, manifests: &[Manifest], version: u64) -> Result<(), Error> {
        let mut ordered = in_order(manifests);
        ordered.retain(|manifest| !is_admitted(manifests, manifest));
        ordered.sort_by_key(|manifest| matches!(Stage::of(manifest), Stage::Program | Stage::Webhook));
        for manifest in ordered {
            let (began, is_newly_defined) = (Instant::now(), manifests.iter().any(|other| other.defines(manifest)));
            while let Err(error) = self.send(manifest, version, false).await {
                if !(is_newly_defined && self.awaits_definition(&error, began).await) {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Applies each of the others as soon as its own webhooks answer, for one program may need another's resources.
    pub async fn apply_admitted(&mut self, manifests: &[Manifest], version: u64, limit: Duration) -> Result<(), Error> {
        let mut pending: Vec<_> = manifests.iter().filter(|manifest| is_admitted(manifests, manifest)).collect();
        let (start, mut trial) = (Instant::now(), Trial::default());
        while !pending.is_empty() {
            // First, because the API server takes a moment to act on a new webhook configuration.
            sleep(Duration::from_secs(1)).await;
            self.server.forget_kinds();
            let mut held = Vec::new();
            for &resource in &pending {
                held.extend(self.admit(manifests, resource, version).await?.map(|obstacle| (resource, obstacle)));
            }
            (held.len() < pending.len()).then(|| trial = Trial::default());
            if let Some((resource, obstacle)) = held.iter().min_by_key(|(_, it)| matches!(it, Health::Failing(_))) {
                let failed = |cause| Error::NotAdmitted { object: resource.to_string(), cause };
                trial.observe(obstacle, start.elapsed(), limit).map_err(failed)?;
            }
            pending = held.into_iter().map(|(resource, _)| resource).collect();
        }
        Ok(())
    }

    /// Applies `resource`, or says what is in the way.
    async fn admit(
        &mut self,
        manifests: &[Manifest],
        resource: &Manifest,
        version: u64,
    ) -> Result<Option<Health>, Error> {
        let operators = servers(manifests, resource);
        for operator in &operators {
            let because = |cause| format!("{operator} is not Ready: {cause}");
            match Health::of(operator, self.server.get(operator).await?.as_ref()) {
                Health::UnderWay(cause) => return Ok(Some(Health::UnderWay(because(cause)))),
                Health::Failing(cause) => return Ok(Some(Health::Failing(because(cause)))),
                Health::Ready { .. } | Health::Settled => {}
            }
        }
        match self.send(resource, version, false).await {
            Err(error) if error.is_missing() || error.api_code() >= Some(500) => {
                // A Pod may still be on its way.
                let obstacle = if operators.is_empty() { Health::UnderWay } else { Health::Failing };
                Ok(Some(obstacle(error.to_string())))
            }
            result => result.map(|_| None),
        }
    }

    /// The first object that does not bear this version's mark.
    pub async fn first_unapplied<'m>(
        &mut self,
        manifests: &[&'m Manifest],
        version: u64,
    ) -> Result<Option<&'m Manifest>, Error> {
        for manifest in manifests {
            if !self.is_applied(manifest, version).await? {
                return Ok(Some(manifest));
            }
        }
        Ok(None)
    }
}
