//! Watches and lists mean through the gateway what they mean without it.

use anyhow::Result;
use futures::future::try_join_all;
use hibernal_gateway::{Activity, Timing};
use serde_json::json;
use tokio::time::{Duration, Instant};

use crate::support::{
    Events, HISTORY, JSON, PROTOBUF, assert_failure, brief_legs, compact, contains, exchange, get, object, run,
    summary, version,
};

const STREAMING: &str = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";

#[test]
fn an_expired_version_gives_a_whole_410_status() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let _history = HISTORY.lock().await;
        scene.grant_secrets(cluster).await?;
        let start = scene.write(cluster, "secrets", "a", 0).await?;
        let target = format!("{}?watch=true&resourceVersion={start}", scene.path("secrets"));
        let mut held = Events::open(&scene.guest, &target, JSON).await?;

        scene.relay.go_down();
        scene.write(cluster, "secrets", "a", 0).await?;
        compact(cluster, scene.write(cluster, "secrets", "a", 0).await?).await?;
        scene.relay.restore();

        for events in [&mut Events::open(&scene.guest, &target, JSON).await?, &mut held] {
            let event = events.event().await?;
            assert_eq!(event["type"], "ERROR");
            assert_failure(&event["object"], 410, "Expired");
            assert_eq!(events.next().await?, None);
        }
        Ok(())
    })
}

#[test]
fn bookmarks_reach_only_guests_that_asked() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        let start = scene.touch(cluster, "a").await?;
        let query = format!("fieldSelector=metadata.name=a&resourceVersion={start}");
        let mut unasked = scene.watch(&query).await?;
        let mut asked = scene.watch(&format!("{query}&allowWatchBookmarks=true")).await?;
        scene.take_activity();

        asked.bookmark_from(scene.touch(cluster, "other").await?).await?;
        assert!(!scene.take_activity().contains(&Activity::Work));
        scene.touch(cluster, "a").await?;
        assert_eq!(summary(&unasked.event().await?), "MODIFIED a");
        assert!(scene.take_activity().contains(&Activity::Work));
        Ok(())
    })
}

#[test]
fn a_too_large_version_is_reported_unchanged() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let future = scene.touch(cluster, "a").await? + 1_000_000_000;
        let list = format!("{}?resourceVersionMatch=NotOlderThan&resourceVersion={future}", scene.path("configmaps"));
        let streaming = format!("{STREAMING}&resourceVersion={future}");
        let streamed = async { scene.watch(&streaming).await?.event().await };
        let ((_, listed), streamed) = tokio::try_join!(get(&scene.guest, &list), streamed)?;
        for status in [&listed, &streamed["object"]] {
            assert_failure(status, 504, "Timeout");
            assert_eq!(status["details"]["causes"][0]["reason"], "ResourceVersionTooLarge");
        }
        Ok(())
    })
}

#[test]
fn a_watch_of_the_present_state_resumes_without_going_back() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        // In the order of their names, the versions fall.
        for name in ["c", "b", "a"] {
            scene.touch(cluster, name).await?;
        }
        let mut watches = Vec::new();
        for query in ["", "resourceVersion=0", STREAMING] {
            let mut events = scene.watch(query).await?;
            let mut initial = [events.change().await?, events.change().await?, events.change().await?];
            initial.sort();
            assert_eq!(initial, ["ADDED a", "ADDED b", "ADDED c"]);
            if query == STREAMING {
                events.bookmark_from(0).await?;
            }
            watches.push(events);
        }
        for name in ["b", "c", "a"] {
            scene.touch(cluster, name).await?;
            scene.relay.restore();
            for events in &mut watches {
                assert_eq!(events.change().await?, format!("MODIFIED {name}"));
            }
            scene.relay.go_down();
        }
        Ok(())
    })
}

#[test]
fn a_watch_that_breaks_among_its_initial_events_ends_with_410() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        for name in ["a", "b", "c", "d"] {
            scene.write(cluster, "configmaps", name, 100_000).await?;
        }
        for (query, accept) in [("", JSON), (STREAMING, JSON), (STREAMING, PROTOBUF)] {
            scene.relay.cut_after(250_000);
            let target = format!("{}?watch=true&{query}", scene.path("configmaps"));
            let mut events = Events::open(&scene.guest, &target, accept).await?;
            let mut frames = Vec::new();
            while let Some(frame) = events.frame().await? {
                frames.push(frame);
            }
            let last = frames.pop().unwrap();
            assert!(frames.len() < 3 && frames.iter().all(|frame| contains(frame, "ADDED")));
            if accept == JSON {
                assert_failure(&serde_json::from_slice::<serde_json::Value>(&last)?["object"], 410, "Expired");
                continue;
            }
            // But for lengths and the message, it is the server's own way of saying so.
            let _history = HISTORY.lock().await;
            compact(cluster, scene.touch(cluster, "a").await?).await?;
            let expired = format!("{}?watch=true&resourceVersion=1", scene.path("secrets"));
            let model = Events::open(&cluster.client(), &expired, PROTOBUF).await?.frame().await?.unwrap();
            for frame in [model, last] {
                let parts = ["\n\x05ERROR\x12", "k8s\0\n\x0c\n\x02v1\x12\x06Status\x12", "\x12\x07Failure\x1a"];
                assert!(parts.iter().all(|part| contains(&frame, part)), "{frame:?}");
                assert!(frame.windows(12).any(|window| window == b"\x22\x07Expired\x30\x9a\x03"), "{frame:?}");
            }
        }
        Ok(())
    })
}

