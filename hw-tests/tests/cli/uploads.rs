//! Uploads over a bad link, past limits, and across a restart of the daemon.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use hibernal_hw_tests::{digest, eventually, files_under};
use http::Method;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::device::{BASE_PATH, Device, User, isolated, until};
use crate::guests::{padded, saying};

const MIB: u64 = 1 << 20;

/// The upload requests, made without the CLI.
pub struct Protocol {
    client: kube::Client,
    path: String,
}

impl Protocol {
    pub fn new(client: kube::Client, namespace: &str) -> Self {
        Self { client, path: format!("{BASE_PATH}/namespaces/{namespace}/uploads") }
    }

    /// Returns the upload's status.
    pub async fn call(&self, method: Method, suffix: &str, body: Vec<u8>) -> Result<Value> {
        let request = http::Request::builder().method(method).uri(format!("{}{suffix}", self.path)).body(body)?;
        Ok(self.client.request::<Value>(request).await?["status"].take())
    }

    /// Returns the upload's name.
    pub async fn begin(&self, content: &str, digest: &str, size: u64) -> Result<String> {
        let request = json!({"content": content, "digest": digest, "size": size});
        self.call(Method::POST, "", request.to_string().into()).await?;
        Ok(digest.replace("sha256:", ""))
    }

    pub async fn chunk(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<Value> {
        self.call(Method::PATCH, &format!("/{name}?offset={offset}"), bytes.to_vec()).await
    }

    /// Uploads `bytes` in one chunk, and returns the upload's name.
    pub async fn send(&self, content: &str, bytes: &[u8]) -> Result<String> {
        let name = self.begin(content, &digest(bytes), bytes.len() as u64).await?;
        self.chunk(&name, 0, bytes).await?;
        Ok(name)
    }

    /// The status, once the device has done its part.
    pub async fn settled(&self, name: &str) -> Result<Value> {
        eventually("the upload to settle", async || {
            let status = self.call(Method::GET, &format!("/{name}"), Vec::new()).await?;
            ensure!(status["phase"] != "Verifying" && status["phase"] != "Installing", "{status}");
            Ok(status)
        })
        .await
    }
}

/// A link to the API server that drops each connection after 3 MiB, and takes as many as it has permits for.
struct BadLink {
    user: User,
    carried: Arc<AtomicU64>,
    connections: Arc<Semaphore>,
}

impl BadLink {
    async fn open(device: &Device, connections: usize) -> Result<Self> {
        let server: SocketAddr = device.cluster.url().trim_start_matches("https://").parse()?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("https://{}", listener.local_addr()?);
        let user = device.admin.edited(|kubeconfig| kubeconfig["clusters"][0]["cluster"]["server"] = url.into())?;
        let link = Self { user, carried: Arc::default(), connections: Arc::new(Semaphore::new(connections)) };
        let (carried, connections) = (link.carried.clone(), link.connections.clone());
        tokio::spawn(async move {
            while let (Ok((client, _)), Ok(permit)) = (listener.accept().await, connections.acquire().await) {
                permit.forget();
                tokio::spawn(Self::relay(client, server, carried.clone()));
            }
        });
        Ok(link)
    }

