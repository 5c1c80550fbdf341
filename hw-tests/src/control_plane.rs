//! A real Kubernetes API server on loopback: k3s if it is installed, else kube-apiserver on etcd.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::Namespace;
use kube::config::Kubeconfig;
use kube::{Api, Client, Config};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::isolation::with_private_folder;
use crate::{Authority, Port, Process, output, tool};

/// The name in the certificate that the API server shows to aggregated APIs.
pub const FRONT_PROXY_USER: &str = "system:auth-proxy";

/// How to start a [`ControlPlane`].
#[derive(Clone, Debug, Default)]
pub struct ControlPlaneOptions {
    /// More flags for kube-apiserver, each as `--name=value`. They override the harness's own.
    pub apiserver_flags: Vec<String>,
    /// Whether etcd syncs its writes to disk, as it does in production. Tests are quicker without.
    pub durable: bool,
    /// Whether to run kube-apiserver on etcd even where k3s is installed, for tests that talk to etcd.
    pub needs_etcd: bool,
}

/// An API server with RBAC, ServiceAccount tokens and a front proxy, and with no kubelet or controller manager.
///
/// So nothing makes a namespace's `default` ServiceAccount, collects garbage or finishes deleting a namespace.
pub struct ControlPlane {
    server: Option<Process>,
    /// Absent under k3s, which has a datastore of its own.
    etcd: Option<Etcd>,
    options: ControlPlaneOptions,
    port: Port,
    credentials: Credentials,
    kubeconfig: PathBuf,
    config: Config,
    client: Client,
    dir: TempDir,
}

impl ControlPlane {
    /// Starts a control plane and waits until it is ready.
    pub async fn start() -> Result<Self> {
        Self::start_with(ControlPlaneOptions::default()).await
    }

    /// [`start`](Self::start), with options.
    pub async fn start_with(options: ControlPlaneOptions) -> Result<Self> {
        let dir = TempDir::with_prefix("hibernal-control-plane-")?;
        let port = Port::reserve()?;
        let credentials = Credentials::create(dir.path(), &port)?;
        let kubeconfig = credentials.kubeconfig("admin", Some("system:masters"))?;
        let config = read_config(&kubeconfig).await?;
        let client = Client::try_from(config.clone())?;
        let etcd =
            if use_k3s() && !options.needs_etcd { None } else { Some(Etcd::start(dir.path(), options.durable).await?) };
        let mut this = Self { server: None, etcd, options, port, credentials, kubeconfig, config, client, dir };
        this.resume().await?;
        Ok(this)
    }

