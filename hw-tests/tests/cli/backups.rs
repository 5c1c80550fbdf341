//! `hibernal backup` and `reset`, up to the socket behind which an appliance has its privileged steps.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::sync::mpsc;

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Operator, files_under, output};
use hibernal_privileged::Request;

use crate::device::{ADDRESS, BASE_PATH, Device, GROUP, PORT, isolated};
use crate::guests::{saying, stored};

/// Starts a daemon whose backups have the file `state.db` as their datastore. Gives the requests that it asks for.
async fn appliance() -> Result<(Device, mpsc::Receiver<Request>)> {
    let mut device = Device::prepare().await?;
    let (listener, datastore) = (UnixListener::bind(device.path("errands.sock"))?, device.path("state.db"));
    let (asked, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = hibernal_privileged::serve(&stream, &stream, |request, reply| {
                if request == Request::BackUp {
                    reply
                        .file(File::open(&datastore).map_err(|_| "the datastore is damaged")?)
                        .map_err(|it| it.to_string())?;
                }
                asked.send(request).map_err(|error| error.to_string())
            });
        }
    });
    device.host.node_name = "shed".into();
    device.host.env.push(("HIBERNAL_APPLIANCE".into(), device.host.dir().into()));
    device.host.args.push(format!("--manage-addr={ADDRESS}:{PORT}").into());
    device.restart().await?;
    Ok((device, requests))
}

#[tokio::test]
async fn a_backup_has_the_datastore_bundles_and_modules_and_only_an_administrator_backs_up_or_resets() -> Result<()> {
    isolated(async || {
        let (device, requests) = appliance().await?;
        let (admin, module, out) = (&device.admin, saying("hello"), device.path("new/shed.tar.gz"));
        let operator = stored(Operator::new("default", "a", ""), &module).manifest();
        admin.run(&["push", &device.bundle("fleet", "site", 1, &module, &[operator]).await?]).await?.ok()?;

        admin.run(&["backup", "shed", "--out", &out]).await?.fails("the datastore is damaged")?;
        ensure!(!fs::exists(&out)?);
        let mut datastore = vec![0; (5 << 19) + 1];
        fastrand::Rng::with_seed(1).fill(&mut datastore);
        device.file("state.db", &datastore)?;
        admin.run(&["backup", "shed", "--out", &out]).await?.says(&out)?;
        admin.run(&["backup", "shed", "--out", &out]).await?.fails("exists")?;
        ensure!(files_under(&device.host.data_dir().join("scratch")).is_empty(), "the node keeps the backup");

        // Another tar and the CLI's own reader both take it.
        let script = "mkdir out; tar -xzf new/shed.tar.gz -C out; cmp out/state.db state.db
            for folder in bundles modules code; do diff -r \"$0/$folder\" out/$folder; done";
        let mut compare = std::process::Command::new("sh");
        compare.args(["-ec", script]).arg(device.host.data_dir()).current_dir(device.host.dir());
        output(compare).await?;
        let (fleet, boot) = (device.path("site"), device.path("out"));
        admin.run(&["init", &fleet]).await?.ok()?;
        let configure = ["configure", &boot, "--fleet", &fleet, "--restore"];
        let restore = async |more: &[&str]| admin.run(&[&configure, more].concat()).await;
        restore(&[&out, "--name", "barn"]).await?.fails("a backup of shed, not of barn")?;
        let cut = device.file("cut.tar.gz", &fs::read(&out)?[..1 << 20])?;
        restore(&[&cut, "--name", "shed"]).await?.fails("cannot restore")?;
        restore(&[&out, "--name", "shed", "--without-modules"]).await?.ok()?;
        let mut list = std::process::Command::new("tar");
        list.arg("-tzf").arg(device.path("out/backup.tar.gz"));
        let names = output(list).await?;
        ensure!(names.contains("bundles/site/record.json") && !names.contains("wasm"), "{names}");

        let path = format!("{BASE_PATH}/hosts/shed/backup");
        let begun = device.cluster.kubectl(&["create", "--raw", &path, "-f", &device.file("empty", "{}")?]).await?;
        let id = &serde_json::from_str::<serde_json::Value>(&begun)?["status"]["id"];
        device.cluster.grant("ada", None, GROUP, "hosts/backup", &["get"]).await?;
        let read = device.cluster.kubectl(&["--as=ada", "get", "--raw", &format!("{path}?id={id}&file=0")]).await;
        ensure!(read.is_err_and(|error| error.to_string().contains("no longer holds")), "ada reads another's backup");
        let ada = device.user("ada")?;
        ada.run(&["backup", "shed", "--out", &device.path("ada.tar.gz")]).await?.fails("cannot create")?;
        ada.run(&["reset", "shed", "--yes"]).await?.fails("cannot create")?;
        admin.run(&["reset", "shed"]).await?.fails("--yes")?;
        admin.run(&["reset", "barn", "--yes"]).await?.fails("barn")?;
        admin.run(&["reset", "shed", "--forget", "--yes"]).await?.says("shed restarts")?;
        let resets: Vec<_> = requests.try_iter().filter(|request| matches!(request, Request::Reset { .. })).collect();
        ensure!(resets == [Request::Reset { forget: true }], "{resets:?}");
        Ok(())
    })
    .await
}
