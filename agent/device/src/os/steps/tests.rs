//! The steps on a model of the disk and of GRUB's script, with power cuts between any two writes.

use std::collections::BTreeMap;

use anyhow::bail;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Quality {
    Sound,
    Unloadable,
    Panics,
    Unhealthy,
    HalfWritten,
}

/// The newest minor version that has written to a datastore, and how many writes it holds.
type Datastore = ((u32, u32), u32);

#[derive(Clone)]
struct Disk {
    order: Order,
    record: Record,
    slots: [(Release, Quality); 2],
    datastore: Datastore,
    backups: BTreeMap<(u32, u32), Datastore>,
    /// How many more writes there are before the power fails.
    power: usize,
}

impl Disk {
    fn write(&mut self, change: impl FnOnce(&mut Self)) -> Result<()> {
        let Some(left) = self.power.checked_sub(1) else { bail!("power cut") };
        self.power = left;
        change(self);
        Ok(())
    }

    /// As `image/grub.cfg` chooses.
    fn grub(&mut self) -> Result<(Slot, bool)> {
        if let Tries::Left(left @ 1..) = self.order.tries {
            let slot = self.order.good.other();
            self.write(|disk| disk.order.tries = Tries::Left(left - 1))?;
            if self.slots[slot as usize].1 != Quality::Unloadable {
                return Ok((slot, true));
            }
            self.write(|disk| disk.order.tries = Tries::Unloadable)?;
        }
        Ok((self.order.good, false))
    }

    /// Boots until a system runs that is not on trial.
    fn boot(&mut self) -> Result<Device<&mut Self>> {
        for _ in 0..=TRIES {
            let (slot, trial) = self.grub()?;
            let (running, quality) = self.slots[slot as usize].clone();
            assert!(quality == Quality::Sound || (trial && quality != Quality::HalfWritten), "booted {quality:?}");
            if quality == Quality::Panics {
                continue;
            }
            let minor = running.kubernetes.minor();
            let mut device =
                Device { record: self.record.clone(), storage: &mut *self, running: running.clone(), slot };
            device.start(trial)?;
            device.storage.write(|disk| {
                assert!(disk.datastore.0 <= minor, "{minor:?} got the datastore of {:?}", disk.datastore.0);
                disk.datastore.0 = minor;
            })?;
            match (trial, quality) {
                (true, Quality::Unhealthy) => device.give_up("hibernald is not ready")?,
                _ => {
                    if trial {
                        device.keep()?;
                    }
                    return Ok(Device { record: self.record.clone(), storage: self, running, slot });
                }
            }
        }
        panic!("the device restarts for ever");
    }

    fn new() -> Self {
        let slots = [(release(1, 34), Quality::Sound), (release(0, 0), Quality::HalfWritten)];
        let (order, record) = (Order::settled(Slot::A, false), Record::default());
        Self { order, record, slots, datastore: ((1, 34), 0), backups: BTreeMap::new(), power: usize::MAX }
    }

    fn update(&mut self, release: Release, quality: Quality) -> Result<()> {
        let mut device = self.boot()?;
        let target = device.slot.other() as usize;
        device.wants(&release, true)?;
        device.install(Staged { release: release.clone(), urgent: false }, |disk| {
            assert!(!disk.order.spare && disk.order.tries == Tries::None, "GRUB may boot the slot being written");
            disk.write(|disk| disk.slots[target].1 = Quality::HalfWritten)?;
            disk.write(|disk| disk.slots[target] = (release, quality))
        })?;
        device.switch(Baseline::default())?;
        self.boot().map(drop)
    }

    fn roll_back(&mut self, may_restore: bool) -> Result<()> {
        let mut device = self.boot()?;
        device.stage_previous(true, may_restore)?;
        device.switch(Baseline::default())?;
        self.boot().map(drop)
    }
}

impl Storage for &mut Disk {
    fn order(&mut self) -> Result<Option<Order>> {
        Ok(Some(self.order))
    }

    fn set_order(&mut self, order: Order) -> Result<()> {
        self.write(|disk| disk.order = order)
    }

    fn set_record(&mut self, record: &Record) -> Result<()> {
        self.write(|disk| disk.record = serde_json::from_str(&serde_json::to_string(record).unwrap()).unwrap())
    }

    fn back_up(&mut self, running: Version, next: Version) -> Result<()> {
        self.write(|disk| disk.backups.retain(|minor, _| [running.minor(), next.minor()].contains(minor)))?;
        self.write(|disk| disk.backups.extend([(running.minor(), disk.datastore)]))
    }

    fn has_backup(&self, kubernetes: Version) -> bool {
        self.backups.contains_key(&kubernetes.minor())
    }

    fn restore(&mut self, kubernetes: Version) -> Result<()> {
        self.write(|disk| disk.datastore = disk.backups[&kubernetes.minor()])
    }
}

