//! `hibernal device`: diagnosis that works while Kubernetes does not.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_config::sealed::{self, Purpose};
use hibernal_config::signed::{EXTENSION, Envelope, Request};
use http::Method;
use serde_json::Value;

use super::host::{Host, Targets, Which};
use crate::cluster::Clusters;
use crate::fleet::Fleet;
use crate::fleet::keyring::Keyring;
use crate::output::{bytes, span, table};
use crate::{bundle, terminal};

const LARGEST_SUPPORT_BUNDLE: u64 = 256 << 20;

/// Look at a device or restart it, through its API server or else its rescue port
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show its release, addresses and health
    Status(Which),
    /// Print the end of the system's log
    Logs {
        /// Only the lines of this systemd unit, such as k3s or hibernald
        #[arg(short, long)]
        unit: Option<String>,
        /// How many lines, up to 10000
        #[arg(long, value_name = "LINES", default_value_t = 200)]
        tail: u32,
        /// Those of the boot before this one
        #[arg(short, long)]
        previous: bool,
        #[command(flatten)]
        which: Which,
    },
    /// Print the metrics of its hibernald
    Metrics(Which),
    /// Restart it
    Reboot(Which),
    /// Write a signed request for a support bundle, for a device with no network
    SupportRequest {
        /// The top of a USB stick
        #[arg(long, value_name = "FOLDER")]
        stick: PathBuf,
        #[command(flatten)]
        which: Which,
    },
    /// Decrypt the support bundle that a device has put on the stick
    SupportOpen {
        /// The bundle
        #[arg(value_name = "FILE.hibsup")]
        file: PathBuf,
        /// The archive to write [default: DEVICE-support-TIME.tar.gz]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
}

/// Runs the subcommand.
pub async fn run(clusters: &Clusters, Args { command }: Args) -> Result<()> {
    let fleet = clusters.fleet.open();
    let targets = |which: &Which| Targets::new(clusters, fleet.as_ref().ok(), &which.devices, &which.reach);
    let print = async |which: &Which, path: &str| {
        let get = async |host: &Host| Ok(host.ask(Method::GET, path, "").await?.0);
        targets(which)?.each(get).await.print(which.output, |text| text.trim_end().into())
    };
    match command {
        Command::Status(which) => {
            targets(&which)?.each(async |host| Ok(host.get("status").await?.0)).await.print(which.output, describe)
        }
        Command::Logs { unit, tail, previous, which } => {
            let mut query = url::form_urlencoded::Serializer::new(format!("tailLines={tail}&previous={previous}"));
            print(&which, &format!("logs?{}", query.extend_pairs(unit.map(|unit| ("unit", unit))).finish())).await
        }
        Command::Metrics(which) => print(&which, "metrics").await,
        Command::Reboot(which) => {
            let reboot = async |host: &Host| {
                let asked = host.ask(Method::POST, "reboot", "").await;
                Ok(host.report(asked.map(|_| "restarts in a few seconds".into())))
            };
            targets(&which)?.each(reboot).await.print_changes(which.output)
        }
        Command::SupportRequest { stick, which } => {
            let fleet = clusters.fleet.open()?;
            let write = async |host: &Host| {
                let (record, file) =
                    (fleet.flashed(&host.name)?, stick.join(format!("{}-support.{EXTENSION}", host.name)));
                let keys = Keyring(&fleet).update_keys(&record.update_certificates)?;
                bundle::replace(&file, Envelope::sign(&record, &Request::Support, &keys)?.to_json().as_bytes())?;
                Ok(host.report(Ok(format!("has its request in {}", file.display()))))
            };
            targets(&which)?.each(write).await.print_changes(which.output)
        }
        Command::SupportOpen { file, out } => open(&clusters.fleet.open()?, &file, out),
    }
}

fn describe(status: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let list = |field: &str| hibernal_api::items(&status[field]).map(text).collect::<Vec<_>>();
    let number = |field: &str| status[field].as_u64().unwrap_or_default();
    let problems = Some(list("problems")).filter(|found| !found.is_empty()).unwrap_or(vec!["ok".into()]);
    let rows = [
        ("Name:", text(&status["name"])),
        ("Release:", text(&status["release"])),
        ("Address:", list("addresses").join(" ")),
        ("Clock:", text(&status["time"])),
        ("Up for:", span(Duration::from_secs(number("uptimeSeconds")))),
        ("Kubernetes:", text(&status["kubernetes"])),
        ("hibernald:", text(&status["hibernald"])),
        ("Free on disk:", bytes(number("dataAvailableBytes"))),
        ("Last sideload:", text(&status["sideload"])),
    ];
    let health =
        problems.into_iter().enumerate().map(|(place, problem)| (if place == 0 { "Health:" } else { "" }, problem));
    table(rows.into_iter().chain(health).map(|(label, value)| vec![label.to_owned(), value]))
}

fn open(fleet: &Fleet, file: &Path, out: Option<PathBuf>) -> Result<()> {
    hibernal_bundle::Blob::of_file(file, LARGEST_SUPPORT_BUNDLE)?;
    let sealed = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let opened =
        fleet.devices()?.into_iter().find_map(|it| Some((sealed::open(&it, Purpose::Support, &sealed)?, it.name)));
    let (archive, name) =
        opened.with_context(|| format!("{} is damaged, or is from no device of this fleet", file.display()))?;
    let usual = || format!("{name}-support-{}.tar.gz", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ")).into();
    let out: PathBuf = out.unwrap_or_else(usual);
    ensure!(!out.exists(), "{} exists; name another file with --out", out.display());
    hibernal_base::file::write_atomically(&out, &archive)?;
    terminal::note("It has the device's passwords and what its operators have printed.");
    terminal::print(&out.display().to_string())
}
