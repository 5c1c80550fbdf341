//! The device's own Node, and whether there are others.

use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_config::{Config, Profile, Role};
use hibernal_privileged::Report;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::config::Kubeconfig;
use kube::{Api, ResourceExt};

use super::{UNIT, images};
use crate::root::{SHARED, remove};
use crate::{Root, access, clock, tool};

const KUBECONFIG: &str = "var/lib/rancher/k3s/agent/kubelet.kubeconfig";
const BOOT_ID: &str = "proc/sys/kernel/random/boot_id";
/// Exists once the Node has been seen since k3s last started.
const REGISTERED: &str = "run/hibernal/node-registered";
/// Exists while a single server has agents.
const PEERS: &str = "var/lib/hibernal/device/peers";
const TIMEOUT: Duration = Duration::from_secs(30);

/// k3s is about to start. Gives whether other nodes are known.
pub(super) fn note_start(root: &Root, config: &Config) -> Result<bool> {
    remove(&root.path(REGISTERED))?;
    Ok(config.role != Role::Single || root.path(PEERS).exists())
}

#[tokio::main(flavor = "current_thread")]
async fn ask<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, request).await.context("the API server does not answer")?
}

fn own_node(root: &Root, config: &Config) -> Result<Option<Node>> {
    ask(async {
        let client = access::client(Kubeconfig::read_from(root.path(KUBECONFIG))?).await?;
        Ok(Api::<Node>::all(client).get_opt(&config.name).await?)
    })
}

fn has_peers(root: &Root, config: &Config) -> Result<bool> {
    ask(async {
        let nodes = Api::<Node>::all(access::administrator(root).await?);
        let first_two = nodes.list_metadata(&ListParams::default().limit(2)).await?;
        Ok(first_two.iter().any(|node| node.name_any() != config.name))
    })
}

/// A Node stays Ready from before a restart until its kubelet says otherwise.
fn is_ready(node: &Node, boot_id: &str) -> bool {
    node.status.as_ref().is_some_and(|status| {
        status.node_info.as_ref().is_some_and(|info| info.boot_id == boot_id.trim())
            && status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True")
    })
}

/// Whether the device has a Node, which has become Ready in this boot.
pub(crate) fn node_is_ready(root: &Root) -> bool {
    let check = || anyhow::Ok(own_node(root, &root.config()?)?.zip(root.read(BOOT_ID).ok()));
    check().ok().flatten().is_some_and(|(node, boot_id)| is_ready(&node, &boot_id))
}

/// Run every few minutes. What cannot be asked is left for the next time.
pub fn check_node(root: &Root) -> Result<()> {
    let config = root.config()?;
    let _ = clock::follow_server(root, &config);
    if config.profile == Profile::OperatorsOnly || !super::is_active() {
        return Ok(());
    }
    let Ok(node) = own_node(root, &config) else { return Ok(()) };
    let peers = (config.role == Role::Single && config.admits_peers()).then(|| has_peers(root, &config).ok()).flatten();
    if let Some(cause) = cause_to_restart(root, config.role, node.is_some(), peers)? {
        eprintln!("restarting k3s, because {cause}");
        return tool::systemctl(&["--no-block", "try-restart", UNIT]).map(drop);
    }
    let boot_id = root.read(BOOT_ID)?;
    let report: Report = serde_json::from_str(&root.read(&format!("{SHARED}/{}", Report::FILE))?)?;
    // After a trial the old system's images may be needed again.
    if node.is_some_and(|node| is_ready(&node, &boot_id)) && report.trial.is_none() {
        images::settle(root)?;
    }
    Ok(())
}

/// Notes what has been seen.
fn cause_to_restart(root: &Root, role: Role, has_node: bool, peers: Option<bool>) -> Result<Option<&'static str>> {
    // A kubelet registers only once. An agent's unit is active only after that, and a server's may be before.
    if !has_node && (role == Role::Agent || root.path(REGISTERED).exists()) {
        return Ok(Some("its Node is gone"));
    } else if has_node {
        root.write(REGISTERED, "")?;
    }
    match (peers, root.path(PEERS).exists()) {
        (Some(true), false) => {
            root.write(PEERS, "").map(|()| Some("a second node has joined, whose loss must be noticed soon"))
        }
        // Sparing the disk can wait for the next start.
        (Some(false), true) => remove(&root.path(PEERS)).map(|()| None),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::root::scratch;

    #[test]
    fn a_node_is_ready_only_by_a_report_from_this_boot() {
        for (boot, status, expected) in [("now", "True", true), ("before", "True", false), ("now", "False", false)] {
            let status = json!({"nodeInfo": {"bootID": boot}, "conditions": [{"type": "Ready", "status": status}]});
            assert_eq!(is_ready(&serde_json::from_value(json!({"status": status})).unwrap(), "now\n"), expected);
        }
    }

    #[test]
    fn k3s_is_restarted_when_its_node_is_gone_but_not_before_it_has_registered() {
        let (_folder, root) = scratch();
        let restarts = |role, has_node| cause_to_restart(&root, role, has_node, None).unwrap().is_some();
        assert!(restarts(Role::Agent, false));
        assert_eq!([false, true, false].map(|has_node| restarts(Role::Single, has_node)), [false, false, true]);
        note_start(&root, &Config::named("shed")).unwrap();
        assert!(!restarts(Role::Single, false));
    }

    #[test]
    fn a_single_server_restarts_once_for_its_first_agent() {
        let (_folder, root) = scratch();
        let check = |peers| {
            let restarts = cause_to_restart(&root, Role::Single, true, peers).unwrap().is_some();
            (restarts, note_start(&root, &Config::named("shed")).unwrap())
        };
        let seen = [Some(false), Some(true), Some(true), None, Some(false)].map(check);
        assert_eq!(seen, [(false, false), (true, true), (false, true), (false, true), (false, false)]);
    }
}
