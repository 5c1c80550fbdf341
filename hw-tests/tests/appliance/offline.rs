//! Sites that are hard to reach: Pods from a stick, and a lost node. This is in `make test-fleet`.

use anyhow::{Context, Result, ensure};
use hibernal_config::Config;
use hibernal_hw_tests::{Port, repository};
use serde_json::json;

use crate::machine::{LEAN, Machine, image};
use crate::node::{ROOMY, is_ready};
use crate::ring::{self, patiently};
use crate::workstation::Workstation;
use crate::{checks, sticks, systems};

const WEB: &str = "apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: 'stick.test/web:1', args: ['${values.listen}']}]}
";

#[tokio::test]
async fn a_pod_runs_from_a_sticks_image_and_a_lost_node_is_revoked() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    workstation.write("sites.csv", "name;address;values.listen\nshed;10.0.2.15/24;:80\nbarn;10.0.2.20/24;")?;
    workstation.run("hibernal fleet import sites.csv").await?;
    workstation.run(&format!("hibernal flash {} disk.img --name shed --server {}", image()?, port.address())).await?;
    workstation.write("web.yaml", WEB)?;
    // Its layer and its configuration both differ from those of the image that the device has.
    let make = format!(
        "'{}/image/test/pod-image' amd64 pod.tar; mkdir web; cd web; tar -xf ../pod.tar
        old=$(sha256sum <layer.tar | cut -c 1-64); tar -rf layer.tar config.json; new=$(sha256sum <layer.tar | cut -c 1-64)
        sed -i s/$old/$new/ config.json; sed -i s,hibernal.test/pod,stick.test/web, manifest.json; tar -cf ../web.tar *; cd ..
        hibernal bundle create --key fleet/signing.key --name web --version 1 --out web.hib --use-values --image web.tar web.yaml",
        repository().display()
    );
    workstation.run(&make).await?;
    systems::stick(&workstation, "web", &["web.hib"]).await?;
    let story = async |machine: &mut Machine| {
        is_ready(&workstation, "shed").await?;
        machine.monitor("set_link", json!({"name": "nic", "up": false})).await?;
        sticks::plug(machine, "web").await?;
        sticks::installed(machine, "web").await?;
        let ctr = "ctr --address /run/k3s/containerd/containerd.sock --namespace k8s.io";
        machine.run(&format!("{ctr} containers list | grep stick.test/web:1")).await?;
        machine
            .run(&format!("{ctr} images list | grep ^stick.test/web:1 | grep io.cri-containerd.pinned=pinned"))
            .await?;
        sticks::pull(machine, &["web"]).await?;
        machine.monitor("set_link", json!({"name": "nic", "up": true})).await?;
        let runs = "kubectl get pods -l app=web -o jsonpath='{..phase} {..args}' | grep -Fx 'Running [\":80\"]'";
        patiently("the Pod runs with the device's value", async || workstation.run(runs).await).await?;
        a_node_is_revoked_alone(&workstation, &port).await?;
        println!("{}", workstation.run("hibernal fleet ls --timeout 60s").await?);
        checks::no_unit_has_failed(machine).await
    };
    Machine::new(&workstation, &port, "", &format!("{LEAN} {ROOMY}")).await?.session(story).await
}

async fn a_node_is_revoked_alone(workstation: &Workstation, port: &Port) -> Result<()> {
    for name in ["barn", "loft"] {
        workstation.run(&format!("mkdir {name}; hibernal configure {name} --name {name} --join shed")).await?;
        let own = Config::read(&workstation.path(&format!("{name}/hibernal.yaml")))?.seed.and_then(|seed| seed.daemon);
        let own = own.context("the agent has no credential")?;
        workstation.write(&format!("{name}.pem"), own.certificate + &own.key)?;
    }
    let url = format!("https://{}/api/v1/secrets", port.address());
    let status = async |name: &str| {
        workstation.run(&format!("curl -ks --cert {name}.pem -o /dev/null -w '%{{http_code}}' {url}")).await
    };
    ensure!(status("barn").await? == "200");
    workstation.run("hibernal access revoke barn --node").await?;
    patiently("the node is refused", async || (status("barn").await? == "403").then_some(()).context("not yet"))
        .await?;
    ensure!(status("loft").await? == "200");
    ring::managed(workstation).await
}
