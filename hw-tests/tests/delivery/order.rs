//! Resources come after the operators that admit them, and go before those that finalize them.

use std::fs;

use anyhow::Result;
use hibernal_hw_tests::{ADDRESS, eventually, isolated};

use crate::support::{Site, assert_has, case};

async fn managed_site() -> Result<Site> {
    let mut site = Site::new().await?;
    site.cluster.namespace("default").await?;
    site.flag("--manage-addr", format!("{ADDRESS}:7443"));
    restart(&mut site).await.map(|()| site)
}

async fn restart(site: &mut Site) -> Result<()> {
    site.restart().await?;
    eventually("the management API", async || site.hibernal("ls bundles").await.map(drop)).await
}

/// The case's `bundle.yaml` after `edit`, as `out.hib`.
async fn edited(
    site: &Site,
    name: &str,
    version: u64,
    module: &[u8],
    edit: impl Fn(&str) -> String,
) -> Result<Vec<u8>> {
    let file =
        site.workstation.write("edited.yaml", edit(&fs::read_to_string(case(&format!("{name}/bundle.yaml")))?))?;
    site.workstation.case(version, Some(module), &[&file.to_string_lossy()]).await
}

#[tokio::test]
async fn a_resource_is_admitted_by_the_webhook_in_its_own_bundle() -> Result<()> {
    isolated(async || {
        let (site, module) = (managed_site().await?, wat::parse_file(case("webhook-and-resource/webhook.wat"))?);
        site.sideload(&site.workstation.case(1, Some(&module), &["webhook-and-resource/bundle.yaml"]).await?, true)
            .await?;
        let litres = async || site.kubectl("get pump main -o=jsonpath={.spec.litres}").await;
        assert_eq!(litres().await?, "40");
        assert_eq!(
            site.kubectl("get validatingwebhookconfiguration pumps -o=jsonpath={.webhooks[0].failurePolicy}").await?,
            "Fail"
        );
        let called =
            r#"apiserver_admission_webhook_request_total{code="200",name="pumps.example.com",operation="CREATE""#;
        assert_has(site.kubectl("get --raw /metrics").await?, called);

        // A push that restarts the webhook, and changes what it admits.
        let edit =
            |text: &str| text.replace("litres: 40", "litres: 50").replace("  network:", "  args: [again]\n  network:");
        edited(&site, "webhook-and-resource", 2, &module, edit).await?;
        let preview = site.hibernal("push out.hib --diff").await?;
        for part in
            ["Pump main would be changed", "-  litres: 40\n+  litres: 50", "ServiceAccount pumps would stay as it is"]
        {
            assert_has(&preview, part);
        }
        assert_eq!(litres().await?, "40");
        assert_has(site.hibernal("push out.hib").await?, "version 2 installed");
        assert_eq!(litres().await?, "50");
        site.hibernal("rm bundle/case").await?;
        assert_eq!(site.kubectl("get pumps,wasmoperators,validatingwebhookconfigurations -o=name").await?, "");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn an_operator_outlasts_the_resources_that_it_finalizes() -> Result<()> {
    isolated(async || {
        const CASE: &str = "remove-with-finalizer";
        let (mut site, module) = (managed_site().await?, wat::parse_file(case(&format!("{CASE}/finalizer.wat")))?);
        let left = async |site: &Site| site.kubectl("get tanks,wasmoperators -o=name").await;
        site.sideload(&edited(&site, CASE, 1, &module, str::to_owned).await?, true).await?;

        // An update that drops both.
        let only_definition = |text: &str| text.split("---").next().unwrap_or_default().to_owned();
        let update = edited(&site, CASE, 2, &module, only_definition).await?;
        let preview = site.hibernal("push out.hib --dry-run").await?;
        assert!(
            preview.contains("Tank main would be pruned") && preview.contains("WasmOperator tanks would be pruned"),
            "{preview}"
        );
        assert_eq!(site.sideload(&update, true).await?, "installed version 2 of case");
        assert_eq!(left(&site).await?, "");

        // A removal, while the operator cannot do its part, and then when it can.
        site.sideload(&edited(&site, CASE, 3, &module, str::to_owned).await?, true).await?;
        let suspend = async |site: &Site, on| {
            site.kubectl(&format!(r#"patch wop tanks --type=merge -p={{"spec":{{"suspend":{on}}}}}"#)).await
        };
        suspend(&site, true).await?;
        site.flag("--install-timeout", "2s");
        restart(&mut site).await?;
        assert_has(
            site.hibernal("rm bundle/case").await.unwrap_err().to_string(),
            "still waits for the finalizer example.com/drain",
        );
        site.host.args.truncate(site.host.args.len() - 2);
        restart(&mut site).await?;
        suspend(&site, false).await?;
        assert_has(site.hibernal("rm bundle/case").await?, "deleted");
        assert_eq!(left(&site).await?, "");
        assert!(site.kubectl("get clusterrole tanks").await.is_err());
        Ok(())
    })
    .await
}
