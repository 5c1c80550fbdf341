//! `new`, `adopt`, `build`, `push` and `dev`, as an author uses them.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{
    ControlPlane, NODE_NAME, Operator, Process, cache_dir, eventually_within, files_under, output,
};
use rustix::process::Signal;

use crate::device::{Device, isolated, text};
use crate::workstation::{self, BUILD, Workstation, greeted, greeting, reconciles};

/// One test, because each build of the module takes a minute.
#[tokio::test]
async fn the_rust_template_goes_from_new_to_reconciling_and_then_through_dev() -> Result<()> {
    isolated(async || {
        let mut workstation = Workstation::new()?;
        workstation.run(".", &["new", "--lang", "rust", "shed"]).await?.ok()?;
        workstation.run("shed", &["push"]).await?.fails("run `hibernal build` first")?;
        workstation.run("shed", &["build"]).await?.says("shed.hib")?;
        let device = Device::start(&[]).await?;
        workstation.kubeconfig = device.cluster.kubeconfig().into();
        workstation.run("shed", &["push"]).await?.says("applied")?;
        reconciles(&device.cluster, &workstation.path("shed")).await?;

        // With a key that the device trusts, the same commands install a bundle.
        let key = device.path("fleet.key");
        ensure!(!workstation.run("shed/src", &["build", "--key", &key]).await?.ok()?.contains("unchanged"));
        workstation.run("shed", &["build", "--key", &key]).await?.says("unchanged")?;
        workstation.run("shed", &["push"]).await?.says("installed")?;
        ensure!(device.installed("shed").await?.is_some());

        develop(&workstation, &device.cluster).await
    })
    .await
}

/// `dev` takes the operator from the device, reloads it, shows its trap, and gives it back.
async fn develop(workstation: &Workstation, cluster: &ControlPlane) -> Result<()> {
    let operator = Operator::new("shed", "shed", "");
    let pushed = cluster.get(&operator.manifest()).await?["spec"].clone();
    let log = workstation.path("dev.log");
    let mut dev = Process::spawn(workstation.command("shed", &["dev"]), &log)?;
    let printed = async |text: &str, times: usize| {
        eventually_within(BUILD, text, async || {
            let log = fs::read_to_string(&log)?;
            ensure!(log.matches(text).count() >= times, "{log}");
            Ok(log)
        })
        .await
    };
    // The module is compiled first.
    let runs_here = async || {
        eventually_within(BUILD, "the operator to run on the workstation", async || {
            let status = operator.status(cluster).await?;
            ensure!(status.ready == Some(true) && status.node.starts_with("dev-"), "{status:?}\n{}", read(&log));
            Ok(())
        })
        .await
    };
    printed("loaded module", 1).await?;
    runs_here().await?;
    workstation.run("shed", &["dev"]).await?.fails("already")?;

    workstation.edit("shed/src/greeting.rs", "format!(\"Hello", "nonsense!(\"Hello")?;
    printed("waiting for a change", 1).await?;
    cluster.apply(&greeting("shed", "still")).await?;
    greeted(cluster, "shed", "Hello, still!").await?;

    let checked = "#[inline(never)]\nfn refuse_trolls(name: &str) { assert_ne!(name, \"troll\"); }\n\
                   refuse_trolls(&self.spec.name);\nformat!(\"Howdy";
    workstation.edit("shed/src/greeting.rs", "nonsense!(\"Hello", checked)?;
    printed("loaded module", 2).await?;
    runs_here().await?;
    greeted(cluster, "shed", "Howdy, still!").await?;

    cluster.apply(&greeting("shed", "troll")).await?;
    let log = printed(": shed::greeting::Greeting::message::refuse_trolls\n", 1).await?;
    ensure!(log.contains("panicked at src/greeting.rs:") && log.contains("0: core::panicking::panic_fmt"), "{log}");

    dev.signal(Signal::INT)?;
    ensure!(dev.ended().await?.success());
    ensure!(cluster.get(&operator.manifest()).await?["spec"] == pushed);
    operator.reaches(cluster, "its old node", |status| status.node == NODE_NAME).await?;
    greeted(cluster, "shed", "Hello, troll!").await.map(drop)
}

