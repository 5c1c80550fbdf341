//! The experiments.

use anyhow::{Result, ensure};
use hibernal_hw_tests::{Guest, files_under};
use serde_json::json;

use crate::hosted::{Hosted, PageCache, check_no_restarts, never_swapping, quickly_swapping};
use crate::lab::Lab;
use crate::native::{Language, Native};
use crate::options::Scenario;
use crate::results::{Comparison, HostedFigures, Latency, Limited, NativeFigures, Scale, Shape, SmallBudget};
use crate::{idle_hour, limit, neighbours, usage};

/// Changes that go round unmeasured, while connections and caches fill.
const WARM_UP_LAPS: usize = 2;

/// The modules that the operators of the scale scenario share.
const SHARED_MODULES: usize = 10;

/// Runs `scenario` at each of its sizes, and records each row as it is measured.
pub async fn run(scenario: Scenario, lab: &Lab<'_>) -> Result<()> {
    if let Scenario::Limit = scenario {
        return limit::workload(lab, &lab.plan.limits.workload()).await;
    }
    for &operators in lab.plan.sizes(scenario) {
        eprintln!("{scenario:?} with {operators} operators");
        let distinct = Shape { operators, modules: operators, heap_mib: 0 };
        match scenario {
            Scenario::Ring => {
                let mut figures = compare(lab, Language::Rust, distinct).await?;
                if lab.plan.native {
                    figures.native_go = Some(native_alone(lab, Language::Go, distinct).await?);
                }
                lab.record(|results| &mut results.ring, distinct, figures)?;
            }
            Scenario::Heap => {
                for &heap_mib in lab.plan.heaps() {
                    let shape = Shape { heap_mib, ..distinct };
                    lab.record(|results| &mut results.heap, shape, compare(lab, Language::Rust, shape).await?)?;
                }
            }
            Scenario::Go => {
                let mut shapes = vec![Shape { modules: 1, ..distinct }];
                // Each distinct Go module takes minutes to compile, so there are at most two.
                if operators == 1 && !lab.plan.quick {
                    shapes.push(Shape { operators: 2, modules: 2, heap_mib: 0 });
                }
                for shape in shapes {
                    lab.record(|results| &mut results.go, shape, compare(lab, Language::Go, shape).await?)?;
                }
            }
            Scenario::SmallBudget => {
                lab.record(|results| &mut results.squeeze, distinct, squeeze(lab, distinct).await?)?
            }
            Scenario::Scale => {
                let shape = Shape { modules: operators.min(SHARED_MODULES), ..distinct };
                lab.record(|results| &mut results.scale, shape, scale(lab, shape).await?)?;
            }
            Scenario::Neighbours => {
                let figures = neighbours::run(lab, &guests(Language::Rust, distinct)).await?;
                lab.record(|results| &mut results.neighbours, distinct, figures)?;
            }
            Scenario::RingLimit => limit::ring(lab, distinct).await?,
            Scenario::Limit => unreachable!("a workload has its own size"),
            Scenario::IdleHour => idle_hour::run(lab, guests(Language::Rust, distinct)).await?,
        }
    }
    Ok(())
}

fn guests(language: Language, shape: Shape) -> Vec<Guest> {
    let guest = if language == Language::Rust { Guest::Rust } else { Guest::Go };
    (0..shape.operators).map(|hop| guest((hop % shape.modules) as u16)).collect()
}

