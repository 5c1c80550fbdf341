//! Keeps a ConfigMap for each Greeting.

mod greeting;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::{Action, Controller};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::greeting::{Greeting, MANAGED_BY, OPERATOR};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = hibernal_operator::client().await?;
    // Watching only its own ConfigMaps lets the operator sleep through changes to others.
    let own = watcher::Config::default().labels(&format!("{MANAGED_BY}={OPERATOR}"));
    Controller::new(Api::<Greeting>::all(client.clone()), watcher::Config::default())
        .owns(Api::<ConfigMap>::all(client.clone()), own)
        .run(reconcile, |_, _, _| Action::requeue(Duration::from_secs(5)), Arc::new(client))
        .for_each(async |outcome| match outcome {
            Ok((greeting, _)) => println!("reconciled {greeting}"),
            Err(error) => eprintln!("{error}: {}", error.source().map(ToString::to_string).unwrap_or_default()),
        })
        .await;
    Ok(())
}

async fn reconcile(greeting: Arc<Greeting>, client: Arc<Client>) -> kube::Result<Action> {
    let namespace = greeting.namespace().unwrap_or_default();
    let config_maps = Api::<ConfigMap>::namespaced((*client).clone(), &namespace);
    let greetings = Api::<Greeting>::namespaced((*client).clone(), &namespace);

    let wanted = greeting.config_map();
    config_maps.patch(&wanted.name_any(), &PatchParams::apply(OPERATOR).force(), &Patch::Apply(&wanted)).await?;

    let status = json!({"status": greeting.new_status()});
    greetings.patch_status(&greeting.name_any(), &PatchParams::default(), &Patch::Merge(status)).await?;
    Ok(Action::await_change())
}
