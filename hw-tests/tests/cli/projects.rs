//! `new`, `adopt`, `build`, `push` and `dev`, as an author uses them.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_hw_tests::{
    ControlPlane, NODE_NAME, Operator, Process, cache_dir, eventually_within, files_under, output,
};
use rustix::process::Signal;

use crate::desk::{self, BUILD, Desk, greeted, greeting, reconciles};
use crate::device::{Device, isolated, text};

/// One test, because each build of the module takes a minute.
#[tokio::test]
async fn the_rust_template_goes_from_new_to_reconciling_and_then_through_dev() -> Result<()> {
    isolated(async || {
        let mut desk = Desk::new()?;
        desk.run(".", &["new", "--lang", "rust", "shed"]).await?.ok()?;
        desk.run("shed", &["push"]).await?.fails("run `hibernal build` first")?;
        desk.run("shed", &["build"]).await?.says("shed.hib")?;
        let device = Device::start(&[]).await?;
        desk.kubeconfig = device.cluster.kubeconfig().into();
        desk.run("shed", &["push"]).await?.says("applied")?;
        reconciles(&device.cluster, &desk.path("shed")).await?;

        // With a key that the device trusts, the same commands install a bundle.
        let key = device.path("fleet.key");
        ensure!(!desk.run("shed/src", &["build", "--key", &key]).await?.ok()?.contains("unchanged"));
        desk.run("shed", &["build", "--key", &key]).await?.says("unchanged")?;
        desk.run("shed", &["push"]).await?.says("installed")?;
        ensure!(device.installed("shed").await?.is_some());

        develop(&desk, &device.cluster).await
    })
    .await
}

/// `dev` takes the operator from the device, reloads it, shows its trap, and gives it back.
async fn develop(desk: &Desk, cluster: &ControlPlane) -> Result<()> {
    let operator = Operator::new("shed", "shed", "");
    let pushed = cluster.get(&operator.manifest()).await?["spec"].clone();
    let log = desk.path("dev.log");
    let mut dev = Process::spawn(desk.command("shed", &["dev"]), &log)?;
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
    desk.run("shed", &["dev"]).await?.fails("already")?;

    desk.edit("shed/src/greeting.rs", "format!(\"Hello", "nonsense!(\"Hello")?;
    printed("waiting for a change", 1).await?;
    cluster.apply(&greeting("shed", "still")).await?;
    greeted(cluster, "shed", "Hello, still!").await?;

    let checked = "#[inline(never)]\nfn refuse_trolls(name: &str) { assert_ne!(name, \"troll\"); }\n\
                   refuse_trolls(&self.spec.name);\nformat!(\"Howdy";
    desk.edit("shed/src/greeting.rs", "nonsense!(\"Hello", checked)?;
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
        let mut desk = Desk::new()?;
        desk.run(".", &["new", "--lang", "go", "barn"]).await?.ok()?;
        desk.run("barn", &["build"]).await?.says("barn.hib")?;
        let device = Device::start(&[]).await?;
        device.host.seed_code(&desk.path("barn/dist/barn.wasm")).await?;
        desk.kubeconfig = device.cluster.kubeconfig().into();
        desk.run("barn", &["push"]).await?.says("applied")?;
        reconciles(&device.cluster, &desk.path("barn")).await
    })
    .await
}

#[tokio::test]
#[ignore = "builds kube again, for this machine; run `make test-authoring`"]
async fn both_templates_pass_their_test_and_run_natively() -> Result<()> {
    let (desk, cluster) = (Desk::new()?, ControlPlane::start().await?);
    let target = cache_dir().join("target-template");
    for (language, tool, build) in [("rust", "cargo", &["build"][..]), ("go", "go", &["build", "-o", "in-go"])] {
        let name = format!("in-{language}");
        let project = desk.path(&name);
        desk.run(".", &["new", "--lang", language, &name]).await?.ok()?;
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
        let _running = Process::spawn(program, &desk.path("native.log"))?;
        reconciles(&cluster, &project).await.with_context(|| read(&desk.path("native.log")))?;
    }
    Ok(())
}

