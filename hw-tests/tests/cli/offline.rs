//! What the CLI does without a cluster.

use anyhow::Result;
use hibernal_hw_tests::Port;
use serde_json::json;

use crate::device::User;

#[tokio::test]
async fn mistakes_and_unreachable_devices_have_their_own_exit_codes() -> Result<()> {
    let (dir, unused) = (tempfile::tempdir()?, Port::reserve()?);
    let user = User(dir.path().join("kubeconfig"));
    user.run(&["ls"]).await?.fails("cannot load a kubeconfig")?;

    let server = format!("http://{}", unused.address());
    let kubeconfig = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": server}}],
    });
    std::fs::write(&user.0, kubeconfig.to_string())?;
    for args in [&["ls"][..], &["top"], &["logs", "a"], &["describe", "a"], &["rm", "a"], &["rollback", "bundle/a"]] {
        assert_eq!(user.run(args).await?.fails(&format!("cannot reach {server}"))?.stdout, "", "{args:?}");
    }
    user.run(&["--context", "a,b", "rm", "x"]).await?.fails("no context \"b\"")?;
    for args in [&["logs", "../x"][..], &["ls", "-n", "a/b"], &["ls", "-o", "xml"], &["rm"], &["nonsense"]] {
        assert_eq!(user.run(args).await?.code, Some(2), "{args:?}");
    }
    Ok(())
}

#[tokio::test]
async fn completions_cover_the_commands_and_survive_a_closed_pipe() -> Result<()> {
    let user = User("unused".into());
    for shell in ["bash", "zsh", "fish", "powershell"] {
        user.run(&["completions", shell]).await?.says("support-bundle")?;
    }
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let ended = user.command(&["completions", "bash"])?.stdout(writer).spawn()?.wait_with_output().await?;
    assert_eq!((ended.status.code(), ended.stderr), (Some(141), Vec::new()));
    Ok(())
}
