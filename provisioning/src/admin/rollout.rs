//! `hibernal rollout`: a bundle or an OS update through canaries and batches.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use hibernal_base::Digest;
use hibernal_bundle::Contents;
use http::Method;
use kube::config::Kubeconfig;
use tokio::time::{Instant, sleep, timeout};

use super::plan::{Next, Policy, Progress, State};
use crate::cluster::{Cluster, Clusters};
use crate::fleet::{make_folder, read_json, write_json};
use crate::output::{Change, Output, Results};
use crate::remote::os::Update;
use crate::remote::push;
use crate::remote::upload::Source;
use crate::terminal::{self, explain, inert};

const PROBE: Duration = Duration::from_secs(10);
const PROBES_AT_ONCE: usize = 100;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long a device that was started in an earlier run may stay away before it counts as failed.
const RESTARTING: Duration = Duration::from_secs(30 * 60);

/// Take a bundle or an OS update through canaries and then batches of devices. Run it again to carry on
#[derive(clap::Args)]
pub struct Args {
    /// A bundle (.hib) or an OS update (.raucb)
    file: PathBuf,
    #[command(flatten)]
    policy: Policy,
    /// How long to wait for devices that are offline, once the others are done
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    wait: Duration,
    /// Try the devices that have failed again, and so end a halt
    #[arg(long)]
    retry: bool,
    /// For an OS update, do not wait for maintenance windows
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    output: Output,
}

enum Release {
    Bundle(Source, Box<Contents>),
    System(Update),
}

struct Rollout<'a> {
    clusters: &'a Clusters,
    kubeconfig: Kubeconfig,
    args: &'a Args,
    release: Release,
    contexts: Vec<String>,
    /// Where the progress is kept.
    path: PathBuf,
}

/// Runs the command.
pub async fn run(clusters: &Clusters, args: Args) -> Result<()> {
    ensure!(clusters.chooses_devices(), "choose the devices with -l, --context or --all-contexts");
    let fleet = clusters.fleet.open()?;
    let release = Release::read(&args.file).with_context(|| format!("cannot roll out {}", args.file.display()))?;
    let (kubeconfig, folder) = (clusters.load(Some(&fleet))?, fleet.top("rollouts"));
    let (contexts, path) = (clusters.select(&kubeconfig)?, folder.join(format!("{}.json", release.id())));
    make_folder(&folder)?;
    let lock = File::create(path.with_added_extension("lock")).context("cannot write in the fleet folder")?;
    lock.try_lock().ok().context("another hibernal is rolling this out; wait for it")?;

    let mut progress: Progress = read_json(&path)?;
    progress.0.retain(|_, state| !(args.retry && matches!(state, State::Failed(_))));
    let rollout = Rollout { clusters, kubeconfig, args: &args, release, contexts, path };
    let halt = rollout.go(&mut progress).await?;
    let change = |context: &String| {
        let outcome = match progress.0.get(context) {
            Some(State::Done(message) | State::Skipped(message)) => Ok(message.clone()),
            Some(State::Failed(cause)) => Err(anyhow::Error::msg(cause.clone())),
            _ if halt.is_some() => Err(anyhow::anyhow!("not tried")),
            _ => Err(anyhow::anyhow!("still offline; run this again to carry on")),
        };
        Change::new(format!("device/{context}"), outcome)
    };
    let printed = Results::one(rollout.contexts.iter().map(change).collect()).print_changes(args.output);
    match halt {
        Some(cause) => bail!("the rollout has halted: {cause}. Mend that and add --retry, or roll out a new version"),
        None => printed,
    }
}

