//! The settings of k3s and `hibernald`. Each one's unit starts only if its `.env` file exists.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Result;
use hibernal_config::{Config, Role};
use serde_json::{Value, json};

use crate::root::DAEMON_USER;
use crate::{Root, access, datastore};

/// The dummy interface and its address, as `10-hibernal0.network` has them.
pub(crate) const STEADY_INTERFACE: &str = "hibernal0";
pub(crate) const STEADY_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 254));
/// Present on a device that runs `hibernald`.
pub(crate) const DAEMON_ENV: &str = "run/hibernal/hibernald.env";
/// Present on a configured device.
pub(crate) const K3S_ENV: &str = "run/hibernal/k3s.env";
const TRUST: &str = "run/hibernal/trust.pub";
const KUBECONFIG: &str = "run/hibernal/hibernald.kubeconfig";
const MANAGE_PORT: u16 = 9480;
const PEER_PORT: u16 = 9481;
const LARGEST_QUOTA: u64 = 8 << 30;

/// `data_size` is that of the data partition, in bytes.
pub(crate) fn write(root: &Root, config: &Config, data_size: u64) -> Result<()> {
    root.write("run/hibernal/k3s/device.yaml", &format!("{:#}\n", k3s(config)))?;
    let environment = match config.role {
        Role::Single => format!("K3S_COMMAND=server\nK3S_DATASTORE_ENDPOINT={}\n", datastore::endpoint()),
        Role::Server => "K3S_COMMAND=server\n".into(),
        Role::Agent => "K3S_COMMAND=agent\n".into(),
    };
    root.write(K3S_ENV, &environment)?;
    if let Some(kubeconfig) = access::daemon_kubeconfig(config)? {
        root.write(KUBECONFIG, &kubeconfig)?;
        root.write_for(DAEMON_USER, TRUST, &config.trust_pem())?;
        root.write(DAEMON_ENV, &format!("HIBERNALD_FLAGS={}\n", daemon_flags(config, data_size).join(" ")))?;
    }
    Ok(())
}

fn k3s(config: &Config) -> Value {
    let mut settings = json!({"node-name": config.name});
    let mut set = |key: &str, value: Value| {
        if !value.is_null() {
            settings[key] = value;
        }
    };
    set("server", json!(config.join));
    set("token", json!(config.seed.as_ref().map(|seed| &seed.token)));
    match (config.network.address, config.role) {
        // No other node can rely on a leased address, so this one is alone, and need not notice when the lease changes.
        (None, Role::Single) => {
            set("node-ip", json!(STEADY_ADDRESS));
            set("flannel-iface", json!(STEADY_INTERFACE));
            set("flannel-backend", json!("host-gw"));
        }
        (address, _) => {
            set("node-ip", json!(address.map(|address| address.addr())));
            set("flannel-iface", json!(config.network.interface));
        }
    }
    if config.role != Role::Agent {
        set("tls-san", json!(config.server_names()));
        set("agent-token", json!(config.seed.as_ref().and_then(|seed| seed.agent_token.as_ref())));
    }
    match config.role {
        // On a slow disk a lone server would lose the election to nobody, and exit.
        Role::Single => {
            set("kube-controller-manager-arg", json!(["leader-elect=false"]));
            set("kube-scheduler-arg", json!(["leader-elect=false"]));
        }
        Role::Server if config.join.is_none() => set("cluster-init", json!(true)),
        Role::Server | Role::Agent => {}
    }
    settings
}

