//! Taking a change of settings to a device, over the network or on a stick, and into the fleet's record of it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hibernal_config::live::{self, Phase, State};
use hibernal_config::signed::{EXTENSION, Envelope, Request};
use hibernal_config::{Config, Role};
use http::Method;
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use super::host::{Host, Reach, Route, Targets};
use crate::fleet::keyring::{Keyring, add_new};
use crate::fleet::{Fleet, enrol, kubeconfig};
use crate::output::Output;
use crate::remote::device::DeviceError;
use crate::terminal::{self, explain};

const POLL: Duration = Duration::from_secs(2);
/// An address that has just gone may swallow a connection.
const LONGEST_POLL: Duration = Duration::from_secs(30);

/// How a change travels.
#[derive(clap::Args)]
pub struct Delivery {
    /// Contact no device: write a signed request for each into this folder, which is the top of a USB stick
    #[arg(long, value_name = "FOLDER")]
    stick: Option<PathBuf>,
    /// How long to wait for a device. A change that could cut it off goes back if it is not confirmed by then
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    output: Output,
}

/// What one command is to change.
pub struct Edit<'a> {
    /// The settings that it may touch.
    pub names: &'a [&'static str],
    /// Whether a risky change is kept with no confirmation.
    pub keep: bool,
    /// Where the API server is afterwards, if the user has said.
    pub server: Option<&'a Url>,
    /// What it makes of the fleet's record of a device.
    pub wanted: &'a dyn Fn(&Config) -> Result<Config>,
}

impl Delivery {
    /// Makes the change on each of `targets`, and reports how that went.
    pub async fn run(&self, fleet: &Fleet, targets: &Targets<'_>, edit: Edit<'_>) -> Result<()> {
        ensure!((30..=7 * 24 * 3600).contains(&self.timeout.as_secs()), "--timeout must be from 30s to 7d");
        let change = async |host: &Host| {
            let outcome = async { Order::new(fleet, &host.name, &edit)?.deliver(host, self).await }.await;
            Ok(host.report(outcome))
        };
        targets.each(change).await.print_changes(self.output)
    }
}

/// One device's change.
struct Order<'a> {
    fleet: &'a Fleet,
    edit: &'a Edit<'a>,
    record: Config,
    wanted: Config,
    /// Where its API server is afterwards, if that is new.
    server: Option<Url>,
    _claim: std::fs::File,
}

impl<'a> Order<'a> {
    fn new(fleet: &'a Fleet, name: &str, edit: &'a Edit<'a>) -> Result<Self> {
        fleet.flashed(name)?;
        let (_claim, record) = (fleet.claim(name)?, fleet.flashed(name)?);
        let wanted = (edit.wanted)(&record)?;
        live::check_change(&record, &wanted).map_err(anyhow::Error::msg)?;
        let wanted = live::with(&record, &live::fields(&wanted, edit.names)).map_err(anyhow::Error::msg)?;
        if kubeconfig::local_host(&record) != kubeconfig::local_host(&wanted) && record.admits_peers() {
            let host = kubeconfig::local_host(&record);
            let mut members = fleet.members(&record)?.into_iter();
            if let Some(member) = members.find(|member| member.join_host() == Some(host.trim_matches(['[', ']']))) {
                bail!("{} has joined {name} at {host}, and would lose it", member.name);
            }
        }
        let usual = Some(kubeconfig::usual_server(&wanted)).filter(|new| *new != kubeconfig::usual_server(&record));
        let followed = usual.filter(|_| kubeconfig::chosen_server(fleet, &record).is_none());
        let server = edit.server.cloned().or(followed.and_then(|url| url.parse().ok()));
        if wanted.wireguard != record.wireguard {
            enrol::write_peer_section(fleet, &wanted)?;
        }
        Ok(Self { fleet, edit, server: server.filter(|_| record.role != Role::Agent), record, wanted, _claim })
    }

