//! A sleeping guest hears nothing but events, and loses nothing by it.

use std::pin::pin;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use hibernal_gateway::Activity;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    runtime::watcher::{self, Event},
};
use tokio::time::{Duration, Instant};

use crate::support::{Events, JSON, brief_legs, run, version};

#[test]
fn bookmarks_wait_for_the_guest_to_wake_and_never_follow_a_later_event() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        scene.touch(cluster, "b").await?;
        let start = scene.touch(cluster, "a").await?;
        let watch = async |name| {
            let query = format!("allowWatchBookmarks=true&resourceVersion={start}&fieldSelector=metadata.name={name}");
            scene.watch(&query).await
        };
        scene.gateway.set_asleep(true);
        let (mut quiet, mut busy) = (watch("a").await?, watch("b").await?);
        scene.take_activity();

        // Two direct watches in a row show that the server has had the time and the cause to send two bookmarks.
        let mut changes = Vec::new();
        for _ in 0..2 {
            changes.push(scene.touch(cluster, "other").await?);
            let query = format!("watch=1&allowWatchBookmarks=1&timeoutSeconds=5&resourceVersion={start}");
            let target = format!("{}?{query}", scene.path("configmaps"));
            let mut direct = Events::open(&cluster.client(), &target, JSON).await?;
            while direct.next().await?.is_some() {}
        }
        assert_eq!(scene.take_activity(), [], "neither bookmarks nor new legs may wake the guest");

        let changed = scene.touch(cluster, "b").await?;
        assert_eq!(version(&busy.event().await?["object"]), changed);
        assert_eq!(scene.take_activity(), [Activity::Work]);

        // With the server out of reach, only a bookmark that was held can arrive.
        scene.relay.go_down();
        scene.gateway.set_asleep(false);
        let first = version(&quiet.event().await?["object"]);
        assert!(first >= changes[0], "{first} is older than {changes:?}");
        assert!(!scene.take_activity().contains(&Activity::Work));

        scene.relay.restore();
        scene.touch(cluster, "b").await?;
        assert!(version(&busy.event().await?["object"]) >= changed);
        Ok(())
    })
}

#[test]
fn the_newest_bookmark_comes_just_before_the_guests_timeout() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        let start = scene.touch(cluster, "a").await?;
        scene.gateway.set_asleep(true);
        let asked = Instant::now();
        let query = format!("allowWatchBookmarks=true&resourceVersion={start}&fieldSelector=metadata.name=a");
        let mut events = scene.watch(&format!("{query}&timeoutSeconds=9")).await?;

        // The server sends a bookmark only for a change made during the watch, so each of two legs gets one.
        let unseen = scene.touch(cluster, "other").await?;
        tokio::time::sleep_until(asked + Duration::from_secs(5)).await;
        scene.touch(cluster, "other").await?;

        events.bookmark_from(unseen).await?;
        assert!(asked.elapsed() >= Duration::from_secs(9));
        assert_eq!(events.next().await?, None);
        assert_eq!(scene.take_activity(), [Activity::Upkeep; 3], "the request, the head, and one write at the end");
        Ok(())
    })
}

#[test]
fn a_held_timeout_ends_the_watch_only_when_the_guest_wakes_and_loses_no_event() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        let start = scene.touch(cluster, "a").await?;
        scene.gateway.hold_timeouts(true);
        scene.gateway.set_asleep(true);
        let query = format!("resourceVersion={start}&timeoutSeconds=1");
        let mut events = scene.watch(&query).await?;
        let direct = format!("{}?watch=1&resourceVersion={start}&timeoutSeconds=3", scene.path("configmaps"));
        assert_eq!(Events::open(&cluster.client(), &direct, JSON).await?.next().await?, None);

        let changed = scene.touch(cluster, "a").await?;
        assert_eq!(version(&events.event().await?["object"]), changed);
        scene.gateway.set_asleep(false);
        assert_eq!(events.next().await?, None);
        Ok(())
    })
}

#[test]
fn only_a_wake_near_the_timeout_ends_a_watch_early() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        let start = scene.touch(cluster, "a").await?;
        let asked = Instant::now();
        let mut events =
            scene.watch(&format!("allowWatchBookmarks=true&resourceVersion={start}&timeoutSeconds=16")).await?;
        let nap = async {
            loop {
                for asleep in [true, false] {
                    scene.gateway.set_asleep(asleep);
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        };
        let end = async {
            while events.next().await?.is_some() {}
            anyhow::Ok(asked.elapsed().as_secs())
        };
        let seconds = tokio::select! { seconds = end => seconds?, never = nap => never };
        assert!((12..16).contains(&seconds), "{seconds}");
        Ok(())
    })
}

#[test]
fn a_stock_watcher_renews_in_its_sleep_without_a_relist() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        let api = Api::<ConfigMap>::namespaced(scene.guest.clone(), &scene.namespace);
        let config = watcher::Config::default().timeout(4).fields("metadata.name=a");
        let mut watcher = pin!(watcher::watcher(api, config));
        assert!(matches!(watcher.try_next().await?, Some(Event::Init)));
        assert!(matches!(watcher.try_next().await?, Some(Event::InitDone)));
        scene.gateway.set_asleep(true);
        scene.take_activity();

        // A watch is three reports, so seven mean two renewals.
        let mut activity = Vec::new();
        while activity.len() < 7 {
            scene.touch(cluster, "other").await?;
            let event = tokio::time::timeout(Duration::from_millis(500), watcher.next()).await;
            assert!(event.is_err(), "the watcher saw {event:?}");
            activity.extend(scene.take_activity());
        }
        assert!(!activity.contains(&Activity::Work), "{activity:?}");

        scene.touch(cluster, "a").await?;
        assert!(matches!(watcher.try_next().await?, Some(Event::Apply(_))));
        Ok(())
    })
}
