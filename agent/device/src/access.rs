//! Who `hibernald` is to the API server, and what it may do there.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_config::{API_PORT, Authority, Config, Credential, Identity, Role};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::config::Kubeconfig;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::Root;
use crate::root::TLS;

/// The user whom `rights.yaml` names, beside the group of every node's daemon.
pub const DAEMON: &str = "hibernald";
/// The administrator's certificate never leaves this process. It outlasts any wait and any jump of the clock.
const LIFE: Duration = Duration::from_secs(50 * 365 * 24 * 3600);
/// Where k3s on an agent passes connections on to whichever server is up.
const AGENT_API_PORT: u16 = 6444;
const RETRY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(60);

/// The device that starts a cluster issues a new credential at each boot. One that joined was flashed with its own;
/// without that, it is an ordinary k3s node.
pub(crate) fn daemon_kubeconfig(config: &Config) -> Result<Option<String>> {
    let seed = config.seed.as_ref().context("the stored configuration has no seed")?;
    let credential = match config.join {
        None => Some(seed.daemon_credential(&config.name, SystemTime::now())?),
        Some(_) => seed.daemon.clone(),
    };
    let port = if config.role == Role::Agent { AGENT_API_PORT } else { API_PORT };
    Ok(credential.map(|credential| kubeconfig(port, credential)))
}

/// From the files, because a server that joined gets the authorities from k3s.
pub(crate) async fn administrator(root: &Root) -> Result<Client> {
    let file = |name| root.read(&format!("{TLS}/{name}"));
    let authority = Authority::from_pem(&file("client-ca.crt")?, &file("client-ca.key")?)?;
    let Identity { certificate, key } =
        authority.client("hibernal-device", Some("system:masters"), SystemTime::now() + LIFE)?;
    let credential = Credential { server_authority: file("server-ca.crt")?, certificate, key };
    client(Kubeconfig::from_yaml(&kubeconfig(API_PORT, credential))?).await
}

pub(crate) async fn client(file: Kubeconfig) -> Result<Client> {
    Ok(Client::try_from(kube::Config::from_custom_kubeconfig(file, &Default::default()).await?)?)
}

fn kubeconfig(port: u16, Credential { server_authority, certificate, key }: Credential) -> String {
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
        "clusters": [{"name": "local", "cluster": {
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority-data": BASE64_STANDARD.encode(server_authority),
        }}],
        "users": [{"name": "local", "user": {
            "client-certificate-data": BASE64_STANDARD.encode(certificate),
            "client-key-data": BASE64_STANDARD.encode(key),
        }}],
    });
    kubeconfig.to_string()
}

/// Does [`grant`] on the device's own API server, however long that takes to come up. An agent's servers do it for it.
#[tokio::main(flavor = "current_thread")]
pub async fn run(root: &Root) -> Result<()> {
    if root.config()?.role == Role::Agent {
        return Ok(());
    }
    let client = administrator(root).await?;
    let mut reported = String::new();
    loop {
        let attempt = tokio::time::timeout(TIMEOUT, grant(&client)).await.context("the API server does not answer");
        let Err(error) = attempt.flatten() else { return Ok(()) };
        let cause = format!("{error:#}");
        if cause != reported {
            eprintln!("waiting: {cause}");
            reported = cause;
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// Gives the daemon its rights. Makes the bundle installer's account if it is missing; one that exists keeps the
/// rights that an administrator left it.
pub async fn grant(client: &Client) -> Result<()> {
    let mut objects: Vec<DynamicObject> = serde_saphyr::from_multiple(include_str!("rights.yaml"))?;
    let installer: Vec<DynamicObject> = serde_saphyr::from_multiple(include_str!("installer.yaml"))?;
    let account = installer.last().expect("the file is not empty");
    if api(client, account)?.get_opt(&account.name_any()).await.context("cannot look for the installer")?.is_none() {
        objects.extend(installer);
    }
    let params = PatchParams::apply("hibernal-device").force();
    for object in objects {
        let name = object.name_any();
        let applied = api(client, &object)?.patch(&name, &params, &Patch::Apply(&object)).await;
        applied.with_context(|| format!("cannot write the rights of {name}"))?;
    }
    Ok(())
}

fn api(client: &Client, object: &DynamicObject) -> Result<Api<DynamicObject>> {
    let kind = GroupVersionKind::try_from(object.types.as_ref().context("an object has no kind")?)?;
    let resource = ApiResource::from_gvk(&kind);
    Ok(match object.namespace() {
        Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    })
}
