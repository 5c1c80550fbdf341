//! Each device's keys and kubeconfigs, and how they change.

use anyhow::{Context, Result};
use hibernal_config::{Config, Role, Seed};
use hibernal_hw_tests::{ControlPlane, ControlPlaneOptions, Port, Process, eventually};

use crate::workstation::Workstation;

/// Enrols a device, and gives the printed path.
async fn add(workstation: &Workstation, flags: &str) -> Result<String> {
    workstation.run(&configure(flags)).await
}

fn configure(flags: &str) -> String {
    format!("hibernal configure \"$(mktemp -dp .)\" {flags}")
}

fn device(workstation: &Workstation, name: &str) -> Result<Config> {
    Ok(Config::read(&workstation.path(&format!("fleet/devices/{name}/hibernal.yaml")))?)
}

fn seed(workstation: &Workstation, name: &str) -> Result<Seed> {
    device(workstation, name)?.seed.context("no seed")
}

async fn servers(workstation: &Workstation) -> Result<String> {
    workstation.run("kubectl config view -o jsonpath='{.clusters[*].cluster.server}'").await
}

/// Runs kube-apiserver with the files that a device would have, beside a control plane whose etcd it borrows.
#[tokio::test]
async fn a_real_api_server_takes_the_seed_and_its_kubeconfigs() -> Result<()> {
    let (workstation, port) = (Workstation::new().await?, Port::reserve()?);
    let lender = ControlPlane::start_with(ControlPlaneOptions { needs_etcd: true, ..Default::default() }).await?;
    let address = port.address();
    add(&workstation, &format!("--name shed --server {address}")).await?;
    add(&workstation, &format!("--name barn --server {address}")).await?;
    let shed = seed(&workstation, "shed")?;
    let until = std::time::SystemTime::now() + std::time::Duration::from_secs(3600);
    let serving = shed.authority("server-ca")?.server(&device(&workstation, "shed")?.server_names(), until)?;
    workstation.write("serving.pem", serving.certificate + &serving.key)?;
    for file in ["client-ca.crt", "service.key"] {
        workstation.write(file, shed.file(file)?)?;
    }
    let command = workstation.command(&format!(
        "exec kube-apiserver --etcd-servers={} --etcd-prefix=/seeded --bind-address=127.0.0.1 --secure-port={} \
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --authorization-mode=RBAC \
        --tls-cert-file=serving.pem --tls-private-key-file=serving.pem --client-ca-file=client-ca.crt \
        --service-account-issuer=https://shed --service-account-key-file=service.key \
        --service-account-signing-key-file=service.key",
        lender.etcd_url().context("no etcd")?,
        address.port()
    ))?;
    let mut server = Process::spawn(command, &workstation.path("server.log"))?;
    server.serving("the API server", async || workstation.run("kubectl get --raw /readyz").await.map(drop)).await?;
    eventually("a ServiceAccount", async || workstation.run("kubectl create serviceaccount robot").await).await?;

    let whoami = "auth whoami -o jsonpath='{.status.userInfo.username} {.status.userInfo.groups[0]}'";
    let as_robot = format!(
        "cp fleet/kubeconfig robot; kubectl --kubeconfig robot config unset users >&2
        kubectl --kubeconfig robot --token \"$(kubectl create token robot)\" {whoami}"
    );
    assert_eq!(workstation.run(&as_robot).await?, "system:serviceaccount:default:robot system:serviceaccounts");
    workstation.refuses("kubectl --context barn get namespaces", "certificate is valid for shed").await?;

    add(&workstation, &format!("--name shed --replace --address 10.0.0.1/24 --server {address}")).await?;
    add(&workstation, "--name worker --join shed").await?;
    let own = seed(&workstation, "worker")?.daemon.context("the agent has no credential")?;
    workstation.write("agent.pem", own.certificate + &own.key)?;
    workstation.write("agent-ca.pem", own.server_authority)?;
    let as_agent = "--client-certificate agent.pem --client-key agent.pem --certificate-authority agent-ca.pem";
    let as_agent = format!("kubectl --kubeconfig /dev/null -s https://{address} --tls-server-name shed {as_agent}");
    assert_eq!(workstation.run(&format!("{as_agent} {whoami}")).await?, "hibernald:worker hibernal:nodes");

    let before = workstation.read("fleet/devices/shed/kubeconfig")?;
    workstation.run("hibernal kubeconfig; hibernal kubeconfig shed --user ada --group field --out ada").await?;
    assert_ne!(workstation.read("fleet/devices/shed/kubeconfig")?, before);
    assert_eq!(workstation.run(&format!("kubectl {whoami}")).await?, "hibernal-admin system:masters");
    assert_eq!(workstation.run(&format!("kubectl --kubeconfig ada {whoami}")).await?, "ada field");
    workstation.refuses("kubectl --kubeconfig ada get secrets", "forbidden").await?;
    workstation.refuses("hibernal --kubeconfig ada ls", "forbidden").await?;
    workstation.refuses("hibernal kubeconfig shed --out ada", "ada exists").await?;
    workstation.run("hibernal kubeconfig shed --valid-for 1s --out brief").await?;
    eventually("expiry", async || workstation.refuses("kubectl --kubeconfig brief get namespaces", "logged in").await)
        .await
}

