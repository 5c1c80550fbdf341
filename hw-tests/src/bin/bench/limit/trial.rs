//! One side under one limit. A trial is a process with a network and a control plane of its own, so that several can
//! run side by side. It prints a line when it is ready, starts its changes when it reads one, and prints its result.

use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Stdio;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_hw_tests::bring_up_network;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::mpsc;

use super::subject::{START, Subject};
use super::workload::Workload;
use super::zram;
use crate::cgroup::Cgroup;
use crate::hosted::check_no_restarts;
use crate::lab::Lab;
use crate::options::Plan;
use crate::results::{Memory, Side, Trial, quantile};
use crate::units::MIB;

const READY: &str = "ready";
/// Changes at the load's pace that go unmeasured.
const WARM_UP: usize = 2;
/// The time between readings of a cgroup's swap and kills.
const WATCH: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub enum Operators {
    Ring(usize),
    Workload(PathBuf),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub operators: Operators,
    pub side: Side,
    pub limit_mib: Option<usize>,
    pub every: Duration,
    pub deadline: Duration,
    pub changes: usize,
    pub zram: Option<u32>,
}

/// A trial's process. Dropping it ends the trial, which then tidies up.
pub struct Running {
    child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    /// The result of one that never became ready.
    early: Option<String>,
}

impl Running {
    /// Starts a trial, and waits until it is ready or has failed.
    pub async fn start(order: &Order) -> Result<Self> {
        let mut command = Command::new("unshare");
        command.arg("--net").arg(env::current_exe()?).arg("--trial").arg(serde_json::to_string(order)?);
        // k3s needs a route out.
        command.args(env::args_os().skip(1)).env("HIBERNAL_CONTROL_PLANE", "kube-apiserver");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run unshare")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("both are piped")?;
        let mut output = BufReader::new(output).lines();
        let first = output.next_line().await?.context("a trial could not be set up, as shown above")?;
        Ok(Self { child, input, output, early: Some(first).filter(|line| line != READY) })
    }

    /// Has it make its changes.
    pub async fn finish(mut self) -> Result<Trial> {
        let result = match self.early {
            Some(result) => result,
            None => {
                // It may have failed while it waited, and then has its result ready.
                let _ = self.input.write_all(b"\n").await;
                self.output.next_line().await?.context("a trial broke off, as shown above")?
            }
        };
        self.child.wait().await?;
        Ok(serde_json::from_str(&result)?)
    }
}

/// The process's side.
pub async fn run(plan: &Plan, order: &str) -> Result<()> {
    let order: Order = serde_json::from_str(order)?;
    let (tell, mut input) = mpsc::unbounded_channel();
    thread::spawn(move || io::stdin().lines().try_for_each(|_| tell.send(())));
    bring_up_network().await?;
    let workload = match &order.operators {
        Operators::Workload(folder) => Some(Workload::read(folder)?),
        Operators::Ring(_) => None,
    };
    let lab = Lab::start(plan).await?;
    let cgroup = lab.cgroup()?.context("this scenario needs a memory cgroup")?;
    if order.side == Side::Zram {
        cgroup.allow_swap()?;
    }
    order.limit_mib.map(|limit| cgroup.limit(limit << 20)).transpose()?;

    let mut trial = Trial { limit_mib: order.limit_mib, ..Trial::default() };
    let mut samples = Vec::new();
    let attempt = async {
        let began = Instant::now();
        let start = async {
            match (&order.operators, &workload) {
                (_, Some(workload)) => Subject::workload(&lab, order.side, workload, &cgroup).await,
                (Operators::Ring(operators), _) => {
                    Subject::ring(&lab, order.side, *operators, Rc::clone(&cgroup)).await
                }
                (Operators::Workload(_), None) => unreachable!("it was read above"),
            }
        };
        let started = tokio::time::timeout(START, start).await;
        let mut subject = started.map_err(|_| anyhow!("it did not start within {START:?}"))??;
        trial.start_seconds = began.elapsed().as_secs_f64();
        println!("{READY}");
        input.recv().await.context("the benchmark has ended")?;
        tokio::select! {
            made = make_changes(&order, &lab, &mut subject, &cgroup, &mut trial.seconds, &mut samples) => made?,
            _ = input.recv() => bail!("the benchmark has ended"),
        }
        check_no_restarts(&lab).await
    };
    let outcome = tokio::select! {
        outcome = attempt => outcome,
        Err(error) = watch(&order, &cgroup) => Err(error),
    };
    trial.failure = outcome.err().map(|error| format!("{:.300}", format!("{error:#}").replace('\n', " ")));
    let median = |figure: fn(&Memory) -> f64| quantile(&samples.iter().map(figure).collect::<Vec<_>>(), 0.5);
    let cgroup = Some(median(|memory| memory.cgroup.unwrap_or_default()));
    trial.memory =
        samples.first().map(|_| Memory { pss: median(|it| it.pss), anonymous: median(|it| it.anonymous), cgroup });
    println!("{}", serde_json::to_string(&trial)?);
    Ok(())
}

/// Makes the changes at their pace, and samples memory between them. Stops as soon as more than 5% must be late.
async fn make_changes(
    order: &Order,
    lab: &Lab<'_>,
    subject: &mut Subject<'_>,
    cgroup: &Cgroup,
    seconds: &mut Vec<f64>,
    samples: &mut Vec<Memory>,
) -> Result<()> {
    let (began, mut rng) = (tokio::time::Instant::now(), fastrand::Rng::with_seed(1));
    for number in 0..WARM_UP + order.changes {
        let due = began + order.every * number as u32;
        tokio::time::sleep_until(due).await;
        // One that is not handled by the time of the next counts as taking that long.
        let patience = order.every.max(order.deadline * 2);
        let took = tokio::time::timeout(patience, subject.change(lab, number)).await.unwrap_or(Ok(patience))?;
        seconds.extend((number >= WARM_UP).then_some((took.as_secs_f64() * 1e3).round() / 1e3));
        let late = seconds.iter().filter(|&&seconds| seconds > order.deadline.as_secs_f64()).count();
        ensure!(late <= order.changes / 20, "{late} changes were late");
        if number + 1 < WARM_UP + order.changes {
            tokio::time::sleep_until(due + order.every.mul_f64(rng.f64() * 0.9)).await;
        }
        samples.push(subject.memory(cgroup)?);
    }
    Ok(())
}

/// Fails once the kernel has killed for lack of memory. Until then it keeps what zram holds for the cgroup within the
/// limit, which the kernel does not do by itself.
async fn watch(order: &Order, cgroup: &Cgroup) -> Result<Infallible> {
    loop {
        ensure!(cgroup.kills()? == 0, "a process was killed for lack of memory");
        if let (Side::Zram, Some(limit), Some(device)) = (order.side, order.limit_mib, order.zram) {
            let left = limit as f64 * MIB - cgroup.swapped()? * zram::ram_per_byte(device)?;
            ensure!(left > MIB, "zram alone fills the limit");
            // The kernel may not reclaim enough at once, and is asked again.
            let _ = cgroup.limit(left as usize);
        }
        tokio::time::sleep(WATCH).await;
    }
}
