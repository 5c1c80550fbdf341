//! Serves one guest's way out, and reports what it was denied.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use hibernal_net::{Denial, InCluster, Network, Owner, Policy, Rule, Task};
use hibernal_sandbox::{AUTHORITIES, Files};
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::names;
use crate::host::Host;
use crate::operator::Operator;
use crate::report;
use crate::traffic::{Source, Traffic};

/// So many destinations are reported in any [`RATION_PERIOD`], each once. All are counted.
const RATION: usize = 8;
const RATION_PERIOD: Duration = Duration::from_secs(3600);
const EVENT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_AUTHORITIES_BYTES: usize = 4 << 20;

/// The destinations that were reported, and when.
#[derive(Default)]
struct Ration(Vec<(Box<str>, Instant)>);

impl Ration {
    fn admits(&mut self, destination: &str, now: Instant) -> bool {
        self.0.retain(|(_, told)| now - *told < RATION_PERIOD);
        let admitted = self.0.len() < RATION && self.0.iter().all(|(told, _)| **told != *destination);
        self.0.extend(admitted.then(|| (destination.into(), now)));
        admitted
    }
}

pub struct Warden {
    host: Arc<Host>,
    operator: Arc<Operator>,
    /// Cancelled when the guest ends.
    helpers: CancellationToken,
    traffic: Arc<Traffic>,
    files: Files,
    /// The guest's `SSL_CERT_FILE`.
    authorities: Option<Box<str>>,
    ration: Mutex<Ration>,
}

impl Warden {
    pub fn new(
        host: Arc<Host>,
        operator: Arc<Operator>,
        helpers: CancellationToken,
        traffic: Arc<Traffic>,
        files: Files,
        env: &[(String, String)],
    ) -> Self {
        let chosen = env.iter().find(|(name, path)| name == "SSL_CERT_FILE" && !path.is_empty());
        let authorities = chosen.map(|(_, path)| path.as_str().into());
        Self { host, operator, helpers, traffic, files, authorities, ration: Mutex::default() }
    }

    /// Gives `network` the way out that `rules` allow.
    pub fn guard(self, network: Network, rules: Box<[Rule]>) -> Network {
        network.with_egress(Policy { rules, exceptions: self.host.networks.exceptions.clone() }, self)
    }
}

impl Owner for Warden {
    fn spawn(&self, task: Task) {
        self.host.control.spawn(self.helpers.clone().run_until_cancelled_owned(task));
    }

    fn work(&self) {
        self.traffic.work(Source::Outbound);
    }

    fn denied(&self, destination: &str, denial: &Denial) {
        self.operator.counters.egress_denials.fetch_add(1, Relaxed);
        if !self.ration.lock().admits(destination, Instant::now()) {
            return;
        }
        let (setup, message) = (&self.host.setup, format!("{destination} is denied: {denial}"));
        self.operator.log.remark(&message);
        let event = report::event(&self.operator, Some(setup.node_name.clone()), true, "EgressDenied", &message);
        let events = Api::<Event>::namespaced(setup.client.clone(), &self.operator.namespace);
        // It outlives the guest, which may well exit over this.
        self.host.control.spawn(async move {
            let _ = tokio::time::timeout(EVENT_TIMEOUT, events.create(&Default::default(), &event)).await;
        });
    }

    fn find_service<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<InCluster>> {
        Box::pin(async {
            let found = names::find(&self.host.setup.client, &self.operator.namespace, name).await;
            found.map_err(|error| {
                io::Error::other(format!("cannot read its Service: {}", hibernal_api::root_cause(&error)))
            })
        })
    }

    fn authorities(&self) -> io::Result<Vec<u8>> {
        let path = self.authorities.as_deref().unwrap_or(AUTHORITIES);
        let read = self.files.read(path, MAX_AUTHORITIES_BYTES);
        read.map(Vec::from).map_err(|error| io::Error::other(format!("cannot read the authorities in {path}: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_denials_is_reported_a_few_times_an_hour() {
        let (mut ration, start) = (Ration::default(), Instant::now());
        let mut told = |seconds: std::ops::Range<u64>, destinations: u64| {
            let at = |second| start + Duration::from_secs(second);
            seconds.filter(|second| ration.admits(&(second % destinations).to_string(), at(*second))).count()
        };
        assert_eq!(told(0..3 * 3600, 1), 3);
        assert_eq!(told(4 * 3600..7 * 3600, 1000), 3 * RATION);
    }
}
