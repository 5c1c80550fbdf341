//! What a change waits for, prunes or undoes. There is no I/O here.
//!
//! ```text
//! Apply ── programs stay Ready ──> Prune ──> done
//!   └───── anything else ────────> Undo ───> done
//! ```
//!
//! The record is saved at each arrow, and the next start resumes at the saved step.

use hibernal_api::WasmOperator;
use hibernal_api::manage::Outcome;
use hibernal_apply::{Snapshot, Stage, is_working};
use hibernal_bundle::Manifest;
use serde::Deserialize;
use serde_json::Value;

use crate::record::{Failure, Pending, Record, Route, Step};

/// An install that the daemon died in this often may be the cause, and is undone.
const INTERRUPTIONS: u32 = 5;

/// Fails if the `Apply` step is not to be tried again.
pub(crate) fn may_apply(pending: &Pending) -> Result<(), String> {
    if pending.interruptions >= INTERRUPTIONS {
        return Err(format!("hibernald stopped {INTERRUPTIONS} times during the install"));
    }
    Ok(())
}

/// The programs that must become Ready. One that is `reloaded` has been changed, though its spec has not.
pub(crate) fn awaited<'m>(manifests: &'m [Manifest], before: &[Snapshot], reloaded: &[&Manifest]) -> Vec<&'m Manifest> {
    let counts = |new: &&Manifest| {
        reloaded.contains(new) || !live_before(before, new).is_some_and(|old| was_failing_as_is(old, new))
    };
    manifests.iter().filter(|manifest| Stage::of(manifest) == Stage::Program).filter(counts).collect()
}

/// The object as it was before the install, if it existed.
pub(crate) fn live_before<'s>(before: &'s [Snapshot], manifest: &Manifest) -> Option<&'s Value> {
    before.iter().find(|snapshot| snapshot.object.key() == manifest.key())?.live.as_ref()
}

/// Whether this program was failing before the install, which leaves its spec alone. That is not the new
/// version's fault, and must not keep the bundle from ever being updated.
fn was_failing_as_is(old: &Value, new: &Manifest) -> bool {
    let spec = |value| WasmOperator::deserialize(value).ok().map(|operator| operator.spec);
    let is_same = match new.is_operator() {
        true => spec(old) == spec(new.value()),
        false => hibernal_api::includes(&old["spec"], &new.value()["spec"]),
    };
    is_same && is_working(new, old) == Some(false)
}

/// Whether a dropped object goes before the new version is applied. An operator that was renamed must not run beside its
/// successor, nor a webhook be called that nothing answers. But both stay while they are needed for `finalizing`.
pub(crate) fn goes_first(dropped: &Manifest, finalizing: bool) -> bool {
    !finalizing && (dropped.is_operator() || Stage::of(dropped) == Stage::Webhook)
}

/// Whether it goes before the new version is judged for the last time, as all does that a program may depend on.
/// A resource could not be brought back whole, so it waits for the verdict, unless `finalizing` needs those others.
pub(crate) fn goes_before_verdict(dropped: &Manifest, finalizing: bool) -> bool {
    finalizing || matches!(Stage::of(dropped), Stage::Right | Stage::Binding | Stage::Support)
}

