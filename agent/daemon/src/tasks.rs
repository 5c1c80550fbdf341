//! The tasks that live as long as the daemon. If one ends, the daemon must not go on looking healthy.

use anyhow::anyhow;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;

#[derive(Default)]
pub struct Tasks(FuturesUnordered<BoxFuture<'static, anyhow::Error>>);

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let task = tokio::spawn(task);
        self.0.push(Box::pin(async move {
            task.await.map_or_else(|panic| anyhow!("{name} failed: {panic}"), |()| anyhow!("{name} has ended"))
        }));
    }

    /// Waits until one panics or returns.
    pub async fn failure(&mut self) -> anyhow::Error {
        self.0.next().await.expect("tasks were started")
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_task_that_panics_or_returns_is_named() {
        let mut tasks = super::Tasks::default();
        tasks.spawn("one", std::future::pending());
        tasks.spawn("two", async { panic!("on purpose") });
        assert!(tasks.failure().await.to_string().starts_with("two failed"));
        tasks.spawn("three", async {});
        assert_eq!(tasks.failure().await.to_string(), "three has ended");
    }
}
