//! An API server that is dead, overloaded or restarting.

use anyhow::{Result, ensure};
use hibernal_gateway::{Activity, Gateway, Timing, Upstream};
use hibernal_hw_tests::{ControlPlane, eventually};
use http::Request;
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    time::{Duration, Instant},
};

use crate::support::{Events, JSON, Scene, assert_failure, block_on, call, connect, exchange, get, object, run, until};

#[test]
fn a_silently_dead_connection_is_noticed_and_nothing_is_lost() -> Result<()> {
    let (ping_every, answer_within) = (Duration::from_millis(200), Duration::from_secs(3));
    run(Timing { ping_every, answer_within, ..Timing::default() }, async |cluster, scene| {
        let mut events = scene.watch(&format!("resourceVersion={}", scene.touch(cluster, "a").await?)).await?;
        scene.relay.freeze();
        scene.touch(cluster, "b").await?;
        scene.touch(cluster, "a").await?;

        // A read is repeated on a new connection. A write may have been carried out, so it is not.
        let (path, map) = (scene.path("configmaps"), object("configmaps", &scene.namespace, "c", json!({}), ""));
        let (read, written) =
            tokio::try_join!(get(&scene.guest, &path), call(&scene.guest, Request::post(&path), &map))?;
        assert_eq!(read.0, 200);
        if written.0 != 201 {
            assert_failure(&written.1, 502, "InternalError");
        }
        for expected in ["ADDED b", "MODIFIED a", "ADDED c"] {
            assert_eq!(events.change().await?, expected);
        }
        assert!(scene.relay.accepted() >= 2);
        Ok(())
    })
}

#[test]
fn during_an_outage_requests_fail_at_once_and_renewals_wait() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let (path, start) = (scene.path("configmaps"), scene.touch(cluster, "a").await?);
        scene.relay.go_down();
        for query in [String::new(), "watch=1".into(), format!("watch=1&resourceVersion={start}&timeoutSeconds=1")] {
            assert_failure(&get(&scene.guest, &format!("{path}?{query}")).await?.1, 503, "ServiceUnavailable");
        }

        scene.take_activity();
        let (query, refused) = (format!("resourceVersion={start}"), scene.relay.refused());
        let recovery = async {
            until("three attempts", || scene.relay.refused() >= refused + 3).await?;
            assert_eq!(scene.take_activity(), [Activity::Upkeep], "only the request itself");
            scene.relay.restore();
            scene.touch(cluster, "a").await
        };
        let (mut events, _) = tokio::try_join!(scene.watch(&query), recovery)?;
        assert_eq!(events.change().await?, "MODIFIED a");
        Ok(())
    })
}

/// How many requests API Priority and Fairness has turned away under the flow schema `name`.
async fn rejections(cluster: &ControlPlane, name: &str) -> Result<u64> {
    let metrics = cluster.client().request_text(Request::get("/metrics").body(Vec::new())?).await?;
    let prefix = format!("apiserver_flowcontrol_rejected_requests_total{{flow_schema=\"{name}\"");
    let lines = metrics.lines().filter(|line| line.starts_with(&prefix));
    Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
}

#[test]
fn after_a_429_the_watch_backs_off_and_resumes_from_the_same_version() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let (name, path) = (&scene.namespace, scene.path("configmaps"));
        let mut events = scene.watch(&format!("resourceVersion={}", scene.touch(cluster, "a").await?)).await?;

        let flow_control = |kind, spec| json!({"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let limited =
            json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
        let level = flow_control("PriorityLevelConfiguration", json!({"type": "Limited", "limited": limited}));
        let rule = json!({
            "subjects": [{"kind": "User", "user": {"name": scene.user}}],
            "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"]}],
        });
        let spec = json!({"priorityLevelConfiguration": {"name": name}, "matchingPrecedence": 5, "rules": [rule]});
        let schema = flow_control("FlowSchema", spec);
        cluster.apply(&level).await?;
        cluster.apply(&schema).await?;

        // A level with no seats still admits one request at a time, so an unfinished upload takes that place.
        let beside = Gateway::open(Upstream::new(&cluster.config(), cluster.client())?, scene.identity(), drop).await?;
        let mut uploads = Vec::new();
        eventually("the server to answer 429", async || {
            let mut upload = connect(&beside);
            let start = format!("POST {path} HTTP/1.1\r\ncontent-length: 200000\r\n\r\n{}", " ".repeat(100_000));
            upload.write_all(start.as_bytes()).await?;
            uploads.push(upload);
            let answer = exchange(&scene.gateway, format!("GET {path} HTTP/1.0\r\n\r\n")).await?;
            ensure!(answer.starts_with("HTTP/1.1 429") && answer.contains("retry-after: "), "{answer}");
            Ok(())
        })
        .await?;

        let (before, began) = (rejections(cluster, name).await?, Instant::now());
        scene.take_activity();
        scene.relay.go_down();
        scene.touch(cluster, "b").await?;
        scene.touch(cluster, "a").await?;
        scene.relay.restore();
        let turned_away = async || {
            let count = rejections(cluster, name).await? - before;
            ensure!(count >= 3);
            Ok(count)
        };
        let count = eventually("the watch to be turned away", turned_away).await?;
        assert!(count <= began.elapsed().as_secs() + 2, "{count} attempts in {:?}", began.elapsed());
        assert_eq!(scene.take_activity(), []);

        drop(uploads);
        cluster.delete(&schema).await?;
        assert_eq!([events.change().await?, events.change().await?], ["ADDED b", "MODIFIED a"]);
        Ok(())
    })
}

#[test]
fn a_watch_is_held_across_a_restart_of_the_api_server() -> Result<()> {
    block_on(async {
        // Without its watch cache a new server can resume from any version that the datastore still has.
        let apiserver_flags = vec!["--watch-cache-sizes=configmaps#0".to_owned()];
        let options = hibernal_hw_tests::ControlPlaneOptions { apiserver_flags, ..Default::default() };
        let mut cluster = ControlPlane::start_with(options).await?;
        let scene = Scene::new(&cluster, Timing::default()).await?;
        let mut events = scene.watch(&format!("resourceVersion={}", scene.touch(&cluster, "a").await?)).await?;
        scene.touch(&cluster, "b").await?;
        assert_eq!(events.change().await?, "ADDED b");
        scene.grant_secrets(&cluster).await?;
        let start = scene.write(&cluster, "secrets", "a", 0).await?;
        let target = format!("{}?watch=true&resourceVersion={start}", scene.path("secrets"));
        let mut cached = Events::open(&scene.guest, &target, JSON).await?;
        scene.touch(&cluster, "c").await?;
        assert_eq!(events.change().await?, "ADDED c");

        cluster.restart().await?;
        // A new watch cache knows no version older than itself, so there the guest must list again.
        assert_eq!(cached.change().await?, "ERROR 410");
        scene.touch(&cluster, "a").await?;
        assert_eq!(events.change().await?, "MODIFIED a");
        Ok(())
    })
}
