//! An operator as kubebuilder lays one out works with default settings; see `operators/go/fetcher`.

use std::fs;
use std::future::ready;
use std::net::Ipv4Addr;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use hibernal_hw_tests::{Authority, Operator, cache_dir, digest, eventually, eventually_within, isolated, repository};
use serde_json::{Value, json};

use crate::listening::get;
use crate::server::Server;
use crate::support::{Lab, seconds};

const FETCHER: &str = "fetcher";
const RUNS: u64 = 2;

fn fetch(name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": FETCHER});
    json!({"apiVersion": "fetcher.hibernal.dev/v1", "kind": "Fetch", "metadata": metadata, "spec": spec})
}

async fn listed(lab: &Lab, kind: &str, selector: &str) -> Result<Vec<Value>> {
    let list = lab.cluster.kubectl(&["get", kind, "-n", FETCHER, selector, "-o=json"]).await?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&list)?["items"].take())?)
}

async fn results(lab: &Lab, name: &str) -> Result<Vec<Value>> {
    listed(lab, "configmaps", &format!("--selector=fetcher.hibernal.dev/fetch={name}")).await
}

/// Deletes a Fetch, and waits for its finalizer.
async fn remove(lab: &Lab, name: &str) -> Result<()> {
    lab.cluster.kubectl(&["delete", "fetch", "-n", FETCHER, name, "--timeout=120s"]).await?;
    ensure!(results(lab, name).await?.is_empty(), "the finalizer of {name} left results");
    Ok(())
}

async fn install(lab: &Lab, ports: [u16; 2]) -> Result<Operator> {
    let config = repository().join("operators/go/fetcher/config");
    lab.cluster.kubectl(&["apply", "--recursive", "-f", &config.to_string_lossy()]).await?;
    lab.cluster.serves("/apis/fetcher.hibernal.dev/v1/fetches").await?;
    let module = fs::read(cache_dir().join("go-out/fetcher.wasm")).context("run `make fetcher`")?;
    let operator = Operator::new(FETCHER, FETCHER, &lab.host.add_module("fetcher.wasm", &module).await?).with(json!({
        "serviceAccountName": FETCHER,
        // It has no right to a Lease, so it works only if this is ignored.
        "args": ["--leader-elect"],
        "env": [{"name": "TZ", "value": "Asia/Kathmandu"}],
        "resources": {"limits": {"ephemeral-storage": "1Mi"}},
        "network": {
            "egress": [{"host": "localhost", "ports": ports}],
            "listen": [{"port": 8080}, {"port": 8081}, {"port": 9443, "servicePort": 443, "tls": true}],
        },
    }));
    let operator = operator.apply(&lab.cluster).await?;
    let probes = lab.cluster.endpoint(FETCHER, FETCHER, 8081).await?;
    eventually("its readiness probe", async || {
        ensure!(get(probes, "/readyz").await? == "ok");
        Ok(())
    })
    .await?;
    Ok(operator)
}

/// Makes a Fetch that runs every two seconds, and returns the digest or the error of a run.
async fn outcome(lab: &Lab, name: &str, mut spec: Value) -> Result<Result<String, String>> {
    spec["periodSeconds"] = 2.into();
    // The API server needs a moment to learn of a new caBundle.
    let manifest = eventually("the webhooks", async || lab.cluster.apply(&fetch(name, spec.clone())).await).await?;
    let status = eventually("a run", async || {
        let status = lab.cluster.get(&manifest).await?["status"].take();
        ensure!(status["runs"].as_u64() > Some(0), "{name} shows {status}");
        Ok(status)
    })
    .await?;
    let outcome = match status["error"].as_str() {
        Some(error) => Err(error.into()),
        None => {
            let data = results(lab, name).await?[0]["data"].take();
            ensure!(data["due"].as_str().is_some_and(|due| due.ends_with("+05:45")), "TZ is ignored: {data}");
            Ok(data["digest"].as_str().unwrap_or_default().into())
        }
    };
    remove(lab, name).await.map(|()| outcome)
}

