//! Restarts workloads when their ConfigMaps or Secrets change.
//!
//! It watches only labelled workloads, and only the metadata of configuration. What it has seen is recorded on each
//! workload, so it also notices changes that were made while it was not running.

mod config;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::time::Duration;

use futures::stream::{self, LocalBoxStream, StreamExt};
use kube::api::{DynamicObject, PartialObjectMeta};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, timeout_at};

use crate::workload::{LABEL, RECORD, Workload, resource};

/// Changes that come this close together make one restart.
const GATHER: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
const PAGE: u32 = 100;

/// What matters of a workload. Its status changes far more often.
#[derive(PartialEq)]
struct Known {
    uses: BTreeSet<String>,
    record: Option<String>,
}

#[derive(Default)]
struct State {
    workloads: BTreeMap<Workload, Known>,
    /// The workloads to look at, when, and how often that has failed in a row.
    due: BTreeMap<Workload, (Instant, u32)>,
}

enum News {
    Workload(&'static str, Event<DynamicObject>),
    Config(&'static str, Event<PartialObjectMeta<DynamicObject>>),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = hibernal_operator::client().await?;
    let mut news = stream::select_all(watches(&client));
    let mut state = State::default();
    loop {
        let next = state.due.iter().min_by_key(|(_, (at, _))| *at).map(|(workload, due)| (workload.clone(), *due));
        let heard = match next {
            Some((workload, (at, failures))) if at <= Instant::now() => {
                state.due.remove(&workload);
                if let Err(error) = workload.update(&client).await {
                    eprintln!("cannot update {workload}: {error}");
                    let pause = LONGEST_RETRY.min(GATHER * (1 << failures.min(10)));
                    state.due.insert(workload, (Instant::now() + pause, failures + 1));
                }
                continue;
            }
            Some((_, (at, _))) => match timeout_at(at, news.next()).await {
                Ok(heard) => heard,
                Err(_) => continue,
            },
            None => news.next().await,
        };
        match heard.ok_or("the watches have ended")? {
            Ok(news) => state.hear(news),
            Err(error) => eprintln!("{error}"),
        }
    }
}

fn watches(client: &Client) -> Vec<LocalBoxStream<'static, kube::runtime::watcher::Result<News>>> {
    let all = Config::default().page_size(PAGE);
    let workloads = workload::KINDS.map(|kind| {
        let events =
            watcher(Api::all_with(client.clone(), &resource(kind)), all.clone().labels(&format!("{LABEL}=true")));
        events.default_backoff().map(move |event| Ok(News::Workload(kind, event?))).boxed_local()
    });
    let configuration = config::KINDS.map(|kind| {
        let events = watcher(Api::all_with(client.clone(), &resource(kind)), all.clone());
        events.default_backoff().map(move |event| Ok(News::Config(kind, event?))).boxed_local()
    });
    workloads.into_iter().chain(configuration).collect()
}

impl State {
    fn hear(&mut self, news: News) {
        let name = |kind, object: &DynamicObject| Workload {
            namespace: object.namespace().unwrap_or_default(),
            kind,
            name: object.name_any(),
        };
        match news {
            News::Workload(kind, Event::Init) => self.workloads.retain(|workload, _| workload.kind != kind),
            News::Workload(kind, Event::InitApply(object) | Event::Apply(object)) => {
                let uses = config::used_by(&object.data["spec"]["template"]["spec"]);
                let known = Known { uses, record: object.annotations().get(RECORD).cloned() };
                let workload = name(kind, &object);
                if self.workloads.get(&workload) != Some(&known) {
                    // Until there is a record a change would be missed, so the first one does not wait.
                    let pause = if known.record.is_some() { GATHER } else { Duration::ZERO };
                    self.due.entry(workload.clone()).or_insert((Instant::now() + pause, 0));
                    self.workloads.insert(workload, known);
                }
            }
            News::Workload(kind, Event::Delete(object)) => drop(self.workloads.remove(&name(kind, &object))),
            News::Config(kind, Event::InitApply(object) | Event::Apply(object)) => {
                let (namespace, changed) =
                    (object.namespace().unwrap_or_default(), format!("{kind}/{}", object.name_any()));
                let soon = Instant::now() + GATHER;
                for (workload, known) in &self.workloads {
                    if workload.namespace == namespace && known.uses.contains(&changed) {
                        let (at, _) = self.due.entry(workload.clone()).or_insert((soon, 0));
                        *at = soon.min(*at);
                    }
                }
            }
            News::Workload(_, Event::InitDone) | News::Config(..) => {}
        }
    }
}
