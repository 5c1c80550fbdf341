//! The same kubeconfigs, given to kubectl, to `hibernal` and to `hibernald`.
//!
//! Their users have no rights, so the API server's refusal says whom it took them for, and in which namespace.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_hw_tests::{Guest, Host, Ring, dist, tool};
use regex::Regex;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::manifests::saved;
use crate::proxy::Proxy;
use crate::support::{DEMO, Site, case};

struct Lab {
    site: Site,
    proxy: Proxy,
}

/// The user and the namespace that a program reached the API server with, and whether through the proxy.
type Meaning = Option<(String, String, bool)>;

impl Lab {
    /// The workstation has the case's files, and the credentials that they and others name.
    async fn start() -> Result<Self> {
        let site = Site::start().await?;
        let (Site { cluster, workstation, .. }, server) = (&site, site.cluster.url().trim_start_matches("https://"));
        let proxy = Proxy::start(server.parse()?).await?;
        for file in case("kubeconfig-forms").read_dir()?.flatten() {
            let text = fs::read_to_string(file.path())?.replace("127.0.0.1:6443", server);
            workstation.write(
                &file.file_name().to_string_lossy(),
                text.replace("127.0.0.1:1080", &proxy.address.to_string()),
            )?;
        }
        let token = site.kubectl(&format!("create token default -n={DEMO}")).await?.trim().to_owned();
        workstation.write("ca.crt", cluster.server_authority().identity().certificate)?;
        workstation.write("token.txt", &token)?;
        workstation.write("token-line.txt", format!("{token}\n"))?;
        cluster.client_authority().client("ada", None)?.write(&workstation.path(""), "ada")?;
        cluster.client_authority().old_client("old")?.write(&workstation.path(""), "old")?;
        let answer = json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": {"token": token}});
        let plugin = workstation.write("plugin", format!("#!/bin/sh\n[ -z \"$1\" ] || exit 3\necho '{answer}'\n"))?;
        fs::set_permissions(plugin, fs::Permissions::from_mode(0o755))?;
        Ok(Self { site, proxy })
    }

    /// `plain.yaml`, with these fields of its cluster and this user.
    fn kubeconfig(&self, cluster: Value, user: Value) -> Result<Value> {
        let mut all: Value = serde_saphyr::from_str(&fs::read_to_string(self.site.workstation.path("plain.yaml"))?)?;
        cluster
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| all["clusters"][0]["cluster"][name] = value.clone());
        all["users"][0]["user"] = user;
        Ok(all)
    }

    async fn meaning(&self, mut command: Command, files: &str, env: &[(&str, &str)]) -> Result<Meaning> {
        let folder = self.site.workstation.path("");
        let files = std::env::join_paths(files.split(':').map(|file| folder.join(file)))?;
        command.env_clear().env("KUBECONFIG", files).env("HOME", &folder).envs(env.iter().copied());
        let ended = command.stdin(std::process::Stdio::null()).output().await?;
        self.proxy.drained().await?;
        let (said, is_proxied) = (String::from_utf8(ended.stderr)?, self.proxy.was_used());
        assert!(ended.status.code() == Some(1) && !said.contains("Status {") && !said.contains("Output {"), "{said}");
        let refusal = Regex::new(r#"User "([^"]+)" cannot list resource "wasmoperators".* namespace "([^"]+)""#)?;
        Ok(refusal.captures(&said).map(|it| (it[1].to_owned(), it[2].to_owned(), is_proxied)))
    }

    /// Gives what `files` mean to kubectl, once the others are seen to agree.
    async fn compare(&self, files: &str, env: &[(&str, &str)]) -> Result<Meaning> {
        let (mut kubectl, mut hibernal) = (Command::new(tool("kubectl").await?), Command::new(dist("hibernal")?));
        kubectl.args(["get", "wasmoperators"]);
        hibernal.arg("ls");
        let meaning = self.meaning(kubectl, files, env).await?;
        let text = fs::read(self.site.workstation.path(files)).unwrap_or_default();
        assert_eq!(self.meaning(hibernal, files, env).await?, meaning, "{files}: {}", String::from_utf8_lossy(&text));
        if let Some((user, _, is_proxied)) = meaning.as_ref().filter(|_| !files.contains(':')) {
            let mut host = Host::new(&self.site.cluster)?;
            host.kubeconfig = self.site.workstation.path(files);
            host.env.extend([("NO_PROXY", "")].iter().chain(env).map(|(name, value)| (name.into(), value.into())));
            host.launch()?;
            host.logged(&format!("User \"{user}\" cannot")).await?;
            host.kill();
            self.proxy.drained().await?;
            assert!(self.proxy.was_used() == *is_proxied && !host.log().contains("Status {"), "{}", host.log());
        }
        Ok(meaning)
    }
}

