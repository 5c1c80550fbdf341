//! The control plane's own certificates, which last a year.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hibernal_config::Identity;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::Root;
use crate::root::{TLS, files_in, remove};
use crate::services::STEADY_ADDRESS;

const DAY: u64 = 24 * 3600;
/// k3s renews a certificate at its start if that has less than 120 days left, so a restart at this point suffices.
const MARGIN: Duration = Duration::from_secs(90 * DAY);
const LIFE: Duration = Duration::from_secs(365 * DAY);
/// Under k3s's data folder. It issues its other certificates together with these.
const WATCHED: [&str; 3] =
    ["server/tls/serving-kube-apiserver.crt", "server/tls/client-auth-proxy.crt", "agent/client-kubelet.crt"];

/// Whether the control plane should be restarted, so that it renews its certificates.
pub fn renewal_due(root: &Root, now: SystemTime) -> Result<bool> {
    for path in WATCHED.map(|name| root.path("var/lib/rancher/k3s").join(name)).iter().filter(|path| path.exists()) {
        let pem = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        if expiry(&pem).with_context(|| format!("{path:?} is not a certificate"))? < now + MARGIN {
            eprintln!("{path:?} expires soon");
            return Ok(true);
        }
    }
    Ok(false)
}

/// k3s does not flush the keys and tokens that it writes, so a power cut can leave them empty. It makes a missing file
/// again, but stops at an empty one.
pub(crate) fn drop_empty_files(root: &Root) -> Result<()> {
    let folders = ["k3s/server", "k3s/server/cred", "k3s/server/tls", "k3s/server/tls/etcd", "k3s/agent", "node"];
    let files = folders.into_iter().flat_map(|folder| files_in(&root.path("var/lib/rancher").join(folder)));
    let is_empty = |path: &PathBuf| path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
    files.filter(is_empty).try_for_each(|path| remove(&path))
}

/// When the first certificate in a file expires.
fn expiry(pem: &[u8]) -> Option<SystemTime> {
    // The signed part, its validity, and the end of that
    let mut der = CertificateDer::from_pem_slice(pem).ok()?.to_vec();
    for position in [0, 4, 1] {
        let fields = yasna::parse_der(&der, |sequence| sequence.collect_sequence_of(|field| field.read_der()));
        der = fields.ok()?.into_iter().nth(position)?;
    }
    let time = yasna::parse_der(&der, |time| time.read_tagged_der()).ok()?;
    let format = if time.tag() == yasna::tags::TAG_UTCTIME { "%y%m%d%H%M%SZ" } else { "%Y%m%d%H%M%SZ" };
    Some(Offset::UTC.to_timestamp(DateTime::strptime(format, time.value()).ok()?).ok()?.into())
}

/// Issues what k3s would issue for its API server, for the test image, which has no k3s.
pub fn certify_apiserver(root: &Root, now: SystemTime) -> Result<()> {
    let config = root.config()?;
    let seed = config.seed.as_ref().context("the stored configuration has no seed")?;
    anyhow::ensure!(config.join.is_none(), "the test image cannot join a cluster; use an image with k3s");
    let write = |name: &str, identity: Identity| {
        root.write(&format!("{TLS}/{name}.key"), &identity.key)?;
        root.write(&format!("{TLS}/{name}.crt"), &identity.certificate)
    };
    let mut names = config.server_names();
    names.extend(["localhost".into(), "127.0.0.1".into(), "::1".into(), STEADY_ADDRESS.to_string()]);
    write("serving-kube-apiserver", seed.authority("server-ca")?.server(&names, now + LIFE)?)?;
    write("client-auth-proxy", seed.authority("request-header-ca")?.client("system:auth-proxy", None, now + LIFE)?)
}

#[cfg(test)]
mod tests {
    use hibernal_config::{Config, Seed};

    use super::*;
    use crate::root::{CONFIG, scratch};

    #[test]
    fn a_key_that_a_power_cut_left_empty_is_dropped() {
        let (_folder, root) = scratch();
        root.write(&format!("{TLS}/client-admin.key"), "").unwrap();
        root.write(&format!("{TLS}/client-ca.key"), "key").unwrap();
        drop_empty_files(&root).unwrap();
        assert_eq!(files_in(&root.path(TLS)), [root.path(TLS).join("client-ca.key")]);
    }

    #[test]
    fn a_restart_is_due_in_the_last_ninety_days_and_until_it_has_happened() {
        let (_folder, root) = scratch();
        let config = Config { seed: Some(Seed::generate("shed", SystemTime::now()).unwrap()), ..Config::named("shed") };
        root.write(CONFIG, &config.to_yaml()).unwrap();
        assert!(!renewal_due(&root, SystemTime::now()).unwrap());
        // Certificates spell dates before and after 2050 differently.
        for issued in [SystemTime::now(), SystemTime::now() + 40 * LIFE] {
            certify_apiserver(&root, issued).unwrap();
            let due = |days| renewal_due(&root, issued + Duration::from_secs(days * DAY)).unwrap();
            assert_eq!([0, 274, 276, 900].map(due), [false, false, true, true]);
        }
    }
}
