//! One bundle for many sites: values, and staged rollouts.

use std::fs;

use anyhow::{Result, ensure};
use hibernal_hw_tests::{ADDRESS, Operator, dist};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::device::{Device, PORT, Run, User, isolated, text, until};
use crate::guests::{saying, stored, trapping};

/// Devices that each have a value of their own, and a fleet folder that knows them.
struct Sites {
    devices: Vec<Device>,
    folder: TempDir,
    user: User,
}

fn motto(number: usize) -> String {
    format!("\"site\" '{number}':\n---\n${{values.motto}} ${{HOME}} \\")
}

impl Sites {
    async fn start(count: usize) -> Result<Self> {
        let folder = TempDir::new()?;
        let mut this = Self { user: User(folder.path().join("kubeconfig")), devices: Vec::new(), folder };
        this.run(&["init"]).await?.ok()?;
        let (mut kubeconfig, mut csv) =
            (json!({"clusters": [], "users": [], "contexts": []}), "name,labels.ring\n".to_owned());
        for number in 0..count {
            let (mut device, name) = (Device::prepare().await?, format!("site-{number}"));
            let values = device.file("values.json", json!({"motto": motto(number)}).to_string())?;
            let flags = [
                ("manage-addr", format!("{ADDRESS}:{}", PORT + number as u16)),
                ("values", values),
                ("trust", this.path("fleet/signing.pub")),
            ];
            device.host.args.extend(flags.map(|(flag, value)| format!("--{flag}={value}").into()));
            device.restart().await?;
            let own: Value = serde_json::from_slice(&fs::read(&device.admin.0)?)?;
            let context = json!({"cluster": name, "user": name});
            for (list, field, value) in [
                ("clusters", "cluster", &own["clusters"][0]["cluster"]),
                ("users", "user", &own["users"][0]["user"]),
                ("contexts", "context", &context),
            ] {
                kubeconfig[list].as_array_mut().expect("a list").push(json!({"name": name, field: value}));
            }
            csv += &format!("{name},all\n");
            this.devices.push(device);
        }
        fs::write(&this.user.0, kubeconfig.to_string())?;
        fs::write(this.path("sites.csv"), csv)?;
        this.run(&["fleet", "import", &this.path("sites.csv")]).await?.ok()?;
        Ok(this)
    }

    fn path(&self, name: &str) -> String {
        text(&self.folder.path().join(name)).into()
    }

    async fn run(&self, args: &[&str]) -> Result<Run> {
        self.user.run(&[args, &["--fleet", &self.path("fleet")]].concat()).await
    }

    /// A bundle with `module` as its operator, and `template` in a ConfigMap.
    async fn bundle(&self, version: u32, module: &[u8], template: &str, flags: &[&str]) -> Result<String> {
        let map =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "site"}, "data": {"text": template}});
        let manifests = [map, stored(Operator::new("default", "greeter", ""), module).manifest()];
        fs::copy(self.path("fleet/signing.key"), self.devices[0].path("all.key"))?;
        self.devices[0].bundle_with("all", ("site", version), module, &manifests, flags).await
    }

    async fn text(&self, number: usize) -> Result<Value> {
        let map =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "site", "namespace": "default"}});
        Ok(self.devices[number].cluster.get(&map).await?["data"]["text"].take())
    }
}

#[tokio::test]
async fn a_bundle_gets_the_devices_values_only_if_it_asks_and_all_are_there() -> Result<()> {
    isolated(async || {
        let (sites, module) = (Sites::start(1).await?, saying("hello"));
        let push = async |version, template, flags: &[&str]| {
            let bundle = sites.bundle(version, &module, template, flags).await?;
            let format = hibernal_bundle::inspect(fs::File::open(&bundle)?)?.index.format;
            anyhow::Ok((format, sites.run(&["push", &bundle, "-l", "ring=all"]).await?))
        };
        let (format, pushed) = push(1, "${values.motto}", &[]).await?;
        pushed.says("site-0: bundle/site version 1 installed")?;
        assert_eq!((format, sites.text(0).await?), (1, json!("${values.motto}")));

        let (format, pushed) = push(2, "<${values.motto}>", &["--use-values"]).await?;
        pushed.ok()?;
        assert_eq!((format, sites.text(0).await?), (2, json!(format!("<{}>", motto(0)))));
        push(3, "${values.absent}", &["--use-values"]).await?.1.fails("no value for absent")?;
        assert_eq!(sites.devices[0].installed("site").await?, Some(2));
        Ok(())
    })
    .await
}

#[tokio::test]
#[ignore = "five API servers are for `make test-fleet`"]
async fn a_bad_release_stops_at_the_canary_and_a_good_one_reaches_the_late_site_too() -> Result<()> {
    isolated(async || {
        let mut sites = Sites::start(5).await?;
        sites.devices[0].cluster.stop();
        let bad = sites.bundle(1, &trapping("broken"), "${values.motto}", &["--use-values"]).await?;
        for _ in 0..2 {
            let halted = sites.run(&["rollout", &bad, "-l", "ring=all", "--batch=2", "--max-failures=3"]).await?;
            halted.fails("halted: it failed on the canary site-1.")?;
        }
        for device in &sites.devices[2..] {
            assert_eq!(device.admin.run(&["ls", "bundles", "-o=json"]).await?.json()?, json!([]));
        }

        let good = sites.bundle(2, &saying("hello"), "${values.motto}", &["--use-values"]).await?;
        let fleet = sites.path("fleet");
        let arguments = ["rollout", &good, "-l", "ring=all", "--batch=2", "--fleet", &fleet];
        let has =
            async |device: &Device| until("the release", async || Ok(device.installed("site").await? == Some(2))).await;
        let mut interrupted = sites.user.command(&arguments)?.spawn()?;
        has(&sites.devices[1]).await?;
        interrupted.kill().await?;
        let resumed = sites.user.command(&arguments)?.spawn()?;
        has(&sites.devices[4]).await?;
        sites.devices[0].cluster.resume().await?;
        let ended = resumed.wait_with_output().await?;
        println!("{}", String::from_utf8_lossy(&ended.stderr));
        ensure!(ended.status.success(), "{} ended with {ended:?}", dist("hibernal")?.display());
        for number in 0..5 {
            assert_eq!(sites.text(number).await?, motto(number));
        }
        Ok(())
    })
    .await
}
