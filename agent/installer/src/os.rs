//! OS updates on their way in, from a stick, a channel or an upload. The appliance's privileged steps judge them.

use std::path::Path;

use hibernal_api::manage::Outcome;
use hibernal_bundle::channel::SystemOffer;
use hibernal_privileged::{Client as Privileged, Report, Request};
use tokio::sync::{Mutex, watch};

use crate::Events;

/// Why a node takes no OS update.
const NOT_AN_APPLIANCE: &str = "this node does not run the Hibernal appliance, so it takes no OS update";

/// What is being done with an OS update.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Intake {
    /// Nothing.
    #[default]
    Idle,
    /// Its bytes are arriving. The percentage is known for an upload.
    Receiving(Option<u8>),
    /// It is being verified or written: the percentage, and what is being done.
    Installing(u8, String),
    /// The last one was refused.
    Refused(String),
}

/// Takes OS updates in, one at a time.
pub struct OsUpdates {
    privileged: Option<Privileged>,
    events: Events,
    intake: watch::Sender<Intake>,
    turn: Mutex<()>,
}

/// Shows an update as being received, until it is dropped.
pub struct Arrival(watch::Sender<Intake>);

impl Arrival {
    /// Says how much has come.
    pub fn progress(&self, percent: Option<u8>) {
        self.0.send_if_modified(|intake| {
            let new = Intake::Receiving(percent);
            !matches!(intake, Intake::Installing(..)) && std::mem::replace(intake, new.clone()) != new
        });
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.0.send_if_modified(|intake| {
            let receiving = matches!(intake, Intake::Receiving(_));
            if receiving {
                *intake = Intake::Idle;
            }
            receiving
        });
    }
}

impl OsUpdates {
    /// Without `privileged` steps, every update is refused.
    pub fn new(privileged: Option<Privileged>, events: Events) -> Self {
        Self { privileged, events, intake: Default::default(), turn: Mutex::default() }
    }

    /// Changes whenever an update has moved on, or the staged system may have changed.
    pub fn intake(&self) -> watch::Receiver<Intake> {
        self.intake.subscribe()
    }

    /// What the appliance says about its operating system.
    pub fn report(&self) -> Result<Report, String> {
        let privileged = self.privileged.as_ref().ok_or(NOT_AN_APPLIANCE)?;
        privileged.os_report().map_err(|error| format!("the appliance has not reported on its system: {error}"))
    }

    /// Notes that an update has begun to arrive.
    pub fn arriving(&self) -> Arrival {
        let arrival = Arrival(self.intake.clone());
        arrival.progress(None);
        arrival
    }

    /// Has an update verified, written to the other slot and staged. The future must be run to its end.
    pub async fn install(&self, file: &Path, urgent: bool, retry: bool) -> Outcome {
        let Self { privileged, intake, turn, .. } = self;
        let _turn = turn.lock().await;
        let mut last = "checking the signature".to_owned();
        intake.send_replace(Intake::Installing(0, last.clone()));
        let install = async {
            let privileged = privileged.as_ref().ok_or(NOT_AN_APPLIANCE)?;
            let file = std::path::absolute(file).map_err(|error| error.to_string())?;
            let progress = |percent, doing: String| {
                last.clone_from(&doing);
                intake.send_replace(Intake::Installing(percent, doing));
            };
            privileged
                .follow(&Request::InstallOs { file, urgent, retry }, progress)
                .await
                .map_err(|error| error.to_string())
        };
        let outcome = match install.await {
            Ok(_) => Outcome::new(true, last, None),
            Err(cause) => Outcome::new(false, format!("the OS update was refused: {cause}"), None),
        };
        intake.send_replace(if outcome.ok { Intake::Idle } else { Intake::Refused(outcome.reason.clone()) });
        self.events.record(if outcome.ok { "OsUpdateStaged" } else { "OsUpdateRefused" }, outcome.ok, &outcome.reason);
        outcome
    }

    /// Runs a short request that changes what is staged.
    pub async fn change(&self, request: &Request) -> Result<(), String> {
        let Self { privileged, intake, turn, .. } = self;
        let _turn = turn.try_lock().map_err(|_| "an OS update is being written; try again when that has ended")?;
        let done = privileged.as_ref().ok_or(NOT_AN_APPLIANCE)?.ask(request).await;
        done.map(drop).map_err(|error| error.to_string())?;
        intake.send_replace(Intake::Idle);
        Ok(())
    }
}

/// The newest offer that the device would accept and does not have. One that has been away for long goes through a
/// release of each Kubernetes minor version in turn.
pub(crate) fn choose<'a>(offers: &'a [SystemOffer], report: &Report) -> Option<&'a SystemOffer> {
    let known = report.staged.as_ref().map(|staged| staged.release.version).max(report.given_up);
    let follows = |offer: &&SystemOffer| offer.release.check_follows(&report.running).is_ok();
    let newest = offers.iter().filter(follows).max_by_key(|offer| offer.release.version)?;
    let going_back = report.staged.as_ref().is_some_and(|staged| staged.release.version < report.running.version);
    (report.trial.is_none() && !going_back && Some(newest.release.version) > known).then_some(newest)
}

#[cfg(test)]
mod tests {
    use hibernal_base::Digest;
    use hibernal_bundle::os::{Release, Version};
    use hibernal_privileged::Staged;

    use super::*;

    #[test]
    fn a_channel_leads_through_each_minor_version_and_past_a_failure() {
        let release = |version, board: &str, minor| Release {
            version: Version(version, 0, 0),
            board: board.into(),
            kubernetes: Version(1, minor, 0),
        };
        let offers =
            [(2, "rpi4", 35), (3, "rpi4", 35), (5, "rpi4", 36), (4, "x86_64", 35)].map(|(version, board, minor)| {
                SystemOffer {
                    release: release(version, board, minor),
                    url: String::new(),
                    digest: Digest::of(b""),
                    size: 0,
                }
            });
        let chosen = |running, staged: Option<Release>, given_up: Option<u32>| {
            let staged = staged.map(|release| Staged { release, urgent: false });
            let (slot, given_up) = ("A".into(), given_up.map(|version| Version(version, 0, 0)));
            let report =
                Report { running, slot, server: true, trial: None, staged, previous: None, failure: None, given_up };
            choose(&offers, &report).map(|offer| offer.release.version.0)
        };
        assert_eq!(chosen(release(1, "rpi4", 34), None, None), Some(3));
        assert_eq!(chosen(release(3, "rpi4", 35), None, None), Some(5));
        assert_eq!(chosen(release(5, "rpi4", 36), None, None), None);
        assert_eq!(chosen(release(1, "rpi4", 34), None, Some(2)), Some(3));
        assert_eq!(chosen(release(1, "rpi4", 34), None, Some(3)), None);
        assert_eq!(chosen(release(1, "rpi4", 34), Some(release(3, "rpi4", 35)), None), None);
        assert_eq!(chosen(release(3, "rpi4", 35), Some(release(1, "rpi4", 34)), None), None);
    }
}
