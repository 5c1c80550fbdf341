//! A device in QEMU, started by `hibernal vm`, with its monitor and the test image's shell.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_hw_tests::{Port, Process, dist};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::ring::{SLOW, patiently};
use crate::workstation::Workstation;

/// QEMU's flags for a boot that is cheap to emulate. On a busy host, two processors mostly wait for each other.
pub const LEAN: &str = "-smp 1 -machine sata=off,smbus=off";

/// The profile of tests that need no Pod, which boots sooner.
pub const NO_PODS: &str = "--profile operators-only";

/// What the image has in the place of k3s, by its name in image/debian/build.
pub fn variant() -> String {
    env::var("IMAGE_VARIANT").unwrap_or("test-apiserver".into())
}

/// The image that the tests flash, quoted for a shell.
pub fn image() -> Result<String> {
    Ok(format!("'{}'", dist(&format!("images/hibernal-x86_64-{}.img", variant()))?.display()))
}

pub struct Machine {
    qemu: Process,
    monitor: Lines,
    shell: Lines,
    console: PathBuf,
}

struct Lines(BufReader<UnixStream>);

impl Machine {
    /// Starts QEMU on `disk.img`, paused. `flags` go to `hibernal vm`, and `qemu` to QEMU.
    pub async fn new(workstation: &Workstation, port: &Port, flags: &str, qemu: &str) -> Result<Self> {
        Self::named("shed", "disk.img", workstation, port, flags, qemu).await
    }

    /// The same for another device, or on another disk.
    pub async fn named(
        name: &str,
        disk: &str,
        workstation: &Workstation,
        port: &Port,
        flags: &str,
        qemu: &str,
    ) -> Result<Self> {
        let command = workstation.command(&format!(
            "exec hibernal vm --name {name} --disk {disk} --memory 1024 --port {} {flags} -- -S \
            -set drive.drive.cache=unsafe {qemu} -qmp unix:{name}.monitor,server=on,wait=off -device virtio-serial \
            -chardev socket,id=shell,path={name}.shell,server=on,wait=off \
            -device virtserialport,name=hibernal.shell,chardev=shell",
            port.address().port()
        ))?;
        let console = workstation.path(&format!("{name}.console"));
        fs::write(&console, "")?;
        println!("booting; the console is in {}", console.display());
        let mut qemu = Process::spawn(command, &console)?;
        let mut sockets = None;
        let path = |socket| workstation.path(&format!("{name}.{socket}"));
        let connect = async |socket| anyhow::Ok(Lines(BufReader::new(UnixStream::connect(path(socket)).await?)));
        qemu.serving("QEMU", async || {
            sockets = Some((connect("monitor").await?, connect("shell").await?));
            Ok(())
        })
        .await?;
        let (monitor, shell) = sockets.context("no sockets")?;
        let mut this = Self { qemu, monitor, shell, console };
        this.monitor("qmp_capabilities", json!({})).await?;
        Ok(this)
    }

    /// Lets it run, and waits for its shell.
    pub async fn boot(&mut self) -> Result<()> {
        self.monitor("cont", json!({})).await?;
        patiently("the shell answers", async || Ok(self.run("true").await)).await?.map(drop)
    }

    /// Boots and runs `checks`. A failure carries the device's logs. Dropping the machine cuts its power.
    pub async fn check(mut self, checks: impl AsyncFnOnce(&mut Self) -> Result<()>) -> Result<Self> {
        let outcome = async {
            self.boot().await?;
            checks(&mut self).await
        };
        let outcome = tokio::select! {
            outcome = outcome => outcome,
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
        };
        match outcome {
            Ok(()) => Ok(self),
            Err(error) => Err(self.explain(error).await),
        }
    }

    /// The same, and then shuts down.
    pub async fn session(self, checks: impl AsyncFnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut this = self.check(checks).await?;
        this.shell.send("systemctl poweroff").await?;
        let status = this.qemu.ended().await.with_context(|| this.console())?;
        ensure!(status.success(), "QEMU ended with {status}");
        Ok(())
    }

    /// Prints the device's logs, and gives `error` back.
    pub async fn explain(mut self, error: anyhow::Error) -> anyhow::Error {
        let journal = timeout(SLOW / 15, self.run("journalctl -b --no-pager -n 150 | cut -c -300")).await;
        let logs = journal.ok().and_then(Result::ok).unwrap_or_else(|| self.console());
        println!("{logs}");
        if env::var_os("KEEP_MACHINE").is_some() {
            let Self { qemu, monitor, shell, console } = self;
            drop((monitor, shell));
            println!("{error:?}\nQEMU {} runs until Ctrl-C; its sockets are beside {}", qemu.pid(), console.display());
            let _ = tokio::signal::ctrl_c().await;
        }
        error
    }

    /// All that the serial console has shown.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.console).unwrap_or_default()).into()
    }

    /// Waits until the console has shown `text`.
    pub async fn shows(&self, text: &str) -> Result<()> {
        let seen = async || self.console().contains(text).then_some(()).context("it has not");
        patiently(&format!("the console shows {text:?}"), seen).await
    }

    /// Runs a QMP command.
    pub async fn monitor(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.monitor.send(&json!({"execute": command, "arguments": arguments}).to_string()).await?;
        loop {
            let mut answer: Value = serde_json::from_str(&self.monitor.next().await?)?;
            ensure!(answer.get("error").is_none(), "{command}: {answer}");
            if let Some(value) = answer.get_mut("return") {
                return Ok(value.take());
            }
        }
    }

    /// Leads a port on loopback to `address` in the machine's network.
    pub async fn forward(&mut self, port: &Port, address: &str) -> Result<()> {
        let line = format!("hostfwd_add net tcp:{}-{address}", port.address());
        let said = self.monitor("human-monitor-command", json!({"command-line": line})).await?;
        ensure!(said == "", "{said}");
        Ok(())
    }

    /// Runs a script on the device as root, and gives what it printed.
    pub async fn run(&mut self, script: &str) -> Result<String> {
        let mark = format!("mark-{:016x}", fastrand::u64(..));
        self.shell.send(&format!("echo; echo {mark}; ({script}\n) </dev/null; printf '\\n{mark} %s\\n' $?")).await?;
        while self.shell.next().await?.trim_end() != mark {}
        let mut printed = String::new();
        loop {
            let line = self.shell.next().await?;
            match line.strip_prefix(&mark).map(str::trim) {
                None => printed += &line,
                Some("0") => return Ok(printed.trim().into()),
                Some(status) => bail!("`{script}` ended with {status} on the device: {printed}"),
            }
        }
    }
}

impl Lines {
    async fn send(&mut self, line: &str) -> Result<()> {
        Ok(self.0.get_mut().write_all(format!("{line}\n").as_bytes()).await?)
    }

    async fn next(&mut self) -> Result<String> {
        let mut line = Vec::new();
        let length = timeout(SLOW, self.0.read_until(b'\n', &mut line)).await.context("the machine is silent")??;
        ensure!(length > 0, "QEMU has ended");
        Ok(String::from_utf8_lossy(&line).into())
    }
}