    async fn relay(mut client: TcpStream, server: SocketAddr, carried: Arc<AtomicU64>) -> Result<()> {
        let mut server = TcpStream::connect(server).await?;
        let ((from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
        let mut from_client = from_client.take(3 * MIB);
        tokio::select! {
            _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
        carried.fetch_add(3 * MIB - from_client.limit(), Ordering::Relaxed);
        Ok(())
    }

    async fn dropped_once(&self) -> Result<()> {
        until("the link to drop", async || Ok(self.carried.load(Ordering::Relaxed) >= 3 * MIB)).await
    }
}

#[tokio::test]
async fn uploads_resume_are_checked_and_are_bounded() -> Result<()> {
    isolated(async || {
        let mut device = Device::start(&["--store-quota=64Mi"]).await?;
        a_killed_push_resumes_over_a_bad_link(&device).await?;
        a_push_outlives_the_daemon(&mut device).await?;
        chunks_are_safe_to_repeat_and_private(&device).await?;
        wrong_and_excessive_uploads_are_refused(&device).await
    })
    .await
}

fn is_stored(device: &Device, module: &[u8]) -> bool {
    let files = files_under(&device.host.data_dir().join("modules"));
    files.iter().any(|file| std::fs::read(file).is_ok_and(|content| content == module))
}

async fn a_killed_push_resumes_over_a_bad_link(device: &Device) -> Result<()> {
    let module = padded(saying("large"), 10 << 20);
    let args = ["push", "--upload-only", &device.file("large.wasm", &module)?];
    let link = BadLink::open(device, 1).await?;
    let mut first = link.user.command(&args)?.spawn()?;
    link.dropped_once().await?;
    first.kill().await?;

    link.connections.add_permits(100);
    link.user.run(&args).await?.says("stored")?;
    assert!(is_stored(device, &module));
    let carried = link.carried.load(Ordering::Relaxed);
    assert!(carried < 12 * MIB, "{carried} bytes were sent for 10 MiB");
    link.user.run(&args).await?.says("was stored already")
}

async fn a_push_outlives_the_daemon(device: &mut Device) -> Result<()> {
    let module = padded(saying("interrupted"), 4 << 20);
    let link = BadLink::open(device, 1).await?;
    let push = link.user.command(&["push", "--upload-only", &device.file("interrupted.wasm", &module)?])?.spawn()?;
    link.dropped_once().await?;
    device.host.launch()?;
    link.connections.add_permits(100);
    let ended = push.wait_with_output().await?;
    assert!(ended.status.success() && is_stored(device, &module), "{ended:?}");
    Ok(())
}

async fn chunks_are_safe_to_repeat_and_private(device: &Device) -> Result<()> {
    let (api, module) = (Protocol::new(device.cluster.client(), "default"), saying("in chunks"));
    let name = api.begin("Module", &digest(&module), module.len() as u64).await?;
    for offset in [0, 0, 90] {
        assert_eq!(api.chunk(&name, offset, &module[..50]).await?, json!({"phase": "Receiving", "offset": 50}));
    }
    let other = Protocol::new(device.cluster.client_for("other", Some("system:masters")).await?, "default");
    assert!(other.chunk(&name, 50, b"poison").await.unwrap_err().to_string().contains("no such upload"));
    api.chunk(&name, 50, &module[50..]).await?;
    assert_eq!(api.settled(&name).await?, json!({"phase": "Done", "changed": true}));
    assert!(is_stored(device, &module));
    Ok(())
}

async fn wrong_and_excessive_uploads_are_refused(device: &Device) -> Result<()> {
    let (api, module) = (Protocol::new(device.cluster.client(), "default"), saying("damaged"));
    let size = module.len() as u64;
    for (content, size, cause) in [("Module", size, "digest"), ("Bundle", size, "digest"), ("Module", 9, "announced")] {
        let name = api.begin(content, &digest(b"something else"), size).await?;
        api.chunk(&name, 0, &module).await?;
        let status = api.settled(&name).await?;
        assert!(status["phase"] == "Failed" && status.to_string().contains(cause), "{status}");
    }
    assert!(!is_stored(device, &module));

    let refusal = async |content, digest: &str, size| api.begin(content, digest, size).await.unwrap_err().to_string();
    assert!(refusal("Module", &digest(b""), 513 * MIB).await.contains("the limit is 512 MiB"));
    assert!(refusal("Module", &digest(b""), 65 * MIB).await.contains("quota"));
    assert!(refusal("Code", &digest(b""), 1).await.contains("unknown variant"));
    assert!(refusal("Module", "sha256:../x", 1).await.contains("not a digest"));

    // Uploads that have only been announced count against the quota, until their user begins too many others.
    let hoard = api.begin("Module", &digest(b"hoard"), 40 * MIB).await?;
    assert!(refusal("Module", &digest(b"more"), 40 * MIB).await.contains("quota"));
    for small in 0..4 {
        api.begin("Module", &digest(&[small]), 1).await?;
    }
    assert!(api.chunk(&hoard, 0, b"x").await.is_err());
    eventually("the room to be given back", async || api.begin("Module", &digest(b"more"), 40 * MIB).await).await?;
    Ok(())
}