impl Rollout<'_> {
    /// Gives the cause if it halts.
    async fn go(&self, progress: &mut Progress) -> Result<Option<String>> {
        let (mut online, mut idle_since, mut pause) = (Vec::new(), None, Duration::from_secs(2));
        loop {
            let size = match progress.next(self.args.policy) {
                Next::Halt(cause) => return Ok(Some(cause)),
                Next::Resume(started) => {
                    self.finish(progress, started).await?;
                    continue;
                }
                Next::Start(size) => size,
            };
            let waiting: Vec<_> = self.contexts.iter().filter(|it| !progress.0.contains_key(*it)).cloned().collect();
            if online.is_empty() {
                online = self.online(&waiting).await;
            }
            // They are asked again, since earlier batches may have taken hours.
            let batch = self.online(&Vec::from_iter(online.drain(..size.min(online.len())))).await;
            if !batch.is_empty() {
                terminal::note(&inert(&format!("starting {}", batch.join(", "))));
                progress.0.extend(batch.into_iter().map(|context| (context, State::Started)));
                write_json(&self.path, progress)?;
                idle_since = None;
            } else if online.is_empty() {
                if waiting.is_empty() {
                    return Ok(None);
                } else if idle_since.is_none() {
                    terminal::note(&inert(&format!("offline: {}", waiting.join(", "))));
                }
                let left = self.args.wait.saturating_sub(idle_since.get_or_insert_with(Instant::now).elapsed());
                if left.is_zero() {
                    return Ok(None);
                }
                sleep(pause.min(left)).await;
                pause = LONGEST_PAUSE.min(pause + pause / 4);
            }
        }
    }

    /// Takes these devices to their outcomes, and notes each as it comes.
    async fn finish(&self, progress: &mut Progress, started: Vec<String>) -> Result<()> {
        let count = started.len();
        let install = async |context: String| {
            let began = Instant::now();
            while !self.answers(&context).await && began.elapsed() < RESTARTING {
                sleep(PROBE).await;
            }
            let outcome = async { self.release.install(&self.connect(&context)?, self.args.now).await }.await;
            // One that falls silent may have been killed by the release, so it is not taken for offline.
            (context, outcome.unwrap_or_else(|error| State::Failed(explain(&error))))
        };
        let mut outcomes = std::pin::pin!(stream::iter(started).map(install).buffer_unordered(count));
        while let Some((context, state)) = outcomes.next().await {
            let word = if matches!(state, State::Failed(_)) { "has failed" } else { "is done" };
            progress.0.insert(context.clone(), state);
            write_json(&self.path, progress)?;
            let has_ended = |it: &&String| progress.0.get(*it).is_some_and(|state| *state != State::Started);
            let ended = self.contexts.iter().filter(has_ended).count();
            terminal::note(&inert(&format!("[{ended}/{}] {context} {word}", self.contexts.len())));
        }
        Ok(())
    }

    fn connect(&self, context: &str) -> Result<Cluster> {
        self.clusters.connect(&self.kubeconfig, context, true)
    }

    /// A refusal is an answer too, and is reported when the device has its turn.
    async fn answers(&self, context: &str) -> bool {
        let Ok(cluster) = self.connect(context) else { return true };
        let answer = timeout(PROBE, cluster.ask::<serde_json::Value>(Method::GET, "", Vec::new())).await;
        answer.is_ok_and(|answer| !answer.is_err_and(|error| error.may_pass()))
    }

    async fn online(&self, contexts: &[String]) -> Vec<String> {
        let probe = async |context: &String| self.answers(context).await.then(|| context.clone());
        let answers: Vec<_> = stream::iter(contexts).map(probe).buffered(PROBES_AT_ONCE).collect().await;
        answers.into_iter().flatten().collect()
    }
}

impl Release {
    fn read(file: &Path) -> Result<Self> {
        if file.extension().is_some_and(|end| end.eq_ignore_ascii_case(hibernal_bundle::os::EXTENSION)) {
            return Update::read(file).map(Self::System);
        }
        let (source, contents) = push::read(file)?;
        Ok(Self::Bundle(source, contents.context("it is a bare module; make a bundle of it")?.into()))
    }

    /// Names its progress.
    fn id(&self) -> String {
        let (name, version, digest): (_, String, Digest) = match self {
            Self::Bundle(source, it) => (it.index.name.clone(), it.index.version.to_string(), source.digest),
            Self::System(it) => (format!("os-{}", it.release.board), it.release.version.to_string(), it.blob.digest),
        };
        format!("{name}-{version}-{:.12}", digest.hex())
    }

    async fn install(&self, cluster: &Cluster, now: bool) -> Result<State> {
        match self {
            Self::System(update) => {
                let skipped = || State::Skipped("is of another board, or has a later version".into());
                Ok(update.roll_out(cluster, now).await?.map_or_else(skipped, State::Done))
            }
            Self::Bundle(source, contents) => {
                let index = &contents.index;
                // A push that was interrupted ends by itself.
                let installed = cluster.settled_bundle(&index.name).await.ok().and_then(|bundle| bundle.version);
                match installed.filter(|installed| *installed > index.version) {
                    Some(later) => Ok(State::Skipped(format!("has the later version {later}"))),
                    None => push::install(cluster, source, contents).await.map(State::Done),
                }
            }
        }
    }
}