#[test]
fn the_end_of_a_streaming_list_reaches_a_sleeping_guest() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        scene.touch(cluster, "a").await?;
        scene.gateway.set_asleep(true);
        for accept in [JSON, PROTOBUF] {
            let target = format!("{}?watch=true&{STREAMING}", scene.path("configmaps"));
            let mut events = Events::open(&scene.guest, &target, accept).await?;
            assert!(contains(&events.frame().await?.unwrap(), "ADDED"));
            assert!(contains(&events.frame().await?.unwrap(), "k8s.io/initial-events-end"));
        }
        assert!(!scene.take_activity().contains(&Activity::Upkeep));
        Ok(())
    })
}

#[test]
fn an_object_that_leaves_the_selector_arrives_as_deleted() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let labelled = |tier| object("configmaps", &scene.namespace, "a", json!({"tier": tier}), "");
        let start = version(&cluster.apply(&labelled("edge")).await?);
        let mut events = scene.watch(&format!("labelSelector=tier+in+(edge,far)&resourceVersion={start}")).await?;
        for (tier, expected) in [("core", "DELETED a"), ("far", "ADDED a"), ("core", "DELETED a")] {
            cluster.apply(&labelled(tier)).await?;
            scene.touch(cluster, "unlabelled").await?;
            scene.relay.restore();
            assert_eq!(events.change().await?, expected);
            scene.relay.go_down();
        }
        Ok(())
    })
}

#[test]
fn every_encoding_arrives_byte_for_byte_across_cuts() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let start = scene.touch(cluster, "a").await?;
        let path = scene.path("configmaps");
        let (usual, older) = (format!("{path}?watch=true"), path.replace("/v1/", "/v1/watch/") + "?pretty=true");
        let metadata = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        let forms = [
            (&usual, JSON.to_owned()),
            (&usual, format!("{PROTOBUF},{JSON}")),
            (&usual, format!("{JSON}{metadata}")),
            (&usual, format!("{PROTOBUF}{metadata}")),
            (&older, JSON.to_owned()),
        ];
        let admin = cluster.client();
        let mut pairs = try_join_all(forms.iter().map(async |(target, accept)| {
            let target = format!("{target}&resourceVersion={start}");
            tokio::try_join!(Events::open(&scene.guest, &target, accept), Events::open(&admin, &target, accept))
        }))
        .await?;

        for size in [0, 200_000, 0, 30_000] {
            scene.relay.cut_after(size);
            scene.write(cluster, "configmaps", "a", size).await?;
            for (guest, direct) in &mut pairs {
                assert_eq!(guest.content_type, direct.content_type);
                assert!(guest.frame().await? == direct.frame().await?, "{} differs", direct.content_type);
            }
        }
        assert_eq!(scene.relay.accepted(), 5);
        Ok(())
    })
}

#[test]
fn an_unknown_encoding_passes_through_for_one_leg() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        let start = scene.touch(cluster, "a").await?;
        scene.touch(cluster, "b").await?;
        scene.touch(cluster, "c").await?;
        let query = format!("watch=true&fieldSelector=metadata.name=b&resourceVersion={start}");
        let request = format!("GET {}?{query} HTTP/1.0\r\naccept: application/cbor\r\n\r\n", scene.path("configmaps"));
        let answer = exchange(&scene.gateway, request).await?;
        assert!(answer.contains("content-type: application/cbor-seq"), "{answer}");
        assert_eq!(["ADDED", "BOOKMARK", "ERROR"].map(|kind| answer.matches(kind).count()), [1, 0, 0], "{answer}");
        Ok(())
    })
}

#[test]
fn continue_tokens_and_their_expiry_pass_through() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let _history = HISTORY.lock().await;
        scene.grant_secrets(cluster).await?;
        for name in ["a", "b", "c"] {
            scene.write(cluster, "secrets", name, 0).await?;
        }
        let page = async |after: &serde_json::Value| -> Result<_> {
            let token = after["metadata"]["continue"].as_str().unwrap_or_default();
            Ok(get(&scene.guest, &format!("{}?limit=1&continue={token}", scene.path("secrets"))).await?.1)
        };
        let second = page(&page(&json!({})).await?).await?;
        assert_eq!(second["items"][0]["metadata"]["name"], "b");

        compact(cluster, scene.write(cluster, "secrets", "a", 0).await?).await?;
        let expired = page(&second).await?;
        assert_failure(&expired, 410, "Expired");
        assert_eq!(page(&expired).await?["items"][0]["metadata"]["name"], "c", "the Status's own token carries on");
        Ok(())
    })
}

#[test]
fn a_withdrawn_right_ends_the_watch_at_the_next_reauthorisation() -> Result<()> {
    let timing = Timing { reauthorise_every: Duration::from_secs(2), ..Timing::default() };
    run(timing, async |cluster, scene| {
        let query = format!("resourceVersion={}", scene.touch(cluster, "a").await?);
        let mut events = scene.watch(&query).await?;
        cluster.delete(&scene.binding).await?;
        let withdrawn = Instant::now();

        assert_eq!(events.next().await?, None);
        // Far below the server's own shortest timeout, and loose enough for a loaded machine.
        assert!(withdrawn.elapsed() < timing.reauthorise_every * 10, "took {:?}", withdrawn.elapsed());
        let (_, refusal) = get(&scene.guest, &format!("{}?watch=true&{query}", scene.path("configmaps"))).await?;
        assert_failure(&refusal, 403, "Forbidden");
        Ok(())
    })
}
