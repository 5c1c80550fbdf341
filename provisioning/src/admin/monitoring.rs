//! `hibernal monitoring`: what Prometheus and Grafana need in order to watch devices.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hibernal_api::manage::BASE_PATH;
use hibernal_base::file::write_atomically;
use kube::ResourceExt;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Clusters};
use crate::fleet::make_folder;
use crate::output::to_yaml;
use crate::remote::os;
use crate::{names, terminal};

const SHIPPED: [(&str, &str); 2] = [
    ("hibernal-alerts.yaml", include_str!("../../monitoring/alerts.yaml")),
    ("hibernal-dashboard.json", include_str!("../../monitoring/dashboard.json")),
];

/// Write a configuration for Prometheus, its alert rules and a Grafana dashboard. Use a viewer's kubeconfig
#[derive(clap::Args)]
pub struct Args {
    /// The folder to write. It gets the kubeconfig's keys
    #[arg(long, value_name = "FOLDER")]
    out: PathBuf,
}

/// Runs the command.
pub async fn run(clusters: &Clusters, Args { out }: Args) -> Result<()> {
    let results = clusters.each(job).await?;
    results.conclude()?;
    make_folder(&out)?;
    let jobs: Vec<_> = results.successes().map(|(_, (job, _))| job).collect();
    let config = json!({"global": {"scrape_interval": "1m", "scrape_timeout": "30s"}, "rule_files": [SHIPPED[0].0], "scrape_configs": jobs});
    let (config, credentials) = (to_yaml(&config) + "\n", results.successes().flat_map(|(_, (_, files))| files));
    let files = SHIPPED.into_iter().chain([("prometheus.yml", config.as_str())]);
    for (name, text) in credentials.map(|(name, text)| (name.as_str(), text.as_str())).chain(files) {
        write_atomically(&out.join(name), text.as_bytes())?;
    }
    terminal::print(&out.join("prometheus.yml").display().to_string())
}

/// One cluster's scrape job, and the files that it names.
async fn job(cluster: &Cluster) -> Result<(Value, Vec<(String, String)>)> {
    let name = names::parse(&cluster.context).ok().context("the context is not named after a device")?;
    let config = cluster.config();
    ensure!(config.cluster_url.scheme_str() == Some("https"), "the context's server is not https");
    let decode = |data: Option<&str>| String::from_utf8(BASE64_STANDARD.decode(data?).ok()?).ok();
    let advice = "the kubeconfig has no certificate in it; make one with `hibernal access grant --role viewer`";
    let certificate = decode(config.auth_info.client_certificate_data.as_deref()).context(advice)?;
    let key = decode(config.auth_info.client_key_data.as_ref().map(ExposeSecret::expose_secret)).context(advice)?;
    let authorities =
        config.root_cert.iter().flatten().map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.clone())));
    let files = [("ca.crt", authorities.collect()), ("crt", certificate), ("key", key)];
    let files: Vec<_> = files.into_iter().map(|(end, text)| (format!("{name}.{end}"), text)).collect();

    let mut nodes = match os::devices(cluster).list_metadata(&Default::default()).await {
        Ok(devices) => devices.iter().map(ResourceExt::name_any).collect(),
        Err(_) => {
            cluster.warn("it does not list its nodes now, so only the one with the context's name is scraped");
            Vec::new()
        }
    };
    nodes.is_empty().then(|| nodes.push(name.clone()));
    let target = |node: &String| {
        let path = format!("{}{BASE_PATH}/hosts/{node}/metrics", config.cluster_url.path().trim_end_matches('/'));
        let labels = json!({"job": "hibernal", "instance": node, "cluster": name, "__metrics_path__": path});
        json!({"targets": [config.cluster_url.authority().map(ToString::to_string)], "labels": labels})
    };
    let mut tls = json!({"ca_file": files[0].0, "cert_file": files[1].0, "key_file": files[2].0});
    config.tls_server_name.iter().for_each(|name| tls["server_name"] = name.as_str().into());
    let targets: Vec<_> = nodes.iter().map(target).collect();
    let mut job = json!({"job_name": format!("hibernal-{name}"), "scheme": "https", "tls_config": tls, "static_configs": targets});
    config.proxy_url.iter().for_each(|url| job["proxy_url"] = url.to_string().into());
    Ok((job, files))
}
