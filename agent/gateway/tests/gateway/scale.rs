//! What guests cost the host, and each other.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use anyhow::{Result, ensure};
use hibernal_gateway::{Gateway, Timing, Upstream};
use hibernal_hw_tests::PATIENCE;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::{Duration, sleep, timeout},
};

use crate::support::{Scene, block_on, cluster, connect, contains, object, run_on_one_thread, version};

thread_local! {
    /// Bytes that this thread has allocated and not freed.
    static HEAP: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: both calls go to the system allocator unchanged, and the counter itself never allocates.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.set(HEAP.get() + layout.size() as isize);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.set(HEAP.get() - layout.size() as isize);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs a test with an upstream whose every task is on this thread, so that [`HEAP`] counts all of its memory.
fn measure(timing: Timing, test: impl AsyncFnOnce(&Scene, Upstream) -> Result<()>) -> Result<()> {
    run_on_one_thread(async |cluster, scene| {
        let upstream = Upstream::with_timing(&scene.relay.config(cluster), cluster.config().try_into()?, timing)?;
        timeout(PATIENCE * 2, test(scene, upstream)).await?
    })
}

/// Writes a ConfigMap from another thread, which [`HEAP`] does not count.
async fn write(scene: &Scene, name: &str, size: usize) -> Result<u64> {
    let (namespace, name) = (scene.namespace.clone(), name.to_owned());
    let writing = move || {
        let text = format!("{}{}", fastrand::u64(..), "x".repeat(size * 3 / 4));
        let map = object("configmaps", &namespace, &name, serde_json::json!({}), &text);
        let cluster = cluster();
        block_on(async { Ok(version(&cluster.apply(&map).await?)) })
    };
    tokio::task::spawn_blocking(writing).await?
}

async fn request(gateway: &Gateway, target: &str) -> Result<DuplexStream> {
    let mut guest = connect(gateway);
    let headers = "host: gateway\r\naccept: application/json\r\nuser-agent: operator/1.0\r\n";
    guest.write_all(format!("GET {target} HTTP/1.1\r\n{headers}\r\n").as_bytes()).await?;
    Ok(guest)
}

async fn read_past(connection: &mut DuplexStream, text: &str) -> Result<()> {
    let mut recent = Vec::new();
    while !contains(&recent, text) {
        recent.drain(..recent.len().saturating_sub(text.len()));
        recent.reserve(512);
        ensure!(connection.read_buf(&mut recent).await? > 0, "the connection closed before {text:?}");
    }
    Ok(())
}

#[test]
fn more_idle_guests_than_a_connection_has_streams_cost_little() -> Result<()> {
    const GUESTS: isize = 1100;
    measure(Timing::default(), async |scene, upstream| {
        let start = write(scene, "a", 0).await?;
        let watch = format!("{}?watch=true&timeoutSeconds=290&resourceVersion={start}", scene.path("configmaps"));
        let (before, mut guests) = (HEAP.get(), Vec::new());
        for _ in 0..GUESTS {
            let gateway = Gateway::open(upstream.clone(), scene.identity(), drop).await?;
            let (mut idle, mut watching) = (request(&gateway, "/healthz").await?, request(&gateway, &watch).await?);
            read_past(&mut idle, "\r\n\r\nok").await?;
            read_past(&mut watching, "200 OK").await?;
            guests.push((watching, idle));
        }
        // An event far larger than a guest's share must leave nothing behind.
        let changed = format!("\"resourceVersion\":\"{}\"", write(scene, "a", 40_000).await?);
        for (watching, _) in &mut guests {
            read_past(watching, &changed).await?;
            read_past(watching, "}}\n\r\n").await?;
        }

        let each = (HEAP.get() - before) / GUESTS;
        println!("{each} bytes of heap for each guest, over {} connections", scene.relay.accepted());
        assert!(each < 12 << 10, "{each} bytes for each guest");
        assert!((2..=15).contains(&scene.relay.accepted()), "{} connections", scene.relay.accepted());
        Ok(())
    })
}

#[test]
fn guests_that_stop_reading_hold_up_nobody_and_lose_nothing() -> Result<()> {
    const STALLED: isize = 20;
    const EVENTS: usize = 40;
    let timing = Timing { stalled_after: Duration::from_millis(500), ..Timing::default() };
    measure(timing, async |scene, upstream| {
        let gateway = Gateway::open(upstream, scene.identity(), drop).await?;
        let path = scene.path("configmaps");
        let watch = format!("{path}?watch=true&resourceVersion={}", write(scene, "a", 0).await?);
        let mut reader = request(&gateway, &watch).await?;
        read_past(&mut reader, "200 OK").await?;

        let (before, mut stalled, mut versions) = (HEAP.get(), Vec::new(), Vec::new());
        for _ in 0..STALLED / 2 {
            stalled.push(request(&gateway, &watch).await?);
        }
        for index in 0..EVENTS {
            let version = write(scene, &format!("map-{index}"), 50_000).await?;
            versions.push(format!("\"resourceVersion\":\"{version}\""));
            read_past(&mut reader, &versions[index]).await?;
        }
        for _ in 0..STALLED / 2 {
            let mut list = request(&gateway, &path).await?;
            read_past(&mut list, "200 OK").await?;
            stalled.push(list);
        }
        // Time for the host to buffer what it should not, and to let the stalled watches' legs go.
        sleep(timing.stalled_after * 2).await;
        let each = (HEAP.get() - before) / STALLED;
        println!("{each} bytes of heap for each stalled reader");
        assert!(each < 256 << 10, "{each} bytes held for each reader of 2 MB");
        read_past(&mut request(&gateway, "/healthz").await?, "\r\n\r\nok").await?;
        assert_eq!(scene.relay.accepted(), 1);

        for version in &versions {
            read_past(&mut stalled[0], version).await?;
        }
        Ok(())
    })
}
