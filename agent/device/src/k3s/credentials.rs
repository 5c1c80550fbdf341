//! The certificates, keys and passwords that k3s keeps in files. It flushes none, and looks at them only when it starts.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hibernal_config::Key;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::Root;
use crate::root::{K3S, TLS, files_in, remove};

const DAY: u64 = 24 * 3600;
/// k3s renews a certificate at its start if that has less than 120 days left, so a restart at this point suffices.
const MARGIN: Duration = Duration::from_secs(90 * DAY);
/// Under k3s's data folder.
const FOLDERS: [&str; 7] = [
    "server",
    "server/cred",
    "server/tls",
    "server/tls/etcd",
    "server/tls/kube-controller-manager",
    "server/tls/kube-scheduler",
    "agent",
];
/// k3s writes each of these kubeconfigs only together with that certificate.
const KUBECONFIGS: [(&str, &str); 6] = [
    ("admin", "client-admin"),
    ("api-server", "client-kube-apiserver"),
    ("cloud-controller", "client-k3s-cloud-controller"),
    ("controller", "client-controller"),
    ("scheduler", "client-scheduler"),
    ("supervisor", "client-supervisor"),
];
/// A server admits a node of a known name only with the password that it first came with.
const PASSWORD: &str = "var/lib/rancher/node/password";
/// Has k3s replace the certificate of its port, which is also kept in the datastore.
const REGENERATE: &str = "dynamic-cert-regenerate";

fn files(root: &Root) -> impl Iterator<Item = PathBuf> {
    FOLDERS.into_iter().flat_map(|folder| files_in(&root.path(K3S).join(folder)))
}

/// The certificates that k3s issues, as opposed to the authorities, which must stay.
fn leaves(root: &Root) -> impl Iterator<Item = PathBuf> {
    files(root).filter(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".crt") && !name.contains("-ca.")
    })
}

/// Whether the control plane should be restarted, so that it renews its certificates.
pub fn renewal_due(root: &Root, now: SystemTime) -> Result<bool> {
    // Only those that every start looks at. A leftover of an older k3s would cause a restart each day.
    let watched =
        ["server/tls/serving-kube-apiserver.crt", "server/tls/client-auth-proxy.crt", "agent/client-kubelet.crt"];
    for path in watched.map(|name| root.path(K3S).join(name)).iter().filter(|path| path.exists()) {
        let valid = validity(path).with_context(|| format!("{path:?} is not a certificate"))?;
        if now < valid.start || valid.end < now + MARGIN {
            eprintln!("{path:?} expires soon, or is not yet valid");
            return Ok(true);
        }
    }
    Ok(false)
}

/// Deletes what a power cut has emptied, and what was issued while the clock was ahead. k3s makes a missing file again.
pub(super) fn mend(root: &Root, now: SystemTime) -> Result<()> {
    let is_empty = |path: &PathBuf| path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
    files(root).filter(|path| is_empty(path) && !path.ends_with(REGENERATE)).try_for_each(|path| remove(&path))?;
    for (name, certificate) in KUBECONFIGS {
        if !root.path(K3S).join(format!("server/cred/{name}.kubeconfig")).exists() {
            remove(&root.path(TLS).join(format!("{certificate}.crt")))?;
        }
    }
    for leaf in leaves(root) {
        match validity(&leaf) {
            Some(valid) if valid.start <= now => continue,
            Some(_) if leaf.starts_with(root.path(TLS)) => root.write(&format!("{TLS}/{REGENERATE}"), "")?,
            _ => {}
        }
        remove(&leaf)?;
    }
    if root.read(PASSWORD).unwrap_or_default().trim().is_empty() {
        root.write(PASSWORD, &format!("{}\n", hex::encode(&Key::generate()?.0[..16])))?;
    }
    Ok(())
}

