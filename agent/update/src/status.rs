//! A Device's status, from the appliance's report and the update on its way in.

use hibernal_api::{OsFailure, OsStatus, os_phase};
use hibernal_installer::Intake;
use hibernal_privileged::Report;

/// Each change is a write to the datastore, so progress moves in steps of this many percent.
const STEP: u8 = 10;

/// With a staged system and nothing else going on, the phase and message are still to be set.
pub(crate) fn of(report: &Report, intake: &Intake) -> OsStatus {
    let rounded = |percent: u8| i32::from(percent / STEP * STEP);
    let failure = report.failure.as_ref();
    let failure = failure.map(|it| OsFailure { version: it.version.to_string(), reason: it.reason.clone() });
    let (phase, progress, message) = match (&report.trial, intake, &failure) {
        (Some(trial), ..) if trial.version == report.running.version => {
            (os_phase::TRIAL, None, format!("version {} is on trial: {}", trial.version, trial.waiting_for))
        }
        (Some(trial), ..) => (os_phase::RESTARTING, None, format!("restarting into version {}", trial.version)),
        (_, Intake::Receiving(percent), _) => (os_phase::RECEIVING, percent.map(rounded), "receiving an update".into()),
        (_, Intake::Installing(percent, doing), _) => (os_phase::INSTALLING, Some(rounded(*percent)), doing.clone()),
        (_, Intake::Refused(why), None) => (os_phase::IDLE, None, why.clone()),
        (.., Some(OsFailure { version, reason })) => {
            (os_phase::ROLLED_BACK, None, format!("version {version} was rolled back: {reason}"))
        }
        (_, Intake::Idle, None) => (os_phase::IDLE, None, String::new()),
    };
    OsStatus {
        version: report.running.version.to_string(),
        slot: report.slot.clone(),
        board: report.running.board.clone(),
        kubernetes: report.running.kubernetes.to_string(),
        server: report.server,
        phase: phase.into(),
        progress,
        message,
        waiting_for: None,
        staged_version: report.staged.as_ref().map(|staged| staged.release.version.to_string()),
        previous_version: report.previous.as_ref().map(|previous| previous.version.to_string()),
        failure,
    }
}
