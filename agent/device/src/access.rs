//! Who `hibernald` is to the API server, and what it and people may do there.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_config::{
    ADMINISTRATORS, API_PORT, Access, AccessRole, Authority, Config, Credential, Identity, Role, daemon_user, live,
};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::config::Kubeconfig;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::Root;
use crate::root::{SETTINGS, TLS};

/// The user whom `rights.yaml` names, beside the group of every node's daemon.
pub const DAEMON: &str = "hibernald";
/// The administrator's certificate never leaves this process. It outlasts any wait and any jump of the clock.
const LIFE: Duration = Duration::from_secs(50 * 365 * 24 * 3600);
/// Where k3s on an agent passes connections on to whichever server is up.
const AGENT_API_PORT: u16 = 6444;
/// On a binding: the serial of the settings that it was written from.
const SERIAL: &str = "hibernal.dev/settings-serial";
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
        authority.client("hibernal-device", Some(ADMINISTRATORS), SystemTime::now() + LIFE)?;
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
pub fn run(root: &Root) -> Result<()> {
    let mut reported = String::new();
    while let Err(error) = attempt(root) {
        let cause = format!("{error:#}");
        if cause != reported {
            eprintln!("waiting: {cause}");
            reported = cause;
        }
        std::thread::sleep(RETRY);
    }
    Ok(())
}

/// One try of that.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn attempt(root: &Root) -> Result<()> {
    // Before the configuration, so that it is never newer than that.
    let changed = root.read_json::<Value>(SETTINGS)?.and_then(|stored| stored["serial"].as_u64());
    let config = root.config()?;
    if config.role == Role::Agent {
        return Ok(());
    }
    let (client, serial) = (administrator(root).await?, changed.unwrap_or_else(|| live::first_serial(&config)));
    let granted = tokio::time::timeout(TIMEOUT, grant(&client, &config.access, serial)).await;
    granted.context("the API server does not answer")?
}

/// Gives the daemons and the people in `access` their rights, unless another server has done so from settings with a
/// later `serial`. Makes the bundle installer's account if it is missing; one that exists keeps the rights that an
/// administrator left it.
pub async fn grant(client: &Client, access: &Access, serial: u64) -> Result<()> {
    let mut objects: Vec<DynamicObject> = serde_saphyr::from_multiple(include_str!("rights.yaml"))?;
    if let Some(nodes) = &access.nodes {
        let bindings = objects.iter_mut().filter_map(|object| object.data.get_mut("subjects"));
        bindings.for_each(|subjects| *subjects = users(nodes.iter().map(|node| daemon_user(node))));
    }
    objects.extend(serde_saphyr::from_multiple::<DynamicObject>(include_str!("roles.yaml"))?);
    objects.extend(people(access, serial)?);
    let mark = objects.last().expect("there are bindings");
    let written = api(client, mark)?.get_opt(&mark.name_any()).await.context("cannot look for people's rights")?;
    if written.and_then(|binding| binding.annotations().get(SERIAL)?.parse().ok()) > Some(serial) {
        objects.retain(|object| object.data["subjects"].is_null());
    }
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

/// The bindings of the roles in `roles.yaml`. An operator is a viewer too.
fn people(access: &Access, serial: u64) -> serde_json::Result<[DynamicObject; 3]> {
    use AccessRole::{Admin, Operator, Viewer};
    let binding = |name: &str, role: &str, holders: &[AccessRole]| {
        let holders = access.people.iter().filter(|(_, role)| holders.contains(role));
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": name, "annotations": {SERIAL: serial.to_string()}},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": users(holders.map(|(user, _)| user.clone())),
        })
    };
    serde_json::from_value(json!([
        binding("hibernal:viewers", "hibernal:viewer", &[Viewer, Operator]),
        binding("hibernal:operators", "hibernal:operator", &[Operator]),
        binding("hibernal:admins", "cluster-admin", &[Admin]),
    ]))
}

fn users(names: impl Iterator<Item = String>) -> Value {
    names.map(|name| json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": name})).collect()
}

fn api(client: &Client, object: &DynamicObject) -> Result<Api<DynamicObject>> {
    let kind = GroupVersionKind::try_from(object.types.as_ref().context("an object has no kind")?)?;
    let resource = ApiResource::from_gvk(&kind);
    Ok(match object.namespace() {
        Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    })
}
