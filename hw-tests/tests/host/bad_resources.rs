//! A resource can break only itself.

use std::process::Command;

use anyhow::{Result, ensure};
use fastrand::Rng;
use hibernal_hw_tests::{Guest, Operator, dist, eventually, output, probe_module};
use serde_json::{Value, json};

use crate::support::{Lab, NAMESPACE, fixed, millis, operator_crd};

/// Takes the bounds out of a schema, which leaves it as an older release may have it.
fn remove_bounds(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else { return };
    fields.retain(|key, _| {
        !["maxLength", "maxItems", "maxProperties", "maximum", "minimum", "pattern"].contains(&key.as_str())
    });
    fields.values_mut().for_each(remove_bounds);
}

/// Creates an operator without decoding the answer. `"DEEP"` in its spec becomes an array 200 deep.
pub async fn create_raw(lab: &Lab, operator: &Operator) -> Result<()> {
    let body = operator.manifest().to_string().replace(r#""DEEP""#, &("[".repeat(200) + &"]".repeat(200)));
    let path = format!("/apis/hibernal.dev/v1alpha1/namespaces/{}/wasmoperators", operator.namespace);
    let request = http::Request::post(path).header("content-type", "application/json").body(body.into_bytes())?;
    Ok(lab.cluster.client().request_text(request).await.map(drop)?)
}

async fn listed(lab: &Lab) -> Result<String> {
    let mut command = Command::new(dist("hibernal")?);
    command.args(["ls", "-A", "-o", "json"]).env("KUBECONFIG", lab.cluster.kubeconfig());
    output(command).await
}

#[tokio::test]
async fn a_value_nested_200_deep_fails_alone_and_recovers_when_corrected() -> Result<()> {
    let mut lab = Lab::start().await?;
    let url = lab.host.add_module("probe.wasm", &probe_module()?).await?;
    let memory = |value| json!({"resources": {"limits": {"memory": value}}});
    let deep = Operator::new(NAMESPACE, "deep", &url).with(memory("DEEP"));
    // The daemon puts its bounds back whenever it has to list again.
    lab.host.freeze()?;
    eventually("the older CRD to be served", async || {
        lab.change_schema(remove_bounds).await?;
        create_raw(&lab, &deep).await
    })
    .await?;
    lab.host.thaw()?;
    lab.ring("ring", &[Guest::Rust(0)], json!({})).await?;
    lab.host.logged("lab/deep: InvalidSpec: spec.resources.limits.memory").await?;
    lab.restart_host().await?;
    lab.probe("later", &[], json!({})).await?.ready(&lab.cluster).await?;
    let listed = listed(&lab).await?;
    assert!(listed.contains("ring-0") && listed.contains("spec.resources.limits.memory"), "{listed}");

    let patch = json!({"spec": memory("64Mi")}).to_string();
    lab.cluster.kubectl(&["patch", "wop", "deep", "-n", NAMESPACE, "--type=merge", "-p", &patch]).await?;
    deep.ready(&lab.cluster).await?;

    // The restart has brought the bounds back.
    let refusal = create_raw(&lab, &Operator { name: "another".into(), ..deep }).await.expect_err("it is refused");
    assert!(refusal.to_string().contains("spec.resources.limits.memory"), "{refusal}");
    Ok(())
}

/// A value that fits `schema`, and lies at or near one of its limits.
fn extreme(schema: &Value, rng: &mut Rng) -> Value {
    const TEXTS: [&str; 22] = [
        "",
        "a",
        "default",
        "/",
        "/a/../..",
        "\0",
        "世\u{1b}[2J\n",
        "$(",
        "$(a)$(a)",
        "*.",
        "::/0",
        "file://",
        "oci://[",
        "https://a:99999/",
        "metadata.labels['",
        "limits.memory",
        "0",
        "1n",
        "8Ei",
        "1e308",
        "87600h",
        "18446744073709551615s1000000000ns",
    ];
    if let Some(choices) = schema["enum"].as_array() {
        return choices[rng.usize(..choices.len())].clone();
    }
    let limit = |name: &str, otherwise| schema[name].as_i64().unwrap_or(otherwise);
    match schema["type"].as_str() {
        Some("boolean") => rng.bool().into(),
        Some("integer") => {
            let most = if schema["format"] == "int64" { i64::MAX } else { i32::MAX.into() };
            rng.choice([limit("minimum", -most - 1), 1, limit("maximum", most)]).into()
        }
        Some("array") => {
            let (item, most) = (extreme(&schema["items"], rng), limit("maxItems", 5000) as usize);
            let count = rng.choice([1, 1, 2, most.min(100_000 / item.to_string().len()).max(1)]).unwrap();
            vec![item; count].into()
        }
        Some("object") if schema["additionalProperties"].is_object() => {
            json!({rng.choice(TEXTS).unwrap(): extreme(&schema["additionalProperties"], rng)})
        }
        Some("object") => {
            let fields = schema["properties"].as_object().cloned().unwrap_or_default();
            let (chosen, required) = (rng.usize(..fields.len().max(1)), schema["required"].as_array());
            let is_required = |name: &str| required.is_some_and(|all| all.contains(&name.into()));
            let fields = fields.iter().enumerate().filter(|(at, (name, _))| *at == chosen || is_required(name));
            fields.map(|(_, (name, field))| (name.clone(), extreme(field, rng))).collect()
        }
        None if rng.bool() => rng.choice([json!(u64::MAX), json!(1e308), json!(1e-308), json!(-1), json!(true)]).into(),
        _ if schema["pattern"].is_string() => rng.choice(&TEXTS[20..]).copied().into(),
        _ if rng.u8(..5) == 0 => "a".repeat(limit("maxLength", 5000).min(100_000) as usize).into(),
        _ => rng.choice(TEXTS).into(),
    }
}

#[tokio::test]
async fn any_resource_that_the_schema_allows_runs_or_says_why_while_a_ring_carries_on() -> Result<()> {
    let lab = Lab::start().await?;
    let (mut ring, neighbours) = lab.ring("ring", &[Guest::Rust(0); 2], fixed(millis(100))).await?;
    let url = lab.host.add_module("probe.wasm", &probe_module()?).await?;
    let mut accepted = Vec::new();
    for (seeds, is_older_crd) in [(0..150, false), (150..250, true)] {
        if is_older_crd {
            // Or it might put its bounds back.
            lab.host.freeze()?;
            lab.change_schema(remove_bounds).await?;
        }
        let crd = lab.cluster.get(&operator_crd()).await?;
        let fields = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
        let fields: Vec<_> = fields.as_object().into_iter().flatten().collect();
        for seed in seeds {
            let (mut rng, (name, schema)) = (Rng::with_seed(seed), fields[seed as usize % fields.len()]);
            let mut spec = json!({name: extreme(schema, &mut rng)});
            // Only a volume that is mounted is looked at.
            if name == "volumes" {
                spec["volumeMounts"] = json!([{"name": spec["volumes"][0]["name"], "mountPath": "/v"}]);
            }
            let operator = Operator::new(NAMESPACE, &format!("seed-{seed}"), &url).with(spec);
            accepted.extend(create_raw(&lab, &operator).await.is_ok().then_some(operator));
        }
        lab.host.thaw()?;
        ring.send().await?;
    }
    ensure!(accepted.len() > 200, "only {} resources were accepted", accepted.len());

    let mut running = 0;
    for operator in &accepted {
        let is_settled = |reason: &str| !["", "Starting", "Compiling"].contains(&reason);
        let status = operator.reaches(&lab.cluster, "an outcome", |status| is_settled(&status.reason)).await?;
        ensure!(status.reason != "InternalError" && !status.message.is_empty(), "{}: {status:?}", operator.name);
        running += usize::from(status.ready == Some(true));
    }
    println!("of {} resources, {running} ran", accepted.len());
    ring.send().await?;
    ensure!(listed(&lab).await?.matches("\"seed-").count() >= accepted.len());
    ensure!(running > 20 && !lab.host.log().contains("panicked"));
    lab.undisturbed(&neighbours).await
}
