//! An update's life on one device: written, staged, switched to, on trial, and then kept or given up.
//!
//! Power may fail between any two writes. GRUB's [`Order`] decides what boots; the [`Record`] explains it, and
//! [`Device::start`] brings the two into line at each boot.

use anyhow::{Context, Result, ensure};
use hibernal_bundle::os::{Release, Version};
use hibernal_privileged::{Failure, Staged};
use serde::{Deserialize, Serialize};

use super::order::{Order, Slot, TRIES, Tries};

/// What lasts over a power cut. Each write is whole or absent.
pub(super) trait Storage {
    fn order(&mut self) -> Result<Option<Order>>;
    fn set_order(&mut self, order: Order) -> Result<()>;
    fn set_record(&mut self, record: &Record) -> Result<()>;
    /// Saves the datastore as that of `running`'s minor version, and keeps what is saved for `next`'s.
    fn back_up(&mut self, running: Version, next: Version) -> Result<()>;
    fn has_backup(&self, kubernetes: Version) -> bool;
    fn restore(&mut self, kubernetes: Version) -> Result<()>;
}

/// Both slots' systems read this, so a field may be added but never changed or required.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Record {
    /// The system in the other slot, if it is whole and has been healthy.
    pub(super) other: Option<Release>,
    pub(super) staged: Option<Staged>,
    pub(super) switch: Option<Switch>,
    pub(super) failure: Option<Failure>,
    /// The highest such version, so that two sources cannot take turns with two that fail.
    pub(super) given_up: Option<Version>,
    /// The system that last had the datastore.
    last: Option<Release>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Switch {
    from_slot: Slot,
    from: Release,
    pub(super) to: Release,
    #[serde(flatten)]
    pub(super) before: Baseline,
    /// What the new system last lacked, once it has started at all.
    pub(super) waiting_for: Option<String>,
    /// Why the new system gave itself up.
    verdict: Option<String>,
}

/// What held before a switch, and so must hold after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Baseline {
    pub(super) had_address: bool,
    pub(super) had_ready_node: bool,
}

/// A running device.
pub(super) struct Device<S> {
    pub(super) storage: S,
    pub(super) record: Record,
    pub(super) running: Release,
    pub(super) slot: Slot,
}

impl<S: Storage> Device<S> {
    fn save(&mut self) -> Result<()> {
        self.storage.set_record(&self.record)
    }

    /// Run at boot, before the control plane. `trial` says that GRUB spent a try on this boot.
    pub(super) fn start(&mut self, trial: bool) -> Result<()> {
        let (before, order) = (self.record.clone(), self.storage.order());
        let known = order.as_ref().ok().copied().flatten();
        let mut failed = None;
        if trial {
            if let Some(switch) = &mut self.record.switch {
                switch.waiting_for.get_or_insert_with(|| "the system has not finished starting".into());
            }
        } else if self.record.switch.as_ref().is_some_and(|switch| switch.from_slot != self.slot) {
            self.record_success();
        } else if let Some(switch) = self.record.switch.take() {
            failed = why_back(&switch, known).map(|reason| Failure { version: switch.to.version, reason });
        } else if let Some(lost) = known.map(|order| order.good).filter(|good| *good != self.slot) {
            let reason = format!("slot {lost} can no longer be loaded, so the device runs its spare");
            failed = Some(Failure { version: before.last.as_ref().unwrap_or(&self.running).version, reason });
        }
        let restored = self.fit_datastore(failed.is_some() && before.switch.is_some());
        if let Some(mut failure) = failed {
            failure.reason.extend(restored.map(|outcome| format!("; {outcome}")));
            let given_up = before.given_up.max(Some(failure.version));
            self.record = Record { failure: Some(failure), given_up, ..Record::default() };
        }
        self.record.last = Some(self.running.clone());
        if self.record != before {
            self.save()?;
        }
        let settled = Order::settled(self.slot, self.record.other.is_some());
        if !trial && order? != Some(settled) {
            self.storage.set_order(settled)?;
        }
        Ok(())
    }

    /// An older Kubernetes cannot read what a newer one wrote. And if going back has failed, the newer one returns
    /// to the datastore that it left.
    fn fit_datastore(&mut self, failed: bool) -> Option<String> {
        let (last, now) = (self.record.last.as_ref()?.kubernetes, self.running.kubernetes);
        let due = now.minor() < last.minor() || (failed && now.minor() != last.minor());
        (due && self.storage.has_backup(now)).then(|| match self.storage.restore(now) {
            Ok(()) => "the datastore is restored to what it was before the switch".into(),
            Err(error) => format!("the datastore could not be restored: {error:#}"),
        })
    }

    fn refuse_during_trial(&self) -> Result<()> {
        let Some(switch) = &self.record.switch else { return Ok(()) };
        anyhow::bail!("version {} is on trial; try again when it has been kept or rolled back", switch.to.version)
    }

