//! The clock of a board that has no battery, and perhaps no time server.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use hibernal_config::Config;
use rustix::time::{ClockId, clock_settime};
use rustls::pki_types::{ServerName, UnixTime};
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConnection, StreamOwned};

use crate::Root;

const SYNCHRONISED: &str = "run/systemd/timesync/synchronized";
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_HEADER: u64 = 16 << 10;
/// A smaller lag is left alone.
const TOLERANCE: Duration = Duration::from_secs(60);

/// The time since the boot, which no setting of the clock changes.
pub(crate) fn uptime_seconds() -> i64 {
    rustix::time::clock_gettime(ClockId::Boottime).tv_sec
}

/// Sets the clock to `time`, unless that would set it back.
pub(crate) fn advance_to(time: SystemTime) -> Result<()> {
    if SystemTime::now() < time {
        clock_settime(ClockId::Realtime, time.duration_since(UNIX_EPOCH)?.try_into()?)
            .context("cannot set the clock")?;
    }
    Ok(())
}

/// Brings the clock of a device that joins up to its server's, whose certificates would otherwise not be valid yet.
pub(crate) fn follow_server(root: &Root, config: &Config) -> Result<()> {
    let credential = config.seed.as_ref().and_then(|seed| seed.daemon.as_ref());
    let (Some(host), Some(address), Some(credential)) = (config.join_host(), config.join_address(), credential) else {
        return Ok(());
    };
    if !root.path(SYNCHRONISED).exists() {
        let time =
            time_at(host, address, &credential.server_authority).context("cannot ask the server for the time")?;
        if time > SystemTime::now() + TOLERANCE {
            eprintln!("the clock is behind the server's, and is set to {}", httpdate::fmt_http_date(time));
            advance_to(time)?;
        }
    }
    Ok(())
}

/// The time of a server whose certificate is from `authority`, and may start in this device's future.
fn time_at(host: &str, address: &str, authority: &str) -> Result<SystemTime> {
    ask(host, address, authority, UnixTime::now()).or_else(|error| {
        match error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. })) => {
                ask(host, address, authority, *not_before)
            }
            _ => Err(error),
        }
    })
}

#[derive(Debug)]
struct Fixed(UnixTime);

impl TimeProvider for Fixed {
    fn current_time(&self) -> Option<UnixTime> {
        Some(self.0)
    }
}

/// Every answer has a `Date`, a refusal too.
fn ask(host: &str, address: &str, authority: &str, assumed: UnixTime) -> Result<SystemTime> {
    let mut tls = hibernal_tls::client(authority.as_bytes())?;
    tls.time_provider = Arc::new(Fixed(assumed));
    let socket = TcpStream::connect_timeout(&address.to_socket_addrs()?.next().context("no address")?, TIMEOUT)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let connection = ClientConnection::new(tls.into(), ServerName::try_from(host.to_owned())?)?;
    let mut stream = StreamOwned::new(connection, socket);
    stream.write_all(b"GET /ping HTTP/1.0\r\n\r\n")?;
    for line in BufReader::new(stream.take(LONGEST_HEADER)).lines() {
        if let Some(date) = line?.strip_prefix("Date: ") {
            return Ok(httpdate::parse_http_date(date)?);
        }
    }
    anyhow::bail!("its answer has no date")
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use rcgen::{CertificateParams, KeyPair, date_time_ymd};
    use rustls::pki_types::PrivatePkcs8KeyDer;
    use rustls::{ServerConfig, ServerConnection};

    use super::*;

    const DATE: &str = "Mon, 02 Jan 2090 03:04:05 GMT";

    /// A server in the year 2090. Gives its address, and its certificate, which is its own authority.
    fn server() -> (String, String) {
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::new(["shed".into()]).unwrap());
        params.not_before = date_time_ymd(2090, 1, 1);
        let certificate = params.self_signed(&key).unwrap();
        let tls = ServerConfig::builder_with_provider(hibernal_tls::provider()).with_safe_default_protocol_versions();
        let (chain, key) = (vec![certificate.der().clone()], PrivatePkcs8KeyDer::from(key.serialize_der()));
        let tls = Arc::new(tls.unwrap().with_no_client_auth().with_single_cert(chain, key.into()).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let mut stream = StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket);
                let answer = format!("HTTP/1.0 401 Unauthorized\r\nDate: {DATE}\r\n\r\n");
                let _ = stream.read(&mut [0; 64]).and_then(|_| stream.write_all(answer.as_bytes()));
            }
        });
        (address, certificate.pem())
    }

    #[test]
    fn only_the_clusters_server_tells_the_time_even_from_the_future() {
        let ((address, own), (_, other)) = (server(), server());
        assert_eq!(httpdate::fmt_http_date(time_at("shed", &address, &own).unwrap()), DATE);
        assert!(time_at("shed", &address, &other).is_err() && time_at("barn", &address, &own).is_err());
    }
}