fn read(file: &std::path::Path) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

#[tokio::test]
#[ignore = "compiles a Go module; run `make test-authoring`"]
async fn the_go_template_goes_from_new_to_reconciling() -> Result<()> {
    isolated(async || {
        let mut workstation = Workstation::new()?;
        workstation.run(".", &["new", "--lang", "go", "barn"]).await?.ok()?;
        workstation.run("barn", &["build"]).await?.says("barn.hib")?;
        let device = Device::start(&[]).await?;
        device.host.seed_code(&workstation.path("barn/dist/barn.wasm")).await?;
        workstation.kubeconfig = device.cluster.kubeconfig().into();
        workstation.run("barn", &["push"]).await?.says("applied")?;
        reconciles(&device.cluster, &workstation.path("barn")).await
    })
    .await
}

#[tokio::test]
#[ignore = "builds kube again, for this machine; run `make test-authoring`"]
async fn both_templates_pass_their_test_and_run_natively() -> Result<()> {
    let (workstation, cluster) = (Workstation::new()?, ControlPlane::start().await?);
    let target = cache_dir().join("target-template");
    for (language, tool, build) in [("rust", "cargo", &["build"][..]), ("go", "go", &["build", "-o", "in-go"])] {
        let name = format!("in-{language}");
        let project = workstation.path(&name);
        workstation.run(".", &["new", "--lang", language, &name]).await?.ok()?;
        let run = async |args: &[&str]| {
            let mut command = Command::new(tool);
            command.args(args).current_dir(&project).envs([("GOFLAGS", "-trimpath"), ("CGO_ENABLED", "0")]);
            command.env("CARGO_TARGET_DIR", &target).env("CARGO_PROFILE_DEV_DEBUG", "false");
            output(command).await
        };
        let tested = run(if tool == "go" { &["test", "-v", "-vet=off"] } else { &["test"] }).await?;
        ensure!(tested.contains(" 1 passed") || tested.contains("--- PASS"), "{tested}");
        run(build).await?;

        cluster.namespace(&name).await?;
        cluster.kubectl(&["apply", "-f", text(&project.join("deploy/crd.yaml"))]).await?;
        cluster.serves(&format!("/apis/{name}.example.com/v1/greetings")).await?;
        let mut program = Command::new(if tool == "go" { project.clone() } else { target.join("debug") }.join(&name));
        program.env("KUBECONFIG", cluster.kubeconfig());
        let _running = Process::spawn(program, &workstation.path("native.log"))?;
        reconciles(&cluster, &project).await.with_context(|| read(&workstation.path("native.log")))?;
    }
    Ok(())
}

#[tokio::test]
async fn new_overwrites_nothing_and_names_the_operator_after_its_folder() -> Result<()> {
    let workstation = Workstation::new()?;
    workstation.run(".", &["new", "--lang", "go", "deep/My_Shed/"]).await?.says("my-shed")?;
    workstation.edit("deep/My_Shed/main.go", "package main", "package mine")?;
    workstation.run(".", &["new", "--lang", "go", "deep/My_Shed"]).await?.fails("not empty")?;
    ensure!(read(&workstation.path("deep/My_Shed/main.go")).contains("package mine"));

    workstation.run(".", &["new", "--lang", "rust", "9 lives"]).await?.fails("--name")?;
    ensure!(!workstation.path("9 lives").exists());
    workstation.run(".", &["new", "--lang", "rust", "--name", "no", "9 lives"]).await?.ok()?;
    // YAML would read that name as a boolean.
    workstation.run(".", &["keygen", "--out", "k"]).await?.ok()?;
    fs::write(workstation.path("empty.wasm"), b"\0asm\x01\0\0\0")?;
    let manifests = files_under(&workstation.path("9 lives/deploy"));
    let mut create =
        "bundle create --key k.key --out k.hib --name k --version 1 empty.wasm".split(' ').collect::<Vec<_>>();
    create.extend(manifests.iter().map(|file| text(file)));
    workstation.run(".", &create).await?.says("WasmOperator no/no")
}

