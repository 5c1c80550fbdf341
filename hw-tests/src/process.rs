//! Child processes that cannot outlive the harness, and loopback ports for them.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::eventually;

/// A running program whose output goes to a file. Dropping it kills the program.
pub struct Process {
    child: Child,
    log: PathBuf,
    _parent: ParentThread,
}

impl Process {
    /// Starts `command`, appending its standard output and error to `log`.
    pub fn spawn(mut command: Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        // In a group of its own, Ctrl-C reaches only the harness, which then stops things in order.
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let (child, _parent) = spawn_tethered(command)?;
        Ok(Self { child, log: log.to_owned(), _parent })
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Waits for the program to end.
    pub async fn ended(&mut self) -> Result<ExitStatus> {
        eventually("a process to end", async || self.child.try_wait()?.context("it still runs")).await
    }

    /// Waits until `probe` succeeds. Fails at once, with the end of the log, if the program ends first.
    pub async fn serving(&mut self, what: &str, mut probe: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        let outcome = eventually(what, async || match self.child.try_wait()? {
            Some(status) => Ok(Some(status)),
            None => probe().await.map(|()| None),
        });
        match outcome.await {
            Ok(None) => Ok(()),
            Ok(Some(status)) => bail!("{what} ended with {status}:\n{}", tail(&self.log)),
            Err(error) => bail!("{error:#}:\n{}", tail(&self.log)),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either call fails only if the child has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs `command` to its end and returns what it printed. A failure carries its standard error.
pub async fn output(mut command: Command) -> Result<String> {
    let described = format!("{command:?}");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let (child, _parent) = spawn_tethered(command)?;
    let output = tokio::task::spawn_blocking(|| child.wait_with_output()).await??;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{described} ended with {}: {errors}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The text of a log file.
pub(crate) fn read_log(log: &Path) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned()
}

/// The last lines of a log file, cut to a readable width.
pub(crate) fn tail(log: &Path) -> String {
    let text = read_log(log);
    let lines: Vec<String> = text.lines().rev().take(60).map(|line| format!("{line:.400}")).collect();
    lines.into_iter().rev().collect::<Vec<_>>().join("\n")
}

/// Keeps alive the thread that started a child. The kernel kills the child when that thread ends.
type ParentThread = mpsc::Sender<()>;

/// Starts a child that dies with this process, in the namespaces of the calling thread.
fn spawn_tethered(mut command: Command) -> Result<(Child, ParentThread)> {
    // SAFETY: the closure makes one system call and allocates nothing, so it is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let program = command.get_program().to_owned();
    let (reply, answer) = mpsc::channel();
    let (parent, dropped) = mpsc::channel();
    thread::spawn(move || {
        reply.send(command.spawn()).expect("the caller waits for its answer");
        while dropped.recv().is_ok() {}
    });
    let child = answer.recv()?.with_context(|| format!("cannot start {}", program.display()))?;
    Ok((child, parent))
}

/// A free loopback port, which no other user of this harness takes until it is dropped.
///
/// It lies below the ephemeral range, so it stays free while its server restarts. The port above it is reserved too,
/// because k3s takes that one for itself.
pub struct Port {
    number: u16,
    _claim: UnixDatagram,
}

impl Port {
    /// Reserves a port.
    pub fn reserve() -> Result<Self> {
        for _ in 0..1000 {
            let number = fastrand::u16(10_000..15_000) * 2;
            let name = net::SocketAddr::from_abstract_name(format!("hibernal-test-port-{number}"))?;
            if let Ok(claim) = UnixDatagram::bind_addr(&name)
                && [number, number + 1].iter().all(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
            {
                return Ok(Self { number, _claim: claim });
            }
        }
        bail!("no loopback port is free between 20000 and 30000")
    }

    /// The port with the address 127.0.0.1.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
