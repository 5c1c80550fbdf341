//! Noticing that the datastore has gone back in time, as it does when a backup is restored, and reinstalling.
//!
//! Each change that holds ends by writing a receipt, the ConfigMap `hibernal-system/bundle-NAME`, whose serial number
//! also goes into the record. A datastore that has the receipt has all that was written before it. So an object that
//! an administrator deleted stays deleted, and one that was lost comes back.

use hibernal_apply::{APPLY_LIMIT, Receipt, reference};

use crate::record::Record;
use crate::{Clients, Error, History};

const ATTEMPTS: u32 = 4;

/// Those of the bundle `name`.
pub(crate) struct Receipts<'a> {
    pub(crate) clients: &'a Clients,
    pub(crate) history: &'a History,
    pub(crate) name: &'a str,
}

impl Receipts<'_> {
    /// The record, if the datastore has lost a change that it has.
    pub(crate) async fn lost(&self) -> Result<Option<Record>, Error> {
        let record = self.history.load(self.name).await?;
        let is_behind = record.serial > 0 && self.clients.retry(ATTEMPTS, || self.read()).await?.serial < record.serial;
        Ok(is_behind.then_some(record))
    }

    /// Makes the cluster agree with the record again.
    pub(crate) async fn reinstall(&self, record: &Record) -> Result<(), Error> {
        self.clients.retry(ATTEMPTS, || self.write(record, record.serial, true)).await
    }

    /// Writes the receipt of a change that holds, and gives its serial number. If the change was `interrupted`, the
    /// datastore may have lost part of it.
    pub(crate) async fn write_next(&self, record: &Record, interrupted: bool) -> u64 {
        let write = || async {
            let found = self.read().await?.serial;
            let serial = found.max(record.serial).saturating_add(1);
            self.write(record, serial, interrupted || found < record.serial).await.map(|()| serial)
        };
        self.clients.retry(ATTEMPTS, write).await.unwrap_or_else(|error| {
            tracing::warn!("{error}");
            // Now the receipt is behind, so the next check tries again.
            record.serial.saturating_add(1)
        })
    }

    /// If the cluster is `suspect`, first makes it agree with the record.
    async fn write(&self, record: &Record, serial: u64, suspect: bool) -> Result<(), Error> {
        let (name, version) = (self.name, record.current.as_ref().map_or(0, |current| current.version));
        let manifests = self.history.installed(name, record).await?;
        if suspect {
            let (mut objects, mut lost) = (self.clients.objects(name, None).await?, Vec::new());
            // First, so that an operator that was renamed never runs beside its successor.
            for object in objects.dropped(&self.read().await?.objects, &manifests).await? {
                objects.delete(&object, false).await?;
            }
            for manifest in &manifests {
                if !objects.is_applied(manifest, version).await? {
                    lost.push(manifest.clone());
                }
            }
            objects.apply_all(&lost, version, APPLY_LIMIT).await?;
        }
        let receipt = Receipt { serial, objects: manifests.iter().map(reference).collect() };
        Ok(receipt.write(self.clients.daemon()?, name).await?)
    }

    async fn read(&self) -> Result<Receipt, Error> {
        Ok(Receipt::read(self.clients.daemon()?, self.name).await?)
    }
}