#[tokio::test]
async fn a_name_is_taken_once_and_a_replacement_keeps_its_keys() -> Result<()> {
    let workstation = Workstation::new().await?;
    add(&workstation, "--name shed --address 192.168.1.20/24").await?;
    let first = seed(&workstation, "shed")?;
    workstation.refuses(&configure("--name shed"), "add --replace").await?;
    workstation
        .refuses(&configure("--name barn --config fleet/devices/shed/hibernal.yaml"), "another device's secrets")
        .await?;
    add(&workstation, "--name shed --replace").await?;
    assert_eq!(seed(&workstation, "shed")?.tls, first.tls);
    assert_eq!(servers(&workstation).await?, "https://192.168.1.20:6443");
    add(&workstation, "--name shed --replace --new-keys").await?;
    let second = seed(&workstation, "shed")?;
    assert!(second.token != first.token && second.tls.iter().all(|(path, text)| first.tls[path] != *text));
    Ok(())
}

#[tokio::test]
async fn devices_made_at_once_all_reach_the_fleets_kubeconfig() -> Result<()> {
    let workstation = Workstation::new().await?;
    let flags: Vec<_> = ["a", "b", "c", "no"].iter().map(|name| format!("--name {name}")).collect();
    futures::future::try_join_all(flags.iter().map(|flags| add(&workstation, flags))).await?;
    workstation
        .run("kubectl config use-context no; hibernal kubeconfig b --server fd00::7; hibernal kubeconfig")
        .await?;
    let expected = "https://a.local:6443 https://[fd00::7]:6443 https://c.local:6443 https://no.local:6443";
    assert_eq!(servers(&workstation).await?, expected);
    assert_eq!(workstation.run("kubectl config current-context").await?, "no");
    workstation
        .run("echo '{' | tee fleet/devices/a/kubeconfig >fleet/devices/c/kubeconfig; hibernal kubeconfig")
        .await?;
    assert_eq!(servers(&workstation).await?, expected);
    Ok(())
}

#[tokio::test]
async fn devices_join_the_cluster_that_they_name() -> Result<()> {
    let workstation = Workstation::new().await?;
    add(&workstation, "--name one --role server --address 10.0.0.1/24").await?;
    add(&workstation, "--name two --role server --address 10.0.0.2/24 --join one").await?;
    assert_eq!(add(&workstation, "--name worker --join two").await?, "fleet/devices/one/kubeconfig");
    let (first, worker) = (seed(&workstation, "one")?, device(&workstation, "worker")?);
    assert_eq!((worker.role, worker.join.as_deref()), (Role::Agent, Some("https://10.0.0.2:6443")));
    assert_eq!(seed(&workstation, "worker")?.token, first.for_joining(Role::Agent)?.token);
    assert_eq!(seed(&workstation, "two")?.token, first.for_joining(Role::Server)?.token);
    assert_eq!(servers(&workstation).await?, "https://10.0.0.1:6443 https://10.0.0.2:6443");
    workstation.refuses("hibernal kubeconfig worker", "is an agent").await?;

    // The server's token would fetch the authorities' keys from k3s.
    let given = workstation.read("fleet/devices/worker/hibernal.yaml")?;
    let keys = first.tls.iter().filter(|(path, _)| path.ends_with(".key")).filter_map(|(_, pem)| pem.lines().nth(2));
    assert!(keys.chain([first.token.as_str()]).all(|secret| !given.contains(secret)));

    add(&workstation, "--name leased").await?;
    workstation.refuses(&configure("--name x --join leased"), "leased uses DHCP").await?;

    // Another site uses the same address.
    add(&workstation, "--name elsewhere --address 10.0.0.1/24").await?;
    workstation.write("agent.yaml", "{name: late, role: agent, join: 'https://10.0.0.1:6443'}")?;
    workstation.refuses(&configure("--config agent.yaml"), "several clusters").await?;
    workstation
        .refuses(&configure("--name x --role server --address 10.0.0.3/24 --join elsewhere"), "only agents")
        .await?;
    workstation.refuses(&configure("--name elsewhere --replace --join one"), "the only keys").await
}

#[tokio::test]
async fn a_tunnel_gets_a_key_that_wg_agrees_with() -> Result<()> {
    let workstation = crate::small_image::desk_with_image().await?;
    let hub = workstation.run("wg genkey | wg pubkey").await?;
    let tunnel = format!("{{address: 10.99.0.2/24, peer: {{publicKey: {hub}, endpoint: 'vpn.example.com:51820'}}}}");
    workstation.write("shed.yaml", format!("name: shed\nwireguard: {tunnel}"))?;
    add(&workstation, "--config shed.yaml").await?;
    let key = || device(&workstation, "shed")?.wireguard.and_then(|tunnel| tunnel.private_key).context("no key");
    let first = key()?;
    let public = workstation.run(&format!("echo {first} | wg pubkey")).await?;
    let section = format!("# shed\n[Peer]\nPublicKey = {public}\nAllowedIPs = 10.99.0.2/32\n");
    assert_eq!(workstation.read("fleet/devices/shed/wireguard-peer.conf")?, section);
    assert_eq!(servers(&workstation).await?, "https://10.99.0.2:6443");
    workstation.refuses(&configure("--config shed.yaml --name barn"), "shed has 10.99.0.2 at the same peer").await?;
    add(&workstation, "--config shed.yaml --replace").await?;
    assert_eq!(key()?, first);
    add(&workstation, "--name shed --replace --new-keys").await?;
    assert_ne!(key()?, first);
    Ok(())
}
