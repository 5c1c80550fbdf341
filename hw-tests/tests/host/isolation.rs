//! Nothing gets into or out of a guest except through its gateway.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_hw_tests::{Guest, files_under};
use serde_json::json;

use crate::support::{Lab, NAMESPACE, fixed, millis, secret};

#[tokio::test]
async fn a_guest_reaches_no_other_address_and_no_host_file() -> Result<()> {
    let lab = Lab::start().await?;
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
    tcp.set_nonblocking(true)?;
    udp.set_nonblocking(true)?;
    let private = lab.host.dir().join("private.txt");
    fs::write(&private, "host only")?;
    let (private_path, module_dir) = (private.display(), lab.host.module_dir());

    let steps = [
        format!("connect {}", tcp.local_addr()?),
        format!("datagram {}", udp.local_addr()?),
        format!("read {private_path}"),
        format!("read /../../..{private_path}"),
        format!("read ../../../../..{private_path}"),
        format!("write {private_path}"),
        format!("list {}", module_dir.display()),
        format!("list {}", lab.host.data_dir().display()),
    ];
    let must_fail: Vec<_> = steps.iter().map(|step| (step.as_str(), None)).collect();
    lab.check_steps(&must_fail, json!({})).await?;

    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(udp.recv(&mut [0; 16]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(fs::read_to_string(private)?, "host only");
    Ok(())
}

#[tokio::test]
async fn no_local_process_can_reach_a_gateway() -> Result<()> {
    let lab = Lab::start().await?;
    let without_guests = listeners(&lab)?;
    let metrics = format!("tcp 0100007F:{:04X}", lab.host.metrics_addr().port());
    assert_eq!(without_guests, BTreeSet::from([metrics]), "the host listens only for metrics");

    lab.ring("ring", &[Guest::Rust(0), Guest::Go(0)], json!({})).await?;
    let probe = lab.probe("server", &["listen 127.0.0.1:8080"], json!({})).await?;
    let _either_way = lab.step(&probe, 0).await?;
    assert_eq!(listeners(&lab)?, without_guests, "guests and their gateways have no sockets in the system");
    Ok(())
}

#[tokio::test]
async fn a_secret_that_a_guest_has_read_appears_nowhere_in_the_data_folder() -> Result<()> {
    let lab = Lab::start().await?;
    // Random text, which compression alone would leave legible.
    let mut random = fastrand::Rng::with_seed(4);
    let [file, variable, fetched] = [(); 3].map(|()| (0..240).map(|_| random.alphanumeric()).collect::<String>());
    lab.cluster.apply(&secret("given", json!({"file": file, "variable": variable}))).await?;
    lab.cluster.apply(&secret("fetched", json!({"value": fetched}))).await?;
    let user = lab.cluster.service_account(NAMESPACE, "reader").await?;
    lab.cluster.grant(&user, Some(NAMESPACE), "", "secrets", &["get"]).await?;

    let steps =
        ["keep read /secret/file", "keep env VARIABLE", "keep request GET /api/v1/namespaces/lab/secrets/fetched"];
    let mut spec = fixed(millis(200));
    spec["serviceAccountName"] = json!("reader");
    spec["env"] = json!([{"name": "VARIABLE", "valueFrom": {"secretKeyRef": {"name": "given", "key": "variable"}}}]);
    spec["volumes"] = json!([{"name": "given", "secret": {"secretName": "given"}}]);
    spec["volumeMounts"] = json!([{"name": "given", "mountPath": "/secret"}]);
    let probe = lab.probe("holder", &steps, spec).await?;
    assert_eq!(lab.answer(&probe, 0).await?, "240");
    assert_eq!(lab.answer(&probe, 1).await?, "240");
    // A refusal is shorter than the value in Base64 with its metadata.
    assert!(lab.answer(&probe, 2).await?.parse::<usize>()? > 600);
    lab.host.swapped(&[probe]).await?;

    let forms = [file, variable, fetched].into_iter().flat_map(|value| [BASE64_STANDARD.encode(&value), value]);
    let forms: Vec<String> = forms.collect();
    let pieces: BTreeSet<&[u8]> = forms.iter().flat_map(|form| form.as_bytes().chunks_exact(16)).collect();
    let mut swapped_bytes = 0;
    for path in files_under(&lab.host.data_dir()).into_iter().chain(unnamed_files(&lab)?) {
        let Ok(content) = fs::read(&path) else { continue };
        assert!(!content.windows(16).any(|window| pieces.contains(window)), "{} holds a Secret", path.display());
        swapped_bytes += if path.starts_with(lab.host.data_dir().join("swap")) { content.len() } else { 0 };
    }
    assert!(swapped_bytes > 4096, "the guest's memory was not among the files that were searched");
    Ok(())
}

/// Files of the data folder that the host holds open after deleting their names. Their bytes are on the disk too.
fn unnamed_files(lab: &Lab) -> Result<Vec<PathBuf>> {
    let is_unnamed = |target: &Path| target.starts_with(lab.host.data_dir()) && !target.exists();
    Ok(descriptors(lab)?.into_iter().filter(|(_, target)| is_unnamed(target)).map(|(link, _)| link).collect())
}

/// The host's open descriptors, as links and their targets.
fn descriptors(lab: &Lab) -> Result<Vec<(PathBuf, PathBuf)>> {
    let entries = fs::read_dir(format!("/proc/{}/fd", lab.host.pid()?))?.flatten();
    Ok(entries.filter_map(|entry| Some((entry.path(), fs::read_link(entry.path()).ok()?))).collect())
}

/// The host's sockets that another process could connect or send to, as the kernel lists them.
fn listeners(lab: &Lab) -> Result<BTreeSet<String>> {
    let owned: BTreeSet<String> = descriptors(lab)?.iter().map(|(_, target)| target.display().to_string()).collect();
    let mut found = BTreeSet::new();
    for table in ["tcp", "tcp6", "udp", "udp6", "unix"] {
        // A kernel without IPv6 lacks two of the tables.
        for row in lab.proc_file(&format!("net/{table}")).unwrap_or_default().lines().skip(1) {
            let fields: Vec<&str> = row.split_whitespace().collect();
            let (inode, address) = match table {
                "unix" => (fields[6], fields.get(7).copied()),
                "tcp" | "tcp6" => (fields[9], (fields[3] == "0A").then_some(fields[1])),
                _ => (fields[9], Some(fields[1])),
            };
            if let Some(address) = address.filter(|_| owned.contains(&format!("socket:[{inode}]"))) {
                found.insert(format!("{table} {address}"));
            }
        }
    }
    Ok(found)
}
