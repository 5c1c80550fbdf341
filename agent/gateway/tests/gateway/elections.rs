//! A sleeping leader keeps its Lease, and never leads beside another.

use anyhow::{Result, ensure};
use hibernal_gateway::{Activity, Error, Timing};
use hibernal_hw_tests::{ControlPlane, eventually};
use http::Request;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Scene, assert_failure, call, run, until, version};

fn leases(scene: &Scene) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", scene.namespace)
}

fn electing(request: http::request::Builder) -> http::request::Builder {
    request.header("Hibernal-Election", "true").header("Content-Type", "application/json")
}

fn lease(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"holderIdentity": "guest", "leaseDurationSeconds": 4}})
}

/// Makes the guest a sleeping leader. Gives its Lease, and the task that keeps it.
async fn lead(cluster: &ControlPlane, scene: &Scene) -> Result<(Value, AbortOnDropHandle<Error>)> {
    cluster.grant(&scene.user, Some(&scene.namespace), "coordination.k8s.io", "leases", &["*"]).await?;
    let (_, held) = call(&scene.guest, electing(Request::post(leases(scene))), &lease("leader")).await?;
    scene.gateway.set_asleep(true);
    let gateway = scene.gateway.clone();
    Ok((held, AbortOnDropHandle::new(tokio::spawn(async move { gateway.keep_leases().await }))))
}

async fn renewed(cluster: &ControlPlane, old: &Value) -> Result<Value> {
    eventually("a renewal", async || {
        let new = cluster.get(old).await?;
        ensure!(new["spec"]["renewTime"] != old["spec"]["renewTime"] && new["spec"]["holderIdentity"] == "guest");
        Ok(new)
    })
    .await
}

#[test]
fn only_an_elections_lease_is_renewed_and_the_guest_meets_no_conflict() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let (held, _renewal) = lead(cluster, &scene).await?;
        let (_, data) = call(&scene.guest, Request::post(leases(&scene)), &lease("data")).await?;
        assert!(scene.take_activity().iter().all(|activity| *activity == Activity::Poll));
        renewed(cluster, &renewed(cluster, &held).await?).await?;
        assert_eq!(scene.take_activity(), []);
        assert_eq!(version(&cluster.get(&data).await?), version(&data));

        let (code, answer) = call(&scene.guest, electing(Request::put(leases(&scene) + "/leader")), &held).await?;
        assert_eq!(code, 200, "{answer}");
        assert!(scene.take_activity().iter().all(|activity| *activity == Activity::Upkeep));
        Ok(())
    })
}

#[test]
fn a_lapsed_leader_is_held_back_until_it_is_renewed_and_ended_if_it_was_replaced() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let (held, renewal) = lead(cluster, &scene).await?;
        scene.relay.go_down();
        until("the Lease to lapse", || scene.gateway.lease_has_lapsed()).await?;
        let (_, refusal) = call(&scene.guest, Request::post(scene.path("configmaps")), &json!({})).await?;
        assert_failure(&refusal, 503, "ServiceUnavailable");
        assert!(refusal["message"].to_string().contains("Lease"), "{refusal}");
        scene.relay.restore();
        scene.gateway.lease_confirmed().await;

        let metadata = json!({"name": "leader", "namespace": scene.namespace});
        let taken = json!({"apiVersion": held["apiVersion"], "kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": "pod"}});
        let taken = cluster.apply(&taken).await?;
        assert!(matches!(renewal.await?, Error::LeaseLost { cause, .. } if cause.contains("pod")));
        assert_eq!(cluster.get(&taken).await?, taken);
        Ok(())
    })
}
