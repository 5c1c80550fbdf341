//! Who `hibernald` is to the API server, and what it may do there.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_config::{API_PORT, Config};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::config::Kubeconfig;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::Root;

/// The user whom `rights.yaml` names.
pub const DAEMON: &str = "hibernald";
/// These credentials live in memory and are made anew at each boot. They outlast any uptime and any jump of the
/// clock, so the daemon never has to be restarted for them.
const LIFE: Duration = Duration::from_secs(50 * 365 * 24 * 3600);
const RETRY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn daemon_kubeconfig(config: &Config) -> Result<String> {
    kubeconfig(config, DAEMON, None)
}

fn kubeconfig(config: &Config, user: &str, group: Option<&str>) -> Result<String> {
    let seed = config.seed.as_ref().context("the stored configuration has no seed")?;
    let identity = seed.authority("client-ca")?.client(user, group, SystemTime::now() + LIFE)?;
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": user}}],
        "clusters": [{"name": "local", "cluster": {
            "server": format!("https://127.0.0.1:{API_PORT}"),
            "certificate-authority-data": BASE64_STANDARD.encode(seed.file("server-ca.crt")?),
        }}],
        "users": [{"name": user, "user": {
            "client-certificate-data": BASE64_STANDARD.encode(identity.certificate),
            "client-key-data": BASE64_STANDARD.encode(identity.key),
        }}],
    });
    Ok(kubeconfig.to_string())
}

/// Does [`grant`] on the device's own API server, however long that takes to come up.
#[tokio::main(flavor = "current_thread")]
pub async fn run(root: &Root) -> Result<()> {
    let file = Kubeconfig::from_yaml(&kubeconfig(&root.config()?, "hibernal-device", Some("system:masters"))?)?;
    let client = Client::try_from(kube::Config::from_custom_kubeconfig(file, &Default::default()).await?)?;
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