    /// Which programs these are, for reports.
    pub fn kind(&self) -> &'static str {
        if self.etcd.is_some() { "kube-apiserver on etcd" } else { "k3s" }
    }

    /// Kills the API server. Its data and its address stay.
    pub fn stop(&mut self) {
        self.server = None;
    }

    /// Starts the API server after [`stop`](Self::stop), and waits until it is ready.
    pub async fn resume(&mut self) -> Result<()> {
        let mut command = match &self.etcd {
            Some(etcd) => self.apiserver_command(etcd).await?,
            None => self.k3s_command()?,
        };
        command.current_dir(self.dir.path());
        let mut server = Process::spawn(command, &self.dir.path().join("server.log"))?;
        let ready = async || {
            self.client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?;
            Api::<Namespace>::all(self.client()).get("default").await?;
            Ok(())
        };
        server.serving("the API server", ready).await?;
        self.server = Some(server);
        Ok(())
    }

    /// Kills the API server and starts it again.
    pub async fn restart(&mut self) -> Result<()> {
        self.stop();
        self.resume().await
    }

    /// Copies etcd's data as it is now, for [`restore`](Self::restore).
    pub async fn back_up(&self) -> Result<()> {
        let etcd = &self.etcd.as_ref().context("a backup needs etcd")?.process;
        etcd.signal(Signal::STOP)?;
        let copied = self.copy_folder("etcd", "etcd-backup").await;
        etcd.signal(Signal::CONT).and(copied)
    }

    /// Stops the control plane, puts the datastore back to the last backup, and starts it again.
    pub async fn restore(&mut self) -> Result<()> {
        (self.server, self.etcd) = (None, None);
        self.copy_folder("etcd-backup", "etcd").await?;
        self.etcd = Some(Etcd::start(self.dir.path(), self.options.durable).await?);
        self.resume().await
    }

    async fn copy_folder(&self, from: &str, to: &str) -> Result<()> {
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"rm -rf "$1" && cp -a --sparse=always "$0" "$1""#, from, to])
            .current_dir(self.dir.path());
        output(command).await.map(drop)
    }

    /// Starts kube-controller-manager, which runs until the process is dropped. No Pod ever runs.
    pub async fn start_controllers(&self) -> Result<Process> {
        let mut command = Command::new(tool("kube-controller-manager").await?);
        command.arg("--kubeconfig").arg(&self.kubeconfig).args(["--secure-port=0", "--leader-elect=false"]);
        command.arg("--controllers=garbagecollector,clusterrole-aggregation,deployment,replicaset,job");
        Process::spawn(command, &self.dir.path().join("controllers.log"))
    }

    /// The API server's process, for signals. Absent while it is stopped.
    pub fn process(&self) -> Option<&Process> {
        self.server.as_ref()
    }

    /// The API server's address, as `https://127.0.0.1:PORT`.
    pub fn url(&self) -> &str {
        &self.credentials.url
    }

    /// etcd's plain HTTP address. Absent under k3s.
    pub fn etcd_url(&self) -> Option<String> {
        self.etcd.as_ref().map(Etcd::url)
    }

    /// An administrator's client. It does not retry.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// An administrator's client configuration.
    pub fn config(&self) -> Config {
        self.config.clone()
    }

    /// An administrator's kubeconfig file.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Writes a kubeconfig for `user`, who has no rights until [`grant`](Self::grant) gives some.
    pub fn kubeconfig_for(&self, user: &str, group: Option<&str>) -> Result<PathBuf> {
        self.credentials.kubeconfig(user, group)
    }

    /// A client for `user`, as in [`kubeconfig_for`](Self::kubeconfig_for).
    pub async fn client_for(&self, user: &str, group: Option<&str>) -> Result<Client> {
        Ok(Client::try_from(read_config(&self.kubeconfig_for(user, group)?).await?)?)
    }

    /// The authority behind the API server's own certificate.
    pub fn server_authority(&self) -> &Authority {
        &self.credentials.server
    }

    /// The authority behind users' certificates.
    pub fn client_authority(&self) -> &Authority {
        &self.credentials.client
    }

    /// The request-header authority, which vouches for [`FRONT_PROXY_USER`].
    pub fn front_proxy_authority(&self) -> &Authority {
        &self.credentials.front_proxy
    }

    /// Runs kubectl as an administrator and returns what it printed.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new(tool("kubectl").await?);
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBECACHEDIR", self.dir.path().join("kubectl")).args(args);
        output(command).await
    }

    async fn apiserver_command(&self, etcd: &Etcd) -> Result<Command> {
        let mut command = Command::new(tool("kube-apiserver").await?);
        command
            .arg(format!("--etcd-servers={}", etcd.url()))
            .arg(format!("--secure-port={}", self.port.address().port()))
            .arg(format!("--requestheader-allowed-names={FRONT_PROXY_USER}"))
            .args([
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--authorization-mode=RBAC",
                "--service-cluster-ip-range=10.43.0.0/16",
                "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
                "--service-account-key-file=tokens.pub",
                "--service-account-signing-key-file=tokens.key",
                "--client-ca-file=server/tls/client-ca.crt",
                "--tls-cert-file=serving.crt",
                "--tls-private-key-file=serving.key",
                "--proxy-client-cert-file=front-proxy.crt",
                "--proxy-client-key-file=front-proxy.key",
                "--requestheader-client-ca-file=server/tls/request-header-ca.crt",
                "--requestheader-username-headers=X-Remote-User",
                "--requestheader-group-headers=X-Remote-Group",
                "--requestheader-extra-headers-prefix=X-Remote-Extra-",
                // As k3s does.
                "--enable-aggregator-routing=true",
            ])
            .args(&self.options.apiserver_flags)
            // Collecting garbage less often shortens the start.
            .env("GOGC", "400");
        Ok(command)
    }

    fn k3s_command(&self) -> Result<Command> {
        // An empty file keeps the machine's own k3s configuration out.
        let config = self.dir.path().join("k3s.yaml");
        fs::write(&config, "{}\n")?;
        // k3s replaces /etc/rancher/k3s/k3s.yaml with a link, if it may.
        let is_root = rustix::process::geteuid().is_root();
        let mut command =
            if is_root { with_private_folder(Path::new("/etc/rancher"), "k3s") } else { Command::new("k3s") };
        command.arg("server").arg("--config").arg(config).arg("--data-dir").arg(self.dir.path());
        command.arg("--write-kubeconfig").arg(self.dir.path().join("k3s.kubeconfig"));
        command.arg(format!("--https-listen-port={}", self.port.address().port())).args([
            "--bind-address=127.0.0.1",
            "--node-ip=127.0.0.1",
            "--disable-agent",
            "--disable-scheduler",
            "--disable-controller-manager",
            "--disable-cloud-controller",
            "--disable-helm-controller",
            "--disable=coredns,servicelb,traefik,local-storage,metrics-server",
            "--egress-selector-mode=disabled",
            "--kube-apiserver-arg=endpoint-reconciler-type=none",
            "--kube-apiserver-arg=enable-aggregator-routing=true",
        ]);
        for flag in &self.options.apiserver_flags {
            command.arg(format!("--kube-apiserver-arg={}", flag.trim_start_matches('-')));
        }
        Ok(command)
    }
}

