//! What an operator's or a workload's status says of its present spec. Workloads are judged as kstatus judges them.

use hibernal_api::{REFUSAL_NOTE, RELOADED_AT, Reason, WasmOperator};
use hibernal_bundle::Manifest;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;

use crate::items;

/// The reasons of an operator that is on its way, which only the timeout ends. On a slow board a sound one spins as it starts.
const UNDER_WAY: [Reason; 5] =
    [Reason::Starting, Reason::Compiling, Reason::NotReady, Reason::NodeBusy, Reason::Spinning];

#[derive(Debug, PartialEq)]
pub(crate) enum Health {
    /// It is suspended, or has done its work.
    Settled,
    /// It is `doubtful` if it has been refused a right, and may yet turn out to need it.
    Ready {
        restarts: u32,
        doubtful: bool,
    },
    UnderWay(String),
    Failing(String),
}

/// Whether a program in this state is known to work, or known not to.
pub fn is_working(program: &Manifest, live: &Value) -> Option<bool> {
    let has_report = live["status"]
        .as_object()
        .is_some_and(|status| status.contains_key("conditions") || status.contains_key("observedGeneration"));
    has_report.then(|| matches!(Health::of(program, Some(live)), Health::Settled | Health::Ready { .. }))
}

/// Whether Kubernetes would make a Pod for this object.
pub fn needs_pods(manifest: &Manifest) -> bool {
    let spec = &manifest.value()["spec"];
    let is_workload = matches!(
        (manifest.group_version().0, manifest.kind()),
        ("", "Pod" | "ReplicationController")
            | ("apps", "Deployment" | "DaemonSet" | "StatefulSet" | "ReplicaSet")
            | ("batch", "Job" | "CronJob")
    );
    is_workload && spec["replicas"] != 0 && spec["suspend"] != true
}

impl Health {
    pub(crate) fn of(program: &Manifest, live: Option<&Value>) -> Self {
        match live {
            None if program.value()["spec"]["ttlSecondsAfterFinished"].is_number() => Self::Settled,
            None => Self::Failing("it has been deleted".into()),
            Some(live) if program.is_operator() => {
                WasmOperator::deserialize(live).map_or_else(|error| Self::Failing(error.to_string()), Self::of_operator)
            }
            Some(live) => Self::of_workload(program.kind(), live),
        }
    }

    fn of_operator(operator: WasmOperator) -> Self {
        if operator.spec.suspend {
            return Self::Settled;
        }
        let reload = operator.annotations().get(RELOADED_AT);
        let status =
            operator.status.as_ref().filter(|status| reload.is_none() || status.reloaded_at.as_ref() == reload);
        let status = status.and_then(|status| Some((status.ready()?, status.restarts)));
        let Some((ready, restarts)) =
            status.filter(|(ready, _)| ready.observed_generation == operator.metadata.generation)
        else {
            return Self::UnderWay("no node has reported on it".into());
        };
        let cause = format!("{}: {}", ready.reason, ready.message);
        match ready.status.as_str() {
            "True" => Self::Ready { restarts, doubtful: ready.message.contains(REFUSAL_NOTE) },
            _ if UNDER_WAY.iter().any(|reason| reason.is(&ready.reason)) => Self::UnderWay(cause),
            _ => Self::Failing(cause),
        }
    }

