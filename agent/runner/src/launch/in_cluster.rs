//! The files and variables by which a client finds the API server. All lead to the gateway, and none is a credential.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hibernal_gateway::Identity;
use hibernal_net::GATEWAY;
use hibernal_sandbox::AUTHORITIES;
use serde_json::json;

pub const KUBECONFIG: &str = "/var/run/hibernal/kubeconfig";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const HOME: &str = "/home/operator";

fn kubeconfig(namespace: &str) -> String {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "hibernal",
        "contexts": [{ "name": "hibernal", "context": { "cluster": "gateway", "user": "operator", "namespace": namespace } }],
        "clusters": [{ "name": "gateway", "cluster": { "server": format!("http://{GATEWAY}") } }],
        "users": [{ "name": "operator", "user": {} }],
    })
    .to_string()
}

/// The files of every guest, which no mount replaces.
pub fn fixed_files(namespace: &str) -> [(String, String); 2] {
    [(KUBECONFIG.into(), kubeconfig(namespace)), (format!("{ACCOUNT}/namespace"), namespace.into())]
}

/// The files that an unmodified program also expects, unless it mounts its own.
pub fn pod_files(identity: &Identity, cluster: &kube::Config) -> [(String, String); 3] {
    // Unsigned, but a program can read its own name from it.
    let parts = [json!({"alg": "none"}), json!({"iss": "hibernal", "sub": identity.user_name()})];
    let [header, claims] = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let authorities: Vec<_> =
        cluster.root_cert.iter().flatten().map(|der| pem::Pem::new("CERTIFICATE", der.clone())).collect();
    [
        (format!("{ACCOUNT}/token"), format!("{header}.{claims}.")),
        (format!("{ACCOUNT}/ca.crt"), pem::encode_many(&authorities)),
        (format!("{HOME}/.kube/config"), kubeconfig(&identity.namespace)),
    ]
}

/// The variables that it expects, unless it sets its own.
pub fn pod_variables(name: &str) -> [(String, String); 6] {
    [
        ("KUBERNETES_SERVICE_HOST", GATEWAY.ip().to_string()),
        ("KUBERNETES_SERVICE_PORT", GATEWAY.port().to_string()),
        ("HOSTNAME", name.into()),
        ("HOME", HOME.into()),
        ("USER", "operator".into()),
        ("SSL_CERT_FILE", AUTHORITIES.into()),
    ]
    .map(|(name, value)| (name.into(), value))
}
