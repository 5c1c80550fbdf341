//! Three nodes, updated through the kubeconfig.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{ControlPlane, eventually, isolated};

use crate::appliance::Appliance;
use crate::stub;
use crate::workstation::Workstation;

#[tokio::test]
async fn nodes_switch_one_at_a_time_in_their_window_and_a_failure_halts_them() -> Result<()> {
    stub::install_tools().await?;
    isolated(async || {
        let (cluster, workstation) = (ControlPlane::start().await?, Workstation::new().await?);
        cluster.namespace("default").await?;
        std::fs::copy(cluster.kubeconfig(), workstation.path("fleet/kubeconfig"))?;
        let mut nodes = Vec::new();
        for (name, server) in [("server", true), ("a", false), ("b", false)] {
            let mut node = Appliance::new(&cluster, name, server)?;
            node.host.args.extend(server.then(|| "--manage-addr=192.0.2.1:7443".into()));
            node.host.restart(&cluster).await?;
            node.says(&cluster, "Idle", "").await?;
            nodes.push(node);
        }
        let [server, a, b] = &mut nodes[..] else { unreachable!() };
        stub::make(&workstation, "next", "2.0.0 x86_64 1.35.0", "fleet").await?;
        for name in ["server", "a", "b"] {
            let ask = format!("kubectl get --raw /apis/manage.hibernal.dev/v1alpha1/hosts/{name}/update");
            eventually("the node to be reached", async || {
                workstation.refuses(&ask, "no update with this digest").await
            })
            .await?;
        }

        // Whoever may see the devices, and push operators, still may not change their system.
        cluster.grant("pusher", None, "hibernal.dev", "devices", &["get", "list"]).await?;
        cluster.grant("pusher", None, "manage.hibernal.dev", "uploads", &["*"]).await?;
        eventually("a refusal", async || {
            workstation.refuses("hibernal os upgrade next.raucb --as pusher", "hosts/update").await
        })
        .await?;
        stub::make(&workstation, "far", "2.0.0 x86_64 1.36.0", "fleet").await?;
        workstation.refuses("hibernal os upgrade far.raucb", "Kubernetes cannot skip").await?;

        let day = workstation.run("LC_ALL=C date -u -d '3 days' +%a").await?;
        workstation.run(&format!("hibernal os window 02:00-03:00 --days {day} --node server")).await?;
        let said = workstation.run("hibernal os upgrade next.raucb").await?;
        ensure!(said.contains("maintenance window") && said.matches("for the server server").count() == 2, "{said}");

        workstation.run("hibernal os window any").await?;
        server.says(&cluster, "Restarting", "restarting into version 2.0.0").await?;
        server.comes_back(Ok(())).await?;
        let first = eventually("an agent to switch", async || {
            ensure!(a.is_switching() || b.is_switching(), "neither does");
            Ok(a.is_switching())
        });
        let (first, second) = if first.await? { (a, b) } else { (b, a) };
        // Its turn outlasts its daemon.
        first.host.kill();
        second.says(&cluster, "Waiting", &format!("waiting for {} to finish", first.host.node_name)).await?;
        first.comes_back(Err("it caught fire")).await?;
        first.host.restart(&cluster).await?;
        first.says(&cluster, "RolledBack", "version 2.0.0 was rolled back: it caught fire").await?;
        second.says(&cluster, "Halted", &format!("it failed on {}", first.host.node_name)).await?;
        ensure!(!second.is_switching());

        workstation.run("hibernal os resume").await?;
        second.comes_back(Ok(())).await?;
        let os = second.says(&cluster, "Idle", "").await?;
        ensure!(os["version"] == "2.0.0" && os["slot"] == "B" && os["previousVersion"] == "1.0.0", "{os}");

        // The command ends with the node's verdict.
        let (again, node) = ("hibernal os upgrade next.raucb --now", &second.host.node_name);
        tokio::try_join!(
            workstation.refuses(again, "it caught fire again"),
            first.comes_back(Err("it caught fire again"))
        )?;
        let back = format!("hibernal os rollback --node {node}");
        let (said, ()) = tokio::try_join!(workstation.run(&back), second.comes_back(Ok(())))?;
        assert_eq!(said, format!("device/{node} runs 1.0.0 in slot A"));
        let events = workstation.run("kubectl get events -n default -o 'jsonpath={.items[*].reason}'").await?;
        for reason in ["OsUpdateStaged", "OsUpdated", "OsRolledBack", "OsUpdateHalted"] {
            ensure!(events.contains(reason), "{events}");
        }
        Ok(())
    })
    .await
}
