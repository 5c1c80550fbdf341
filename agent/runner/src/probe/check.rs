//! One check of a guest's readiness.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use hibernal_api::{Failure, HttpGet, Probe, Scheme};
use hibernal_ingress::ask;
use hibernal_net::Entrance;
use http::{Request, header};
use kube::client::ConfigExt;
use tokio_rustls::TlsConnector;

const SHORTEST_TIMEOUT_SECONDS: u16 = 10;

pub struct Check {
    pub(super) probe: Probe,
    port: u16,
    request: Option<Request<()>>,
}

impl Check {
    pub fn new(probe: &Probe) -> Result<Self, Failure> {
        let invalid = |cause: &dyn std::fmt::Display| Failure::invalid_spec(format!("spec.readinessProbe: {cause}"));
        let (port, request) = match (&probe.http_get, &probe.tcp_socket) {
            (Some(get), None) => (get.port, Some(request(get).map_err(|error| invalid(&error))?)),
            (None, Some(socket)) => (socket.port, None),
            _ => return Err(invalid(&"give one of httpGet and tcpSocket")),
        };
        Ok(Self { probe: probe.clone(), port, request })
    }

    pub(super) async fn run(&self, entrance: &Entrance) -> Result<(), String> {
        let seconds = self.probe.timeout_seconds.unwrap_or_default().max(SHORTEST_TIMEOUT_SECONDS);
        match tokio::time::timeout(Duration::from_secs(seconds.into()), self.attempt(entrance)).await {
            Ok(outcome) => outcome.map_err(|error| format!("port {}: {}", self.port, error.root_cause())),
            Err(_) => Err(format!("port {}: no answer in {seconds} s", self.port)),
        }
    }

    async fn attempt(&self, entrance: &Entrance) -> Result<()> {
        let stream = entrance.connect(self.port)?;
        let Some(request) = self.request.clone() else { return Ok(()) };
        let answer = match self.probe.http_get.as_ref().and_then(|get| get.scheme) {
            Some(Scheme::Https) => ask(trusting()?.connect(Ipv4Addr::LOCALHOST.into(), stream).await?, request).await?,
            _ => ask(stream, request).await?,
        };
        ensure!((200..400).contains(&answer.status().as_u16()), "the status is {}", answer.status());
        Ok(())
    }
}

fn request(get: &HttpGet) -> http::Result<Request<()>> {
    let path = format!("/{}", get.path.as_deref().unwrap_or_default().trim_start_matches('/'));
    let given = get.http_headers.iter().fold(Request::get(path), |request, it| request.header(&it.name, &it.value));
    let mut request = given.body(())?;
    for (name, value) in
        [(header::HOST, format!("localhost:{}", get.port)), (header::USER_AGENT, "kube-probe/1".into())]
    {
        request.headers_mut().entry(name).or_insert(value.try_into()?);
    }
    Ok(request)
}

/// Accepts any certificate: the connection never leaves the daemon's memory.
fn trusting() -> Result<TlsConnector> {
    let mut config = kube::Config::new("https://localhost".parse()?);
    (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
    Ok(Arc::new(config.rustls_client_config()?).into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_probe_needs_one_kind_and_its_text_stays_text() {
        let header = json!([{"name": "A", "value": "b\r\nC: d"}]);
        for probe in [
            json!({}),
            json!({"httpGet": {"port": 1}, "tcpSocket": {"port": 1}}),
            json!({"httpGet": {"port": 1, "path": "/ HTTP/1.1\r\nA: b"}}),
            json!({"httpGet": {"port": 1, "httpHeaders": header}}),
        ] {
            let failure = Check::new(&serde_json::from_value(probe).unwrap()).err().unwrap();
            assert!(failure.message.starts_with("spec.readinessProbe: "), "{}", failure.message);
        }
    }
}
