//! The settings of k3s that differ between devices. The common ones are in the overlay's `config.yaml`.

use hibernal_config::{Config, Profile, Role};
use serde_json::{Map, Value, json};

use crate::interfaces::STEADY_ADDRESS;
use crate::{datastore, web};

pub(super) const CONFIG: &str = "run/hibernal/k3s/device.yaml";
pub(super) const REGISTRIES: &str = "run/hibernal/registries.yaml";
/// Its folder is a tmpfs, so that another release of the system never finds this one's file.
pub(super) const KUBELET: &str = "var/lib/rancher/k3s/agent/etc/kubelet.conf.d/50-hibernal.conf";

/// Without the Helm controller `gateway-api-crd` fails, and k3s then applies all its manifests again and again.
const UNUSED_ADDONS: [&str; 4] = ["traefik", "servicelb", "metrics-server", "gateway-api-crd"];
const ADDONS_FOR_PODS: [&str; 3] = ["coredns", "local-storage", "runtimes"];
/// Those that have work where there is no Pod. An unknown name would stop k3s.
const CONTROLLERS_WITHOUT_PODS: [&str; 14] = [
    "certificatesigningrequest-approving",
    "certificatesigningrequest-cleaner",
    "certificatesigningrequest-signing",
    "clusterrole-aggregation",
    "garbage-collector",
    "legacy-serviceaccount-token-cleaner",
    "namespace",
    "persistentvolume-protection",
    "persistentvolumeclaim-protection",
    "resourcequota",
    "root-ca-certificate-publisher",
    "serviceaccount",
    "serviceaccount-token",
    "validatingadmissionpolicy-status",
];
/// Each of the first two spares the disk a write every 10 s, by which several API servers know of each other.
const ONLY_API_SERVER: [&str; 3] = [
    "feature-gates=APIServerIdentity=false,UnknownVersionInteroperabilityProxy=false",
    "endpoint-reconciler-type=master-count",
    "etcd-compaction-interval=15m",
];
/// How long a lone node's Lease lasts. It is renewed four times as often, and nobody else could take over its Pods.
const LONE_LEASE_SECONDS: u32 = 1200;

/// What is known only just before k3s starts.
pub(super) struct Situation {
    /// The interface that leads to the other nodes.
    pub(super) interface: String,
    pub(super) has_peers: bool,
}

/// The text of k3s's `EnvironmentFile`.
pub(super) fn environment(config: &Config) -> String {
    let command = if config.role == Role::Agent { "agent" } else { "server" };
    // k3s renews certificates only when it starts, by a clock that may be years slow.
    let mut text = format!("K3S_COMMAND={command}\nCATTLE_NEW_SIGNED_CERT_EXPIRATION_DAYS=3650\n");
    if config.role == Role::Single {
        text += &format!("K3S_DATASTORE_ENDPOINT={}\n", datastore::endpoint());
    }
    if config.profile == Profile::OperatorsOnly {
        text += "GOGC=50\n";
    }
    // Go reads /etc/ssl/certs as well as this file.
    text.extend(web::authorities(config).map(|path| format!("SSL_CERT_FILE={path}\n")));
    text + &web::proxy_environment(config)
}

/// Each file's path and content.
pub(super) fn files(config: &Config, situation: &Situation) -> [(&'static str, Value); 3] {
    let mirrors =
        config.registry_mirrors.iter().map(|(registry, urls)| (registry.clone(), json!({"endpoint": urls.0})));
    let mut kubelet = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"});
    if !situation.has_peers {
        kubelet["nodeLeaseDurationSeconds"] = LONE_LEASE_SECONDS.into();
        kubelet["nodeStatusReportFrequency"] = "1h".into();
    }
    [(CONFIG, k3s(config, situation)), (REGISTRIES, json!({"mirrors": Map::from_iter(mirrors)})), (KUBELET, kubelet)]
}

fn k3s(config: &Config, situation: &Situation) -> Value {
    let address = if config.admits_peers() { config.network.address.map(|it| it.addr()) } else { Some(STEADY_ADDRESS) };
    let mut settings = json!({
        "node-name": config.name,
        "node-ip": address,
        "server": config.join,
        "token": config.seed.as_ref().map(|seed| &seed.token),
        "flannel-iface": (config.profile == Profile::Full).then_some(&situation.interface),
        "private-registry": format!("/{REGISTRIES}"),
    });
    let all = settings.as_object_mut().expect("it is an object");
    // An agent exits if it is given one of these.
    if config.role != Role::Agent {
        all.append(server(config, situation).as_object_mut().expect("it is an object"));
    }
    all.retain(|_, value| !value.is_null());
    settings
}

fn server(config: &Config, situation: &Situation) -> Value {
    let mut settings = json!({
        "tls-san": config.server_names(),
        "agent-token": config.seed.as_ref().and_then(|seed| seed.agent_token.as_ref()),
        "cluster-init": (config.role == Role::Server && config.join.is_none()).then_some(true),
        "kube-apiserver-arg": (config.role == Role::Single).then_some(ONLY_API_SERVER),
        "flannel-backend": (!config.admits_peers()).then_some("host-gw"),
        "write-kubeconfig": "/run/k3s/admin.yaml",
        "disable": UNUSED_ADDONS,
        "disable-cloud-controller": true,
        "disable-helm-controller": true,
    });
    if config.profile == Profile::OperatorsOnly {
        let controllers = CONTROLLERS_WITHOUT_PODS.map(|name| format!("{name}-controller")).join(",");
        settings["kube-controller-manager-arg"] = json!([format!("controllers={controllers}")]);
        settings["disable"] = json!([&UNUSED_ADDONS[..], &ADDONS_FOR_PODS].concat());
        settings["flannel-backend"] = "none".into();
        settings["disable-agent"] = true.into();
        settings["disable-scheduler"] = true.into();
    } else if !situation.has_peers {
        settings["kube-controller-manager-arg"] = json!([format!("node-monitor-grace-period={LONE_LEASE_SECONDS}s")]);
    }
    settings
}
