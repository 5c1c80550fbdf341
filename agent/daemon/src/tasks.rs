//! The tasks that live as long as the daemon. If one panics, the daemon must not go on looking healthy.

use anyhow::anyhow;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;

#[derive(Default)]
pub struct Tasks(FuturesUnordered<BoxFuture<'static, anyhow::Result<()>>>);

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let task = tokio::spawn(task);
        self.0.push(Box::pin(async move { task.await.map_err(|panic| anyhow!("{name} failed: {panic}")) }));
    }

    /// Waits for a panic. A task that returns has done its job.
    pub async fn failure(&mut self) -> anyhow::Error {
        while let Some(ended) = self.0.next().await {
            if let Err(error) = ended {
                return error;
            }
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_panic_is_named_and_a_return_is_not() {
        let mut tasks = super::Tasks::default();
        tasks.spawn("one", async {});
        tasks.spawn("two", async { panic!("on purpose") });
        assert!(tasks.failure().await.to_string().starts_with("two failed"));
    }
}