    fn of_workload(kind: &str, live: &Value) -> Self {
        const READY: Health = Health::Ready { restarts: 0, doubtful: false };
        let (spec, status) = (&live["spec"], &live["status"]);
        let condition =
            |name, state| items(&status["conditions"]).find(move |it| it["type"] == name && it["status"] == state);
        let failure = match kind {
            "Job" => condition("Failed", "True"),
            _ => condition("Progressing", "False").filter(|it| it["reason"] == "ProgressDeadlineExceeded"),
        };
        if kind != "Job" && status["observedGeneration"] != live["metadata"]["generation"] {
            return Self::UnderWay("its controller has not seen it".into());
        } else if let Some([reason, message]) = failure.map(|it| ["reason", "message"].map(|field| it[field].as_str()))
        {
            return Self::Failing(format!("{}: {}", reason.unwrap_or_default(), message.unwrap_or_default()));
        }

        let (replicas, count) =
            (spec["replicas"].as_i64().unwrap_or(1), |field: &str| status[field].as_i64().unwrap_or(0));
        let partition = spec["updateStrategy"]["rollingUpdate"]["partition"].as_i64();
        let wanted: Vec<(&str, i64)> = match kind {
            "Job" if condition("Complete", "True").is_some() || spec["suspend"] == true => return Self::Settled,
            "Job" if status["startTime"].is_null() => return Self::UnderWay("it has not started".into()),
            "Job" => return READY,
            // No Pod is replaced until someone says so.
            _ if spec["paused"] == true || spec["updateStrategy"]["type"] == "OnDelete" => return Self::Settled,
            "DaemonSet" => ["updatedNumberScheduled", "numberAvailable", "numberReady"]
                .map(|field| (field, count("desiredNumberScheduled")))
                .into(),
            "StatefulSet" => vec![("readyReplicas", replicas), ("updatedReplicas", replicas - partition.unwrap_or(0))],
            _ => ["updatedReplicas", "availableReplicas", "readyReplicas"].map(|field| (field, replicas)).into(),
        };
        match wanted.into_iter().find(|(field, least)| count(field) < *least) {
            Some((field, least)) => Self::UnderWay(format!("status.{field} is {} of {least}", count(field))),
            None if count("replicas") > replicas => Self::UnderWay("old Pods are still terminating".into()),
            None => READY,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::order::tests::object;

    fn judge(version: &str, kind: &str, fields: Value) -> String {
        let live = object(version, kind, fields);
        format!("{:?}", Health::of(&live, Some(live.value())))
    }

    #[test]
    fn a_workload_is_ready_once_all_its_pods_are_new_and_available() {
        let all = json!({"replicas": 2, "updatedReplicas": 2, "availableReplicas": 2, "readyReplicas": 2});
        let late = json!([{"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}]);
        for (kind, (field, value), expected) in [
            ("Deployment", ("replicas", json!(2)), "Ready"),
            ("Deployment", ("replicas", json!(3)), "old Pods"),
            ("Deployment", ("availableReplicas", json!(1)), "availableReplicas is 1 of 2"),
            ("Deployment", ("observedGeneration", json!(6)), "has not seen it"),
            ("Deployment", ("conditions", late), "Failing(\"ProgressDeadlineExceeded"),
            ("StatefulSet", ("replicas", json!(2)), "Ready"),
            ("StatefulSet", ("updatedReplicas", json!(1)), "updatedReplicas is 1 of 2"),
            ("DaemonSet", ("desiredNumberScheduled", json!(0)), "Ready"),
            ("DaemonSet", ("desiredNumberScheduled", json!(1)), "updatedNumberScheduled is 0 of 1"),
            ("Job", ("active", json!(0)), "has not started"),
            ("Job", ("startTime", json!("now")), "Ready"),
            ("Job", ("conditions", json!([{"type": "Failed", "status": "True"}])), "Failing"),
        ] {
            let mut live = json!({"metadata": {"generation": 7}, "spec": {"replicas": 2}, "status": all});
            live["status"]["observedGeneration"] = 7.into();
            live["status"][field] = value;
            let health = judge("apps/v1", kind, live);
            assert!(health.contains(expected), "{kind} with another {field}: {health}");
        }
    }

    #[test]
    fn a_workload_needs_pods_unless_it_is_off() {
        for (version, kind, spec, expected) in [
            ("v1", "Pod", json!({}), true),
            ("apps/v1", "Deployment", json!({}), true),
            ("apps/v1", "Deployment", json!({"replicas": 0}), false),
            ("batch/v1", "CronJob", json!({"suspend": false}), true),
            ("batch/v1", "CronJob", json!({"suspend": true}), false),
            ("example.com/v1", "Job", json!({}), false),
        ] {
            assert_eq!(needs_pods(&object(version, kind, json!({"spec": spec}))), expected, "{kind} {spec}");
        }
    }

    #[test]
    fn an_operator_that_computes_for_long_is_waited_for_and_one_that_exits_is_not() {
        for (reason, expected) in [("Spinning", "UnderWay"), ("Exited", "Failing")] {
            let ready = json!([{"type": "Ready", "status": "False", "reason": reason, "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]);
            let live = json!({"spec": {"module": {}}, "status": {"conditions": ready}});
            assert!(judge("hibernal.dev/v1alpha1", "WasmOperator", live).starts_with(expected), "{reason}");
        }
    }

    #[test]
    fn a_status_from_before_a_reload_does_not_count() {
        let ready = json!([{"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]);
        for (reported, expected) in [("1", "UnderWay"), ("2", "Ready")] {
            let (metadata, status) =
                (json!({"annotations": {RELOADED_AT: "2"}}), json!({"conditions": ready, "reloadedAt": reported}));
            let live = json!({"metadata": metadata, "spec": {"module": {}}, "status": status});
            assert!(judge("hibernal.dev/v1alpha1", "WasmOperator", live).starts_with(expected), "{reported}");
        }
    }
}
