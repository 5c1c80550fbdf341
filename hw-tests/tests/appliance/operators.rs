//! What operators need of the image, of the daemon's unit and of its rights, beyond what a ring does.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{digest, probe_module};
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::ring::{managed, patiently};
use crate::workstation::Workstation;

pub const APPLY: &str = "kubectl apply --server-side --validate=false -f";

/// Turns the shipped reloader on as its manual says, and has it restart a workload.
pub async fn the_reloader_runs_from_the_image(workstation: &Workstation, machine: &mut Machine) -> Result<()> {
    let pod = json!({"containers": [{"name": "app", "image": "app", "envFrom": [{"configMapRef": {"name": "web"}}]}]});
    let labels = json!({"hibernal.dev/reload": "true"});
    let workload = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    });
    workstation.write("web.json", workload.to_string())?;
    workstation.run(&format!("{APPLY} web.json; hibernal shipped reloader | {APPLY} -")).await?;
    let annotated =
        async |path: &str| workstation.run(&format!("kubectl get deployment web -o jsonpath={path} | grep .")).await;
    patiently("the reloader sees the workload", async || annotated("{.metadata.annotations}").await).await?;
    workstation.run("kubectl create configmap web --from-literal colour=red").await?;
    patiently("it restarts the workload", async || annotated("{.spec.template.metadata.annotations}").await).await?;

    let log = machine.run("journalctl -b --no-pager -o cat -u hibernald").await?;
    ensure!(!log.contains("compiling"), "the image's code was not used: {log}");
    Ok(())
}

/// Pushes a bundle with the probe as the operator `name` in `default`, with these fields in its spec.
pub async fn push_probe(workstation: &Workstation, name: &str, mut spec: Value) -> Result<()> {
    let (module, metadata) = (probe_module()?, json!({"name": name}));
    (spec["module"], spec["serviceAccountName"]) = (json!({"digest": digest(&module)}), name.into());
    let operator =
        json!({"apiVersion": "hibernal.dev/v1alpha1", "kind": "WasmOperator", "metadata": metadata, "spec": spec});
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
    workstation.write("probe.yaml", format!("{account}\n---\n{operator}"))?;
    workstation.write("probe.wasm", module)?;
    let flags = format!("--name {name} --version 1 --module probe.wasm --precompile x86_64");
    workstation
        .run(&format!("hibernal bundle create --key fleet/signing.key --out {name}.hib {flags} probe.yaml"))
        .await?;
    managed(workstation).await?;
    patiently("the probe is pushed", async || workstation.run(&format!("hibernal push {name}.hib")).await)
        .await
        .map(drop)
}

/// Calls a swapped operator where its EndpointSlice leads, from the device, as a Pod would.
pub async fn an_exposed_port_wakes_its_operator(workstation: &Workstation, machine: &mut Machine) -> Result<()> {
    let spec = json!({
        "args": ["serve 8080 knock-knock"],
        "network": {"listen": [{"port": 8080}]},
        "idle": {"policy": "Fixed", "after": "1s"},
    });
    push_probe(workstation, "door", spec).await?;
    let asleep =
        "kubectl get --raw /apis/manage.hibernal.dev/v1alpha1/namespaces/default/instances/door | grep Swapped";
    patiently("the operator is swapped out", async || workstation.run(asleep).await).await?;
    let slices = workstation.run("kubectl get endpointslices -l kubernetes.io/service-name=door -o json").await?;
    let slice = serde_json::from_str::<Value>(&slices)?["items"][0].take();
    let (address, port) = (&slice["endpoints"][0]["addresses"][0], &slice["ports"][0]["port"]);
    let answer = machine.run(&format!("wget -qO- http://{address}:{port}/")).await?;
    ensure!(answer == "knock-knock", "it answered {answer:?}");
    Ok(())
}

/// Has the API server call an operator as a webhook, and find that its answer holds no verdict.
pub async fn a_webhook_is_called(workstation: &Workstation) -> Result<()> {
    let network = json!({"listen": [{"port": 8443, "tls": true, "servicePort": 443}]});
    push_probe(workstation, "hook", json!({"args": ["serve 8443 {}"], "network": network})).await?;
    let hook = json!({
        "name": "hook.hibernal.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": "default", "name": "hook"}},
        "objectSelector": {"matchLabels": {"hooked": ""}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}],
    });
    let kind = "apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration";
    workstation.write("hook.yaml", format!("---\n{{{kind}, metadata: {{name: hook}}, webhooks: [{hook}]}}"))?;
    workstation
        .write("hooked.yaml", "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: a, labels: {hooked: ''}}}")?;
    workstation.run(&format!("{APPLY} hook.yaml")).await?;
    let answered = async || {
        workstation.refuses(&format!("{APPLY} hooked.yaml --dry-run=server"), "webhook response was absent").await
    };
    patiently("the API server has the webhook's answer", answered).await
}
