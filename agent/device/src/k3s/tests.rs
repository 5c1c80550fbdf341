//! What every kind of device gives k3s, against the table of what k3s accepts.

use std::collections::BTreeMap;
use std::time::SystemTime;

use hibernal_config::{Certificate, Config, Role, Seed};
use serde_json::{Value, json};

use super::settings::{CONFIG, KUBELET, REGISTRIES, Situation, environment, files};
use crate::root::scratch;

pub(crate) const SITE: &str = "proxy: {url: 'http://proxy.example:3128'}
certificateAuthorities: [CERTIFICATE]
registryMirrors: {'*': 'https://mirror.example'}";

const DEVICES: [&str; 8] = [
    "",
    "ADDRESS",
    "profile: operators-only",
    "profile: operators-only\nADDRESS",
    "role: server\nADDRESS",
    "role: server\nADDRESS\nJOIN",
    "role: agent\nJOIN",
    "role: agent\nADDRESS\nJOIN",
];

/// A flashed device with these settings, in which `ADDRESS`, `JOIN` and `CERTIFICATE` stand for one of each.
pub(crate) fn device(settings: &str) -> Config {
    let certificate = format!("{:?}", Certificate::generate_for_updates().unwrap().certificate);
    let settings = settings.replace("ADDRESS", "network: {address: 192.0.2.7/24}");
    let settings = settings.replace("JOIN", "join: https://192.0.2.1:6443").replace("CERTIFICATE", &certificate);
    let (_folder, root) = scratch();
    root.write("settings", &format!("name: shed\n{settings}")).unwrap();
    let config = Config::read_settings(&root.path("settings")).unwrap();
    let seed = Seed::generate("shed", SystemTime::now()).unwrap();
    let daemon = seed.daemon_credential("shed", SystemTime::now()).ok();
    let seed = if config.join.is_some() { Seed { daemon, ..seed.for_joining(config.role).unwrap() } } else { seed };
    Config { seed: Some(seed), ..config }
}

fn file(config: &Config, has_peers: bool, path: &str) -> Value {
    let all = files(config, &Situation { interface: "eth1".into(), has_peers });
    all.into_iter().find(|(name, _)| *name == path).unwrap().1
}

#[test]
fn every_setting_is_one_that_its_command_accepts() {
    let rows = include_str!("../../../../image/k3s/settings.tsv").lines().filter(|line| !line.starts_with('#'));
    let table: BTreeMap<_, _> = rows.map(|row| row.split_once('\t').unwrap()).collect();
    let common: BTreeMap<String, Value> =
        serde_saphyr::from_str(include_str!("../../../../rootfs-overlay/etc/rancher/k3s/config.yaml")).unwrap();
    for (settings, has_peers) in DEVICES.into_iter().flat_map(|settings| [(settings, false), (settings, true)]) {
        let config = device(&format!("{settings}\n{SITE}"));
        let (environment, own) = (environment(&config), file(&config, has_peers, CONFIG));
        let command = environment.lines().find_map(|line| line.strip_prefix("K3S_COMMAND=")).unwrap();
        assert_eq!(command == "agent", config.role == Role::Agent);
        for (key, value) in common.iter().chain(own.as_object().unwrap()) {
            let row = table.get(key.as_str()).unwrap_or_else(|| panic!("k3s has no setting {key}"));
            let (kind, commands) = row.split_once('\t').unwrap();
            let fits = match value {
                Value::Bool(_) => kind == "bool",
                Value::Array(items) => kind == "list" && items.iter().all(Value::is_string),
                other => other.is_string() && matches!(kind, "string" | "list"),
            };
            assert!(fits && commands.contains(command), "k3s {command} refuses {key}: {value}, for {settings:?}");
            assert!(!common.contains_key(key) || own.get(key).is_none(), "{key} would replace the common value");
        }
    }
}

#[test]
fn a_device_that_nobody_can_join_does_not_depend_on_its_address() {
    for settings in ["", "profile: operators-only\nADDRESS"] {
        assert_eq!(file(&device(settings), false, CONFIG)["node-ip"], "203.0.113.254");
    }
}

#[test]
fn only_the_first_server_starts_the_cluster_and_pods_cross_on_the_nodes_interface() {
    for settings in DEVICES.into_iter().filter(|settings| settings.starts_with("role")) {
        let config = device(settings);
        let given = file(&config, true, CONFIG);
        assert_eq!((given["server"].as_str(), &given["flannel-iface"]), (config.join.as_deref(), &json!("eth1")));
        assert_eq!(given["node-ip"] == "192.0.2.7", settings.contains("ADDRESS"));
        assert_eq!(given["cluster-init"] == true, config.join.is_none());
        assert_eq!(given["token"], config.seed.unwrap().token);
        assert!(given.get("kube-apiserver-arg").is_none());
    }
}

#[test]
fn only_a_lone_node_renews_its_lease_seldom_and_is_given_the_time() {
    let config = device("ADDRESS");
    let lease = |has_peers| file(&config, has_peers, KUBELET)["nodeLeaseDurationSeconds"].take();
    let grace = |has_peers| file(&config, has_peers, CONFIG)["kube-controller-manager-arg"].take();
    assert_eq!((lease(false), grace(false)), (json!(1200), json!(["node-monitor-grace-period=1200s"])));
    assert_eq!((lease(true), grace(true)), (Value::Null, Value::Null));
}

#[test]
fn the_operators_only_profile_has_no_agent_and_nothing_that_needs_one() {
    let given = file(&device("profile: operators-only"), false, CONFIG);
    assert!(given["disable-agent"] == true && given["disable-scheduler"] == true && given["flannel-backend"] == "none");
    let disabled = given["disable"].as_array().unwrap();
    assert!(disabled.contains(&json!("coredns")) && disabled.contains(&json!("gateway-api-crd")));
}

#[test]
fn it_follows_the_sites_proxy_authorities_and_mirrors() {
    let config = device(SITE);
    assert_eq!(file(&config, false, REGISTRIES), json!({"mirrors": {"*": {"endpoint": ["https://mirror.example"]}}}));
    assert_eq!(file(&config, false, CONFIG)["private-registry"], format!("/{REGISTRIES}"));
    for line in ["SSL_CERT_FILE=/run/hibernal/authorities.pem", "HTTPS_PROXY=http://proxy.example:3128"] {
        assert!(environment(&config).lines().any(|found| found == line), "{line}");
    }
}
