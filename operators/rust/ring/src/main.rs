//! The ring operator: copies each `TestResource` from one namespace to another.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `IN_NAMESPACE` | The namespace to watch |
//! | `OUT_NAMESPACE` | Where to apply each object's name and spec |
//! | `HEAP_MIB` | Ballast to hold and to check on every reconcile; none by default |
//! | `REQUEUE_SECS` | Reconcile each object again after this long; never by default |

mod ballast;
#[cfg(not(target_os = "wasi"))]
mod native;

use std::error::Error;
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::time::Duration;
use std::{env, future};

use futures::StreamExt;
#[cfg(target_os = "wasi")]
use hibernal_operator::client_with;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::{Action, Controller};
use kube::runtime::utils::Backoff;
use kube::runtime::watcher;
use kube::{Api, CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::ballast::Ballast;
#[cfg(not(target_os = "wasi"))]
use crate::native::client_with;

/// The pause after a failed apply or watch.
const RETRY: Duration = Duration::from_secs(1);

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "ring.hibernal.dev", version = "v1", kind = "TestResource", namespaced, schema = "disabled")]
struct TestResourceSpec {
    #[serde(default)]
    nonce: i64,
}

struct Context {
    output: Api<TestResource>,
    ballast: Ballast,
    requeue: Option<Duration>,
}

/// Retries a watch at a constant pace. kube's default would stay away for up to a minute after an outage.
struct Steady;

impl Iterator for Steady {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(RETRY)
    }
}

impl Backoff for Steady {
    fn reset(&mut self) {}
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // Tests rewrite the digits in the built module to get distinct modules.
    println!("HIBERNAL-RING-ID-0000");
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<(), Box<dyn Error>> {
    let (input, output) = (namespace("IN_NAMESPACE")?, namespace("OUT_NAMESPACE")?);
    let heap = usize::try_from(u64::from(number("HEAP_MIB")?) << 20).map_err(|_| "HEAP_MIB is too large")?;
    let requeue = Some(Duration::from_secs(number("REQUEUE_SECS")?.into())).filter(|period| !period.is_zero());

    let mut config = hibernal_operator::config().await?;
    // The controller retries by itself, and sooner after a long outage than the client would.
    config.default_retry = false;
    let client = client_with(config)?;

    let context = Context { output: Api::namespaced(client.clone(), &output), ballast: Ballast::new(heap), requeue };
    Controller::new(Api::namespaced(client, &input), watcher::Config::default())
        .trigger_backoff(Steady)
        .run(reconcile, |_, _, _| Action::requeue(RETRY), Arc::new(context))
        .for_each(|outcome| {
            if let Err(error) = outcome {
                let cause = error.source().map(ToString::to_string).unwrap_or_default();
                eprintln!("{error}: {cause}");
            }
            future::ready(())
        })
        .await;
    Ok(())
}

async fn reconcile(object: Arc<TestResource>, context: Arc<Context>) -> kube::Result<Action> {
    if !context.ballast.is_intact() {
        eprintln!("error: the ballast is damaged");
        process::exit(1);
    }
    let name = object.name_any();
    let copy = TestResource::new(&name, object.spec.clone());
    context.output.patch(&name, &PatchParams::apply("ring").force(), &Patch::Apply(copy)).await?;
    Ok(context.requeue.map_or_else(Action::await_change, Action::requeue))
}

fn namespace(variable: &str) -> Result<String, String> {
    env::var(variable).ok().filter(|name| !name.is_empty()).ok_or_else(|| format!("set {variable} to a namespace"))
}

/// A variable's value, or 0 if it is absent or empty.
fn number(variable: &str) -> Result<u32, String> {
    match env::var(variable).unwrap_or_default().as_str() {
        "" => Ok(0),
        text => text.parse().map_err(|_| format!("{variable} must be a whole number, and is {text:?}")),
    }
}
