//! One device's second day: new settings, keys and people, and a way in without Kubernetes. This is in `make test-fleet`.

use anyhow::{Result, ensure};
use hibernal_hw_tests::Port;

use crate::machine::{LEAN, Machine, NO_PODS, image};
use crate::ring::{self, patiently};
use crate::workstation::Workstation;
use crate::{checks, sticks, systems};

const SETTINGS: &str = "/apis/manage.hibernal.dev/v1alpha1/hosts/shed/settings";
const STICK: &str = "/var/lib/hibernal/sideload/sd*";

#[tokio::test]
async fn a_device_is_changed_and_rescued_without_a_visit() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    ring::bundle(&workstation, "fleet/signing.key", "x86_64").await?;
    let flags = format!("--name shed {NO_PODS} --address 10.0.2.15/24 --bundle ring.hib --server {}", port.address());
    workstation.run(&format!("hibernal flash {} disk.img {flags}", image()?)).await?;
    let (moved, rescue_port) = (Port::reserve()?, Port::reserve()?);
    let rescue = format!("--rescue {}", rescue_port.address());
    // Each boot has a QEMU of its own, since the firmware can hang after a reset on a busy host.
    let machine = async || {
        let mut machine = Machine::new(&workstation, &port, "", &format!("{LEAN} -no-reboot")).await?;
        machine.forward(&moved, "10.0.2.16:6443").await?;
        machine.forward(&rescue_port, "10.0.2.16:9482").await?;
        anyhow::Ok(machine)
    };
    let first = async |machine: &mut Machine| {
        ring::managed(&workstation).await?;
        a_new_address_is_kept_and_a_wrong_one_goes_back(&workstation, machine, &moved).await?;
        keys_are_rotated_and_revoked(&workstation, &rescue).await?;
        a_stick_puts_a_wrong_address_on_trial(&workstation, machine).await
    };
    drop(machine().await?.check(first).await?);
    let second = async |machine: &mut Machine| {
        the_power_cut_has_ended_the_trial_and_nothing_is_replayed(&workstation, machine).await?;
        a_viewer_looks_until_revoked(&workstation, &rescue).await?;
        checks::only_documented_ports_listen(machine).await?;
        checks::no_unit_has_failed(machine).await?;
        a_broken_control_plane_is_diagnosed(&workstation, machine, &rescue).await?;
        workstation.run(&format!("hibernal device reboot {rescue}")).await?;
        machine.shows("reboot: Restarting system").await
    };
    drop(machine().await?.check(second).await?);
    machine().await?.session(async |_: &mut Machine| the_logs_have_survived(&workstation).await).await
}

async fn has_address(machine: &mut Machine, address: &str) -> Result<()> {
    let ask = format!("ip -4 -o address | grep -o '10.0.2.[0-9]*/24' | xargs | grep -x {address}/24");
    patiently(&format!("the device is at {address} alone"), async || machine.run(&ask).await).await.map(drop)
}

async fn a_new_address_is_kept_and_a_wrong_one_goes_back(
    workstation: &Workstation,
    machine: &mut Machine,
    moved: &Port,
) -> Result<()> {
    let change =
        format!("--address 10.0.2.16/24 --server {} --label site=north --value 'motto=a \"b\"'", moved.address());
    ensure!(workstation.run(&format!("hibernal config diff {change}")).await?.contains("+  address: 10.0.2.16/24"));
    let said = workstation.run(&format!("hibernal config apply {change}")).await?;
    ensure!(said == "device/shed has changed labels, network, values", "{said}");
    has_address(machine, "10.0.2.16").await?;
    machine.run("grep motto /run/hibernal/values.json").await?;

    workstation
        .refuses("hibernal config apply -l site=north --address 10.0.2.99/24 --timeout 40s", "goes back by itself")
        .await?;
    has_address(machine, "10.0.2.16").await?;
    workstation
        .run("hibernal config get >shed.yaml; hibernal config diff --config shed.yaml | grep 'is up to date'")
        .await?;
    Ok(())
}

async fn keys_are_rotated_and_revoked(workstation: &Workstation, rescue: &str) -> Result<()> {
    workstation.small_bundle("by-old", "fleet/signing.key").await?;
    workstation.run(&format!("hibernal keys rotate {rescue}; hibernal keys rotate update {rescue}")).await?;
    for old in
        workstation.run("hibernal keys ls | awk '$3 == \"trusted\" && $4 == \"shed\" { print $1 }'").await?.lines()
    {
        workstation.run(&format!("hibernal keys revoke {old} {rescue}")).await?;
    }
    ensure!(workstation.run("hibernal keys ls | tail -n +2 | awk '{ print $3 }' | xargs").await? == "current current");
    ring::managed(workstation).await?;
    workstation.refuses("hibernal push by-old.hib", "is not trusted").await?;
    workstation.small_bundle("by-new", "fleet/signing.key").await?;
    workstation.run("hibernal push by-new.hib; kubectl get configmap by-new").await.map(drop)
}