fn release(version: u32, minor: u32) -> Release {
    Release { version: Version(version, 0, 0), board: "rpi4".into(), kubernetes: Version(1, minor, 0) }
}

#[test]
fn whenever_power_fails_a_sound_system_comes_back_with_a_datastore_that_it_can_read() {
    let qualities = [Quality::Sound, Quality::Sound, Quality::Unloadable, Quality::Panics, Quality::Unhealthy];
    for seed in 0..1000 {
        let (mut rng, mut disk) = (fastrand::Rng::with_seed(seed), Disk::new());
        for version in 2..10 {
            disk.power = usize::MAX;
            let minor = disk.boot().unwrap().running.kubernetes.1;
            disk.datastore.1 += 1;
            let (written, back) = (disk.datastore.1, rng.u8(..4) == 0);
            disk.power = rng.usize(..20);
            let _ = match back {
                true => disk.roll_back(true),
                false => disk.update(release(version, minor + rng.u32(..2)), rng.choice(qualities).unwrap()),
            };
            for _ in 0..rng.usize(..5) {
                disk.power = rng.usize(..5);
                let _ = disk.boot();
            }
            disk.power = usize::MAX;
            let device = disk.boot().unwrap();
            let (record, slot, went_back) = (device.record, device.slot, device.running.kubernetes.1 < minor);
            assert_eq!((record.switch, disk.order.good, disk.order.tries), (None, slot, Tries::None), "seed {seed}");
            assert!(disk.datastore.1 == written || (back && went_back), "seed {seed}: writes were lost");
            let other = &disk.slots[slot.other() as usize];
            assert!(record.other.is_none_or(|claimed| (claimed, Quality::Sound) == *other), "seed {seed}");
            let whole = |staged: Staged| staged.release == other.0 && other.1 != Quality::HalfWritten;
            assert!(record.staged.is_none_or(whole), "seed {seed}");
        }
    }
}

#[test]
fn each_failure_is_explained_and_not_retried_unasked() {
    for (quality, reason) in [
        (Quality::Unloadable, "the boot loader could not load its kernel"),
        (Quality::Panics, "its kernel did not boot as far as the data partition in 3 tries"),
        (Quality::Unhealthy, "hibernald is not ready; the datastore is restored to what it was before the switch"),
    ] {
        let mut disk = Disk::new();
        disk.update(release(2, 35), quality).unwrap();
        let device = disk.boot().unwrap();
        assert_eq!(device.record.failure, Some(Failure { version: Version(2, 0, 0), reason: reason.into() }));
        assert!(device.wants(&release(2, 35), false).is_err() && device.wants(&release(2, 35), true).unwrap());
        disk.update(release(3, 35), quality).unwrap();
        assert!(disk.boot().unwrap().wants(&release(2, 35), false).is_err());
        disk.update(release(4, 35), Quality::Sound).unwrap();
        assert_eq!((disk.record.failure, disk.order), (None, Order::settled(Slot::B, true)));
    }
}

#[test]
fn going_back_a_minor_version_needs_consent() {
    let mut disk = Disk::new();
    assert!(disk.roll_back(true).unwrap_err().to_string().contains("no earlier version"));
    disk.update(release(2, 35), Quality::Sound).unwrap();
    disk.datastore.1 = 7;
    assert!(disk.roll_back(false).unwrap_err().to_string().contains("--restore-datastore"));
    disk.roll_back(true).unwrap();
    assert_eq!((disk.order.good, disk.datastore), (Slot::A, ((1, 34), 0)));
    assert!(disk.boot().unwrap().wants(&release(2, 35), false).is_err());
}

#[test]
fn an_ordinary_boot_writes_nothing_and_the_spare_takes_over_for_good() {
    let mut disk = Disk::new();
    disk.update(release(2, 34), Quality::Sound).unwrap();
    disk.power = 0;
    let (record, running) = (disk.record.clone(), release(2, 34));
    Device { record: record.clone(), storage: &mut disk, running, slot: Slot::B }.start(false).unwrap();
    disk.power = usize::MAX;
    Device { record, storage: &mut disk, running: release(1, 34), slot: Slot::A }.start(false).unwrap();
    assert_eq!(disk.order, Order::settled(Slot::A, false));
    assert!(disk.record.failure.unwrap().reason.contains("slot B can no longer be loaded"));
}

#[test]
fn a_switch_is_recorded_as_the_first_release_reads_and_writes_it() {
    let release = serde_json::json!({"version": "1.0.0", "board": "rpi4", "kubernetes": "1.37.1"});
    let old = serde_json::json!({"fromSlot": Slot::named("A"), "from": release, "to": release, "hadAddress": true});
    let switch: Switch = serde_json::from_value(old).unwrap();
    assert_eq!(switch.before, Baseline { had_address: true, had_ready_node: false });
    assert_eq!(serde_json::to_value(switch).unwrap()["hadAddress"], true);
}
