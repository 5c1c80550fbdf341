//! A guest finds what a Pod finds.

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{eventually, http_get, isolated};
use serde_json::{Value, json};

use crate::support::{Lab, NAMESPACE, config_map, fixed, millis, secret};

fn named(api_version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (api_version.into(), kind.into());
    (fields["metadata"]["name"], fields["metadata"]["namespace"]) = (name.into(), NAMESPACE.into());
    fields
}

#[tokio::test]
async fn whole_objects_requests_and_every_kind_of_volume_reach_the_guest() -> Result<()> {
    let lab = Lab::start().await?;
    lab.cluster.apply(&config_map("settings", json!({"LEVEL": "1", "MODE": "a"}))).await?;
    lab.cluster.apply(&secret("keys", json!({"KEY": "k"}))).await?;
    let request = json!({"path": "request", "resourceFieldRef": {"resource": "requests.memory", "divisor": "1Mi"}});
    let name = json!({"path": "name", "fieldRef": {"fieldPath": "metadata.name"}});
    let sources = json!([{"secret": {"name": "keys"}}, {"downwardAPI": {"items": [name]}}]);
    let spec = json!({
        "envFrom": [{"configMapRef": {"name": "settings"}}, {"prefix": "S_", "secretRef": {"name": "keys"}}, {"secretRef": {"name": "absent", "optional": true}}],
        "env": [{"name": "MODE", "value": "b$(LEVEL)"}],
        "resources": {"requests": {"memory": "3Mi"}},
        "volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "downwardAPI": {"items": [request]}}, {"name": "c", "projected": {"sources": sources}}],
        "volumeMounts": [{"name": "a", "mountPath": "/var/cache"}, {"name": "b", "mountPath": "/own"}, {"name": "c", "mountPath": "/all"}],
    });
    let steps = [
        ("env MODE", Some("b1")),
        ("env S_KEY", Some("k")),
        ("write /var/cache/file", Some("")),
        ("read /var/cache/file", Some("overwritten")),
        ("write /var/file", None),
        ("read /own/request", Some("3")),
        ("list /all", Some("KEY name")),
        ("read /all/name", Some("checked")),
    ];
    lab.check_steps(&steps, spec).await
}

#[tokio::test]
async fn a_projected_token_is_real_and_for_the_audience_that_was_asked_for() -> Result<()> {
    let lab = Lab::start().await?;
    let sources = json!([{"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 600}}]);
    let spec = json!({"volumes": [{"name": "t", "projected": {"sources": sources}}], "volumeMounts": [{"name": "t", "mountPath": "/t"}]});
    let token = lab.answer(&lab.probe("bearer", &["read /t/token"], spec).await?, 0).await?;
    for (audiences, user) in [(json!(["vault"]), json!("system:serviceaccount:lab:default")), (json!([]), Value::Null)]
    {
        let review = json!({"spec": {"token": token, "audiences": audiences}}).to_string();
        let request = http::Request::post("/apis/authentication.k8s.io/v1/tokenreviews").body(review.into_bytes())?;
        assert_eq!(lab.cluster.client().request::<Value>(request).await?["status"]["user"]["username"], user);
    }
    Ok(())
}

#[tokio::test]
async fn the_names_of_services_resolve_under_the_egress_policy() -> Result<()> {
    let lab = Lab::start().await?;
    let service = async |name, mut spec: Value| {
        spec["ports"] = json!([{"port": 80}]);
        lab.cluster.apply(&named("v1", "Service", name, json!({"spec": spec}))).await
    };
    service("db", json!({"clusterIP": "10.43.7.7"})).await?;
    service("peers", json!({"clusterIP": "None"})).await?;
    service("alias", json!({"type": "ExternalName", "externalName": "db.lab.svc.cluster.local"})).await?;
    let endpoints =
        json!([{"addresses": ["198.51.100.1"]}, {"addresses": ["198.51.100.2"], "conditions": {"ready": false}}]);
    let slice = json!({"metadata": {"labels": {"kubernetes.io/service-name": "peers"}}, "addressType": "IPv4", "endpoints": endpoints});
    lab.cluster.apply(&named("discovery.k8s.io/v1", "EndpointSlice", "peers-1", slice)).await?;
    let steps = [
        ("lookup db.lab.svc", Some("10.43.7.7")),
        ("lookup db.lab.svc.cluster.local", Some("10.43.7.7")),
        ("lookup db", Some("10.43.7.7")),
        ("lookup alias.lab.svc", Some("10.43.7.7")),
        ("lookup peers.lab.svc", Some("198.51.100.1")),
        ("lookup absent.lab.svc", None),
        ("lookup kubernetes.default.svc", None),
    ];
    let egress = json!([{"host": "*.lab.svc", "ports": [80]}, {"host": "db", "ports": [80]}]);
    lab.check_steps(&steps, json!({"network": {"egress": egress}})).await
}

#[tokio::test]
async fn a_readiness_probe_gates_ready_and_neither_it_nor_a_scrape_wakes_a_sleeper() -> Result<()> {
    isolated(async || {
        let lab = Lab::start().await?;
        let service =
            |metadata| named("v1", "Service", "mine", json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}}));
        lab.cluster.apply(&service(json!({}))).await?;
        let mut spec = fixed(millis(200));
        spec["readinessProbe"] = json!({"httpGet": {"port": 8080, "path": "/healthz"}, "periodSeconds": 1});
        spec["network"] = json!({"listen": [{"port": 8080, "service": "mine", "servicePort": 80}]});
        spec["volumes"] = json!([{"name": "gate", "configMap": {"name": "gate", "optional": true}}]);
        spec["volumeMounts"] = json!([{"name": "gate", "mountPath": "/gate"}]);
        let probe = lab.probe("counter", &["await /gate/open", "count 8080"], spec).await?;
        probe.not_ready(&lab.cluster, "lacks the annotation").await?;
        lab.cluster.apply(&service(json!({"annotations": {"hibernal.dev/operator": "counter"}}))).await?;
        probe.not_ready(&lab.cluster, "readiness probe fails: port 8080: connection refused").await?;
        lab.cluster.apply(&config_map("gate", json!({"open": ""}))).await?;
        probe.ready(&lab.cluster).await?;

        let address = lab.cluster.endpoint(NAMESPACE, "mine", 80).await?;
        let wakes = async || lab.host.swapped(std::slice::from_ref(&probe)).await?.swap_ins(&probe);
        for expected in ["0", "1"] {
            eventually("scrapes over several probe periods in one sleep", async || {
                let before = wakes().await?;
                for _ in 0..3 {
                    assert_eq!(http_get(address, "/metrics").await?, expected);
                    tokio::time::sleep(millis(1000)).await;
                }
                (wakes().await? == before).then_some(()).context("it woke")
            })
            .await?;
            http_get(address, "/count").await?;
        }
        ensure!(probe.status(&lab.cluster).await?.ready == Some(true));
        Ok(())
    })
    .await
}
