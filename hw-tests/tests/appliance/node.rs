//! A full node, with Pods. This is `make test-node`, with `joining`.

use anyhow::{Result, ensure};
use hibernal_hw_tests::Port;
use serde_json::json;

use crate::machine::{Machine, image};
use crate::operators::{self, APPLY};
use crate::ring::{self, patiently};
use crate::systems::{self, FLASHED, NEXT};
use crate::workstation::Workstation;
use crate::{checks, sticks};

/// QEMU's flags for what k3s asks of a server.
pub const ROOMY: &str = "-m 2048";

const WEB: &str = "---
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: web, namespace: shop}}
---
{apiVersion: v1, kind: Service, metadata: {name: web, namespace: shop}, spec: {selector: {app: web}, ports: [{port: 80}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  serviceAccountName: web
  containers: [{name: web, image: 'hibernal.test/pod:1', args: [':80']}]
";

/// The kubelet runs, but reports on another Node than the device's. That one stays Ready from before the restart.
const SILENT_KUBELET: &str =
    "kubelet-arg: [volume-plugin-dir=/var/lib/kubelet/volume-plugins, hostname-override=nobody]
resolv-conf: /etc/rancher/k3s/resolv.conf
";

#[tokio::test]
async fn a_full_node_runs_pods_and_gives_up_an_update_that_loses_its_node() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    workstation.run(&format!("hibernal flash {} disk.img --name shed --server {}", image()?, port.address())).await?;
    let faults = [("etc/rancher/k3s/config.yaml", SILENT_KUBELET), systems::VERDICT_ON_REQUEST];
    let update = systems::make(&workstation, NEXT, &faults).await?;
    systems::stick(&workstation, "update", &[&update]).await?;
    let story = async |machine: &mut Machine| {
        is_ready(&workstation, "shed").await?;
        an_operator_reaches_a_pod_that_resolves_names(&workstation, machine).await?;
        checks::only_documented_ports_listen(machine).await?;
        ensure!(machine.run("stat -c %a /var/lib/rancher/k3s/server").await? == "700");
        workstation.run("kubectl delete namespace shop --wait=false").await?;
        let gone = async || workstation.refuses("kubectl get namespace shop", "not found").await;
        patiently("the namespace is deleted", gone).await?;
        machine.run("systemctl start hibernal-node && grep sha256: /var/lib/hibernal/device/images-imported").await?;
        checks::no_unit_has_failed(machine).await?;
        an_update_without_a_ready_node_is_rolled_back(&workstation, machine).await
    };
    Machine::new(&workstation, &port, "", ROOMY).await?.session(story).await
}

/// Waits until the Node `name` is Ready.
pub async fn is_ready(workstation: &Workstation, name: &str) -> Result<()> {
    patiently(&format!("the Node {name} is Ready"), async || {
        let node = workstation.run(&format!("kubectl get --raw /api/v1/nodes/{name} --request-timeout 30s")).await?;
        ensure!(node.contains(r#""reason":"KubeletReady""#), "{node}");
        Ok(())
    })
    .await
}

async fn an_operator_reaches_a_pod_that_resolves_names(workstation: &Workstation, machine: &mut Machine) -> Result<()> {
    machine.run("! grep ^nameserver /run/systemd/resolve/resolv.conf").await?;
    workstation.write("web.yaml", WEB)?;
    workstation.run(&format!("{APPLY} web.yaml")).await?;
    let address = workstation.run("kubectl get service web -n shop -o jsonpath={.spec.clusterIP}").await?;
    let asks = format!("wget -T 20 -qO- http://{address}/kubernetes.default | grep -x 10.43.0.1");
    patiently("the Pod resolves a name", async || machine.run(&asks).await).await?;
    let restarts = "kubectl get pods -n kube-system -l k8s-app=kube-dns -o jsonpath={..restartCount}";
    ensure!(workstation.run(restarts).await? == "0", "CoreDNS has restarted");

    let egress = json!([{"host": "web.shop.svc", "ports": [80]}]);
    let spec = json!({"args": ["fetch http://web.shop.svc/web.shop"], "network": {"egress": egress}});
    operators::push_probe(workstation, "caller", spec).await?;
    let log = patiently("the operator has called", async || workstation.run("hibernal logs caller | grep step").await)
        .await?;
    ensure!(log.contains(&format!("step 0: ok \"{address}\"")), "{log}");
    Ok(())
}

async fn an_update_without_a_ready_node_is_rolled_back(workstation: &Workstation, machine: &mut Machine) -> Result<()> {
    sticks::plug(machine, "update").await?;
    machine.shows(&format!("Hibernal {NEXT} for")).await?;
    ring::managed(workstation).await?;
    patiently("hibernald is ready", async || machine.run("wget -qO- http://127.0.0.1:9479/readyz").await).await?;
    machine.run("grep rauc.slot=B /proc/cmdline && touch /run/judge").await?;
    let os = systems::reaches(workstation, "RolledBack", FLASHED).await?;
    ensure!(os["slot"] == "A" && os["failure"]["reason"].to_string().contains("the Node is not Ready"), "{os}");
    Ok(())
}