#[tokio::test]
async fn build_explains_a_missing_toolchain() -> Result<()> {
    let workstation = Workstation::new()?;
    workstation.run(".", &["build"]).await?.fails("hibernal new")?;
    let build = async |project: &str, variable: &str, value: &str| {
        let mut command = Command::new(workstation.path("bin/hibernal"));
        command.arg("build").arg(workstation.path(project)).env_remove("CARGO_ENCODED_RUSTFLAGS").env(variable, value);
        workstation::run(command).await
    };
    for (language, advice) in [("rust", "install Rust from"), ("go", "install Go from")] {
        workstation.run(".", &["new", "--lang", language, language]).await?.ok()?;
        build(language, "PATH", text(&workstation.path("bin"))).await?.fails(advice)?;
    }
    let without_libraries = format!("--sysroot={}", text(&workstation.path("bin")));
    build("rust", "RUSTFLAGS", &without_libraries).await?.fails("rustup target add wasm32-wasip2").map(drop)
}

#[tokio::test]
async fn build_explains_a_library_that_is_too_old() -> Result<()> {
    let workstation = Workstation::new()?;
    workstation.run(".", &["new", "--lang", "go", "old-go"]).await?.ok()?;
    workstation.run("old-go", &["adopt"]).await?.ok()?;
    let mut edit = Command::new("go");
    edit.args(["mod", "edit", "-require=sigs.k8s.io/controller-runtime@v0.14.6"])
        .current_dir(workstation.path("old-go"));
    output(edit).await?;
    workstation
        .run("old-go", &["build"])
        .await?
        .fails("v0.14.6 is too old")?
        .fails("go get sigs.k8s.io/controller-runtime@")?;

    // Only the crate's name and version matter, so it need not be downloaded.
    let package = |name, version| format!("[package]\nname = '{name}'\nversion = '{version}'\nedition = '2021'\n");
    for (file, content) in [
        ("old/Cargo.toml", package("old", "0.1.0") + "[dependencies]\nkube = { path = 'kube' }"),
        ("old/src/main.rs", "fn main() {}".into()),
        ("old/kube/Cargo.toml", package("kube", "0.98.0")),
        ("old/kube/src/lib.rs", String::new()),
    ] {
        fs::create_dir_all(workstation.path(file).parent().context("a folder")?)?;
        fs::write(workstation.path(file), content)?;
    }
    workstation.run("old", &["build"]).await?.fails("kube 0.98.0 is too old to build for Wasm; use kube 5.3").map(drop)
}

#[tokio::test]
async fn adopt_adds_the_helper_and_later_replaces_only_that() -> Result<()> {
    let workstation = Workstation::new()?;
    let manifest = "[package] # mine\r\nname = 'port'\r\n\r\n[dependencies]\r\nkube = '5.3'\r\n";
    fs::create_dir_all(workstation.path("port/hibernal-helper"))?;
    fs::write(workstation.path("port/Cargo.toml"), manifest)?;
    workstation.run(".", &["adopt", "port"]).await?.fails("was not made by hibernal")?;
    fs::remove_dir(workstation.path("port/hibernal-helper"))?;

    workstation.run(".", &["adopt", "port"]).await?.says("hibernal_operator::client()")?;
    let helper = read(&workstation.path("port/hibernal-helper/src/lib.rs"));
    fs::write(workstation.path("port/hibernal-helper/src/lib.rs"), "old")?;
    workstation.edit("port/deploy/operator.yaml", "serviceAccountName", "# mine\n  serviceAccountName")?;
    workstation.run("port", &["adopt"]).await?.says("updated")?;
    ensure!(
        helper.contains("pub async fn client") && read(&workstation.path("port/hibernal-helper/src/lib.rs")) == helper
    );
    ensure!(read(&workstation.path("port/deploy/operator.yaml")).contains("# mine"));
    let expected = format!("{manifest}hibernal-operator = {{ path = \"hibernal-helper\" }}\r\n");
    ensure!(read(&workstation.path("port/Cargo.toml")) == expected);
    Ok(())
}
