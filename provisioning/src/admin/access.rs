//! `hibernal access`: people's roles, and revoking people and nodes.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hibernal_config::{AccessRole, Config, Role};
use kube::config::Kubeconfig;
use serde::Serialize;

use super::change::{Delivery, Edit};
use super::host::Targets;
use crate::cluster::Clusters;
use crate::fleet::Fleet;
use crate::fleet::grants::{Grant, Grants};
use crate::fleet::kubeconfig::{self, Holder};
use crate::output::{Output, Results};
use crate::{keygen, terminal};

/// Begins the user in a person's certificates. Their name and the time of the grant follow.
const PERSON: &str = "hibernal:person:";

/// Grant people a role on devices, and revoke people and nodes
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Write a person's kubeconfig, and give them a role on every device or those that flags choose
    Grant {
        /// The person's name, or a program's
        #[arg(value_parser = parse_person)]
        name: String,
        /// What they may do
        #[arg(long, value_parser = PossibleValuesParser::new(["viewer", "operator", "admin"]).try_map(|role| serde_json::from_value::<AccessRole>(role.into())))]
        role: AccessRole,
        /// The kubeconfig to write [default: NAME.kubeconfig]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// How long it works
        #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = humantime::parse_duration)]
        valid_for: Duration,
        #[command(flatten)]
        delivery: Delivery,
    },
    /// List the grants and revocations, and the servers that have yet to be told
    Ls(Output),
    /// Take all rights from a person, or from one node's daemon. Run it again for servers that were away
    Revoke {
        /// The person's name, or with --node the agent's
        name: String,
        /// Revoke a node. Its name cannot be used again
        #[arg(long)]
        node: bool,
        #[command(flatten)]
        delivery: Delivery,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    name: String,
    /// A role, `revoked` or `revoked node`.
    role: String,
    clusters: BTreeSet<String>,
    expires: Option<jiff::Timestamp>,
    /// The servers that have yet to be told.
    pending_on: Vec<String>,
}

fn parse_person(text: &str) -> Result<String, &'static str> {
    let is_plain = text.len() <= 64 && hibernal_base::name::is_made_of(text, "-_.@") && !text.starts_with(['-', '.']);
    is_plain.then(|| text.to_owned()).ok_or("use up to 64 letters, digits, '-', '_', '.' and '@'")
}

fn person_of(user: &str) -> Option<&str> {
    Some(user.strip_prefix(PERSON)?.rsplit_once(':')?.0)
}

/// Runs the subcommand.
pub async fn run(clusters: &Clusters, Args { command }: Args) -> Result<()> {
    let fleet = clusters.fleet.open()?;
    match command {
        Command::Ls(output) => {
            Results::one(rows(&fleet)?).print_table(output, "Nobody has been granted a role.", cells)
        }
        Command::Grant { name, role, out, valid_for, delivery } => {
            let mut targets = Targets::or_all(clusters, &fleet, &delivery.reach)?;
            let servers = servers_of(&fleet, &targets.names)?;
            ensure!(!servers.is_empty(), "the fleet has no devices; make one with `hibernal flash`");
            let (now, out) = (jiff::Timestamp::now(), out.unwrap_or_else(|| format!("{name}.kubeconfig").into()));
            let user = format!("{PERSON}{name}:{}", now.as_millisecond());
            let text = issue(&fleet, &servers, &Holder { user: &user, group: None, valid_for })?;
            let firsts = servers.iter().map(|server| Ok(fleet.founder(server)?.name)).collect::<Result<_>>()?;
            Grants::edit(&fleet, |grants| {
                let advice = "revoke that first, or run `hibernal config apply` for a server that was away";
                ensure!(!grants.people.contains_key(&name), "{name} has a grant already; {advice}");
                keygen::create(&out, &text, 0o600)?;
                grants
                    .people
                    .insert(name.clone(), Grant { user, role, clusters: firsts, expires: now.checked_add(valid_for)? });
                Ok(())
            })?;
            terminal::note(&format!("The kubeconfig of {name} is {}.", out.display()));
            targets.names = servers.into_iter().map(|server| server.name).collect();
            tell(&fleet, &targets, &delivery).await
        }
        Command::Revoke { name, node, delivery } => {
            let mut targets = Targets::or_all(clusters, &fleet, &delivery.reach)?;
            let concerned = if node { revoke_node(&fleet, &name)? } else { revoke_person(&fleet, &name)? };
            targets.names.retain(|target| concerned.contains(target));
            tell(&fleet, &targets, &delivery).await
        }
    }
}

