//! Under random changes, cuts, naps and compaction, a guest sees what a direct watch sees.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use fastrand::Rng;
use hibernal_gateway::Timing;
use hibernal_hw_tests::{ControlPlane, eventually};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Duration;

use crate::support::{Events, HISTORY, JSON, Scene, compact, get, object, run, summary, until, version};

const SELECTOR: &str = "labelSelector=shown%3Dtrue";
const STEPS: usize = 250;

/// Each object's version, by name.
type View = BTreeMap<String, u64>;

/// A list, and the events that followed it.
#[derive(Default)]
struct Run {
    listed: View,
    listed_at: u64,
    events: Vec<(String, u64)>,
}

impl Run {
    fn view_at(&self, moment: u64) -> View {
        let mut view = self.listed.clone();
        for (event, version) in self.events.iter().take_while(|(_, version)| *version <= moment) {
            match event.split_once(' ').unwrap() {
                ("DELETED", name) => view.remove(name),
                (_, name) => view.insert(name.to_owned(), *version),
            };
        }
        view
    }
}

fn entry(object: &Value) -> (String, u64) {
    (object["metadata"]["name"].as_str().unwrap().to_owned(), version(object))
}

/// Lists and watches for ever, as an informer does. It lists again only after an error.
async fn inform(client: &kube::Client, path: &str, timeout: u32, runs: &Mutex<Vec<Run>>) -> Result<()> {
    'relist: loop {
        let list = async || {
            let (code, list) = get(client, &format!("{path}?{SELECTOR}")).await?;
            ensure!(code == 200, "{list}");
            Ok(list)
        };
        let list = eventually("a list", list).await?;
        let mut seen = version(&list);
        let listed = list["items"].as_array().unwrap().iter().map(entry).collect();
        runs.lock().push(Run { listed, listed_at: seen, events: Vec::new() });
        loop {
            let query = format!("watch=1&allowWatchBookmarks=1&timeoutSeconds={timeout}&resourceVersion={seen}");
            let target = format!("{path}?{SELECTOR}&{query}");
            let mut events = eventually("a watch", async || Events::open(client, &target, JSON).await).await?;
            while let Some(event) = events.next().await? {
                // Usually a 410, but the server can also fail a watch that a compaction overtakes.
                if event["type"] == "ERROR" {
                    println!("listing again after {}", event["object"]);
                    continue 'relist;
                }
                assert!(version(&event["object"]) >= seen, "went back in time from {seen}: {}", summary(&event));
                seen = version(&event["object"]);
                if event["type"] != "BOOKMARK" {
                    runs.lock().last_mut().unwrap().events.push((summary(&event), seen));
                }
            }
        }
    }
}

/// Waits until an informer's view holds the marker that was written at `moment`.
async fn catch_up(runs: &Mutex<Vec<Run>>, moment: u64) -> Result<()> {
    let has_marker = || runs.lock().last().is_some_and(|run| run.view_at(moment).get("marker") == Some(&moment));
    until("an informer to catch up", has_marker).await
}

/// Returns how often the guest had to list again.
async fn compare(cluster: &ControlPlane, scene: &Scene, resource: &str, seed: u64) -> Result<usize> {
    let _history = HISTORY.lock().await;
    let (path, admin) = (scene.path(resource), cluster.client());
    let (direct, guest) = (Mutex::default(), Mutex::default());
    let manifest = |name: &str, shown: bool, text: &str| {
        object(resource, &scene.namespace, name, json!({"shown": shown.to_string()}), text)
    };
    let mark = async |step: usize| -> Result<u64> {
        let moment = version(&cluster.apply(&manifest("marker", true, &step.to_string())).await?);
        catch_up(&direct, moment).await.map(|()| moment)
    };
    let disturb = async {
        let mut rng = Rng::with_seed(seed);
        for step in 1..STEPS {
            let name = format!("object-{}", rng.u8(..6));
            match rng.u8(..100) {
                0..55 => {
                    let text = format!("{step}{}", "x".repeat(rng.choice([0, 0, 900, 40_000]).unwrap()));
                    cluster.apply(&manifest(&name, rng.u8(..5) > 0, &text)).await?;
                }
                // It may not exist.
                55..70 => drop(cluster.delete(&manifest(&name, true, "")).await),
                70..73 => scene.relay.cut(),
                73..77 => scene.relay.cut_after(rng.usize(..60_000)),
                77..85 => scene.gateway.set_asleep(rng.bool()),
                85..87 => {
                    scene.relay.go_down();
                    mark(STEPS + step).await?;
                    compact(cluster, mark(step).await?).await?;
                    scene.relay.restore();
                }
                87..90 => compact(cluster, mark(step).await?).await?,
                _ => catch_up(&guest, mark(step).await?).await?,
            }
        }
        catch_up(&guest, mark(STEPS).await?).await
    };
    tokio::select! {
        failure = inform(&admin, &path, 0, &direct) => failure?,
        result = async {
            mark(0).await?;
            tokio::select! {
                failure = inform(&scene.guest, &path, 3, &guest) => failure,
                result = disturb => result,
            }
        } => result?,
    }

    let (direct, guest) = (direct.into_inner(), guest.into_inner());
    let [truth] = direct.as_slice() else { panic!("the direct watch had to list again") };
    for run in &guest {
        assert_eq!(run.listed, truth.view_at(run.listed_at), "seed {seed}");
        let later = truth.events.iter().filter(|(_, version)| *version > run.listed_at);
        assert_eq!(run.events, later.take(run.events.len()).cloned().collect::<Vec<_>>(), "seed {seed}");
    }
    assert_eq!(guest.last().unwrap().view_at(u64::MAX), truth.view_at(u64::MAX), "seed {seed}");
    assert!(truth.events.len() > STEPS / 3 && scene.relay.accepted() > 5, "seed {seed} tested too little");
    Ok(guest.len() - 1)
}

fn timing() -> Timing {
    Timing { reauthorise_every: Duration::from_secs(2), ..Timing::default() }
}

#[test]
fn from_the_watch_cache_every_event_arrives_once_with_no_relist() -> Result<()> {
    run(timing(), async |cluster, scene| {
        assert_eq!(compare(cluster, &scene, "configmaps", 1).await?, 0);
        Ok(())
    })
}

#[test]
fn from_a_compacted_datastore_the_view_is_whole_after_each_relist() -> Result<()> {
    run(timing(), async |cluster, scene| {
        scene.grant_secrets(cluster).await?;
        assert!(compare(cluster, &scene, "secrets", 2).await? > 0, "compaction never overtook the guest");
        Ok(())
    })
}