    async fn deliver(mut self, host: &Host, delivery: &Delivery) -> Result<String> {
        let now = u64::try_from(jiff::Timestamp::now().as_millisecond())?.max(live::first_serial(&self.record) + 1);
        if let Some(folder) = &delivery.stick {
            let file = folder.join(format!("{}-{now}.{EXTENSION}", host.name));
            crate::bundle::replace(&file, self.sign(now, self.edit.names, delivery)?.to_json().as_bytes())?;
            let is_risky = live::is_risky(&self.record, &self.wanted);
            // Until the device has been seen without them, it counts as trusting its old keys and people.
            add_new(&mut self.wanted.trusted_keys, self.record.trusted_keys.clone());
            add_new(&mut self.wanted.update_certificates, self.record.update_certificates.clone());
            self.wanted.access = self.record.access.clone();
            self.save()?;
            let confirm = "; once it is plugged in, run `hibernal config confirm` or the change goes back";
            return Ok(format!(
                "has its request in {}{}",
                file.display(),
                if is_risky && !self.edit.keep { confirm } else { "" }
            ));
        }
        let (state, route) = host.get::<State>("settings").await?;
        let shown = live::shown(&self.wanted);
        let differs = |name: &&str| state.settings.get(*name).unwrap_or_default() != &shown[*name];
        let changed: Vec<_> = self.edit.names.iter().copied().filter(differs).collect();
        if changed.is_empty() {
            ensure!(
                matches!(state.phase, Phase::Kept | Phase::Undone),
                "an earlier change is still under way; see `hibernal config confirm`"
            );
            ensure!(state.note.is_none(), state.note.unwrap_or_default());
            return self.save().map(|()| "is up to date".into());
        }
        let serial = now.max(state.serial + 1);
        let envelope = self.sign(serial, &changed, delivery)?.to_json();
        match host.ask_by(route, Method::POST, "settings", &envelope).await {
            // It may have arrived.
            Err(error) if error.may_pass() => {}
            answer => drop(answer?),
        }
        let moved = self.server.as_ref().map(|url| host.with_server(url)).transpose()?;
        let state = confirm(moved.as_ref().unwrap_or(host), route, serial, delivery.timeout).await?;
        self.save()?;
        ensure!(state.note.is_none(), state.note.unwrap_or_default());
        Ok(format!("has changed {}", changed.join(", ")))
    }

    fn sign(&self, serial: u64, names: &[&str], delivery: &Delivery) -> Result<Envelope> {
        let trial_seconds = (!self.edit.keep).then_some(delivery.timeout.as_secs() as u32);
        let request = Request::Change { serial, fields: live::fields(&self.wanted, names), trial_seconds };
        Ok(Envelope::sign(&self.record, &request, &Keyring(self.fleet).update_keys(&self.record.update_certificates)?)?)
    }

    fn save(&self) -> Result<()> {
        enrol::save(self.fleet, &self.wanted)?;
        if self.edit.names.contains(&"labels") {
            self.fleet.follow_in_inventory(&self.wanted)?;
        }
        self.server.iter().try_for_each(|url| kubeconfig::renew(self.fleet, &self.wanted, Some(url)).map(drop))
    }
}

/// Waits until the change is in effect and the device answers by `route` all the same, and then has it kept.
pub async fn confirm(host: &Host, route: Route, serial: u64, patience: Duration) -> Result<State> {
    let (_waiting, began) = (terminal::spinner(&host.cluster.label("waiting for the device")), Instant::now());
    let ask = async |method, path: &str| {
        let answer = timeout(LONGEST_POLL, host.ask_by(route, method, path, "")).await;
        let text = answer.map_err(|silence| DeviceError::Link(silence.into()))??;
        serde_json::from_str::<State>(&text).map_err(|error| DeviceError::Refused(error.into()))
    };
    loop {
        let state = match ask(Method::GET, "settings").await {
            Ok(state) if state.serial == serial && state.phase == Phase::Trial => {
                ask(Method::POST, &format!("confirm?serial={serial}")).await
            }
            other => other,
        };
        let lacking = match state {
            Ok(state) if state.serial != serial => {
                bail!("the device's last change is another one; see `hibernal config diff`")
            }
            Ok(state) if state.phase == Phase::Kept => return Ok(state),
            Ok(state) if state.phase == Phase::Undone => {
                bail!("the change was not confirmed in time, and has gone back")
            }
            Ok(_) => "it is still applying the change".into(),
            Err(error) => explain(&error.into()),
        };
        if began.elapsed() >= patience {
            let waited = humantime::format_duration(patience);
            return Err(anyhow::Error::msg(lacking)).context(format!(
                "not confirmed after {waited}; a change that could cut the device off now goes back by itself"
            ));
        }
        sleep(POLL).await;
    }
}