#[tokio::test]
async fn a_kubebuilder_operator_misses_no_run_and_answers_its_webhook_from_swap() -> Result<()> {
    isolated(async || {
        let mut lab = Lab::prepare().await?;
        let (public, private) = (Authority::new("public")?, Authority::new("private")?);
        let roots = lab.host.dir().join("roots.pem");
        fs::write(&roots, public.identity().certificate)?;
        lab.host.env.push(("SSL_CERT_FILE".into(), roots.into()));
        lab.host.args.push("--allow-destination=127.0.0.1".into());
        lab.restart_host().await?;
        // Each answers with as many bytes as the path says.
        let serve = async |authority| {
            let sized = |path: &str| Bytes::from(vec![7; path[1..].parse().unwrap_or_default()]);
            let answer = move |request: http::Request<_>| ready(http::Response::new(sized(request.uri().path())));
            Server::start(authority, Ipv4Addr::LOCALHOST, answer).await
        };
        let (known, own, unlisted) = (serve(&public).await?, serve(&private).await?, serve(&public).await?);
        let url = |server: &Server, size: usize| format!("https://localhost:{}/{size}", server.address.port());
        let operator = install(&lab, [known.address.port(), own.address.port()]).await?;

        let pem = private.identity().certificate;
        let (default, custom, untrusted, denied, large) = tokio::try_join!(
            outcome(&lab, "default", json!({"url": url(&known, 1000)})),
            outcome(&lab, "own-transport", json!({"url": url(&own, 2000), "authorities": pem})),
            outcome(&lab, "untrusted", json!({"url": url(&own, 1)})),
            outcome(&lab, "denied", json!({"url": url(&unlisted, 1)})),
            outcome(&lab, "large", json!({"url": url(&known, 2 << 20)})),
        )?;
        assert_eq!((default, custom), (Ok(digest(&[7; 1000])), Ok(digest(&[7; 2000]))));
        for (failed, cause) in [(untrusted, "unknown authority"), (denied, "denied: no rule"), (large, "No space left")]
        {
            assert!(failed.as_ref().is_err_and(|error| error.contains(cause)), "{failed:?}");
        }
        assert!(unlisted.requests().is_empty());
        let metrics = get(lab.cluster.endpoint(FETCHER, FETCHER, 8080).await?, "/metrics").await?;
        assert!(metrics.contains("controller_runtime_reconcile_total"), "{metrics}");

        keeps_its_schedule(&lab, &operator, url(&known, 300_000)).await?;
        assert_eq!(operator.status(&lab.cluster).await?.restarts, 0);
        Ok(())
    })
    .await
}

async fn keeps_its_schedule(lab: &Lab, operator: &Operator, url: String) -> Result<()> {
    let created = lab.cluster.apply(&fetch("minutely", json!({"url": url, "timeZone": "Asia/Tokyo"}))).await?;
    assert_eq!((&created["spec"]["periodSeconds"], &created["spec"]["deadlineSeconds"]), (&json!(60), &json!(10)));
    let runs = async || {
        let status = lab.cluster.get(&created).await?["status"].take();
        anyhow::Ok((status["runs"].as_u64().unwrap_or(0), status))
    };

    // The first run may come too soon for a swap to pay, and then does not count.
    let (mut from_swap, mut answered) = (0, None);
    while from_swap < RUNS {
        let (before, _) = runs().await?;
        assert!(before <= RUNS + 1, "it was swapped before only {from_swap} of {before} runs");
        let mut slept = false;
        let status = eventually_within(seconds(130), "the next run", async || {
            let resident = lab.host.metrics().await?.resident(operator)?;
            let (count, status) = runs().await?;
            if count == before && !resident {
                slept = true;
                if answered.is_none() && SystemTime::UNIX_EPOCH.elapsed()?.as_secs() % 60 < 45 {
                    let began = Instant::now();
                    let refusal =
                        lab.cluster.apply(&fetch("bad", json!({"url": url, "timeZone": "Mars/Olympus"}))).await;
                    answered = Some((format!("{:#}", refusal.expect_err("it is invalid")), began.elapsed()));
                }
            }
            ensure!(count > before || status["missed"].as_u64() > Some(0), "it shows {status}");
            Ok(status)
        })
        .await?;
        assert!(status["missed"] == 0 && status["error"].is_null(), "{status}");
        from_swap += u64::from(slept);
    }
    // The configurations set no timeout, so an answer of the webhook's own came within the default.
    let (refusal, took) = answered.context("it was never swapped early in a minute")?;
    assert!(refusal.contains("is no known time zone"), "{refusal}");
    println!("the webhooks answered from swap in {took:?}");

    let results = results(lab, "minutely").await?;
    assert_eq!(results.len() as u64, runs().await?.0);
    for result in results {
        println!("a run began {} ms late", result["data"]["lateMillis"]);
        assert_eq!(result["metadata"]["ownerReferences"][0]["uid"], created["metadata"]["uid"]);
        assert_eq!(result["data"]["digest"], digest(&vec![7; 300_000]));
        assert!(result["data"]["due"].as_str().is_some_and(|due| due.ends_with(":00+09:00")), "{result}");
    }
    assert!(!listed(lab, "events", "--field-selector=reason=Fetched,involvedObject.name=minutely").await?.is_empty());
    remove(lab, "minutely").await
}