/// Every server of the clusters that these devices are in.
fn servers_of(fleet: &Fleet, names: &[String]) -> Result<Vec<Config>> {
    let mut servers = Vec::new();
    for name in names {
        let device = fleet.flashed(name)?;
        servers.extend(if device.role == Role::Single { vec![device] } else { fleet.members(&device)? });
    }
    servers.retain(|member| member.role != Role::Agent);
    servers.sort_by(|one, other| one.name.cmp(&other.name));
    servers.dedup_by(|one, other| one.name == other.name);
    Ok(servers)
}

fn issue(fleet: &Fleet, servers: &[Config], holder: &Holder) -> Result<String> {
    let mut all = Kubeconfig::default();
    for server in servers {
        let url = kubeconfig::server_in(&fleet.path(&server.name, kubeconfig::FILE));
        all = all.merge(serde_json::from_str(&kubeconfig::issue(fleet, server, url.as_ref(), holder)?)?)?;
    }
    Ok(serde_json::to_string_pretty(&all)? + "\n")
}

/// Gives the servers to tell, as does the next.
fn revoke_person(fleet: &Fleet, name: &str) -> Result<Vec<String>> {
    let grant = Grants::edit(fleet, |grants| Ok(grants.people.remove(name)))?;
    let mut holders = fleet.devices()?;
    holders.retain(|device| device.access.people.keys().any(|user| person_of(user) == Some(name)));
    ensure!(grant.is_some() || !holders.is_empty(), "{name:?} has no grant; see `hibernal access ls`");
    let firsts = grant.into_iter().flat_map(|grant| grant.clusters).filter(|first| fleet.names().contains(first));
    holders.extend(servers_of(fleet, &Vec::from_iter(firsts))?);
    Ok(holders.into_iter().map(|server| server.name).collect())
}

fn revoke_node(fleet: &Fleet, name: &str) -> Result<Vec<String>> {
    ensure!(
        fleet.flashed(name)?.role == Role::Agent,
        "{name} is a server, which can issue itself any certificate; flash it with --replace --new-keys"
    );
    let servers = servers_of(fleet, &[name.into()])?;
    Grants::edit(fleet, |grants| Ok(grants.revoked_nodes.insert(name.into())))?;
    Ok(servers.into_iter().map(|server| server.name).collect())
}

async fn tell(fleet: &Fleet, targets: &Targets<'_>, delivery: &Delivery) -> Result<()> {
    let grants = Grants::of(fleet)?;
    let wanted = |record: &Config| Ok(Config { access: grants.access(fleet, record)?, ..record.clone() });
    delivery.run(fleet, targets, Edit { names: &["access"], keep: true, server: None, wanted: &wanted }).await
}

fn rows(fleet: &Fleet) -> Result<Vec<Row>> {
    let (grants, devices, mut rows) = (Grants::of(fleet)?, fleet.devices()?, Vec::new());
    let pending = |firsts: Vec<String>, is_told: &dyn Fn(&Config) -> bool| {
        let known: Vec<_> = firsts.into_iter().filter(|first| devices.iter().any(|it| it.name == *first)).collect();
        let servers = servers_of(fleet, &known).unwrap_or_default();
        Vec::from_iter(servers.into_iter().filter(|server| !is_told(server)).map(|server| server.name))
    };
    for (name, Grant { user, role, clusters, expires }) in grants.people.clone() {
        let pending_on =
            pending(clusters.iter().cloned().collect(), &|server| server.access.people.contains_key(&user));
        rows.push(Row { name, role: role.to_string(), clusters, expires: Some(expires), pending_on });
    }
    let revoked = |name: &str, role: &str, pending_on| Row {
        name: name.into(),
        role: role.into(),
        clusters: BTreeSet::new(),
        expires: None,
        pending_on,
    };
    let users: BTreeSet<_> = devices.iter().flat_map(|device| device.access.people.keys()).collect();
    for user in users.into_iter().filter(|user| grants.people.values().all(|grant| grant.user != **user)) {
        let holders = devices.iter().filter(|device| device.access.people.contains_key(user));
        rows.push(revoked(person_of(user).unwrap_or(user), "revoked", holders.map(|it| it.name.clone()).collect()));
    }
    for node in &grants.revoked_nodes {
        let is_told = |server: &Config| server.access.nodes.as_ref().is_some_and(|nodes| !nodes.contains(node));
        rows.push(revoked(node, "revoked node", pending(vec![node.clone()], &is_told)));
    }
    Ok(rows)
}

fn cells(row: &Row) -> Vec<(&'static str, String)> {
    let list = |names: Vec<String>| if names.is_empty() { "-".into() } else { names.join(", ") };
    vec![
        ("NAME", row.name.clone()),
        ("ROLE", row.role.clone()),
        ("EXPIRES", row.expires.map_or("-".into(), |time| time.strftime("%F").to_string())),
        ("NOT YET TOLD", list(row.pending_on.clone())),
        ("CLUSTERS", list(row.clusters.iter().cloned().collect())),
    ]
}
