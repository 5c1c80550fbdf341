//! A datastore, a daemon or a disk that is from an earlier time is noticed.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, Host, Operator, eventually};
use serde_json::json;

use crate::support::{Lab, NAMESPACE, fixed, millis};

#[tokio::test]
async fn after_a_restore_under_the_running_host_no_change_is_missed() -> Result<()> {
    let mut lab = Lab::prepare_on_etcd().await?;
    lab.restart_host().await?;
    let (mut ring, operators) = lab.ring("ring", &[Guest::Rust(0)], fixed(millis(500))).await?;
    lab.cluster.back_up().await?;
    for _ in 0..100 {
        ring.send().await?;
    }
    lab.host.swapped(&operators).await?;
    lab.cluster.restore().await?;
    lab.cluster.serves("/apis/ring.hibernal.dev/v1/testresources").await?;
    ring.watch_again();
    ring.send().await?;
    lab.host.logged("the datastore has gone back in time").await?;
    assert_eq!(operators[0].ready(&lab.cluster).await?.restarts, 0);
    Ok(())
}

#[tokio::test]
async fn a_field_of_a_newer_crd_survives_this_daemon() -> Result<()> {
    let mut lab = Lab::start().await?;
    lab.host.kill();
    lab.change_schema(|spec| spec["properties"]["later"] = json!({"type": "string"})).await?;
    let operator = Operator::new(NAMESPACE, "newer", "file:///a").with(json!({"later": "kept", "suspend": true}));
    eventually("the newer CRD to be served", async || lab.cluster.apply(&operator.manifest()).await).await?;
    lab.restart_host().await?;
    operator.not_ready(&lab.cluster, "Suspended").await?;
    // So that the API server serves whichever CRD the daemon has left.
    lab.cluster.restart().await?;
    lab.cluster.serves("/apis/hibernal.dev/v1alpha1/wasmoperators").await?;
    lab.cluster.kubectl(&["label", "wop", "newer", "-n", NAMESPACE, "a=b"]).await?;
    assert_eq!(lab.cluster.get(&operator.manifest()).await?["spec"]["later"], "kept");
    Ok(())
}

#[tokio::test]
async fn of_a_node_and_its_clone_one_runs_the_operators_and_the_other_says_why_not() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    // Each sees its own folder at the same path.
    let mut clone = Host::new(&lab.cluster)?;
    for host in [&mut lab.host, &mut clone] {
        let script = r#"cd "$0" && mount --bind "$0" /mnt && exec "$1" "$2" "$3" "$4" "$5" "$6" /mnt "${@:8}""#;
        host.wrapper = ["unshare", "--map-root-user", "--mount", "bash", "-c", script].map(Into::into).into();
        host.wrapper.push(host.data_dir().into());
    }
    lab.restart_host().await?;
    lab.probe("one", &[], json!({})).await?.ready(&lab.cluster).await?;
    clone.restart(&lab.cluster).await?;
    lab.host.logged("as on a cloned disk, so this one runs nothing").await?;
    eventually("one of them to have the operator", async || {
        let has = async |host: &Host| anyhow::Ok(host.metrics().await?.0.contains("hibernal_operator_resident"));
        ensure!([has(&lab.host).await?, has(&clone).await?] == [false, true]);
        Ok(())
    })
    .await
}
