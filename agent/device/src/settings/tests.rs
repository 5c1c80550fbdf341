use std::fs;
use std::time::SystemTime;

use hibernal_config::signed::Request;
use hibernal_config::{Certificate, Seed};
use serde_json::{Value, json};

use super::effect::{Service, concerned};
use super::*;
use crate::configure::note_in_effect;
use crate::root::scratch;

const DEADLINE: i64 = 600;

/// A device as the first release left it, and its fleet's update key.
struct Site {
    _folder: tempfile::TempDir,
    root: Root,
    record: Config,
    key: String,
}

fn update_key() -> (Certificate, String) {
    let (identity, file) = (Certificate::generate_for_updates().unwrap(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, identity.certificate).unwrap();
    (Certificate::read(file.path()).unwrap().remove(0), identity.key)
}

fn object(value: Value) -> Fields {
    serde_json::from_value(value).unwrap()
}

fn address(last: u64) -> Value {
    json!({"network": {"address": format!("192.0.2.{last}/24")}})
}

impl Site {
    fn new() -> Self {
        let ((_folder, root), (certificate, key)) = (scratch(), update_key());
        let released = hibernal_hw_tests::repository().join("hw-tests/fixtures/33794a9/hibernal.yaml");
        let record = Config { update_certificates: vec![certificate], ..Config::read(&released).unwrap() };
        root.write(CONFIG, &record.to_yaml()).unwrap();
        let this = Self { _folder, root, record, key };
        this.settle();
        this
    }

    fn serial(&self, number: u64) -> u64 {
        live::first_serial(&self.record) + number
    }

    fn sign(&self, record: &Config, keys: &[&String], number: u64, fields: Value) -> String {
        let request = Request::Change { serial: self.serial(number), fields: object(fields), trial_seconds: None };
        Envelope::sign(record, &request, &Vec::from_iter(keys.iter().copied().cloned())).unwrap().to_json()
    }

    fn take(&self, text: &str) -> Result<(), String> {
        let envelope = Envelope::parse(text)?;
        let Request::Change { serial, fields, .. } = envelope.open(&self.root.config().unwrap())? else { panic!() };
        store(&self.root, &envelope, serial, fields, Some(DEADLINE)).map_err(|error| error.to_string())
    }

    fn send(&self, number: u64, fields: Value) -> Result<(), String> {
        self.take(&self.sign(&self.record, &[&self.key], number, fields))
    }

    /// The services have followed.
    fn settle(&self) -> Phase {
        note_in_effect(&self.root, &self.root.config().unwrap()).unwrap();
        state(&self.root).unwrap().phase
    }

    fn lose_power(&self) -> Phase {
        fs::remove_dir_all(self.root.path("run")).unwrap();
        self.settle()
    }

    fn address(&self) -> String {
        self.root.config().unwrap().network.address.unwrap().addr().to_string()
    }
}

#[test]
fn a_risky_change_stays_only_if_it_is_confirmed_while_it_is_in_effect() {
    for seed in 0..12 {
        let (site, mut rng, mut kept) = (Site::new(), fastrand::Rng::with_seed(seed), 20);
        for number in 30..34 {
            let confirmed = || confirm(&site.root, site.serial(number)).is_ok();
            site.send(number, address(number)).unwrap();
            assert!(!confirmed() && site.settle() == Phase::Trial && site.address() == format!("192.0.2.{number}"));
            assert!(site.send(99, address(99)).unwrap_err().contains("on trial"));
            assert!(!expire(&site.root, DEADLINE - 1).unwrap());
            match rng.u8(..3) {
                0 => assert!(expire(&site.root, DEADLINE).unwrap() && site.settle() == Phase::Undone && !confirmed()),
                1 => assert!(site.lose_power() == Phase::Undone && !confirmed()),
                _ => {
                    assert!(confirmed() && !expire(&site.root, DEADLINE).unwrap() && site.lose_power() == Phase::Kept);
                    kept = number;
                }
            }
            assert_eq!(site.address(), format!("192.0.2.{kept}"), "seed {seed}");
            assert!(site.send(number, address(number)).unwrap_err().contains("has had this change"));
        }
    }
}

#[test]
fn only_the_fleets_new_change_for_this_very_device_is_taken() {
    let (site, (_, strangers), label) = (Site::new(), update_key(), || json!({"labels": {"a": "b"}}));
    let other = Config { name: "barn".into(), ..site.record.clone() };
    let namesake = Config { seed: Some(Seed::generate("shed", SystemTime::now()).unwrap()), ..site.record.clone() };
    let own = |number, fields| site.sign(&site.record, &[&site.key], number, fields);
    for (text, cause) in [
        (site.sign(&other, &[&site.key], 1, label()), "is for the device \"barn\""),
        (site.sign(&other, &[&site.key], 1, label()).replace("\"barn\"", "\"shed\""), "not signed"),
        (site.sign(&namesake, &[&site.key], 1, label()), "another device of this name"),
        (site.sign(&site.record, &[&strangers], 1, label()), "not signed"),
        (site.sign(&site.record, &[], 1, label()), "not signed"),
        (own(1, label())[..200].into(), "not a whole request"),
        (own(0, label()), "was flashed since"),
        (own(1, json!({"seed": null})), "cannot change seed"),
        (own(1, json!({"network": {"ntp": ["a\nb"]}})), "not a host name"),
        (own(1, json!({"updateCertificates": null})), "nothing could follow"),
    ] {
        let error = site.take(&text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(site.root.config().unwrap(), site.record);
}

#[test]
fn a_revoked_update_key_signs_nothing_more() {
    let (site, (certificate, new)) = (Site::new(), update_key());
    let fields = json!({"updateCertificates": [certificate.to_string()]});
    site.take(&site.sign(&site.record, &[&site.key, &new], 1, fields)).unwrap();
    assert!(site.send(2, address(9)).unwrap_err().contains("not signed"));
    site.take(&site.sign(&site.record, &[&new], 2, address(9))).unwrap();
}

#[test]
fn a_request_shows_no_password_and_the_first_release_finds_only_its_own_fields() {
    let site = Site::new();
    let wifi = json!({"ssid": "a", "password": "open sesame", "country": "DE"});
    let fields = json!({"wifi": wifi, "values": {"a": "b"}, "trustedKeys": null});
    assert!(!site.sign(&site.record, &[&site.key], 1, fields.clone()).contains("sesame"));
    site.send(1, fields).unwrap();
    site.settle();
    confirm(&site.root, site.serial(1)).unwrap();
    assert_eq!(site.root.config().unwrap().values["a"], "b");
    assert_eq!(Config::read(&site.root.path(CONFIG)).unwrap(), Config { trusted_keys: Vec::new(), ..site.record });
}

#[test]
fn only_what_a_change_concerns_is_restarted() {
    use Service::*;
    let full = Site::new().record;
    let alone = Config { profile: hibernal_config::Profile::OperatorsOnly, ..full.clone() };
    for (old, fields, expected) in [
        (&full, json!({"labels": {"a": "b"}, "values": {"a": "b"}, "updateCertificates": null}), &[][..]),
        (&full, address(9), &[Network, ControlPlane, Daemon]),
        (&alone, address(9), &[Network]),
        (&full, json!({"network": {"address": "192.0.2.20/24", "ntp": ["time.example"]}}), &[Network]),
        (&full, json!({"trustedKeys": null, "channel": null}), &[Daemon]),
        (&alone, json!({"proxy": {"url": "http://proxy.example"}}), &[ControlPlane, Daemon]),
        (&full, json!({"access": {"nodes": ["shed"]}}), &[Rights]),
    ] {
        assert_eq!(concerned(Some(old), &live::with(old, &object(fields.clone())).unwrap()), expected, "{fields}");
    }
}