#[tokio::test]
async fn new_overwrites_nothing_and_names_the_operator_after_its_folder() -> Result<()> {
    let desk = Desk::new()?;
    desk.run(".", &["new", "--lang", "go", "deep/My_Shed/"]).await?.says("my-shed")?;
    desk.edit("deep/My_Shed/main.go", "package main", "package mine")?;
    desk.run(".", &["new", "--lang", "go", "deep/My_Shed"]).await?.fails("not empty")?;
    ensure!(read(&desk.path("deep/My_Shed/main.go")).contains("package mine"));

    desk.run(".", &["new", "--lang", "rust", "9 lives"]).await?.fails("--name")?;
    ensure!(!desk.path("9 lives").exists());
    desk.run(".", &["new", "--lang", "rust", "--name", "no", "9 lives"]).await?.ok()?;
    // YAML would read that name as a boolean.
    desk.run(".", &["keygen", "--out", "k"]).await?.ok()?;
    fs::write(desk.path("empty.wasm"), b"\0asm\x01\0\0\0")?;
    let manifests = files_under(&desk.path("9 lives/deploy"));
    let mut create =
        "bundle create --key k.key --out k.hib --name k --version 1 empty.wasm".split(' ').collect::<Vec<_>>();
    create.extend(manifests.iter().map(|file| text(file)));
    desk.run(".", &create).await?.says("WasmOperator no/no")
}

#[tokio::test]
async fn build_explains_a_missing_toolchain() -> Result<()> {
    let desk = Desk::new()?;
    desk.run(".", &["build"]).await?.fails("hibernal new")?;
    let build = async |project: &str, variable: &str, value: &str| {
        let mut command = Command::new(desk.path("bin/hibernal"));
        command.arg("build").arg(desk.path(project)).env_remove("CARGO_ENCODED_RUSTFLAGS").env(variable, value);
        desk::run(command).await
    };
    for (language, advice) in [("rust", "install Rust from"), ("go", "install Go from")] {
        desk.run(".", &["new", "--lang", language, language]).await?.ok()?;
        build(language, "PATH", text(&desk.path("bin"))).await?.fails(advice)?;
    }
    let without_libraries = format!("--sysroot={}", text(&desk.path("bin")));
    build("rust", "RUSTFLAGS", &without_libraries).await?.fails("rustup target add wasm32-wasip2").map(drop)
}

#[tokio::test]
async fn build_explains_a_library_that_is_too_old() -> Result<()> {
    let desk = Desk::new()?;
    desk.run(".", &["new", "--lang", "go", "old-go"]).await?.ok()?;
    desk.run("old-go", &["adopt"]).await?.ok()?;
    let mut edit = Command::new("go");
    edit.args(["mod", "edit", "-require=sigs.k8s.io/controller-runtime@v0.14.6"]).current_dir(desk.path("old-go"));
    output(edit).await?;
    desk.run("old-go", &["build"])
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
        fs::create_dir_all(desk.path(file).parent().context("a folder")?)?;
        fs::write(desk.path(file), content)?;
    }
    desk.run("old", &["build"]).await?.fails("kube 0.98.0 is too old to build for Wasm; use kube 5.3").map(drop)
}

#[tokio::test]
async fn adopt_adds_the_helper_and_later_replaces_only_that() -> Result<()> {
    let desk = Desk::new()?;
    let manifest = "[package] # mine\r\nname = 'port'\r\n\r\n[dependencies]\r\nkube = '5.3'\r\n";
    fs::create_dir_all(desk.path("port/hibernal-helper"))?;
    fs::write(desk.path("port/Cargo.toml"), manifest)?;
    desk.run(".", &["adopt", "port"]).await?.fails("was not made by hibernal")?;
    fs::remove_dir(desk.path("port/hibernal-helper"))?;

    desk.run(".", &["adopt", "port"]).await?.says("hibernal_operator::client()")?;
    let helper = read(&desk.path("port/hibernal-helper/src/lib.rs"));
    fs::write(desk.path("port/hibernal-helper/src/lib.rs"), "old")?;
    desk.edit("port/deploy/operator.yaml", "serviceAccountName", "# mine\n  serviceAccountName")?;
    desk.run("port", &["adopt"]).await?.says("updated")?;
    ensure!(helper.contains("pub async fn client") && read(&desk.path("port/hibernal-helper/src/lib.rs")) == helper);
    ensure!(read(&desk.path("port/deploy/operator.yaml")).contains("# mine"));
    let expected = format!("{manifest}hibernal-operator = {{ path = \"hibernal-helper\" }}\r\n");
    ensure!(read(&desk.path("port/Cargo.toml")) == expected);
    Ok(())
}
