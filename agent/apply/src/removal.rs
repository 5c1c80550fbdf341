//! Taking objects away: those that a version drops, and those of a version that is undone.

use std::collections::BTreeSet;
use std::time::Duration;

use hibernal_bundle::Manifest;
use tokio::time::{Instant, sleep};

use crate::objects::is_staying;
use crate::order::{Stage, in_order, reference};
use crate::server::absent_if_missing;
use crate::{Error, Objects, Snapshot, items};

/// How long an undo waits for finalizers, once with each version's operators.
const UNDO_PATIENCE: Duration = Duration::from_secs(15);

impl Objects {
    /// What `old` has and `new` has not, in the order in which it is deleted.
    pub async fn dropped(&mut self, old: &[Manifest], new: &[Manifest]) -> Result<Vec<Manifest>, Error> {
        let (kept, mut dropped): (BTreeSet<_>, _) = (new.iter().map(Manifest::key).collect(), Vec::new());
        for old in in_order(old).into_iter().rev().filter(|old| !kept.contains(&old.key())) {
            // A namespace is part of what names an object only if its kind has namespaces.
            let has_namesake =
                new.iter().any(|new| new.is(old.group_version().0, old.kind()) && new.name() == old.name());
            if !has_namesake
                || absent_if_missing(self.server.any_version(old).await)?.is_some_and(|it| it.is_namespaced)
            {
                dropped.push(reference(old));
            }
        }
        Ok(dropped)
    }

    /// Whether deleting the object sets a program to work, which must therefore outlast it.
    pub async fn needs_finalizing(&mut self, object: &Manifest) -> Result<bool, Error> {
        let can_be_finalized = matches!(Stage::of(object), Stage::Support | Stage::Resource);
        let live = if can_be_finalized { self.own(object).await? } else { None };
        Ok(live.is_some_and(|(live, stays)| !stays && items(&live["metadata"]["finalizers"]).len() > 0))
    }

    /// Deletes the resources among `objects`, waits up to `patience` until they are gone, and only then deletes the
    /// programs and the rights that may be needed for that.
    pub async fn prune(&mut self, objects: &[&Manifest], patience: Duration) -> Result<(), Error> {
        let (resources, others) = self.resources_first(objects).await?;
        self.delete_all(&resources, patience).await?;
        self.delete_all(&others, patience).await
    }

    /// Puts every object back as it was. One that it cannot does not keep it from the others.
    pub async fn undo(&mut self, before: &[Snapshot]) -> Result<(), Error> {
        let mut before: Vec<_> = before.iter().collect();
        before.sort_by_key(|snapshot| Stage::of(&snapshot.object));
        let created: Vec<_> = before.iter().rev().filter(|it| it.live.is_none()).map(|it| &it.object).collect();
        // A conversion webhook that is down hides them, and putting its definition back cures that.
        let (resources, others) = match self.resources_first(&created).await {
            Ok(parts) => parts,
            Err(_) => (Vec::new(), created),
        };
        // The failed version's operators may be unable to finalize them, so this is tried again below.
        let _ = self.delete_all(&resources, UNDO_PATIENCE).await;
        let mut errors = Vec::from_iter(self.delete_all(&others, UNDO_PATIENCE).await.err());
        let has_definitions = before.iter().any(|snapshot| snapshot.object.is_definition());
        for (object, live) in before.iter().filter_map(|it| Some((&it.object, it.live.as_ref()?))) {
            let began = Instant::now();
            while let Err(error) = self.restore(object, live).await {
                if !(has_definitions && self.awaits_definition(&error, began).await) {
                    errors.push(error);
                    break;
                }
            }
            object.is_definition().then(|| self.server.forget_kinds());
        }
        errors.extend(self.delete_all(&resources, UNDO_PATIENCE).await.err());
        worst(errors)
    }

    async fn resources_first<'m>(
        &mut self,
        objects: &[&'m Manifest],
    ) -> Result<(Vec<&'m Manifest>, Vec<&'m Manifest>), Error> {
        let (mut resources, mut others) = (Vec::new(), Vec::new());
        for &object in objects {
            let is_first = Stage::of(object) == Stage::Resource || self.needs_finalizing(object).await?;
            if is_first { &mut resources } else { &mut others }.push(object);
        }
        Ok((resources, others))
    }

    /// Deletes all that it can, and waits until that is gone.
    async fn delete_all(&mut self, objects: &[&Manifest], patience: Duration) -> Result<(), Error> {
        let mut errors = Vec::new();
        for object in objects {
            errors.extend(self.delete(object, false).await.err());
        }
        worst(errors)?;
        let began = Instant::now();
        for object in objects {
            while let Some(Err(error)) = self.own(object).await?.map(|(live, _)| is_staying(object, &live)) {
                if began.elapsed() >= patience {
                    return Err(error);
                }
                sleep(Duration::from_millis(400)).await;
            }
        }
        Ok(())
    }
}

/// One that may pass comes first, so that all are tried again.
fn worst(errors: Vec<Error>) -> Result<(), Error> {
    errors.into_iter().max_by_key(Error::may_pass).map_or(Ok(()), Err)
}