    /// Whether `release` still has to be written. Fails if it must not be.
    pub(super) fn wants(&self, release: &Release, retry: bool) -> Result<bool> {
        self.refuse_during_trial()?;
        if *release == self.running {
            return Ok(false);
        }
        release.check_follows(&self.running).map_err(anyhow::Error::msg)?;
        let version = release.version;
        ensure!(
            retry || self.record.given_up < Some(version),
            "version {version} or a newer one was rolled back or cancelled; to try it, send it or plug it in again"
        );
        let staged = self.record.staged.as_ref().map(|staged| staged.release.version);
        ensure!(staged <= Some(version), "a newer version than {version} is staged");
        Ok(retry || staged != Some(version))
    }

    /// Lets `write` fill the other slot, which nothing boots meanwhile.
    pub(super) fn install(&mut self, staged: Staged, write: impl FnOnce(&mut S) -> Result<()>) -> Result<()> {
        (self.record.other, self.record.staged) = (None, None);
        self.save()?;
        self.storage.set_order(Order::settled(self.slot, false))?;
        write(&mut self.storage)?;
        self.record.staged = Some(staged);
        self.save()
    }

    /// The older system in the other slot.
    pub(super) fn previous(&self) -> Option<&Release> {
        self.record.other.as_ref().filter(|other| other.version < self.running.version)
    }

    /// `has_datastore` is false on an agent.
    pub(super) fn stage_previous(&mut self, has_datastore: bool, may_restore: bool) -> Result<()> {
        self.refuse_during_trial()?;
        let release = self.previous().context("the other slot holds no earlier version")?.clone();
        let (old, new) = (release.kubernetes, self.running.kubernetes);
        if has_datastore && old.minor() != new.minor() {
            let cause = format!("Kubernetes {old} cannot use the datastore of {new}");
            ensure!(self.storage.has_backup(old), "{cause}, and this server has no backup that it can restore alone");
            ensure!(may_restore, "{cause}; --restore-datastore goes back, and loses every change since the update");
        }
        self.record.staged = Some(Staged { release, urgent: true });
        self.save()
    }

    pub(super) fn cancel(&mut self) -> Result<()> {
        self.refuse_during_trial()?;
        let staged = self.record.staged.take().context("nothing is staged")?;
        if staged.release.version > self.running.version {
            self.record.given_up = self.record.given_up.max(Some(staged.release.version));
        }
        self.save()
    }

    /// After this, the next boot tries the staged system.
    pub(super) fn switch(&mut self, before: Baseline) -> Result<()> {
        self.refuse_during_trial()?;
        let to = self.record.staged.as_ref().context("nothing is staged")?.release.clone();
        self.storage.back_up(self.running.kubernetes, to.kubernetes)?;
        let (from_slot, from) = (self.slot, self.running.clone());
        self.record.switch = Some(Switch { from_slot, from, to, before, waiting_for: None, verdict: None });
        self.save()?;
        let armed = self.storage.set_order(Order { good: self.slot, tries: Tries::Left(TRIES), spare: false });
        armed.or_else(|error| {
            self.record.switch = None;
            self.save().and(Err(error))
        })
    }

    /// Notes what the system on trial lacks, for the old one to tell if this one never gets to a verdict.
    pub(super) fn note(&mut self, lacking: &str) -> Result<()> {
        self.record.switch.iter_mut().for_each(|switch| switch.waiting_for = Some(lacking.into()));
        self.save()
    }

    /// Marks the slot on trial good.
    pub(super) fn keep(&mut self) -> Result<()> {
        self.storage.set_order(Order::settled(self.slot, true))?;
        self.record_success();
        self.save()
    }

    fn record_success(&mut self) {
        let other = self.record.switch.take().map(|switch| switch.from);
        let given_up = other.as_ref().map(|left| left.version).filter(|left| *left > self.running.version);
        self.record = Record { other, given_up, last: self.record.last.take(), ..Record::default() };
    }

    /// After this, the next boot is the old system's.
    pub(super) fn give_up(&mut self, verdict: &str) -> Result<()> {
        self.record.switch.iter_mut().for_each(|switch| switch.verdict = Some(verdict.into()));
        // A full data partition must not keep the device in a system that does not work.
        let explained = self.save();
        self.storage.set_order(Order { good: self.slot.other(), tries: Tries::Left(0), spare: false })?;
        explained
    }
}

/// Why the old system runs although a switch was begun. `None` if power failed before GRUB was told.
fn why_back(switch: &Switch, order: Option<Order>) -> Option<String> {
    Some(match (&switch.verdict, &switch.waiting_for, order.map(|order| order.tries)) {
        (Some(verdict), ..) => verdict.clone(),
        (_, Some(lacking), _) => format!("it restarted or lost power {TRIES} times before it was healthy: {lacking}"),
        (_, _, Some(Tries::None)) => return None,
        (_, _, Some(Tries::Unloadable)) => "the boot loader could not load its kernel".into(),
        (_, _, Some(Tries::Left(0))) => {
            format!("its kernel did not boot as far as the data partition in {TRIES} tries")
        }
        (_, _, Some(Tries::Left(_)) | None) => "the boot loader could not count tries on the boot partition".into(),
    })
}

#[cfg(test)]
mod tests;