#[tokio::test]
async fn a_kubeconfig_means_to_us_what_it_means_to_kubectl() -> Result<()> {
    let lab = Lab::start().await?;
    let (workstation, proxy) = (&lab.site.workstation, lab.proxy.address);
    for files in
        ["plain.yaml", "absent.yaml:plain.yaml", "no-context.yaml:plain.yaml", "token-line.yaml", "socks5.yaml"]
    {
        assert!(lab.compare(files, &[]).await?.is_some(), "{files}");
    }
    assert_eq!(lab.compare("no-scheme.yaml", &[]).await?, None);

    let wrapped = |file| {
        let text = BASE64_STANDARD.encode(fs::read(workstation.path(file))?);
        anyhow::Ok(format!("{}\n{}\n", &text[..64], &text[64..]))
    };
    let (none, token) = (json!({}), json!({"tokenFile": "token.txt"}));
    let plugin = |args| json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "./plugin", "args": args, "env": null}});
    // No such name can be resolved, so only the proxy leads there.
    let far = json!({"server": "https://site.invalid", "tls-server-name": "localhost"});
    let outer = format!("http://a:b@{proxy}");
    let env = [("HTTPS_PROXY", outer.as_str())];
    for (cluster, user, works) in [
        (&none, json!({"client-certificate": "old.crt", "client-key": "old.key"}), true),
        (&none, json!({"client-certificate-data": wrapped("ada.crt")?, "client-key-data": wrapped("ada.key")?}), true),
        (&none, json!({"token": "", "tokenFile": "token.txt", "client-key": "", "as": "", "exec": null}), true),
        (&none, json!({"token": "stale", "tokenFile": "token.txt"}), true),
        (&none, plugin(json!(null)), true),
        (&none, plugin(json!(["fail"])), false),
        (&none, json!({"token": "two\nlines"}), false),
        (&none, json!({"auth-provider": {"name": "oidc", "config": {"id-token": "two\nlines"}}}), false),
        (&none, json!({"client-certificate": "ada.crt"}), false),
        (&json!({"certificate-authority": "", "insecure-skip-tls-verify": true, "proxy-url": ""}), token.clone(), true),
        (&json!({"certificate-authority": "ada.crt"}), token.clone(), false),
        (&json!({"server": format!("{}/", lab.site.cluster.url())}), token.clone(), true),
        (&json!({"tls-server-name": "other.test"}), token.clone(), false),
        (&json!({"proxy-url": format!("socks5://a:b@{proxy}")}), token.clone(), true),
        (&json!({"proxy-url": outer}), token.clone(), true),
        (&json!({"proxy-url": format!("ftp://{proxy}")}), token.clone(), false),
        (&far, token.clone(), true),
    ] {
        workstation.write("sample", lab.kubeconfig(cluster.clone(), user.clone())?.to_string())?;
        assert_eq!(lab.compare("sample", &env).await?.is_some(), works, "{cluster} {user}");
    }

    let plain = fs::read_to_string(workstation.path("plain.yaml"))?;
    for sample in saved(&(plain.replace("user: site}", "user: site, namespace: own}") + "preferences:\nkind: Config\n"))
    {
        workstation.write("sample", sample)?;
        assert_eq!(lab.compare("sample", &[]).await?.map(|it| it.1).as_deref(), Some("own"));
    }
    Ok(())
}

#[tokio::test]
async fn operators_reach_the_api_server_through_the_daemons_proxy() -> Result<()> {
    let mut lab = Lab::start().await?;
    lab.site
        .cluster
        .client_authority()
        .client("root", Some("system:masters"))?
        .write(&lab.site.workstation.path(""), "root")?;
    let cluster = json!({"server": "https://site.invalid", "tls-server-name": "localhost", "proxy-url": format!("socks5://{}", lab.proxy.address)});
    let kubeconfig = lab.kubeconfig(cluster, json!({"client-certificate": "root.crt", "client-key": "root.key"}))?;
    lab.site.host.kubeconfig = lab.site.workstation.write("far", kubeconfig.to_string())?;
    lab.site.restart().await?;
    let Site { cluster, host, .. } = &lab.site;
    let mut ring = Ring::create(cluster, "ring", 1).await?;
    ring.deploy(cluster, host, &[Guest::Rust(0)], json!({})).await?;
    ring.send().await.map(drop)
}
