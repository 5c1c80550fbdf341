//! What gets past the fence.

use std::sync::Arc;

use anyhow::Result;
use futures::future::BoxFuture;
use hibernal_gateway::{Fence, Gateway, Timing, Upstream};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{connect, exchange, run};

/// The tenure, and whether a write is confirmed.
#[derive(Clone)]
struct Switch(Arc<Mutex<(Option<u64>, bool)>>);

impl Fence for Switch {
    fn tenure(&self) -> Option<u64> {
        self.0.lock().0
    }

    fn confirm(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(async { if self.0.lock().1 { Ok(()) } else { Err("not confirmed".into()) } })
    }
}

#[test]
fn a_write_needs_the_tenure_that_its_gateway_began_in_up_to_its_last_byte() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let switch = Switch(Arc::new((Some(1), true).into()));
        let upstream = Upstream::new(&cluster.config(), cluster.client())?.fenced(switch.clone());
        let path = scene.path("configmaps");
        let create = |name: &str, padding: usize| {
            let body = format!(r#"{{"metadata": {{"name": "{name}"}}{}}}"#, " ".repeat(padding));
            format!("POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        };
        let list = format!("GET {path} HTTP/1.1\r\nConnection: close\r\n\r\n");
        let old = Gateway::open(upstream.clone(), scene.identity(), drop).await?;
        assert!(exchange(&old, create("first", 0)).await?.starts_with("HTTP/1.1 201"));

        // A lone node that cannot tell whether it is still alone reads on.
        *switch.0.lock() = (Some(1), false);
        assert!(exchange(&old, create("unconfirmed", 0)).await?.contains("not confirmed"));
        assert!(exchange(&old, &list).await?.starts_with("HTTP/1.1 200") && !old.is_fenced());

        // Too long to be buffered, so all but its end is on the way when the tenure runs out.
        *switch.0.lock() = (Some(1), true);
        let (request, mut guest) = (create("halfway", 1 << 20), connect(&old));
        guest.write_all(&request.as_bytes()[..request.len() - 1]).await?;
        *switch.0.lock() = (Some(2), true);
        // This fails if the gateway has given up already.
        let _ = guest.write_all(b"}").await;
        guest.read_to_end(&mut Vec::new()).await?;
        assert!(exchange(&old, create("late", 0)).await?.contains("lost its Lease") && old.is_fenced());

        let new = Gateway::open(upstream, scene.identity(), drop).await?;
        assert!(exchange(&new, create("second", 0)).await?.starts_with("HTTP/1.1 201"));
        let names =
            cluster.kubectl(&["get", "configmaps", "-n", &scene.namespace, "-o=jsonpath={..metadata.name}"]).await?;
        assert_eq!(names, "first second");
        Ok(())
    })
}
