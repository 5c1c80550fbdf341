//! A pushed file's life, as a task of its own: receive, store and, for a bundle, see the install through.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_api::manage::{Content, UploadRequest, UploadStatus};
use hibernal_base::Digest;
use hibernal_bundle::limits;
use hibernal_installer::{Caller, Installer, PUSH_LEASE};
use hibernal_modules::Modules;
use hibernal_modules::disk::blocking;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::receiver::{Handle, Receiver, Step, text};
use crate::reply::Failure;

/// How long a partial upload is kept for its client to come back.
const ABANDONED_AFTER: Duration = Duration::from_secs(15 * 60);
/// This much of a bundle holds its signature, so one that is not trusted need not arrive whole.
const SIGNED_HEAD: u64 = 2 * limits::INDEX;
/// How long a client may apply manifests. The installer waits longer for a silent one, and then undoes.
const APPLY_WINDOW: Duration = PUSH_LEASE.checked_sub(LAST_WRITES).expect("the lease leaves time to apply");
/// The time for a client's last writes to land before the installer may begin to undo.
const LAST_WRITES: Duration = Duration::from_secs(30);
const INSTALL_POLL: Duration = Duration::from_millis(500);

pub(crate) struct Transfer {
    modules: Modules,
    installer: Arc<Installer>,
    caller: Caller,
    receiver: Receiver,
}

impl Transfer {
    /// Reserves room under the store's quota, and starts the task.
    pub(crate) async fn start(
        modules: Modules,
        installer: Arc<Installer>,
        caller: Caller,
        &UploadRequest { content, size, .. }: &UploadRequest,
        digest: Digest,
    ) -> Result<Handle, Failure> {
        let room = modules.quota.reserve(size).await?;
        let (file, (receiver, handle)) =
            (modules.store.incoming().map_err(hibernal_modules::Error::from)?, Receiver::new());
        let mut transfer = Self { modules, installer, caller, receiver };
        tokio::spawn(async move {
            let ended = transfer.run(file, content, digest, size).await;
            drop(room);
            transfer.receiver.end(ended);
        });
        Ok(handle)
    }

    /// Returns whether the device has changed.
    async fn run(&mut self, file: NamedTempFile, content: Content, digest: Digest, size: u64) -> Result<bool, String> {
        let (path, mut unchecked) =
            (file.path().to_owned(), (content == Content::Bundle).then(|| self.modules.trust().clone()));
        let check = async move |received| {
            let (Some(trust), path) = (unchecked.take_if(|_| received >= SIGNED_HEAD), path.clone()) else {
                return Ok(());
            };
            blocking(move || hibernal_bundle::read_index(hibernal_bundle::open_file(&path)?, &trust))
                .await
                .map(drop)
                .map_err(text)
        };
        self.receiver.receive(&file, (digest, size), ABANDONED_AFTER, check).await?;
        if content == Content::Module {
            return self.modules.add(file, digest).await.map(|()| true).map_err(text);
        }
        let begun = self.installer.begin_push(file.path(), self.caller.clone()).await.map_err(text)?;
        drop(file);
        if !begun.already_installed {
            self.install(&begun.name, begun.version).await?;
        }
        Ok(!begun.already_installed)
    }

    /// Waits for the install to end. If the client has left, the installer's own deadline ends it.
    async fn install(&mut self, name: &str, version: u64) -> Result<(), String> {
        let (begun, mut finished) = (Instant::now(), false);
        loop {
            let seconds_left = APPLY_WINDOW.saturating_sub(begun.elapsed()).as_secs();
            self.receiver.report(if finished {
                UploadStatus::Installing
            } else {
                UploadStatus::AwaitingManifests { seconds_left }
            });
            tokio::select! {
                Some(step) = self.receiver.steps.recv() => {
                    if matches!(step, Step::Finish) && !finished {
                        // Fails only if the install has ended already, in which case its outcome follows.
                        let _ = self.installer.finish_push(name, &self.caller);
                        finished = true;
                    }
                }
                () = sleep(INSTALL_POLL) => {}
            }
            let bundle = self.installer.bundle(name).map_err(text)?;
            if !bundle.busy {
                let outcome = bundle.last.filter(|outcome| outcome.version == Some(version));
                let outcome = outcome.ok_or("the bundle has been changed again meanwhile")?;
                return if outcome.ok { Ok(()) } else { Err(outcome.reason) };
            }
        }
    }
}
