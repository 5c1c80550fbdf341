//! Runs a workload's native programs as a kubelet would run their Deployments, but with no container around them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_hw_tests::{ADDRESS, Process, eventually_within};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Container, PodSpec, Secret, Service};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::workload::Program;
use crate::cgroup::Cgroup;
use crate::lab::Lab;
use crate::usage;

/// Puts the folder `$0` where a Pod has its credentials, in a mount namespace of the process's own.
const MOUNT: &str = r#"mount -t tmpfs tmpfs /run && mkdir -p /run/secrets/kubernetes.io &&
    ln -s "$0" /run/secrets/kubernetes.io/serviceaccount && exec "$@""#;

/// How to run one program.
pub struct Pod<'a> {
    pub program: &'a Program,
    /// The workload's folder.
    pub folder: &'a Path,
    pub limits_go_memory: bool,
}

impl Pod<'_> {
    /// Starts the program from a copy of its own, once its Deployment and its Secrets exist.
    pub async fn start(&self, lab: &Lab<'_>, cgroup: &Cgroup, patience: Duration) -> Result<Process> {
        let Program { namespace, deployment: name, native, native_args, go_mem_limit, .. } = self.program;
        let (cluster, scratch) = (&lab.cluster, lab.folder(&format!("{namespace}.{name}"))?);
        let deployments = Api::<Deployment>::namespaced(cluster.client(), namespace);
        let deployment = eventually_within(patience, name, async || Ok(deployments.get(name).await?)).await?;
        let template = deployment.spec.context("a Deployment has a spec")?.template;
        let spec = template.spec.context("a Deployment has a Pod")?;
        let container = spec.containers.first().context("a Pod has a container")?;
        self.publish(lab, &template.metadata.and_then(|metadata| metadata.labels).unwrap_or_default(), container)
            .await?;
        eventually_within(patience, "its Secrets", async || self.write_volumes(lab, &spec, &scratch).await).await?;

        let account = spec.service_account_name.as_deref().unwrap_or("default");
        let token = ["create", "token", account, "--namespace", namespace, "--duration=24h"];
        let token = eventually_within(patience, "its token", async || cluster.kubectl(&token).await).await?;
        let authority = cluster.server_authority().identity().certificate;
        for (file, content) in [("token", token.trim()), ("namespace", namespace), ("ca.crt", &authority)] {
            fs::write(scratch.join(file), content)?;
        }
        let copy = scratch.join("program");
        fs::copy(self.folder.join(native), &copy)?;
        usage::evict(&scratch)?;

        let (host, port) = cluster.url().trim_start_matches("https://").split_once(':').context("a port")?;
        let mut env = self.env(container);
        env.extend([("KUBERNETES_SERVICE_HOST".into(), host.into()), ("KUBERNETES_SERVICE_PORT".into(), port.into())]);
        env.extend(["HOME", "VOLUMES"].map(|name| (name.into(), scratch.display().to_string())));
        env.extend(
            go_mem_limit.iter().filter(|_| self.limits_go_memory).map(|limit| ("GOMEMLIMIT".into(), limit.clone())),
        );
        let expand =
            |arg: &String| env.iter().fold(arg.clone(), |arg, (name, value)| arg.replace(&format!("$({name})"), value));
        let args = container.command.iter().flatten().skip(1).chain(container.args.iter().flatten()).chain(native_args);

        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", MOUNT]).arg(&scratch).args(cgroup.wrapper()).arg(copy);
        command.args(args.map(expand).map(OsString::from)).env_clear().env("PATH", "/usr/bin:/bin").envs(&env);
        Process::spawn(command, &scratch.join("log"))
    }

    fn env(&self, container: &Container) -> BTreeMap<String, String> {
        let variables = container.env.iter().flatten().filter_map(|variable| {
            let field = variable.value_from.as_ref().and_then(|source| source.field_ref.as_ref());
            let value = match field.map(|field| field.field_path.as_str()) {
                Some("metadata.namespace") => &self.program.namespace,
                Some("metadata.name") => &self.program.deployment,
                _ => variable.value.as_ref()?,
            };
            Some((variable.name.clone(), value.clone()))
        });
        variables.collect()
    }

    /// Writes each Secret volume to a folder of its name.
    async fn write_volumes(&self, lab: &Lab<'_>, spec: &PodSpec, scratch: &Path) -> Result<()> {
        let secrets = Api::<Secret>::namespaced(lab.cluster.client(), &self.program.namespace);
        for volume in spec.volumes.iter().flatten() {
            let Some(name) = volume.secret.as_ref().and_then(|secret| secret.secret_name.as_ref()) else { continue };
            let folder = scratch.join(&volume.name);
            fs::create_dir_all(&folder)?;
            for (key, content) in secrets.get(name).await?.data.unwrap_or_default() {
                fs::write(folder.join(key), content.0)?;
            }
        }
        Ok(())
    }

    /// Leads the Services that select a Pod with `labels` to this machine.
    async fn publish(&self, lab: &Lab<'_>, labels: &BTreeMap<String, String>, container: &Container) -> Result<()> {
        let Program { namespace, native_ports, .. } = self.program;
        for service in Api::<Service>::namespaced(lab.cluster.client(), namespace).list(&Default::default()).await? {
            let (name, spec) = (service.name_any(), service.spec.unwrap_or_default());
            if !spec.selector.is_some_and(|selector| selector.iter().all(|(key, value)| labels.get(key) == Some(value)))
            {
                continue;
            }
            let ports = spec.ports.iter().flatten().filter_map(|port| {
                let number = match &port.target_port {
                    Some(IntOrString::String(name)) => {
                        container.ports.iter().flatten().find(|port| port.name.as_ref() == Some(name))?.container_port
                    }
                    Some(IntOrString::Int(number)) => *number,
                    None => port.port,
                } as u16;
                Some(json!({"name": port.name, "port": native_ports.get(&number).unwrap_or(&number)}))
            });
            let slice = json!({
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": {"name": name, "namespace": namespace, "labels": {"kubernetes.io/service-name": name}},
                "addressType": "IPv4",
                "endpoints": [{"addresses": [ADDRESS], "conditions": {"ready": true}}],
                "ports": ports.collect::<Vec<_>>(),
            });
            lab.cluster.apply(&slice).await?;
        }
        Ok(())
    }
}
