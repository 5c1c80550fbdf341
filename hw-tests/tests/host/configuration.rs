//! A guest gets arguments, variables and files as a Pod does.

use anyhow::Result;
use serde_json::json;

use crate::support::{Lab, NAMESPACE, config_map, secret};

#[tokio::test]
async fn a_guest_gets_its_arguments_and_variables() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    lab.host.env.push(("HOST_ONLY".into(), "private".into()));
    lab.restart_host().await?;
    lab.cluster.apply(&config_map("settings", json!({"colour": "green"}))).await?;
    lab.cluster.apply(&secret("login", json!({"password": "swordfish"}))).await?;

    let env = json!([
        {"name": "PLAIN", "value": "two words"},
        {"name": "COLOUR", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "colour"}}},
        {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}},
        {"name": "WHERE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        {"name": "DERIVED", "value": "dark $(COLOUR)"},
        {"name": "OPTIONAL", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "key", "optional": true}}},
    ]);
    let expected = [
        ("echo $HOME; 'é' `id`", Some("$HOME; 'é' `id`")),
        ("echo $(COLOUR) $$(COLOUR) $(UNKNOWN)", Some("green $(COLOUR) $(UNKNOWN)")),
        ("env PLAIN", Some("two words")),
        ("env COLOUR", Some("green")),
        ("env PASSWORD", Some("swordfish")),
        ("env WHERE", Some(NAMESPACE)),
        ("env DERIVED", Some("dark green")),
        ("env OPTIONAL", None),
        ("env HOST_ONLY", None),
    ];
    lab.check_steps(&expected, json!({"env": env})).await
}

#[tokio::test]
async fn config_maps_and_secrets_are_read_only_files() -> Result<()> {
    let lab = Lab::start().await?;
    lab.cluster.apply(&config_map("settings", json!({"a.conf": "first\nline", "b.conf": "second"}))).await?;
    lab.cluster.apply(&secret("login", json!({"password": "swordfish", "unlisted": "hidden"}))).await?;

    let spec = json!({
        "volumes": [
            {"name": "settings", "configMap": {"name": "settings"}},
            {"name": "login", "secret": {"secretName": "login", "items": [{"key": "password", "path": "db/password"}]}},
        ],
        "volumeMounts": [
            {"name": "settings", "mountPath": "/etc/app"},
            {"name": "settings", "mountPath": "/opt/only.conf", "subPath": "b.conf"},
            {"name": "login", "mountPath": "/run/login"},
        ],
    });
    let expected = [
        ("list /etc/app", Some("a.conf b.conf")),
        ("read /etc/app/a.conf", Some("first\nline")),
        ("read /opt/only.conf", Some("second")),
        ("read /run/login/db/password", Some("swordfish")),
        ("read /run/login/unlisted", None),
        ("write /etc/app/a.conf", None),
        ("write /etc/app/new", None),
        ("write /run/login/db/password", None),
        ("read /etc/app/a.conf", Some("first\nline")),
    ];
    lab.check_steps(&expected, spec).await
}

#[tokio::test]
async fn mounted_files_follow_their_config_map() -> Result<()> {
    let lab = Lab::start().await?;
    lab.cluster.apply(&config_map("settings", json!({"level": "old", "dropped": ""}))).await?;
    let spec = json!({
        "volumes": [{"name": "settings", "configMap": {"name": "settings"}}],
        "volumeMounts": [{"name": "settings", "mountPath": "/etc/app"}],
    });
    let probe = lab
        .probe(
            "follower",
            &["read /etc/app/level", "await /etc/app/added", "read /etc/app/level", "list /etc/app"],
            spec,
        )
        .await?;
    assert_eq!(lab.answer(&probe, 0).await?, "old");

    lab.cluster.apply(&config_map("settings", json!({"level": "new", "added": ""}))).await?;
    assert_eq!(lab.answer(&probe, 2).await?, "new");
    assert_eq!(lab.answer(&probe, 3).await?, "added level");
    assert_eq!(lab.answer(&probe, 0).await?, "old", "the guest was restarted");
    Ok(())
}

#[tokio::test]
async fn a_guest_has_a_scratch_folder_with_a_quota_its_namespace_and_the_time_zones() -> Result<()> {
    let lab = Lab::start().await?;
    let zone = std::fs::metadata("/usr/share/zoneinfo/Asia/Tokyo").ok().map(|hosts| hosts.len().to_string());
    let expected = [
        ("read /var/run/secrets/kubernetes.io/serviceaccount/namespace", Some(NAMESPACE)),
        ("size /usr/share/zoneinfo/Asia/Tokyo", zone.as_deref()),
        ("write /usr/share/zoneinfo/Asia/Tokyo", None),
        ("list /tmp", Some("")),
        ("folder /tmp/a/b", Some("")),
        ("write /tmp/a/b/note", Some("")),
        ("append /tmp/a/b/note 3", Some("")),
        ("move /tmp/a /tmp/c", Some("")),
        ("read /tmp/c/b/note", Some("overwrittenxxx")),
        ("append /tmp/c/large 900000", Some("")),
        ("append /tmp/c/more 900000", None),
        ("remove /tmp/c", Some("")),
        ("append /tmp/more 900000", Some("")),
        ("list /tmp", Some("more")),
        ("write /elsewhere", None),
    ];
    lab.check_steps(&expected, json!({"resources": {"limits": {"ephemeral-storage": "1Mi"}}})).await?;
    let neighbour = lab.probe("neighbour", &["list /tmp"], json!({})).await?;
    assert_eq!(lab.answer(&neighbour, 0).await?, "");
    Ok(())
}