/// Measures a ring in Hibernal and as processes. Their laps alternate, so that noise falls on both alike.
async fn compare(lab: &Lab<'_>, language: Language, shape: Shape) -> Result<Comparison> {
    let mut spec = never_swapping();
    spec["env"] = json!([{"name": "HEAP_MIB", "value": shape.heap_mib.to_string()}]);
    let mut hosted = Hosted::prepare(lab, &guests(language, shape), spec).await?;
    hosted.launch(None).await?;
    let mut native = if lab.plan.native { Some(Native::start(lab, language, shape).await?) } else { None };

    let (mut resident, mut baseline) = (Latency::default(), Latency::default());
    for lap in 0..WARM_UP_LAPS + lab.plan.laps {
        if lap == WARM_UP_LAPS {
            (resident, baseline) = Default::default();
        }
        resident.add(hosted.lap().await?, shape.operators);
        if let Some(native) = &mut native {
            baseline.add(native.ring.send().await?, shape.operators);
        }
    }
    let active = hosted.memory()?;
    let native_active = native.as_ref().map(Native::memory).transpose()?;

    hosted.change(quickly_swapping()).await?;
    let waking_warm = hosted.waking_laps(PageCache::Warm).await?;
    let (idle, idle_profile) = hosted.idle_memory().await?;
    let waking_cold = hosted.waking_laps(PageCache::Cold).await?;
    check_no_restarts(lab).await?;
    eprintln!(
        "  PSS {:.1} MiB active, {:.1} idle; hop {:.2} ms resident, {:.2} warm, {:.2} cold",
        active.pss,
        idle.pss,
        resident.median(),
        waking_warm.median(),
        waking_cold.median()
    );

    let code = files_under(&hosted.host.data_dir().join("code"));
    let code_bytes = code.iter().filter_map(|file| Some(file.metadata().ok()?.len())).max();
    let hosted = HostedFigures { active, idle, idle_profile, resident, waking_warm, waking_cold, code_bytes };
    let mut comparison = Comparison { hosted, ..Comparison::default() };
    // The processes have been idle since the alternating laps.
    if let (Some(native), Some(active)) = (native, native_active) {
        let figures = Some(NativeFigures { active, idle: native.memory()?, latency: baseline });
        match language {
            Language::Rust | Language::SmallRust => comparison.native_rust = figures,
            Language::Go => comparison.native_go = figures,
        }
    }
    Ok(comparison)
}

async fn native_alone(lab: &Lab<'_>, language: Language, shape: Shape) -> Result<NativeFigures> {
    let mut native = Native::start(lab, language, shape).await?;
    let mut latency = Latency::default();
    for lap in 0..WARM_UP_LAPS + lab.plan.laps {
        let took = native.ring.send().await?;
        if lap >= WARM_UP_LAPS {
            latency.add(took, shape.operators);
        }
    }
    let active = native.memory()?;
    Ok(NativeFigures { active, idle: usage::settled(|| native.memory()).await?, latency })
}

/// Keeps a ring busy under the default policy, first without a memory limit and then restarted under one.
async fn squeeze(lab: &Lab<'_>, shape: Shape) -> Result<SmallBudget> {
    ensure!(lab.cgroup()?.is_some(), "this scenario needs a memory cgroup");
    let limit_mib = lab.plan.limit_mib;
    let mut hosted = Hosted::prepare(lab, &guests(Language::Rust, shape), json!({})).await?;
    let mut run = async |limit| {
        let start = hosted.launch(limit).await?;
        hosted.laps(WARM_UP_LAPS).await?;
        let latency = hosted.laps(lab.plan.laps).await?;
        let memory = hosted.memory()?;
        let swap_outs = hosted.host.metrics().await?.sum("hibernal_swap_outs_total") as u64;
        check_no_restarts(lab).await?;
        anyhow::Ok(Limited { start_seconds: start.working.as_secs_f64(), latency, memory, swap_outs })
    };
    let unlimited = run(None).await?;
    let limited = run(Some(limit_mib)).await.map_err(|error| {
        eprintln!("  under the limit: {error:#}");
        error.root_cause().to_string().lines().next().unwrap_or_default().to_owned()
    });
    Ok(SmallBudget { limit_mib, unlimited: unlimited.latency, unlimited_memory: unlimited.memory, limited })
}

async fn scale(lab: &Lab<'_>, shape: Shape) -> Result<Scale> {
    let mut hosted = Hosted::prepare(lab, &guests(Language::Rust, shape), quickly_swapping()).await?;
    let start = hosted.launch(None).await?;
    let (idle, idle_profile) = hosted.idle_memory().await?;
    check_no_restarts(lab).await?;
    eprintln!("  Ready in {:.1?}; PSS {:.1} MiB idle", start.ready, idle.pss);
    let (ready_seconds, start_seconds) = (start.ready.as_secs_f64(), start.working.as_secs_f64());
    Ok(Scale { ready_seconds, start_seconds, idle, idle_profile })
}