fn daemon_flags(config: &Config, data_size: u64) -> Vec<String> {
    let address = match (config.network.address, config.role) {
        (Some(address), _) => address.addr(),
        // No node can join this one, so nothing on the network needs to reach its daemon.
        (None, Role::Single) => STEADY_ADDRESS,
        // The daemon then announces whatever address its Node has.
        (None, _) => Ipv4Addr::UNSPECIFIED.into(),
    };
    let manage = SocketAddr::new(address, MANAGE_PORT);
    // Half of the partition is always left for k3s, which deletes images and evicts Pods when space runs out.
    let quota = (data_size / 4).min(LARGEST_QUOTA);
    let mut flags = vec![
        format!("--node-name={}", config.name),
        format!("--disk-class={}", config.disk_class),
        format!("--peer-addr={}", SocketAddr::new(address, PEER_PORT)),
        format!("--manage-addr={manage}"),
        format!("--swap-quota={quota}"),
        format!("--store-quota={quota}"),
    ];
    if !config.trusted_keys.is_empty() {
        flags.push(format!("--trust=/{TRUST}"));
    }
    flags.extend(config.channel.iter().map(|url| format!("--channel={url}")));
    flags
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use hibernal_config::Seed;

    use super::*;
    use crate::root::scratch;

    fn device(role: Role, address: Option<&str>, join: Option<&str>) -> Config {
        let seed = Seed::generate("shed", SystemTime::now()).unwrap();
        let daemon = seed.daemon_credential("shed", SystemTime::now()).ok();
        let seed = Some(if join.is_some() { Seed { daemon, ..seed.for_joining(role).unwrap() } } else { seed });
        let mut config = Config { role, join: join.map(Into::into), seed, ..Config::named("shed") };
        config.network.address = address.map(|address| address.parse().unwrap());
        config.check().unwrap();
        config
    }

    #[test]
    fn a_single_node_does_not_depend_on_its_lease_and_holds_no_election() {
        let settings = k3s(&device(Role::Single, None, None));
        assert_eq!(settings["node-ip"], "203.0.113.254");
        assert_eq!(settings["tls-san"], json!(["shed", "shed.local"]));
        assert_eq!(settings["kube-scheduler-arg"], json!(["leader-elect=false"]));
        let network = include_str!("../../../rootfs-overlay/usr/lib/systemd/network/10-hibernal0.network");
        assert!(network.contains(&format!("Name={STEADY_INTERFACE}\n")));
        assert!(network.contains(&format!("Address={STEADY_ADDRESS}/")));
    }

    #[test]
    fn only_the_first_server_starts_the_cluster_and_every_node_runs_the_daemon() {
        let url = Some("https://192.0.2.1:6443");
        for (role, join, command) in
            [(Role::Server, None, "server"), (Role::Server, url, "server"), (Role::Agent, url, "agent")]
        {
            let ((_folder, root), config) = (scratch(), device(role, Some("192.0.2.7/24"), join));
            write(&root, &config, 1 << 30).unwrap();
            let settings: Value = serde_json::from_str(&root.read("run/hibernal/k3s/device.yaml").unwrap()).unwrap();
            assert_eq!(root.read(K3S_ENV).unwrap(), format!("K3S_COMMAND={command}\n"));
            assert_eq!((settings["server"].as_str(), &settings["node-ip"]), (join, &json!("192.0.2.7")));
            assert_eq!(settings["token"], config.seed.unwrap().token);
            assert_eq!(settings["cluster-init"] == true, join.is_none());
            assert_eq!(settings.get("agent-token").is_some(), role == Role::Server);
            assert!(root.read(DAEMON_ENV).unwrap().contains("--manage-addr=192.0.2.7:9480"));
            let port = if role == Role::Agent { 6444 } else { 6443 };
            assert!(root.read(KUBECONFIG).unwrap().contains(&format!("https://127.0.0.1:{port}")));
            assert!(settings.get("kube-scheduler-arg").is_none());
        }
    }

    #[test]
    fn swap_and_modules_leave_half_of_the_partition() {
        let flags = |size| daemon_flags(&device(Role::Single, None, None), size)[3..].join(" ");
        let manage = "--manage-addr=203.0.113.254:9480";
        assert_eq!(flags(4_000_000_000), format!("{manage} --swap-quota=1000000000 --store-quota=1000000000"));
        assert_eq!(flags(1 << 40), format!("{manage} --swap-quota=8589934592 --store-quota=8589934592"));
    }
}