fn use_k3s() -> bool {
    env::var("HIBERNAL_CONTROL_PLANE").as_deref() != Ok("kube-apiserver")
        && env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join("k3s").is_file())
}

async fn read_config(kubeconfig: &Path) -> Result<Config> {
    let mut config = Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &Default::default()).await?;
    config.default_retry = false;
    config.proxy_url = None;
    Ok(config)
}

/// The cluster's authorities. Their files have the names under which k3s adopts them.
struct Credentials {
    server: Authority,
    client: Authority,
    front_proxy: Authority,
    url: String,
    dir: PathBuf,
}

impl Credentials {
    fn create(dir: &Path, port: &Port) -> Result<Self> {
        let tls = dir.join("server/tls");
        fs::create_dir_all(&tls)?;
        let authority = |name| -> Result<Authority> {
            let authority = Authority::new(name)?;
            authority.identity().write(&tls, name)?;
            Ok(authority)
        };
        let (server, client) = (authority("server-ca")?, authority("client-ca")?);
        let front_proxy = authority("request-header-ca")?;
        let tokens = rcgen::KeyPair::generate()?;
        fs::write(dir.join("tokens.key"), tokens.serialize_pem())?;
        fs::write(dir.join("tokens.pub"), tokens.public_key_pem())?;
        server.server(&["127.0.0.1", "localhost"])?.write(dir, "serving")?;
        front_proxy.client(FRONT_PROXY_USER, None)?.write(dir, "front-proxy")?;
        Ok(Self { server, client, front_proxy, url: format!("https://{}", port.address()), dir: dir.to_owned() })
    }

    fn kubeconfig(&self, user: &str, group: Option<&str>) -> Result<PathBuf> {
        let identity = self.client.client(user, group)?;
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "clusters": [{"name": "test", "cluster": {
                "server": self.url,
                "certificate-authority-data": BASE64_STANDARD.encode(self.server.identity().certificate),
            }}],
            "users": [{"name": user, "user": {
                "client-certificate-data": BASE64_STANDARD.encode(identity.certificate),
                "client-key-data": BASE64_STANDARD.encode(identity.key),
            }}],
        });
        let (file, path) = tempfile::NamedTempFile::with_suffix_in(".kubeconfig", &self.dir)?.keep()?;
        serde_json::to_writer_pretty(file, &kubeconfig)?;
        Ok(path)
    }
}

struct Etcd {
    process: Process,
    clients: Port,
    _peers: Port,
}

impl Etcd {
    async fn start(dir: &Path, durable: bool) -> Result<Self> {
        let (clients, peers) = (Port::reserve()?, Port::reserve()?);
        let mut command = Command::new(tool("etcd").await?);
        command.current_dir(dir).args([
            "--data-dir=etcd".to_owned(),
            format!("--listen-client-urls=http://{}", clients.address()),
            format!("--advertise-client-urls=http://{}", clients.address()),
            format!("--listen-peer-urls=http://{}", peers.address()),
            format!("--initial-advertise-peer-urls=http://{}", peers.address()),
            format!("--initial-cluster=default=http://{}", peers.address()),
            format!("--unsafe-no-fsync={}", !durable),
            // What kubeadm and k3s set. Bookmarks on quiet resources advance this often.
            "--experimental-watch-progress-notify-interval=5s".to_owned(),
        ]);
        let mut process = Process::spawn(command, &dir.join("etcd.log"))?;
        let listening = async || TcpStream::connect(clients.address()).await.map(drop).context("connecting");
        process.serving("etcd", listening).await?;
        Ok(Self { process, clients, _peers: peers })
    }

    fn url(&self) -> String {
        format!("http://{}", self.clients.address())
    }
}
