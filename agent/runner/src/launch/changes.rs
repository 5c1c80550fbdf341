//! Tells operators when a ConfigMap or Secret that they have mounted changes.
//!
//! One watch of each kind's metadata serves them all, from when the first such object is mounted.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Weak};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{ObjectMeta, PartialObjectMeta};
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::objects::{Kind, Reference};

/// An object's kind, namespace and name.
type Key = (Kind, String, String);

#[derive(Default)]
pub struct Changes {
    subscribers: Mutex<BTreeMap<Key, Vec<Weak<Notify>>>>,
    /// For each kind: someone has subscribed.
    wanted: [Notify; 2],
    stale: Notify,
}

impl Changes {
    /// Notifies `subscriber` whenever the object may have changed, for as long as it lives.
    pub fn subscribe(&self, namespace: &str, object: Reference<'_>, subscriber: &Arc<Notify>) {
        let mut all = self.subscribers.lock();
        all.retain(|_, subscribers| {
            subscribers.retain(|subscriber| subscriber.strong_count() > 0);
            !subscribers.is_empty()
        });
        all.entry((object.kind, namespace.into(), object.name.into())).or_default().push(Arc::downgrade(subscriber));
        self.wanted[object.kind as usize].notify_one();
    }

    /// Starts the watches afresh, since the datastore may be another.
    pub fn restart(&self) {
        self.stale.notify_waiters();
    }

    /// Watches for ever.
    pub async fn run(&self, client: &Client) {
        loop {
            let maps = Box::pin(self.watch::<ConfigMap>(Kind::ConfigMap, client));
            tokio::select! {
                _ = futures::future::join(maps, Box::pin(self.watch::<Secret>(Kind::Secret, client))) => {}
                () = self.stale.notified() => {}
            }
        }
    }

    async fn watch<K: Resource<DynamicType = ()> + Clone + Debug + Send + 'static>(&self, kind: Kind, client: &Client) {
        while !self.subscribers.lock().keys().any(|key| key.0 == kind) {
            self.wanted[kind as usize].notified().await;
        }
        let api = Api::<PartialObjectMeta<K>>::all(client.clone());
        let mut events = watcher(api, watcher::Config::default().page_size(100)).default_backoff().boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(object) | Event::Delete(object)) => self.changed(kind, Some(object.metadata)),
                Ok(Event::InitDone) => self.changed(kind, None),
                Ok(Event::Init | Event::InitApply(_)) => {}
                Err(error) => tracing::debug!("cannot watch {kind:?}s: {}", hibernal_api::cause(&error)),
            }
        }
    }

    /// With no object, any of the kind may have changed.
    fn changed(&self, kind: Kind, object: Option<ObjectMeta>) {
        let key = object.map(|it| (kind, it.namespace.unwrap_or_default(), it.name.unwrap_or_default()));
        let is_meant = |other: &Key| key.as_ref().map_or(other.0 == kind, |key| key == other);
        let all = self.subscribers.lock();
        let subscribers = all.iter().filter(|(key, _)| is_meant(key)).flat_map(|(_, subscribers)| subscribers);
        subscribers.filter_map(Weak::upgrade).for_each(|subscriber| subscriber.notify_one());
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_change_reaches_those_who_mounted_the_object_and_a_new_list_all_of_its_kind() {
        let changes = Changes::default();
        let mounted = [(Kind::Secret, "a"), (Kind::Secret, "a"), (Kind::Secret, "b"), (Kind::ConfigMap, "a")];
        let subscribers = mounted.map(|(kind, namespace)| {
            let subscriber = Arc::default();
            changes.subscribe(namespace, Reference { kind, name: "x", optional: None }, &subscriber);
            subscriber
        });
        let told = || subscribers.each_ref().map(|it| it.notified().now_or_never().is_some());
        let object = ObjectMeta { namespace: Some("a".into()), name: Some("x".into()), ..ObjectMeta::default() };
        changes.changed(Kind::Secret, Some(object));
        assert_eq!(told(), [true, true, false, false]);
        changes.changed(Kind::Secret, None);
        assert_eq!(told(), [true, true, true, false]);
    }
}
