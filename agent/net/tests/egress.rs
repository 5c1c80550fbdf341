//! The way out, against servers that these tests start on loopback.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use hibernal_net::{DIALER, Denial, InCluster, NetError, Network, Owner, Policy, Rule, Stream, Task};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};

/// The system's resolver reads this name as 127.0.0.1, and asks no name server.
const NAME: &str = "0x7f.1";

#[derive(Clone, Default)]
struct Denials(Arc<Mutex<Vec<(String, Denial)>>>);

impl Owner for Denials {
    fn spawn(&self, task: Task) {
        tokio::spawn(task);
    }

    fn work(&self) {}

    fn denied(&self, destination: &str, denial: &Denial) {
        self.0.lock().push((destination.into(), denial.clone()));
    }

    fn find_service<'a>(&'a self, name: &'a str) -> Pin<Box<dyn Future<Output = io::Result<InCluster>> + Send + 'a>> {
        Box::pin(async { Ok(InCluster::Outside(name.into())) })
    }

    fn authorities(&self) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

fn network(host: &str, server: SocketAddr, excepted: bool) -> (Network, Denials) {
    let exceptions = excepted.then(|| server.ip().into()).into_iter().collect();
    let policy = Policy { rules: [Rule::host(host, &[server.port()]).unwrap()].into(), exceptions };
    let denials = Denials::default();
    (Network::new(drop).with_egress(policy, denials.clone()), denials)
}

async fn greeter() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let _ = socket.write_all(b"hello").await;
        }
    });
    address
}

async fn rest(mut stream: Stream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.map(|_| text).unwrap()
}

async fn ask(network: &Network, request: String) -> String {
    let mut stream = network.connect(DIALER).unwrap();
    stream.write_all(format!("{request}\n").as_bytes()).await.unwrap();
    rest(stream).await
}

#[tokio::test]
async fn a_named_hosts_address_opens_only_once_it_was_looked_up() {
    let server = greeter().await;
    let (network, denials) = network(NAME, server, true);
    assert_eq!(network.connect(server).err(), Some(NetError::Denied));
    assert_eq!(*denials.0.lock(), [(server.to_string(), Denial::Unlisted)]);

    assert_eq!(network.lookup(NAME.into()).unwrap().await.unwrap(), Ok(vec![server.ip()]));
    assert_eq!(rest(network.connect(server).unwrap()).await, "hello");
    assert_eq!(network.connect(greeter().await).err(), Some(NetError::Denied));
}

#[tokio::test]
async fn an_allowed_name_that_leads_to_loopback_is_denied() {
    let server = greeter().await;
    let (network, denials) = network(NAME, server, false);
    assert_eq!(network.lookup(NAME.into()).unwrap().await.unwrap(), Err(NetError::Denied));
    let answer = ask(&network, format!("tcp {NAME}:{}", server.port())).await;
    assert!(answer.starts_with("denied 127.0.0.1 is a loopback address"), "{answer}");
    assert_eq!(denials.0.lock().len(), 2);
}

#[tokio::test]
async fn the_dialer_connects_looks_up_and_explains() {
    let server = greeter().await;
    let ((network, _), port) = (network(NAME, server, true), server.port());
    assert_eq!(ask(&network, format!("tcp {NAME}:{port}")).await, "ok\nhello");
    assert_eq!(ask(&network, format!("lookup {NAME}")).await, format!("ok 127.0.0.1,{port}\n"));
    assert_eq!(ask(&network, "lookup localhost".into()).await, "ok 127.0.0.1\n");
    for (request, start) in [
        (format!("tcp localhost:{port}"), "denied no rule"),
        (format!("tls {NAME}:{port}"), "failed "),
        (format!("tcp a b:{port}"), "unknown "),
        (format!("tcp {NAME}"), "failed write"),
        ("x".repeat(5000), "failed write"),
    ] {
        let answer = ask(&network, request).await;
        assert!(answer.starts_with(start), "{answer}");
    }
}

#[tokio::test]
async fn a_closed_port_is_refused_and_not_reported() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = closed.local_addr().unwrap();
    let (network, denials) = network("127.0.0.1", address, true);
    let mut stream = network.connect(address).unwrap();
    assert_eq!(stream.opened(), None);
    poll_fn(|cx| stream.poll_open(cx)).await;
    assert_eq!(stream.opened(), Some(Err(NetError::Refused)));
    assert!(stream.read_u8().await.unwrap_err().to_string().contains("refused"));
    assert!(denials.0.lock().is_empty());
}
