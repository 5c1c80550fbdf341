//! The driver with a real sandbox and swap store. Only the API server's token is made up.

use std::convert::Infallible;

use hibernal_api::{OperatorId, WasmOperator};
use hibernal_gateway::Upstream;
use hibernal_sandbox::{Files, Loading, Runtime, Scratch, Target};
use hibernal_swap::{Config, DiskClass, Store};
use serde_json::json;
use tempfile::TempDir;
use tokio::runtime::Handle;

use super::*;
use crate::api_server::ApiServer;
use crate::instance::{Instance, Starter};
use crate::launch::Prepared;
use crate::operator::{Desired, Phase};
use crate::tuning::Tuning;

/// Fills 1 MiB with noise. Then sleeps for `nanos` again and again, and traps if it finds that memory changed.
fn sleeper(nanos: u64) -> String {
    format!(
        "(local $at i32) (local $noise i64)
        (loop $fill
          (local.set $noise (i64.add (i64.mul (local.get $noise) (i64.const 6364136223846793005)) (i64.const 1)))
          (i64.store offset=4096 (local.get $at) (local.get $noise))
          (br_if $fill (i32.lt_u (local.tee $at (i32.add (local.get $at) (i32.const 8))) (i32.const 0x100000))))
        (i32.store (i32.const 80) (i32.const 1))
        (i64.store (i32.const 88) (i64.const {nanos}))
        (loop $again
          (drop (call $poll (i32.const 64) (i32.const 128) (i32.const 1) (i32.const 8)))
          (br_if $again (i64.eq (i64.load offset=4088 (local.get $at)) (local.get $noise))))
        unreachable"
    )
}

/// Starts a guest whose `_start` is `body`, and that is to be swapped out as soon as it waits.
async fn start(body: &str, swap_quota: Option<u64>) -> (Arc<Operator>, Box<Instance>, TempDir) {
    let folder = TempDir::new().unwrap();
    let (path, runtime) = (folder.path().join("guest.wasm"), Runtime::new(folder.path().into()).unwrap());
    let poll = r#"(import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))"#;
    let text = format!(r#"(module {poll} (memory (export "memory") 32) (func (export "_start") {body}))"#);
    std::fs::write(&path, wat::parse_str(text).unwrap()).unwrap();
    let digest = hibernal_sandbox::module_digest(&path).unwrap();
    hibernal_sandbox::compile(&path, None, Target::NATIVE, &runtime.entry(digest)).unwrap();
    let program = runtime.load(digest, Loading { spill: false, read_ahead: false, cramped: false }).unwrap().into();

    let token =
        json!({"spec": {"audiences": []}, "status": {"token": "a", "expirationTimestamp": "2100-01-01T00:00:00Z"}})
            .to_string();
    let grant = move |_| std::future::ready(Ok::<_, Infallible>(http::Response::new(token.clone())));
    let client = kube::Client::new(tower::service_fn(grant), "default");
    let mut config = kube::Config::new("https://127.0.0.1:1".parse().unwrap());
    config.root_cert = Some(Vec::new());
    let store =
        Config { disk_class: Some(DiskClass::Ssd), quota: swap_quota, ..Config::new(folder.path().join("swap")) };
    let starter = Starter {
        upstream: Upstream::new(&config, client.clone()).unwrap(),
        api: ApiServer::new(config, client, "node".into()).into(),
        machine: Machine::new(Store::open(store).unwrap(), None).into(),
        exceptions: Arc::default(),
        control: Handle::current(),
        guests: Handle::current(),
    };

    let spec = serde_json::from_value(json!({"module": {}, "idle": {"policy": "Fixed", "after": "0"}})).unwrap();
    let desired = Arc::new(Desired::of(WasmOperator::new("guest", spec)));
    let id = OperatorId { namespace: "default".into(), name: "guest".into(), uid: String::new() };
    let operator = Arc::new(Operator::new(id, Default::default(), desired.clone()));
    let (tuning, files) = (Tuning::of(&desired.spec).unwrap(), Files::new(Default::default(), Scratch::new(0)));
    let (args, env, mounts, rules, ports, check, memory_request) = Default::default();
    let memory_limit = 8 << 20;
    let prepared = Prepared {
        desired,
        tuning,
        digest,
        program,
        args,
        env,
        files,
        mounts,
        rules,
        ports,
        check,
        memory_request,
        memory_limit,
    };
    let instance = starter.start(&operator, prepared).await.unwrap();
    (operator, instance.into(), folder)
}

/// Waits for a condition, and fails if the guest ends first.
async fn until(instance: &mut Instance, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        let changed = tokio::time::timeout(Duration::from_millis(2), instance.changed()).await;
        assert!(!matches!(changed, Ok(Some(_))) && began.elapsed().as_secs() < 120, "{changed:?}");
    }
}

#[tokio::test]
async fn a_timer_brings_a_swapped_guest_back_with_its_memory() {
    let (operator, mut instance, _folder) = start(&sleeper(300_000_000), None).await;
    until(&mut instance, || operator.snapshot().swap_ins >= 2).await;
    assert_eq!(operator.counters.swap_failures.load(Relaxed), 0);
}

#[tokio::test]
async fn a_swapped_guest_stops_without_coming_back() {
    let (operator, mut instance, _folder) = start(&sleeper(3_600_000_000_000), None).await;
    until(&mut instance, || operator.phase() == Phase::Swapped).await;
    assert!(operator.snapshot().swapped_bytes >= 1 << 20 && instance.health() == Health::Well);
    instance.stop().await;
    assert_eq!((operator.snapshot().swap_ins, operator.running().is_some()), (0, false));
}

#[tokio::test]
async fn a_guest_that_the_store_refuses_stays_well_and_says_why() {
    let (operator, mut instance, _folder) = start(&sleeper(3_600_000_000_000), Some(1)).await;
    until(&mut instance, || operator.snapshot().reason.contains("cannot be swapped out")).await;
    assert!(operator.phase() == Phase::Running && instance.health() == Health::Well);
}

#[tokio::test]
async fn a_guest_that_never_waits_can_be_stopped() {
    let (operator, mut instance, _folder) = start("(loop $spin (br $spin))", None).await;
    // Long enough for it to have moved to a lane.
    until(&mut instance, || operator.snapshot().cpu_micros > 50_000).await;
    instance.stop().await;
    assert_eq!(operator.snapshot().swap_outs, 0);
}

#[tokio::test]
async fn a_trap_ends_the_run_with_its_reason() {
    let (_operator, mut instance, _folder) = start("unreachable", None).await;
    assert_eq!(instance.changed().await.map(|failure| failure.reason), Some(Reason::Trapped));
}
