//! Watching a node switch its system, while its API server comes and goes.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use hibernal_api::{Device, OsStatus, os_phase};
use kube::ResourceExt;
use tokio::time::{Instant, sleep};

use super::{Cluster, devices, os};
use crate::terminal;

const POLL: Duration = Duration::from_secs(1);
/// For this long, a Device that has not changed since the request may be telling of an earlier one.
const STALE_FOR: Duration = Duration::from_secs(60);

/// How long to follow a node.
#[derive(clap::Args, Clone, Copy)]
pub struct Waiting {
    /// End once each node has the system staged, and leave the rest to the nodes
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for each node's verdict
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Whether to wait for a maintenance window too. That time does not count.
    #[arg(skip)]
    through_window: bool,
}

impl Waiting {
    /// Until the verdict.
    pub const THROUGH_WINDOW: Self = Self { no_wait: false, timeout: Duration::from_secs(3600), through_window: true };

    /// Says what has become of `version`, which has been staged since the Device was `before`.
    pub async fn follow(self, cluster: &Cluster, before: &Device, version: &str) -> Result<String> {
        if self.no_wait {
            return Ok(format!("has {version} staged"));
        }
        let (mut began, name, mut shown) = (Instant::now(), before.name_any(), String::new());
        while began.elapsed() < self.timeout {
            let doing = match devices(cluster).get(&name).await {
                Ok(now) if now.resource_version() == before.resource_version() && began.elapsed() < STALE_FOR => None,
                Ok(now) if self.through_window && os(&now).phase == os_phase::WAITING => {
                    began = Instant::now();
                    Some(os(&now).message)
                }
                Ok(now) => match outcome(&os(&now), version) {
                    Some(outcome) => return outcome,
                    None => Some(os(&now).message),
                },
                Err(_) => Some("the API server is away".into()),
            };
            if let Some(doing) = doing.filter(|doing| *doing != shown && !doing.is_empty()) {
                terminal::note(&terminal::inert(&cluster.label(&format!("{name}: {doing}"))));
                shown = doing;
            }
            sleep(POLL).await;
        }
        let waited = humantime::format_duration(self.timeout);
        bail!("no verdict after {waited} ({shown}); the device carries on, and `hibernal os status` shows how")
    }
}

/// `None` while the node is at work.
fn outcome(os: &OsStatus, version: &str) -> Option<Result<String>> {
    let at_rest = [os_phase::IDLE, os_phase::ROLLED_BACK].contains(&os.phase.as_str());
    match os.phase.as_str() {
        _ if at_rest && os.version == version => Some(Ok(format!("runs {version} in slot {}", os.slot))),
        os_phase::BLOCKED | os_phase::HALTED | os_phase::ROLLED_BACK => Some(Err(anyhow!(os.message.clone()))),
        os_phase::IDLE => Some(Err(anyhow!("{version} is no longer staged"))),
        // A window may be days away, and a server's may be too.
        os_phase::WAITING if os.waiting_for.as_deref() != Some("Turn") => Some(Ok(format!("waits: {}", os.message))),
        _ => None,
    }
}
