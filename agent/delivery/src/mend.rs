//! Installing bundles again when the datastore has gone back in time, as it does when a backup is restored.
//!
//! Each change that holds ends by writing a receipt, the ConfigMap `hibernal-system/bundle-NAME`, whose serial number
//! also goes into the record. A datastore that has the receipt has all that was written before it. So an object that
//! an administrator deleted stays deleted, and one that was lost comes back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hibernal_bundle::Manifest;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;

use crate::cluster::{Cluster, in_order, reference};
use crate::identity::NAMESPACE;
use crate::ledger::Record;
use crate::{Delivery, Error, Outcome, backoff};

/// A daemon on another node, or one that outlives the API server, is told of no restore.
const CHECK_EVERY: Duration = Duration::from_secs(600);
const ATTEMPTS: u32 = 4;
const KEY: &str = "receipt.json";

/// What the datastore remembers of a bundle.
#[derive(Default, Serialize, Deserialize)]
struct Receipt {
    serial: u64,
    /// The record may no longer know which objects an old datastore has.
    objects: Vec<Manifest>,
}

impl Delivery {
    pub(crate) async fn mend_regularly(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            let mut failed = false;
            for name in self.ledger.names() {
                // One bundle may need a kind that a later one defines, so a failure is soon tried again.
                if let Err(error) = self.mend(&name).await {
                    tracing::warn!("cannot bring bundle {name} back: {error}");
                    failed = true;
                }
            }
            failures = if failed { failures + 1 } else { 0 };
            sleep(if failed { backoff(failures, CHECK_EVERY) } else { CHECK_EVERY }).await;
        }
    }

    async fn mend(self: &Arc<Self>, name: &str) -> Result<(), Error> {
        let is_behind = async |record: &Record| {
            let receipt = || self.identities.persevere(ATTEMPTS, || self.receipt(name));
            Ok::<_, Error>(record.serial > 0 && receipt().await?.serial < record.serial)
        };
        if !is_behind(&self.ledger.load(name).await?).await? {
            return Ok(());
        }
        let _claim = self.wait_for_claim(name).await?;
        let record = self.ledger.load(name).await?;
        if is_behind(&record).await? {
            self.identities.persevere(ATTEMPTS, || self.catch_up(name, &record, record.serial, true)).await?;
            let version = record.current.map(|current| current.version);
            let done = version.map_or("removed".into(), |version| format!("brought to version {version}"));
            let reason = format!("the datastore had lost changes to bundle {name}, which is {done} again");
            self.report("BundleRestored", &Outcome::new(true, reason, version.map(|version| (name, version))));
        }
        Ok(())
    }

    /// Writes the receipt of a change that holds. If it was `interrupted`, the datastore may have lost part of it.
    pub(crate) async fn write_receipt(&self, name: &str, record: &mut Record, interrupted: bool) {
        let write = || async {
            let found = self.receipt(name).await?.serial;
            let serial = found.max(record.serial).saturating_add(1);
            self.catch_up(name, record, serial, interrupted || found < record.serial).await.map(|()| serial)
        };
        record.serial = self.identities.persevere(ATTEMPTS, write).await.unwrap_or_else(|error| {
            tracing::warn!("{error}");
            // Now the receipt is behind, so the next check tries again.
            record.serial.saturating_add(1)
        });
    }

    /// Writes a receipt with this serial number. If the cluster is `suspect`, first makes it agree with the record.
    async fn catch_up(&self, name: &str, record: &Record, serial: u64, suspect: bool) -> Result<(), Error> {
        let (manifests, version) = match &record.current {
            Some(current) => (self.ledger.manifests(name, current).await?, current.version),
            None => (Vec::new(), 0),
        };
        if suspect {
            let mut cluster = Cluster::new(self.identities.acting_for(None).await?, name);
            let kept: BTreeSet<_> = manifests.iter().map(Manifest::key).collect();
            let old = self.receipt(name).await?.objects;
            // First, so that an operator that was renamed never runs beside its successor.
            for object in in_order(&old).into_iter().rev().filter(|old| !kept.contains(&old.key())) {
                cluster.delete(object, false).await?;
            }
            let mut lost = Vec::new();
            for manifest in &manifests {
                lost.extend(cluster.first_unapplied(std::slice::from_ref(manifest), version).await?.cloned());
            }
            cluster.apply_all(&lost, version).await?;
        }
        let receipt = json!(Receipt { serial, objects: manifests.iter().map(reference).collect() });
        let (metadata, data) = (json!({"name": format!("bundle-{name}")}), json!({KEY: receipt.to_string()}));
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        let (params, receipts) = (PatchParams::apply("hibernald").force(), self.receipts()?);
        let written = receipts.patch(&format!("bundle-{name}"), &params, &Patch::Apply(object)).await;
        written.map(drop).map_err(Error::api(format!("write the receipt of bundle {name}")))
    }

    /// One that is missing or cannot be read has the serial number 0.
    async fn receipt(&self, name: &str) -> Result<Receipt, Error> {
        let found = self.receipts()?.get_opt(&format!("bundle-{name}")).await;
        let found = found.map_err(Error::api(format!("read the receipt of bundle {name}")))?;
        Ok(found.and_then(|map| serde_json::from_str(map.data?.get(KEY)?).ok()).unwrap_or_default())
    }

    fn receipts(&self) -> Result<Api<ConfigMap>, Error> {
        Ok(Api::namespaced(self.identities.daemon()?, NAMESPACE))
    }
}
