//! A guest reaches what its spec and the host both allow. Every server here is the test's own, on loopback.

use std::future::ready;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Authority, Operator, eventually};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::server::Server;
use crate::support::{Lab, NAMESPACE, config_map, fixed, millis};

/// The system's resolver reads this name as 127.0.0.1, and asks no name server.
const NAME: &str = "0x7f.1";

fn egress(target: &str, name: &str, port: u16) -> Value {
    json!({"network": {"egress": [{target: name, "ports": [port]}]}})
}

/// A server that answers its one caller's line once it is told to.
async fn answering(go: impl Future + Send + 'static) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await?;
        socket.read_exact(&mut [0; 6]).await?;
        go.await;
        socket.write_all(b"answer").await
    });
    Ok(address)
}

async fn denial_events(lab: &Lab, operator: &Operator) -> Result<Vec<String>> {
    let selector = format!("--field-selector=reason=EgressDenied,involvedObject.name={}", operator.name);
    let messages = r#"-o=jsonpath={range .items[*]}{.message}{"\n"}{end}"#;
    let listed = lab.cluster.kubectl(&["get", "events", "-n", NAMESPACE, &selector, messages]).await?;
    Ok(listed.lines().map(str::to_owned).collect())
}

#[tokio::test]
async fn denied_destinations_fail_at_once_and_are_reported() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    lab.host.args.push("--allow-destination=127.0.0.2".into());
    lab.restart_host().await?;
    let servers = (0..12).map(|_| std::net::TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let excepted = std::net::TcpListener::bind("127.0.0.2:0")?;
    let (address, other) = (servers[0].local_addr()?, excepted.local_addr()?);
    let port = address.port();

    let (unlisted, protected) = ("no rule in spec.network.egress", "--allow-destination");
    for (name, step, spec, cause) in [
        ("closed", format!("connect {address}"), json!({}), unlisted),
        ("only-the-host-allows", format!("connect {other}"), json!({}), unlisted),
        ("another-port", format!("connect {other}"), egress("host", "127.0.0.2", other.port() ^ 1), unlisted),
        ("another-name", format!("fetch https://{NAME}:{port}/"), egress("host", "localhost", port), unlisted),
        ("only-the-spec-allows", format!("connect {address}"), egress("cidr", "127.0.0.0/8", port), protected),
        ("after-resolution", format!("fetch http://{NAME}:{port}/"), egress("host", NAME, port), protected),
        ("by-lookup", format!("exchange {NAME}:{port}"), egress("host", NAME, port), protected),
    ] {
        let probe = lab.probe(name, &[&step], spec).await?;
        let error = lab.step(&probe, 0).await?.expect_err(name);
        assert!(name == "by-lookup" || error.to_lowercase().contains("denied"), "{name}: {error}");
        assert!(lab.printed(&probe, " is denied: ").await?.contains(cause), "{name}");
        assert_eq!(lab.host.metrics().await?.of("hibernal_egress_denials_total", &probe)?, 1.0, "{name}");
        eventually("an Event", async || {
            let events = denial_events(&lab, &probe).await?;
            ensure!(events.len() == 1 && events[0].contains(cause), "{name}: {events:?}");
            Ok(())
        })
        .await?;
    }

    // Were a denial to wait for any timeout, these would not end within the harness's patience.
    let steps = servers.iter().cycle().take(300).map(|server| Ok(format!("connect {}", server.local_addr()?)));
    let steps = steps.collect::<Result<Vec<_>>>()?;
    let flood = lab.probe("flood", &steps.iter().map(String::as_str).collect::<Vec<_>>(), json!({})).await?;
    assert!(lab.step(&flood, 299).await?.is_err());
    assert_eq!(lab.host.metrics().await?.of("hibernal_egress_denials_total", &flood)?, 300.0);
    assert_eq!(lab.lines(&flood).iter().filter(|line| line.contains(" is denied: ")).count(), 8);
    assert!(denial_events(&lab, &flood).await?.len() <= 8);

    for server in servers.iter().chain([&excepted]) {
        server.set_nonblocking(true)?;
        assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
    let invalid = lab.probe("invalid", &[], egress("host", "https://example.test", 443)).await?;
    invalid.not_ready(&lab.cluster, "spec.network.egress[0]").await.map(drop)
}

#[tokio::test]
async fn allowed_destinations_are_reached_with_https_and_from_swap() -> Result<()> {
    let mut lab = Lab::prepare().await?;
    let (public, private) = (Authority::new("public")?, Authority::new("private")?);
    let roots = lab.host.dir().join("roots.pem");
    std::fs::write(&roots, public.identity().certificate)?;
    lab.host.env.push(("SSL_CERT_FILE".into(), roots.into()));
    lab.host.args.push("--allow-destination=127.0.0.1".into());
    lab.restart_host().await?;
    let serve = async |authority| {
        Server::start(authority, Ipv4Addr::LOCALHOST, |_| ready(http::Response::new("secure".into()))).await
    };
    let (trusted, untrusted) = (serve(&public).await?, serve(&private).await?);
    let (port, other_port) = (trusted.address.port(), untrusted.address.port());
    let plain = answering(ready(())).await?.port();

    let steps = [
        (format!("fetch https://localhost:{port}/"), Some("secure")),
        (format!("fetch https://{NAME}:{port}/"), None),
        (format!("fetch https://localhost:{other_port}/"), None),
        (format!("lookup {NAME}"), Some("127.0.0.1")),
        (format!("exchange {NAME}:{plain}"), Some("answer")),
        (format!("exchange {NAME}:{plain}"), None),
        ("read /etc/ssl/certs/ca-certificates.crt".into(), Some(&*public.identity().certificate.leak())),
    ];
    let rules = json!([{"host": "localhost", "ports": [port, other_port]}, {"host": NAME, "ports": [port, plain]}]);
    let steps: Vec<_> = steps.iter().map(|(step, text)| (step.as_str(), *text)).collect();
    lab.check_steps(&steps, json!({"network": {"egress": rules}})).await?;
    assert_eq!(lab.host.metrics().await?.sum("hibernal_egress_denials_total"), 0.0);

    lab.cluster.apply(&config_map("roots", json!({"ca.crt": private.identity().certificate}))).await?;
    let mut spec = egress("cidr", "127.0.0.0/8", other_port);
    spec["env"] = json!([{"name": "SSL_CERT_FILE", "value": "/roots/ca.crt"}]);
    spec["volumes"] = json!([{"name": "roots", "configMap": {"name": "roots"}}]);
    spec["volumeMounts"] = json!([{"name": "roots", "mountPath": "/roots"}]);
    let probe = lab.probe("own-roots", &[&format!("fetch {}", untrusted.url(""))], spec).await?;
    assert_eq!(lab.answer(&probe, 0).await?, "secure");

    let (go, told) = oneshot::channel::<()>();
    let slow = answering(told).await?;
    let mut spec = fixed(millis(200));
    spec["network"] = egress("host", "127.0.0.1", slow.port())["network"].take();
    let sleeper = lab.probe("sleeper", &[&format!("exchange {slow}")], spec).await?;
    lab.host.swapped(std::slice::from_ref(&sleeper)).await?;
    drop(go);
    assert_eq!(lab.answer(&sleeper, 0).await?, "answer");
    Ok(())
}
