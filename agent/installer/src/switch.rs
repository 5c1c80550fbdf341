//! The `Apply` step: takes the cluster from one version to the next, and judges that. It can be repeated from its start.

use std::time::Duration;

use hibernal_apply::{Objects, Snapshot, in_order, readers, wait_ready};
use hibernal_bundle::Manifest;

use crate::claims::Claim;
use crate::{Clients, Error, rules};

/// The longest that finalizers are waited for.
pub(crate) const FINALIZING: Duration = Duration::from_secs(120);

pub(crate) struct Switch<'a> {
    pub(crate) clients: &'a Clients,
    pub(crate) claim: &'a Claim,
    pub(crate) manifests: &'a [Manifest],
    pub(crate) version: u64,
    pub(crate) before: &'a [Snapshot],
    pub(crate) dropped: &'a [Manifest],
    /// The caller has applied the objects, unless their webhooks took too long.
    pub(crate) is_pushed: bool,
    pub(crate) timeout: Duration,
}

impl<'a> Switch<'a> {
    /// Gives a note if something could not be judged.
    pub(crate) async fn run(&self, mut objects: Objects) -> Result<Option<String>, Error> {
        let Self { manifests, version, before, timeout, .. } = *self;
        // The first release kept no snapshot of most of them, and so could not bring them back.
        let dropped: Vec<_> = self.dropped.iter().filter(|it| rules::live_before(before, it).is_some()).collect();
        let mut finalizing = false;
        for object in &dropped {
            finalizing = finalizing || objects.needs_finalizing(object).await?;
        }
        for object in dropped.iter().filter(|object| rules::goes_first(object, finalizing)) {
            objects.delete(object, false).await?;
        }
        if !self.is_pushed {
            objects.apply_unadmitted(manifests, version).await?;
        }
        let is_dropped = |snapshot: &&Snapshot| dropped.contains(&&snapshot.object);
        let (gone, kept): (Vec<_>, Vec<_>) = before.iter().partition(is_dropped);
        let mut reloaded = self.readers(&mut objects, kept).await?;
        reloaded.retain(|program| rules::live_before(before, program).is_some());
        for program in &reloaded {
            objects.reload(program).await?;
        }
        self.claim.unmix();
        if !self.is_pushed || objects.first_unapplied(&in_order(manifests), version).await?.is_some() {
            objects.apply_admitted(manifests, version, timeout).await?;
        }
        let note = self.judge(&objects, &reloaded).await?;

        let unneeded: Vec<_> =
            dropped.iter().copied().filter(|it| rules::goes_before_verdict(it, finalizing)).collect();
        objects.prune(&unneeded, timeout.min(FINALIZING)).await?;
        let deprived = self.readers(&mut objects, gone).await?;
        for program in &deprived {
            objects.reload(program).await?;
        }
        if !deprived.is_empty() {
            self.judge(&objects, &reloaded).await?;
        }
        Ok(note)
    }

    /// The programs that depend on those of `snapshots` that have changed.
    async fn readers(&self, objects: &mut Objects, snapshots: Vec<&Snapshot>) -> Result<Vec<&'a Manifest>, Error> {
        let mut changed = Vec::new();
        for snapshot in snapshots {
            changed.extend(objects.has_changed(snapshot).await?.then_some(snapshot));
        }
        Ok(readers(self.manifests, &changed))
    }

    async fn judge(&self, objects: &Objects, reloaded: &[&Manifest]) -> Result<Option<String>, Error> {
        let (mut awaited, mut note) = (rules::awaited(self.manifests, self.before, reloaded), None);
        if let Some(workload) = awaited.iter().find(|program| !program.is_operator())
            && !self.clients.sees_a_kubelet().await?
        {
            note = Some(format!("no node is seen to run Pods, so workloads such as {workload} were not waited for"));
            awaited.retain(|program| program.is_operator());
        }
        wait_ready(objects.client(), &awaited, self.timeout).await?;
        Ok(note)
    }
}