async fn a_stick_puts_a_wrong_address_on_trial(workstation: &Workstation, machine: &mut Machine) -> Result<()> {
    workstation
        .run("hibernal config apply --address 10.0.2.98/24 --timeout 7d --stick .; mv shed-*.hibreq wrong.hibreq")
        .await?;
    systems::stick(workstation, "wrong", &["wrong.hibreq"]).await?;
    sticks::plug(machine, "wrong").await?;
    let result = format!("grep 'on trial' {STICK}/wrong.hibreq.shed.result");
    patiently("the stick's change is on trial", async || machine.run(&result).await).await?;
    has_address(machine, "10.0.2.98").await?;
    Ok(())
}

async fn the_power_cut_has_ended_the_trial_and_nothing_is_replayed(
    workstation: &Workstation,
    machine: &mut Machine,
) -> Result<()> {
    ring::managed(workstation).await?;
    has_address(machine, "10.0.2.16").await?;
    workstation.refuses("hibernal config confirm", "has gone back").await?;
    workstation.run("hibernal config apply --address 10.0.2.16/24 | grep 'is up to date'").await?;

    let send = |file| format!("kubectl create --raw {SETTINGS} -f {file}");
    workstation.refuses(&send("wrong.hibreq"), "has had this change").await?;
    workstation
        .run("mkdir loft; hibernal configure loft --name loft; hibernal config apply loft --label a=b --stick loft")
        .await?;
    workstation.refuses(&send("loft/*.hibreq"), "is for the device \"loft\"").await
}

async fn a_viewer_looks_until_revoked(workstation: &Workstation, rescue: &str) -> Result<()> {
    workstation.run("hibernal access grant ada --role viewer --context shed").await?;
    let look = "KUBECONFIG=ada.kubeconfig hibernal device";
    let viewed =
        async || workstation.run(&format!("{look} status | grep Kubernetes; {look} metrics | grep data_size")).await;
    patiently("a viewer sees the device", viewed).await?;
    for forbidden in ["device logs", "device reboot", "config get"] {
        workstation.refuses(&format!("KUBECONFIG=ada.kubeconfig hibernal {forbidden} {rescue}"), "forbidden").await?;
    }
    workstation.run("hibernal access revoke ada").await?;
    patiently("the viewer is refused", async || {
        workstation.refuses("KUBECONFIG=ada.kubeconfig kubectl get devices", "Forbidden").await
    })
    .await?;
    workstation.run("hibernal access grant bob --role viewer --context shed").await.map(drop)
}

async fn a_broken_control_plane_is_diagnosed(
    workstation: &Workstation,
    machine: &mut Machine,
    rescue: &str,
) -> Result<()> {
    machine
        .run("echo 'node-name: [' >/run/hibernal/k3s/fault.yaml; systemctl stop k3s; systemctl --no-block start k3s")
        .await?;
    let logs =
        async || workstation.run(&format!("hibernal device logs -u k3s --tail 30 {rescue} | grep -i yaml")).await;
    println!("{}", patiently("the log shows why", logs).await?);
    println!(
        "{}",
        workstation
            .run(&format!("hibernal device status {rescue}; hibernal device metrics {rescue} | grep -c ^hibernal"))
            .await?
    );

    workstation
        .refuses(&format!("KUBECONFIG=bob.kubeconfig hibernal device status {rescue}"), "nor does the rescue port")
        .await?;
    let url = format!(
        "https://{}/apis/manage.hibernal.dev/v1alpha1/hosts/shed/status",
        rescue.trim_start_matches("--rescue ")
    );
    let anonymous =
        workstation.run(&format!("curl -k --silent --show-error {url} 2>complaint || cat complaint")).await?;
    ensure!(anonymous.starts_with("curl:") && !anonymous.contains("shed"), "{anonymous}");

    workstation.run("hibernal device support-request shed --stick .").await?;
    systems::stick(workstation, "support", &["shed-support.hibreq"]).await?;
    sticks::plug(machine, "support").await?;
    let result = format!("grep '\"ok\": true' {STICK}/shed-support.hibreq.shed.result && sync");
    patiently("the stick has a support bundle", async || machine.run(&result).await).await?;
    sticks::pull(machine, &["support"]).await?;
    let open = "mcopy -i support.stick ::shed-support.hibsup .; ! gzip -t <shed-support.hibsup
        hibernal device support-open shed-support.hibsup --out support.tar.gz; tar -xOf support.tar.gz journal.txt | grep -ci yaml";
    workstation.run(open).await.map(drop)
}

async fn the_logs_have_survived(workstation: &Workstation) -> Result<()> {
    ring::managed(workstation).await?;
    let kept =
        async || workstation.run("hibernal logs ring -n hibernal-test | grep 'from before hibernald restarted'").await;
    patiently("the operator's last lines have survived", kept).await?;
    workstation.run("hibernal device logs --previous -u k3s | grep -qi yaml").await.map(drop)
}
