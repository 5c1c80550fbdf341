//! Serves one guest's way out, and reports what it was denied.

mod names;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use hibernal_api::{EgressRule, Failure, WasmOperatorSpec};
use hibernal_net::{Denial, InCluster, Owner, Rule, Task};
use hibernal_sandbox::{AUTHORITIES, Files};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::api_server::ApiServer;
use crate::operator::Operator;
use crate::reports::record_event;
use crate::traffic::{Source, Traffic};

/// So many destinations are reported in any [`REPORT_PERIOD`], each once. All are counted.
const REPORTS: usize = 8;
const REPORT_PERIOD: Duration = Duration::from_secs(3600);
const MAX_AUTHORITIES_BYTES: usize = 4 << 20;

/// The destinations that were reported, and when.
#[derive(Default)]
pub struct RateLimit(Vec<(Box<str>, Instant)>);

impl RateLimit {
    fn admits(&mut self, destination: &str, now: Instant) -> bool {
        self.0.retain(|(_, told)| now - *told < REPORT_PERIOD);
        let admitted = self.0.len() < REPORTS && self.0.iter().all(|(told, _)| **told != *destination);
        self.0.extend(admitted.then(|| (destination.into(), now)));
        admitted
    }
}

/// What a guest's egress policy is enforced with.
pub struct Enforcer {
    pub api: Arc<ApiServer>,
    pub control: Handle,
    pub operator: Arc<Operator>,
    /// Cancelled when the guest ends.
    pub helpers: CancellationToken,
    pub traffic: Arc<Traffic>,
    pub files: Files,
    /// The guest's `SSL_CERT_FILE`.
    pub authorities: Option<Box<str>>,
    pub rate_limit: Mutex<RateLimit>,
}

impl Owner for Enforcer {
    fn spawn(&self, task: Task) {
        self.control.spawn(self.helpers.clone().run_until_cancelled_owned(task));
    }

    fn work(&self) {
        self.traffic.work(Source::Outbound);
    }

    fn denied(&self, destination: &str, denial: &Denial) {
        self.operator.counters.egress_denials.fetch_add(1, Relaxed);
        if !self.rate_limit.lock().admits(destination, Instant::now()) {
            return;
        }
        let (api, id, message) =
            (self.api.clone(), self.operator.id.clone(), format!("{destination} is denied: {denial}"));
        self.operator.log.remark(&message);
        // It outlives the guest, which may well exit over this.
        self.control.spawn(async move { record_event(&api, &id, true, "EgressDenied", &message).await });
    }

    fn find_service<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<InCluster>> {
        Box::pin(async {
            let found = names::find(&self.api.client, &self.operator.id.namespace, name).await;
            found.map_err(|error| {
                io::Error::other(format!("cannot read its Service: {}", hibernal_base::root_cause(&error)))
            })
        })
    }

    fn authorities(&self) -> io::Result<Vec<u8>> {
        let path = self.authorities.as_deref().unwrap_or(AUTHORITIES);
        let read = self.files.read(path, MAX_AUTHORITIES_BYTES);
        read.map(Vec::from).map_err(|error| io::Error::other(format!("cannot read the authorities in {path}: {error}")))
    }
}

/// Checks `spec.network.egress`.
pub fn rules(spec: &WasmOperatorSpec) -> Result<Box<[Rule]>, Failure> {
    let invalid = |index, cause| Failure::invalid_spec(format!("spec.network.egress[{index}]: {cause}"));
    let given = spec.network.iter().flat_map(|network| &network.egress).enumerate();
    given.map(|(index, given)| rule(given).map_err(|cause| invalid(index, cause))).collect()
}

fn rule(EgressRule { host, cidr, ports }: &EgressRule) -> Result<Rule, String> {
    match (host, cidr) {
        (Some(host), None) => Rule::host(host, ports)
            .ok_or_else(|| format!("{host:?} is not a host; write one like api.example.com or *.example.com")),
        (None, Some(cidr)) => {
            Rule::range(cidr, ports).ok_or_else(|| format!("{cidr:?} is not a range; write one like 10.0.0.0/8"))
        }
        _ => Err("give one of host and cidr".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_flood_of_denials_is_reported_a_few_times_an_hour() {
        let (mut limit, start) = (RateLimit::default(), Instant::now());
        let mut told = |seconds: std::ops::Range<u64>, destinations: u64| {
            let at = |second| start + Duration::from_secs(second);
            seconds.filter(|second| limit.admits(&(second % destinations).to_string(), at(*second))).count()
        };
        assert_eq!(told(0..3 * 3600, 1), 3);
        assert_eq!(told(4 * 3600..7 * 3600, 1000), 3 * REPORTS);
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (rule, said) in [
            (json!({"ports": [1]}), "egress[0]: give one of"),
            (json!({"host": "a", "cidr": "::/0", "ports": [1]}), "egress[0]: give one of"),
            (json!({"host": "https://a.com", "ports": [1]}), "is not a host"),
            (json!({"cidr": "10.0.0.0/40", "ports": [1]}), "is not a range"),
        ] {
            let spec = serde_json::from_value(json!({"module": {}, "network": {"egress": [rule]}})).unwrap();
            assert!(rules(&spec).err().unwrap().message.contains(said), "{said}");
        }
    }
}
