//! `oci://` modules, in real registries.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use hibernal_hw_tests::{Authority, Guest, Operator, Port, Process, Ring, cache_dir, digest, output, repository};
use http::{Response, StatusCode, header};
use parking_lot::Mutex;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::server::{Server, ranged, status};
use crate::support::{DEMO, Site, assert_has, case, padded, sleeper};

const LOGIN: &str = "robot:open sesame";
/// That login, with bcrypt.
const HTPASSWD: &str = "robot:$2y$04$hibernalhibernalhibereTL898ep9lRbAux9YtzOUWaEoW1uQJui";

async fn tool(name: &str) -> Result<Command> {
    output(Command::new(repository().join("scripts/install-registry"))).await?;
    let mut command = Command::new(cache_dir().join("bin").join(name));
    command.env("NO_PROXY", "*");
    Ok(command)
}

/// A `docker-registry` on loopback.
struct Registry {
    host: String,
    _process: Process,
    _port: Port,
}

impl Registry {
    /// With an authority it speaks TLS. `auth` is that section of its configuration.
    async fn start(site: &Site, authority: Option<&Authority>, auth: Value) -> Result<Self> {
        let port = Port::reserve()?;
        let folder = site.workstation.path(&format!("registry-{}", port.address().port()));
        fs::create_dir(&folder)?;
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": folder}},
            "http": {"addr": port.address()},
        });
        if let Some(authority) = authority {
            authority.server(&["127.0.0.1"])?.write(&folder, "tls")?;
            config["http"]["tls"] = json!({"certificate": folder.join("tls.crt"), "key": folder.join("tls.key")});
            config["auth"] = auth;
        }
        fs::write(folder.join("config.yml"), config.to_string())?;
        let mut command = tool("docker-registry").await?;
        command.arg("serve").arg(folder.join("config.yml"));
        let mut process = Process::spawn(command, &folder.join("log"))?;
        process.serving("the registry", async || Ok(TcpStream::connect(port.address()).await.map(drop)?)).await?;
        Ok(Self { host: port.address().to_string(), _process: process, _port: port })
    }
}

/// Exchanges [`LOGIN`] for a token for the repository `site/ring`, as large registries do.
async fn token_service(authority: &Authority) -> Result<Server> {
    let (signer, random) = (authority.client("tokens", None)?, SystemRandom::new());
    let key = PrivatePkcs8KeyDer::from_pem_slice(signer.key.as_bytes())?;
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, key.secret_pkcs8_der(), &random).ok();
    let certificate = BASE64_STANDARD.encode(CertificateDer::from_pem_slice(signer.certificate.as_bytes())?);
    let now = UNIX_EPOCH.elapsed()?.as_secs();
    let access = json!([{"type": "repository", "name": "site/ring", "actions": ["pull", "push"]}]);
    let claims = json!({"iss": "tokens", "aud": "mirror", "nbf": now - 60, "exp": now + 3600, "access": access});
    let signed = [json!({"typ": "JWT", "alg": "ES384", "x5c": [certificate]}), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let signature = key.and_then(|key| key.sign(&random, signed.as_bytes()).ok()).context("cannot sign a token")?;
    let answer = json!({"token": format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))}).to_string();
    let basic = format!("Basic {}", BASE64_STANDARD.encode(LOGIN));
    Server::start(authority, Ipv4Addr::LOCALHOST, move |request| {
        let known = request.headers().get(header::AUTHORIZATION).is_some_and(|given| *given == basic);
        let scoped =
            request.uri().query().is_some_and(|query| query.contains("service=mirror") && query.contains("ring"));
        std::future::ready(if known && scoped {
            Response::new(answer.clone().into())
        } else {
            status(StatusCode::UNAUTHORIZED)
        })
    })
    .await
}