/// Moves the record on from its pending step, which has ended with `result`. If that ends the change, gives the reason
/// of its Event and its outcome.
pub(crate) fn advance(name: &str, record: &mut Record, result: Result<(), String>) -> Option<(&'static str, Outcome)> {
    let pending = record.pending.take().expect("a change is journalled before it runs");
    let version = pending.release.version;
    let (event, ok, reason) = match pending.step {
        Step::Apply { before, dropped } => {
            let step = match result {
                Ok(()) => {
                    record.commit(pending.release.clone());
                    Step::Prune { dropped }
                }
                Err(cause) => Step::Undo { before, cause },
            };
            record.pending = Some(Pending { step, ..pending });
            return None;
        }
        Step::Undo { cause, .. } => {
            let stays = record.current.as_ref().map(|current| format!(", and version {} stays", current.version));
            let left = result.err().map(|error| format!(" in part ({error})")).unwrap_or_default();
            let reason = format!("version {version} of {name} was undone{left}{}: {cause}", stays.unwrap_or_default());
            // A caller's failure, which a lost link is enough for, must not stop a stick or a channel.
            if pending.route.caller().is_none() {
                record.failed = Some(Failure { release: pending.release, reason: reason.clone() });
            }
            ("BundleUndone", false, reason)
        }
        Step::Prune { .. } if matches!(pending.route, Route::Removal(_)) => match result {
            Ok(()) => ("BundleRemoved", true, format!("removed version {version} of {name}")),
            Err(error) => {
                let advice = "what it may need is left in place, so remove the bundle again when that is mended";
                (
                    "BundleNotRemoved",
                    false,
                    format!("version {version} of {name} was removed only in part: {error}; {advice}"),
                )
            }
        },
        Step::Prune { .. } => {
            let (event, done) = match pending.route {
                Route::Rollback(_) => ("BundleRolledBack", "rolled back to"),
                _ => ("BundleInstalled", "installed"),
            };
            let left = result.err().map(|error| format!(", but old objects remain: {error}")).unwrap_or_default();
            let note = pending.note.map(|note| format!("; {note}")).unwrap_or_default();
            (event, true, format!("{done} version {version} of {name}{left}{note}"))
        }
    };
    Some((event, record.last.insert(Outcome::new(ok, reason, Some((name, version)))).clone()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Caller;
    use crate::record::tests::{after, release};

    /// Takes a change to its end. Each step fails with the next of `failures`, unless that is empty. Between two
    /// steps the record goes through its file, as it does when the daemon is killed.
    fn run(record: &mut Record, route: Route, version: u64, failures: [&str; 2]) -> Outcome {
        let step = Step::Apply { before: Vec::new(), dropped: Vec::new() };
        record.pending = Some(Pending::new(route, release(version), step));
        let ended = failures.into_iter().find_map(|failure| {
            *record = serde_json::from_value(json!(record)).unwrap();
            advance("demo", record, if failure.is_empty() { Ok(()) } else { Err(failure.into()) })
        });
        ended.expect("a change has two steps").1
    }

    #[test]
    fn a_change_holds_or_is_undone_and_says_what_it_left() {
        let (push, back) = (Route::Push(Caller::default()), Route::Rollback(Caller::default()));
        for (route, version, failures, installed, remembered, reason) in [
            (Route::Sideload, 3, ["", ""], 3, false, "installed version 3 of demo"),
            (Route::Channel, 3, ["", "403"], 3, false, "installed version 3 of demo, but old objects remain: 403"),
            (back, 1, ["", ""], 1, false, "rolled back to version 1 of demo"),
            (Route::Channel, 3, ["crash", ""], 2, true, "version 3 of demo was undone, and version 2 stays: crash"),
            (push, 3, ["x", "403"], 2, false, "version 3 of demo was undone in part (403), and version 2 stays: x"),
        ] {
            let mut record = after(&[1, 2]);
            let outcome = run(&mut record, route, version, failures);
            assert_eq!((&*outcome.reason, outcome.ok), (reason, installed == version));
            assert_eq!((record.current, record.failed.is_some()), (Some(release(installed)), remembered), "{reason}");
        }
    }

    #[test]
    fn after_any_changes_the_installed_version_is_the_last_that_was_reported() {
        for seed in 0..200 {
            let (mut rng, mut record, mut reported) = (fastrand::Rng::with_seed(seed), Record::default(), None);
            for _ in 0..20 {
                let (version, failures) = (rng.u64(..12), [(); 2].map(|()| if rng.bool() { "" } else { "no" }));
                if record.admit("demo", &release(version), &Route::Sideload).is_ok() {
                    assert!(Some(version) >= reported, "seed {seed}: a replay");
                    let outcome = run(&mut record, Route::Sideload, version, failures);
                    reported = outcome.version.filter(|_| outcome.ok).or(reported);
                }
                assert_eq!(record.current.as_ref().map(|current| current.version), reported, "seed {seed}");
                assert!(record.pending.is_none(), "seed {seed}");
            }
        }
    }

    fn object(kind: &str, name: &str, args: &[&str]) -> Value {
        let version = if kind == "WasmOperator" { "hibernal.dev/v1alpha1" } else { "v1" };
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": {"module": {}, "args": args}})
    }

    #[test]
    fn only_an_operator_that_was_failing_and_is_left_alone_is_not_awaited() {
        let manifest = |args| Manifest::try_from(object("WasmOperator", "a", args)).unwrap();
        for (ready, args, count) in [("False", &[][..], 0), ("False", &["new"], 1), ("True", &[], 1)] {
            let mut live = object("WasmOperator", "a", &[]);
            let since = "2026-01-01T00:00:00Z";
            live["status"]["conditions"] =
                json!([{"type": "Ready", "status": ready, "reason": "", "message": "", "lastTransitionTime": since}]);
            let before = [Snapshot { object: manifest(&[]), live: Some(live) }];
            let manifests = [manifest(args)];
            assert_eq!(awaited(&manifests, &before, &[]).len(), count, "{ready} {args:?}");
            assert_eq!(awaited(&manifests, &before, &[&manifests[0]]).len(), 1, "{ready} {args:?}");
        }
    }

    #[test]
    fn an_operator_goes_first_and_a_resource_last_unless_one_must_finalize_the_other() {
        let dropped =
            ["WasmOperator", "ServiceAccount", "Pod"].map(|kind| Manifest::try_from(object(kind, "a", &[])).unwrap());
        let when =
            |finalizing| dropped.each_ref().map(|it| (goes_first(it, finalizing), goes_before_verdict(it, finalizing)));
        assert_eq!(when(false), [(true, false), (false, true), (false, false)]);
        assert_eq!(when(true), [(false, true); 3]);
    }
}
