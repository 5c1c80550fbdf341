//! The rescue port, which answers while Kubernetes does not. systemd starts one process for each connection.
//!
//! RBAC cannot be asked, so only the certificates of the fleet folder's own kubeconfigs get in. The process gives up
//! root before it reads a byte, and then asks for privileged steps as `hibernald` does.

use std::convert::Infallible;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use hibernal_api::manage::BASE_PATH;
use hibernal_config::{ADMINISTRATORS, Config, Identity};
use hibernal_privileged::{Client as Privileged, route};
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;

use crate::root::{DAEMON_USER, K3S, SHARED, User};
use crate::{Root, daemon};

const HANDSHAKE: Duration = Duration::from_secs(15);
/// The certificate is made for one connection, and must hold whatever the device's clock says.
const LIFE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Serves the connection that is standard input.
pub fn run(root: &Root) -> Result<()> {
    let (name, tls) = root.config().and_then(|config| Ok((config.name.clone(), tls(root, &config)?)))?;
    let User { uid, gid } = root.user(DAEMON_USER)?;
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    // There is no other thread yet.
    let dropped = set_thread_groups(&[]).and(set_thread_res_gid(gid, gid, gid)).and(set_thread_res_uid(uid, uid, uid));
    dropped.context("cannot give up root")?;
    let socket = TcpStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // Strangers leave no line in the log, or they could wear the disk out.
        let _ = serve(tokio::net::TcpStream::from_std(socket)?, tls, &name, &Privileged::in_folder(root.path(SHARED)))
            .await;
        Ok(())
    })
}

fn tls(root: &Root, config: &Config) -> Result<ServerConfig> {
    let (clients, Identity { certificate, key }) = match config.seed.as_ref().filter(|_| config.join.is_none()) {
        Some(seed) => {
            let own = seed.authority("server-ca")?.server(&config.server_names(), SystemTime::now() + LIFE)?;
            (seed.file("client-ca.crt")?.to_owned(), own)
        }
        // k3s gives these to a node when it first joins.
        None => {
            let file = |name| root.read(&format!("{K3S}/agent/{name}"));
            (
                file("client-ca.crt")?,
                Identity { certificate: file("serving-kubelet.crt")?, key: file("serving-kubelet.key")? },
            )
        }
    };
    Ok(hibernal_tls::server(&certificate, &key, Some(hibernal_tls::client_verifier(clients.as_bytes())?))?)
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    tls: ServerConfig,
    name: &str,
    privileged: &Privileged,
) -> Result<()> {
    let stream = tokio::time::timeout(HANDSHAKE, TlsAcceptor::from(std::sync::Arc::new(tls)).accept(socket)).await??;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("no certificate")?;
    ensure!(hibernal_tls::subject::groups(certificate).iter().any(|group| group == ADMINISTRATORS), "no administrator");
    let service = hyper::service::service_fn(|request| async {
        let refusal = StatusCode::UNPROCESSABLE_ENTITY;
        let (status, content_type, body) = match answer(request, name, privileged).await {
            Ok((content_type, body)) => (StatusCode::OK, content_type, body),
            Err(error) => {
                let status = serde_json::json!(hibernal_api::status(refusal, &format!("{error:#}")));
                (refusal, "application/json", status.to_string().into())
            }
        };
        let response = Response::builder().status(status).header(header::CONTENT_TYPE, content_type);
        Ok::<_, Infallible>(response.body(Full::<Bytes>::from(body)).expect("the parts are constants"))
    });
    Ok(hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service)
        .await?)
}

async fn answer(request: Request<Incoming>, name: &str, privileged: &Privileged) -> Result<(&'static str, Vec<u8>)> {
    let (head, body) = request.into_parts();
    let subresource = head.uri.path().strip_prefix(&format!("{BASE_PATH}/hosts/{name}/"));
    let subresource = subresource.with_context(|| format!("this is the rescue port of {name}"))?;
    if subresource == "metrics" {
        return Ok(("text/plain; charset=utf-8", daemon::get("/metrics")?.into()));
    }
    let body = Limited::new(body, route::LARGEST_BODY).collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
    let (request, content_type) =
        route::parse(head.method.as_str(), subresource, head.uri.query().unwrap_or(""), &body)
            .map_err(anyhow::Error::msg)?;
    Ok((content_type, privileged.fetch(&request).await?))
}

#[cfg(test)]
mod tests {
    use hibernal_config::Seed;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::root::scratch;

    /// All that a caller with `identity` is sent.
    async fn answer_to(config: &Config, identity: Option<Identity>) -> String {
        let ((folder, root), (near, far)) = (scratch(), tokio::io::duplex(1 << 16));
        let mut roots = rustls::RootCertStore::empty();
        let authority = config.seed.as_ref().unwrap().file("server-ca.crt").unwrap();
        roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
        let client = rustls::ClientConfig::builder_with_provider(hibernal_tls::provider());
        let client = client.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let client = match identity {
            Some(Identity { certificate, key }) => {
                let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
                client.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap()).unwrap()
            }
            None => client.with_no_client_auth(),
        };
        let call = async {
            let (connector, mut answer) =
                (tokio_rustls::TlsConnector::from(std::sync::Arc::new(client)), String::new());
            let mut stream = connector.connect("shed".try_into().unwrap(), near).await.unwrap();
            let _ = stream.write_all(format!("GET {BASE_PATH}/hosts/shed/status HTTP/1.1\r\n\r\n").as_bytes()).await;
            let _ = stream.read_to_string(&mut answer).await;
            answer
        };
        let privileged = Privileged::in_folder(folder.path());
        tokio::join!(call, serve(far, tls(&root, config).unwrap(), "shed", &privileged)).0
    }

    #[tokio::test]
    async fn only_the_fleets_administrators_get_an_answer() {
        let (now, later) = (SystemTime::now(), SystemTime::now() + Duration::from_secs(3600));
        let (own, other) = (Seed::generate("shed", now).unwrap(), Seed::generate("shed", now).unwrap());
        let config = Config { seed: Some(own.clone()), ..Config::named("shed") };
        let issue = |seed: &Seed, authority, user, group, until| {
            seed.authority(authority).unwrap().client(user, group, until).ok()
        };
        let administrator = issue(&own, "client-ca", "ada", Some(ADMINISTRATORS), later);
        assert!(answer_to(&config, administrator).await.contains("no answer from the device's privileged steps"));
        for stranger in [
            None,
            issue(&own, "client-ca", "viewer", None, later),
            issue(&own, "client-ca", ADMINISTRATORS, Some(hibernal_config::DAEMON_GROUP), later),
            issue(&own, "client-ca", "ada", Some(ADMINISTRATORS), now - Duration::from_secs(60)),
            issue(&own, "request-header-ca", "ada", Some(ADMINISTRATORS), later),
            issue(&other, "client-ca", "ada", Some(ADMINISTRATORS), later),
        ] {
            assert_eq!(answer_to(&config, stranger).await, "");
        }
    }
}