#[tokio::test]
async fn published_and_mirrored_modules_are_pulled_with_a_secret_and_then_run_offline() -> Result<()> {
    let mut site = Site::new().await?;
    let authority = site.go_online()?;
    site.restart().await?;
    let tokens = token_service(&authority).await?;
    let passwords = json!({"htpasswd": {"realm": "origin", "path": site.workstation.write("htpasswd", HTPASSWD)?}});
    let origin = Registry::start(&site, Some(&authority), passwords).await?;
    let bearer = json!({"realm": tokens.url("token"), "service": "mirror", "issuer": "tokens", "rootcertbundle": site.workstation.path("ca.crt")});
    let mirror = Registry::start(&site, Some(&authority), json!({"token": bearer})).await?;

    let entry = json!({"auth": BASE64_STANDARD.encode(LOGIN)});
    let logins = json!({"auths": {&origin.host: entry, &mirror.host: entry}}).to_string();
    site.workstation.write("config.json", &logins)?;
    let mut modules = Vec::new();
    for id in 0..2 {
        modules.push(site.ring_module(Guest::Rust(id)).await?);
        let words =
            format!("publish {} oci://{}/site/ring:v{id} --ca-file ca.crt", Guest::Rust(id).file_name(), origin.host);
        assert_has(site.workstation.hibernal(&words).await?, &digest(&modules[usize::from(id)]));
    }

    fs::create_dir(site.workstation.path("certificates"))?;
    fs::copy(site.workstation.path("ca.crt"), site.workstation.path("certificates/ca.crt"))?;
    let skopeo = async |words: String| {
        let mut command = tool("skopeo").await?;
        command
            .current_dir(site.workstation.path(""))
            .env("XDG_DATA_HOME", site.workstation.path(""))
            .args(words.split_whitespace());
        output(command).await
    };
    let [from, to] = [&origin, &mirror].map(|registry| format!("docker://{}/site/ring:v1", registry.host));
    let options = "--authfile config.json --src-cert-dir certificates --dest-cert-dir certificates";
    skopeo(format!("--insecure-policy copy {options} {from} {to}")).await?;
    let config = skopeo(format!("inspect --authfile config.json --cert-dir certificates --raw --config {to}")).await?;
    let config: Value = serde_json::from_str(&config)?;
    assert_eq!((&config["os"], &config["layerDigests"]), (&json!("wasip2"), &json!([digest(&modules[1])])));
    assert_has(config["component"]["exports"].to_string(), "wasi:cli/run");

    let mut ring = Ring::create(&site.cluster, "ring", 2).await?;
    let mut operators = Vec::new();
    for (hop, registry) in [&origin, &mirror].into_iter().enumerate() {
        let operator =
            ring.operator(hop, &format!("oci://{}/site/ring:v{hop}", registry.host)).apply(&site.cluster).await?;
        operator.not_ready(&site.cluster, "spec.module.pullSecrets").await?;
        operators
            .push(operator.with(json!({"module": {"pullSecrets": [{"name": "pull"}]}})).apply(&site.cluster).await?);
    }
    operators[0].not_ready(&site.cluster, r#"cannot read the pull secret "pull""#).await?;
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "pull", "namespace": "ring"},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": logins},
    });
    site.cluster.apply(&secret).await?;
    ring.send().await?;
    assert!(modules.iter().all(|module| site.has_module(module)));

    drop((origin, mirror));
    site.restart().await?;
    ring.send().await.map(drop)
}