/// When the first certificate in a file is valid.
fn validity(path: &Path) -> Option<Range<SystemTime>> {
    let fields =
        |der: &[u8]| yasna::parse_der(der, |sequence| sequence.collect_sequence_of(|field| field.read_der())).ok();
    let time = |der: &[u8]| {
        let time = yasna::parse_der(der, |time| time.read_tagged_der()).ok()?;
        let format = if time.tag() == yasna::tags::TAG_UTCTIME { "%y%m%d%H%M%SZ" } else { "%Y%m%d%H%M%SZ" };
        Some(Offset::UTC.to_timestamp(DateTime::strptime(format, time.value()).ok()?).ok()?.into())
    };
    let signed = fields(&CertificateDer::from_pem_slice(&fs::read(path).ok()?).ok()?)?.into_iter().next()?;
    let [start, end] = &fields(fields(&signed)?.get(4)?)?[..] else { return None };
    Some(time(start)?..time(end)?)
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, date_time_ymd};

    use super::*;
    use crate::root::scratch;

    /// Writes a certificate for the whole of `year`, and gives when that starts.
    fn issue(root: &Root, name: &str, year: i32) -> SystemTime {
        let mut params = CertificateParams::default();
        (params.not_before, params.not_after) = (date_time_ymd(year, 1, 1), date_time_ymd(year + 1, 1, 1));
        let pem = params.self_signed(&KeyPair::generate().unwrap()).unwrap().pem();
        root.write(&format!("{K3S}/{name}"), &pem).unwrap();
        params.not_before.into()
    }

    fn left(root: &Root) -> Vec<String> {
        files(root).filter(|path| path.is_file()).map(|path| path.file_name().unwrap().display().to_string()).collect()
    }

    #[test]
    fn an_emptied_file_goes_and_takes_the_certificate_that_would_keep_it_from_coming_back() {
        let (_folder, root) = scratch();
        let now = issue(&root, "server/tls/client-admin.crt", 2030);
        issue(&root, "server/tls/client-scheduler.crt", 2030);
        for (name, text) in
            [("cred/admin.kubeconfig", ""), ("cred/scheduler.kubeconfig", "a"), ("tls/a.key", ""), ("tls/a.crt", "\0")]
        {
            root.write(&format!("{K3S}/server/{name}"), text).unwrap();
        }
        mend(&root, now).unwrap();
        assert_eq!(left(&root), ["scheduler.kubeconfig", "client-scheduler.crt"]);
    }

    #[test]
    fn a_leaf_from_the_future_goes_and_an_authority_stays() {
        let (_folder, root) = scratch();
        let now = issue(&root, "server/tls/client-auth-proxy.crt", 2030);
        for name in
            ["tls/server-ca.crt", "tls/server-ca.nochain.crt", "tls/serving-kube-apiserver.crt", "tls/etcd/client.crt"]
        {
            issue(&root, &format!("server/{name}"), 2031);
        }
        for _ in 0..2 {
            mend(&root, now).unwrap();
            assert_eq!(left(&root), ["client-auth-proxy.crt", REGENERATE, "server-ca.crt", "server-ca.nochain.crt"]);
        }
    }

    #[test]
    fn the_nodes_password_is_on_the_disk_before_k3s_can_use_it_and_never_changes() {
        let (_folder, root) = scratch();
        root.write(PASSWORD, "").unwrap();
        let [first, second] =
            [(); 2].map(|()| mend(&root, SystemTime::now()).and_then(|()| root.read(PASSWORD)).unwrap());
        assert!(first.len() == 33 && first == second);
    }

    #[test]
    fn a_restart_is_due_before_the_start_and_in_the_last_ninety_days() {
        let (_folder, root) = scratch();
        assert!(!renewal_due(&root, SystemTime::now()).unwrap());
        // Certificates spell dates before and after 2050 differently.
        for year in [2030, 2070] {
            let eve = issue(&root, "agent/client-kubelet.crt", year) - Duration::from_secs(DAY);
            let due = |days| renewal_due(&root, eve + Duration::from_secs(days * DAY)).unwrap();
            assert_eq!([0, 1, 275, 277, 900].map(due), [true, false, false, true, true]);
        }
    }
}
