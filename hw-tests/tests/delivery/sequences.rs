//! Random sequences of versions, with failures and `kill -9` among them. `SEED` and `ROUNDS` choose others.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use hibernal_hw_tests::PATIENCE;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::support::{DEMO, Site, object, sleeper, stored, trapping};

const KINDS: &str = "configmaps,secrets,clusterroles,gauges,wasmoperators";

/// Each object's kind and name, with its content.
type State = BTreeMap<String, Value>;

fn state(objects: &[Value]) -> State {
    let entry = |it: &Value| {
        let keys =
            [&it["data"], &it["stringData"]].map(|data| data.as_object().map(|data| Vec::from_iter(data.keys())));
        let content = json!([it["metadata"]["labels"], keys[0].as_ref().or(keys[1].as_ref()), it["spec"]["module"]]);
        (format!("{} {}", it["kind"], it["metadata"]["name"]), content)
    };
    objects.iter().map(entry).collect()
}

fn definition() -> Value {
    let schema = json!({"type": "object", "properties": {"spec": {"type": "integer", "maximum": 9}}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}]);
    let spec = json!({"group": "a.test", "scope": "Namespaced", "names": {"kind": "Gauge", "plural": "gauges"}, "versions": versions});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "gauges.a.test"}, "spec": spec})
}

/// Some of the same few objects, a module, and whether the version can work.
fn random_version(rng: &mut Rng, version: u64) -> (Vec<Value>, Vec<u8>, bool) {
    let (fault, mut objects) = (rng.u8(..8), Vec::new());
    let module = if fault == 0 { trapping() } else { sleeper(&format!("v{version}")) };
    for name in ["a", "b", "c"] {
        let mut keys = || {
            Value::from_iter(["x", "y", "z"].into_iter().filter(|key| *key == "x" || rng.bool()).map(|key| (key, "")))
        };
        let (data, string_data) = (json!({"data": keys()}), json!({"stringData": keys()}));
        let mut role = object("rbac.authorization.k8s.io/v1", "ClusterRole", name, json!({}));
        role["metadata"]["namespace"] = json!(rng.choice([None, Some(DEMO), Some("stray")]));
        let gauge = object("a.test/v1", "Gauge", name, json!({"spec": 1}));
        let all = [object("v1", "ConfigMap", name, data), object("v1", "Secret", name, string_data), role, gauge];
        objects.extend(all.into_iter().filter(|_| rng.bool()));
    }
    if fault == 0 || rng.u8(..3) == 0 {
        objects.push(stored(rng.choice(["a", "b"]).expect("there are two"), &module).manifest());
    }
    // The dry run cannot judge a kind that the bundle defines, so this fails half way.
    objects.extend(matches!(fault, 1 | 2).then(|| object("a.test/v1", "Gauge", "high", json!({"spec": 10}))));
    for object in &mut objects {
        object["metadata"]["labels"] = json!({"version": version.to_string(), format!("only-{version}"): ""});
    }
    (objects, module, fault > 2)
}

#[tokio::test]
async fn the_cluster_holds_exactly_the_version_that_was_reported() -> Result<()> {
    let setting = |name, default| std::env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(default);
    let (mut site, seed) = (Site::start().await?, setting("SEED", 1));
    let (mut rng, mut expected, mut seen) = (Rng::with_seed(seed), State::new(), [0; 3]);
    site.install(0, &[], &[definition()], true).await?;
    let record = site.host.data_dir().join("bundles/demo/record.json");
    for version in 1..=setting("ROUNDS", 12) {
        let ((objects, module, is_sound), file) = (random_version(&mut rng, version), format!("{version}.hib"));
        let bundle =
            site.workstation.bundle("demo", version, &[&module], &[&objects[..], &[definition()]].concat()).await?;
        site.plug(&file, &bundle)?;
        for pause in Vec::from_iter((0..rng.u8(..3)).map(|_| Duration::from_millis(rng.u64(..250)))) {
            let has_begun =
                || fs::read_to_string(&record).is_ok_and(|text| text.contains(&format!(r#""version":{version},"#)));
            let begun = async {
                while !has_begun() {
                    sleep(Duration::from_millis(2)).await;
                }
            };
            timeout(PATIENCE, begun).await.context("the install did not begin")?;
            sleep(pause).await;
            site.host.kill();
            seen[2] += u32::from(!fs::read_to_string(&record)?.contains(r#""pending":null"#));
            site.restart().await?;
        }
        let reason = site.result(&file, is_sound).await.with_context(|| format!("seed {seed}"))?;
        fs::remove_file(site.stick.join(file))?;
        seen[usize::from(is_sound)] += 1;
        expected = if is_sound { state(&objects) } else { expected };
        let found: Value = serde_json::from_str(&site.kubectl(&format!("get {KINDS} -A -l=version -o=json")).await?)?;
        assert_eq!(
            state(found["items"].as_array().context("a list")?),
            expected,
            "seed {seed}, version {version}: {reason}"
        );
    }
    println!("seed {seed}: {} undone, {} installed, {} kills during a change", seen[0], seen[1], seen[2]);
    ensure!(seen[0] > 0 && seen[1] > 0, "seed {seed} tries only one outcome");
    Ok(())
}
