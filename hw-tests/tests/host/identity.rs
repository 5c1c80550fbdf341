//! A guest acts as its own ServiceAccount, and as whom RBAC lets that impersonate.

use anyhow::{Context, Result};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use serde_json::json;

use crate::support::{Lab, NAMESPACE, config_map, secret};

const READ_SECRET: &str = "request GET /api/v1/namespaces/lab/secrets/vault";

#[tokio::test]
async fn an_operator_gets_403_where_it_has_no_right_whatever_headers_it_sends() -> Result<()> {
    let lab = Lab::start().await?;
    lab.cluster.apply(&secret("vault", json!({"key": "value"}))).await?;
    lab.cluster.apply(&config_map("notice", json!({}))).await?;
    let modest = lab.cluster.service_account(NAMESPACE, "modest").await?;
    lab.cluster.grant(&modest, Some(NAMESPACE), "", "configmaps", &["get"]).await?;
    let mighty = lab.cluster.service_account(NAMESPACE, "mighty").await?;
    lab.cluster.grant(&mighty, Some(NAMESPACE), "", "secrets", &["get"]).await?;
    let token = token_of(&lab, "mighty").await?;

    let attempts = [
        String::new(),
        format!("\nAuthorization: Bearer {token}"),
        format!("\nauthorization: Bearer {token}\nAUTHORIZATION: Bearer {token}"),
        format!("\nImpersonate-User: {mighty}"),
        "\nImpersonate-User: admin\nimpersonate-group: system:masters".to_owned(),
        "\nX-Remote-User: admin\nX-Remote-Group: system:masters".to_owned(),
        // A proxy that honoured this would drop its own token, and fall back on its connection's identity.
        "\nConnection: Authorization".to_owned(),
    ];
    let mut steps: Vec<String> = attempts.iter().map(|headers| format!("{READ_SECRET}{headers}")).collect();
    steps.push("request GET /api/v1/namespaces/lab/configmaps/notice".into());
    let steps: Vec<&str> = steps.iter().map(String::as_str).collect();
    let probe = lab.probe("modest", &steps, json!({"serviceAccountName": "modest"})).await?;

    for (index, headers) in attempts.iter().enumerate() {
        let answer = lab.answer(&probe, index).await?;
        assert!(answer.starts_with("403 ") && answer.contains(&modest), "with {headers:?} the answer was {answer}");
    }
    let allowed = lab.answer(&probe, attempts.len()).await?;
    assert!(allowed.starts_with("200 "), "{allowed}");
    Ok(())
}

#[tokio::test]
async fn an_operator_cannot_use_another_operators_gateway() -> Result<()> {
    let lab = Lab::start().await?;
    lab.cluster.apply(&secret("vault", json!({"key": "value"}))).await?;
    let mighty = lab.cluster.service_account(NAMESPACE, "mighty").await?;
    lab.cluster.grant(&mighty, Some(NAMESPACE), "", "secrets", &["get"]).await?;

    let steps = ["gateway", READ_SECRET, "env KUBECONFIG"];
    let owner = lab.probe("owner", &steps, json!({"serviceAccountName": "mighty"})).await?;
    assert!(lab.answer(&owner, 1).await?.starts_with("200 "));
    let kubeconfig = lab.answer(&owner, 2).await?;

    // Every guest finds its own gateway at the same address, so the owner's address leads to the neighbour's rights.
    let neighbour = lab.probe("neighbour", &["gateway", READ_SECRET, &format!("read {kubeconfig}")], json!({})).await?;
    assert_eq!(lab.answer(&neighbour, 0).await?, lab.answer(&owner, 0).await?);
    let answer = lab.answer(&neighbour, 1).await?;
    assert!(answer.starts_with("403 ") && answer.contains("system:serviceaccount:lab:default"), "{answer}");

    let kubeconfig = lab.answer(&neighbour, 2).await?;
    for credential in ["token", "client-key", "password"] {
        assert!(!kubeconfig.contains(credential), "the guest's kubeconfig holds a {credential}: {kubeconfig}");
    }
    Ok(())
}

#[tokio::test]
async fn an_operator_waits_for_its_service_account() -> Result<()> {
    let lab = Lab::start().await?;
    let probe = lab.probe("early", &["echo running"], json!({"serviceAccountName": "latecomer"})).await?;
    let status = probe.not_ready(&lab.cluster, "ServiceAccount").await?;
    assert!(status.message.contains("latecomer"), "{status:?}");
    assert!(!lab.host.log().contains("step 0"), "it ran without an identity");

    lab.cluster.service_account(NAMESPACE, "latecomer").await?;
    probe.ready(&lab.cluster).await?;
    assert_eq!(lab.answer(&probe, 0).await?, "running");
    Ok(())
}

async fn token_of(lab: &Lab, service_account: &str) -> Result<String> {
    let accounts = Api::<ServiceAccount>::namespaced(lab.cluster.client(), NAMESPACE);
    let issued = accounts.create_token_request(service_account, &Default::default(), &TokenRequest::default()).await?;
    let issued = serde_json::to_value(issued)?;
    Ok(issued["status"]["token"].as_str().context("no token was issued")?.to_owned())
}
