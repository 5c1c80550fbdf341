//! Collecting unused modules and code.

use anyhow::Result;
use hibernal_hw_tests::{Operator, files_under};

use crate::support::{DEMO, Site, assert_has, config, hex_digest, padded, sleeper, stored};

const MIB: u32 = 1 << 20;

#[tokio::test]
async fn room_is_made_from_what_no_operator_and_no_rollback_needs() -> Result<()> {
    let mut site = Site::new().await?;
    site.flag("--store-quota", "5.9Mi");
    site.restart().await?;
    let modules: Vec<_> = (0..=5).map(|n| padded(sleeper(&format!("m{n}")), MIB)).collect();
    let install = async |site: &Site, version: usize| {
        let bundle =
            site.workstation.bundle("demo", version as u64, &[&modules[version]], &[config("settings", 0)]).await?;
        site.sideload(&bundle, true).await
    };
    let has_code = |site: &Site, module: &[u8]| {
        let code = files_under(&site.host.data_dir().join("code"));
        code.iter().any(|file| file.to_string_lossy().contains(&hex_digest(module)))
    };

    // An operator outside any bundle keeps module 1. Module 2 is compiled, and then nothing uses it.
    let local = sleeper("local");
    Operator::new(DEMO, "local", &site.host.add_file("local.wasm", &local)?).apply(&site.cluster).await?;
    for (version, name) in [(1, "keeper"), (2, "brief")] {
        install(&site, version).await?;
        stored(name, &modules[version]).apply(&site.cluster).await?;
        site.runs(name, &modules[version]).await?;
    }
    site.runs("local", &local).await?;
    site.cluster.delete(&stored("brief", b"").manifest()).await?;
    // With its file gone, only its status says which code the local operator needs.
    std::fs::remove_file(site.host.module_dir().join("local.wasm"))?;
    site.restart().await?;
    for version in 3..=5 {
        install(&site, version).await?;
    }
    assert!(site.has_module(&modules[2]), "nothing is collected while there is room");

    let large = padded(sleeper("large"), 3 * MIB);
    let refusal =
        site.sideload(&site.workstation.bundle("large", 1, &[&large], &[config("large", 0)]).await?, false).await?;
    assert_has(refusal, "--store-quota");
    assert!(site.has_module(&modules[2]), "nothing is collected in vain");

    // This needs all the room that module 2 and its code take.
    let used = ["modules", "code"].iter().flat_map(|name| files_under(&site.host.data_dir().join(name)));
    let used: u64 = used.map(|file| file.metadata().map_or(0, |metadata| metadata.len())).sum();
    let filler = padded(sleeper("filler"), (5.9 * f64::from(MIB)) as u32 - used as u32 + MIB + 1000);
    site.sideload(&site.workstation.bundle("filler", 1, &[&filler], &[config("filler", 0)]).await?, true).await?;
    let kept: Vec<_> = (1..=5).filter(|version| site.has_module(&modules[*version])).collect();
    assert_eq!(kept, [1, 3, 4, 5]);
    assert_eq!([&local, &modules[1], &modules[2]].map(|module| has_code(&site, module)), [true, true, false]);
    Ok(())
}