#[tokio::test]
async fn a_module_comes_from_the_first_mirror_that_has_it_and_else_from_its_registry() -> Result<()> {
    let mut site = Site::new().await?;
    site.go_online()?;
    let (origin, mirror) =
        (Registry::start(&site, None, Value::Null).await?, Registry::start(&site, None, Value::Null).await?);
    site.flag("--plain-http-registry", &origin.host);
    for path in ["", "/v2/copies"] {
        site.flag("--registry-mirror", format!("{}=http://{}{path}", origin.host, mirror.host));
    }
    site.restart().await?;
    for (registry, repository, label) in
        [(&origin, "a", "stale"), (&mirror, "copies/a", "mirrored"), (&origin, "b", "own")]
    {
        site.workstation.write("a.wasm", sleeper(label))?;
        site.workstation
            .hibernal(&format!("publish a.wasm oci://{}/{repository}:v1 --plain-http", registry.host))
            .await?;
    }
    for (name, label) in [("a", "mirrored"), ("b", "own")] {
        Operator::new(DEMO, name, &format!("oci://{}/{name}:v1", origin.host)).apply(&site.cluster).await?;
        site.runs(name, &sleeper(label)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_tag_keeps_its_meaning_until_the_operator_is_restarted() -> Result<()> {
    let mut site = Site::new().await?;
    site.go_online()?;
    let registry = Registry::start(&site, None, Value::Null).await?;
    site.flag("--plain-http-registry", &registry.host);
    site.restart().await?;
    let url = format!("oci://{}/site/a:latest", registry.host);
    let publish = async |site: &Site, module: &[u8]| {
        site.workstation.write("a.wasm", module)?;
        site.workstation.hibernal(&format!("publish a.wasm {url} --plain-http")).await
    };
    let (first, second) = (sleeper("first"), sleeper("second"));
    publish(&site, &first).await?;
    let operator = Operator::new(DEMO, "a", &url).apply(&site.cluster).await?;
    site.runs("a", &first).await?;

    let pinned = Operator::new(DEMO, "pinned", &url).with(json!({"module": {"digest": digest(b"other")}}));
    pinned.apply(&site.cluster).await?.not_ready(&site.cluster, "but spec.module.digest is").await?;
    let untagged = Operator::new(DEMO, "untagged", &url.replace("latest", "absent"));
    untagged.apply(&site.cluster).await?.not_ready(&site.cluster, "404").await?;

    publish(&site, &second).await?;
    site.restart().await?;
    site.started("first", 2).await?;
    let restart = async |site: &Site, at: &str| {
        let mut manifest = operator.manifest();
        manifest["metadata"]["annotations"] = json!({"hibernal.dev/restarted-at": at});
        site.cluster.apply(&manifest).await
    };
    restart(&site, "now").await?;
    site.runs("a", &second).await?;

    drop(registry);
    restart(&site, "offline").await?;
    site.started("second", 2).await
}

#[tokio::test]
async fn each_pull_secret_is_tried_and_a_manifest_list_gives_its_wasm_entry() -> Result<()> {
    let mut site = Site::new().await?;
    let authority = site.go_online()?;
    site.restart().await?;
    site.cluster.namespace("default").await?;
    let passwords = json!({"htpasswd": {"realm": "origin", "path": site.workstation.write("htpasswd", HTPASSWD)?}});
    let (private, public) =
        (Registry::start(&site, Some(&authority), passwords).await?, Registry::start(&site, None, Value::Null).await?);
    site.workstation
        .write("config.json", json!({"auths": {&private.host: {"auth": BASE64_STANDARD.encode(LOGIN)}}}).to_string())?;
    let modules = [sleeper("private"), sleeper("listed")];
    for (module, registry, flag) in
        [(&modules[0], &private, "--ca-file ca.crt"), (&modules[1], &public, "--plain-http")]
    {
        site.workstation.write("a.wasm", module)?;
        site.workstation.hibernal(&format!("publish a.wasm oci://{}/site/ring:v1 {flag}", registry.host)).await?;
    }
    for (name, password) in [("expired", "wrong"), ("renewed", "open sesame")] {
        let (server, password) = (format!("--docker-server={}", private.host), format!("--docker-password={password}"));
        site.cluster
            .kubectl(&["create", "secret", "docker-registry", name, &server, "--docker-username=robot", &password])
            .await?;
    }
    let curl = async |tag: &str, args: &[&str]| {
        let mut command = Command::new("curl");
        command
            .args(["-fsS", "--noproxy", "*"])
            .args(args)
            .arg(format!("http://{}/v2/site/ring/manifests/{tag}", public.host));
        output(command).await
    };
    let manifest = curl("v1", &["-HAccept: application/vnd.oci.image.manifest.v1+json"]).await?;
    let list = fs::read_to_string(case("docker-manifest-list/list.json"))?;
    let list = list.replace("DIGEST", &digest(manifest.as_bytes())).replace("SIZE", &manifest.len().to_string());
    curl(
        "listed",
        &["-XPUT", "-HContent-Type: application/vnd.docker.distribution.manifest.list.v2+json", "-d", &list],
    )
    .await?;
    site.flag("--plain-http-registry", &public.host);
    site.restart().await?;

    for (name, registry, label) in [("pull-secrets", &private, "private"), ("docker-manifest-list", &public, "listed")]
    {
        let operator = fs::read_to_string(case(&format!("{name}/operator.yaml")))?.replace("REGISTRY", &registry.host);
        site.kubectl(&format!("apply -f {}", site.workstation.write("operator.yaml", operator)?.display())).await?;
        site.started(label, 1).await?;
    }
    Ok(())
}

/// No registry can be told to do these on cue, so this one is a mock.
#[tokio::test]
async fn a_download_outlasts_its_tokens_and_waits_when_it_is_asked_to() -> Result<()> {
    const PART: usize = 40_000;
    let mut site = Site::new().await?;
    let (authority, module) = (site.go_online()?, Bytes::from(padded(sleeper("slow"), 100_000)));
    site.restart().await?;
    let manifest = json!({"layers": [{"mediaType": "application/wasm", "digest": digest(&module)}]}).to_string();
    // Each token is good for one part of the module.
    let (parts, times, blob) = (AtomicUsize::new(0), Arc::new(Mutex::new(Vec::new())), module.clone());
    let seen = times.clone();
    let server = Server::start(&authority, Ipv4Addr::LOCALHOST, move |request| {
        let (token, headers) = (parts.load(SeqCst).to_string(), request.headers());
        let challenge =
            format!(r#"Bearer realm="https://{}/token""#, headers[header::HOST].to_str().unwrap_or_default());
        let with =
            |code, name, value: &str| Response::builder().status(code).header(name, value).body(Bytes::new()).unwrap();
        seen.lock().push(Instant::now());
        std::future::ready(match request.uri().path() {
            _ if seen.lock().len() == 1 => with(429, header::RETRY_AFTER, "3"),
            "/token" => Response::new(json!({"token": token}).to_string().into()),
            _ if headers.get(header::AUTHORIZATION).is_none_or(|given| *given != format!("Bearer {token}")) => {
                with(401, header::WWW_AUTHENTICATE, &challenge)
            }
            path if path.contains("/manifests/") => Response::new(manifest.clone().into()),
            _ => {
                parts.fetch_add(1, SeqCst);
                ranged(&request, blob.clone()).map(|body| body.slice(..PART.min(body.len())))
            }
        })
    })
    .await?;
    Operator::new(DEMO, "a", &format!("oci://{}/site/a:v1", server.address)).apply(&site.cluster).await?;
    site.runs("a", &module).await?;
    let times = times.lock();
    assert!(times[1] - times[0] >= Duration::from_secs(3), "it asked again after {:?}", times[1] - times[0]);
    assert!(!site.host.log().contains("DownloadFailed"));
    Ok(())
}
