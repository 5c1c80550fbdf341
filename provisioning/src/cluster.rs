//! kubectl's connection flags, and running a command in each context that they name.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use hibernal_api::WasmOperator;
use kube::config::Kubeconfig;
use kube::{Api, Client, Config};

use crate::fleet::{Fleet, FleetFlag};
use crate::names;
use crate::output::Results;
use crate::terminal::{self, inert};

/// How many devices are worked on at once.
pub const AT_ONCE: usize = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// The flags that say where to connect, and as whom.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Connection")]
pub struct Clusters {
    /// The kubeconfig file [default: $KUBECONFIG, else the fleet's if the command uses that, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use. Repeat it, or list them with commas, to act on several devices at once
    #[arg(long = "context", global = true, value_name = "NAME")]
    contexts: Vec<String>,
    /// Act on every context in the kubeconfig
    #[arg(long, global = true, conflicts_with = "contexts")]
    all_contexts: bool,
    /// Act on the fleet's devices that have these labels, such as site=north. For `ls`, the operators that have them
    #[arg(short = 'l', long, global = true)]
    pub selector: Option<String>,
    /// Like --selector, and about devices for `ls` too
    #[arg(long = "devices", global = true, value_name = "SELECTOR")]
    device_selector: Option<String>,
    #[command(flatten)]
    pub fleet: FleetFlag,
    /// The namespace [default: the context's; for `bundle create`, `default`]
    #[arg(short, long, global = true, value_parser = names::parse)]
    pub namespace: Option<String>,
    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// Act as a member of this group; may be repeated
    #[arg(long = "as-group", global = true, value_name = "GROUP")]
    as_groups: Vec<String>,
    /// Give up on a request that is silent for this long; 0 never does
    #[arg(long, global = true, value_name = "DURATION", default_value = "70s", value_parser = humantime::parse_duration)]
    request_timeout: Duration,
}

/// The `-A` flag.
#[derive(clap::Args, Clone, Copy)]
pub struct Scope {
    /// Cover every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

/// A connection to one context's API server.
pub struct Cluster {
    /// The context's name.
    pub context: String,
    /// Whether the command acts on other contexts too.
    pub one_of_several: bool,
    /// The namespace from `-n` or the context.
    pub namespace: String,
    /// A client with the user's own credentials.
    pub client: Client,
    config: Config,
}

impl Clusters {
    /// Runs `work` in each context. One that fails does not stop the others.
    pub async fn each<T>(&self, work: impl AsyncFn(&Cluster) -> Result<T>) -> Result<Results<T>> {
        self.each_limited(AT_ONCE, work).await
    }

    /// [`each`](Self::each), with at most `at_once` contexts at a time.
    pub async fn each_limited<T>(
        &self,
        at_once: usize,
        work: impl AsyncFn(&Cluster) -> Result<T>,
    ) -> Result<Results<T>> {
        let kubeconfig = self.load(None)?;
        let contexts = self.select(&kubeconfig)?;
        let several = self.is_open_ended() || contexts.len() > 1;
        let run = async |(position, context): (usize, String)| {
            let result = async { work(&self.connect(&kubeconfig, &context, several)?).await }.await;
            (position, (context, result))
        };
        let mut ended: Vec<_> = stream::iter(contexts).enumerate().map(run).buffer_unordered(at_once).collect().await;
        ended.sort_by_key(|(position, _)| *position);
        Ok(Results { several, each: ended.into_iter().map(|(_, result)| result).collect() })
    }

    /// The connection for a command that works in one context, and a kubeconfig whose current context that is.
    #[cfg(target_os = "linux")]
    pub fn only(&self) -> Result<(Cluster, Kubeconfig)> {
        let kubeconfig = self.load(None)?;
        let [context] = &self.select(&kubeconfig)?[..] else { bail!("this command works in one context at a time") };
        ensure!(self.as_user.is_none(), "this command cannot act --as another user");
        let cluster = self.connect(&kubeconfig, context, false)?;
        Ok((cluster, Kubeconfig { current_context: Some(context.clone()), ..kubeconfig }))
    }

    /// The selector of devices, if one was given.
    pub fn device_selector(&self) -> Result<Option<&str>> {
        let selectors: Vec<_> = self.selector.iter().chain(&self.device_selector).collect();
        let ways = selectors.len() + usize::from(self.all_contexts) + usize::from(!self.contexts.is_empty());
        // Several can be given if one comes before the command's name and one after.
        ensure!(ways <= 1, "give only one of --context, --all-contexts and a selector of devices");
        Ok(selectors.first().map(|text| text.as_str()))
    }

    /// Whether the flags choose any number of devices, so that the output names them even if there is one.
    pub fn is_open_ended(&self) -> bool {
        self.all_contexts || self.selector.is_some() || self.device_selector.is_some()
    }

    /// Whether any flag chooses devices.
    pub fn chooses_devices(&self) -> bool {
        self.is_open_ended() || !self.contexts.is_empty()
    }

    /// The kubeconfig. `fleet` is the one that the command works on, if it does.
    pub fn load(&self, fleet: Option<&Fleet>) -> Result<Kubeconfig> {
        let selected = self.device_selector()?.map(|_| self.fleet.open()).transpose()?;
        let is_set = std::env::var_os("KUBECONFIG").is_some_and(|listed| !listed.is_empty());
        let of_fleet = fleet.or(selected.as_ref()).filter(|_| !is_set).map(Fleet::kubeconfig);
        let kubeconfig = match self.kubeconfig.as_ref().or(of_fleet.as_ref()) {
            Some(path) => hibernal_client::read(path),
            None => hibernal_client::read_default(),
        };
        kubeconfig.context("cannot load a kubeconfig; name one with --kubeconfig or KUBECONFIG")
    }

    /// The contexts asked for, each once. A misspelt one stops the command before it has touched any device.
    pub fn select(&self, kubeconfig: &Kubeconfig) -> Result<Vec<String>> {
        let known: Vec<&str> = kubeconfig.contexts.iter().map(|context| context.name.as_str()).collect();
        ensure!(!known.is_empty(), "the kubeconfig has no contexts");
        if let Some(selector) = self.device_selector()? {
            let (servers, others): (Vec<_>, Vec<_>) =
                self.fleet.open()?.select(selector)?.into_iter().partition(|name| known.contains(&name.as_str()));
            ensure!(!servers.is_empty(), "the kubeconfig has no context for {}", others.join(", "));
            if !others.is_empty() {
                terminal::note(&format!(
                    "warning: left out, having no context in the kubeconfig: {}",
                    others.join(", ")
                ));
            }
            return Ok(servers);
        }
        let asked: Vec<&str> = if self.all_contexts {
            known.clone()
        } else if self.contexts.is_empty() {
            let current = kubeconfig.current_context.as_deref();
            vec![current.context("the kubeconfig has no current context; choose one with --context")?]
        } else {
            let whole = |flag: &str| known.contains(&flag);
            self.contexts.iter().flat_map(|flag| flag.splitn(if whole(flag) { 1 } else { usize::MAX }, ',')).collect()
        };
        let mut selected = Vec::<String>::new();
        for name in asked {
            if !known.contains(&name) {
                bail!("the kubeconfig has no context {name:?}; it has {}", known.join(", "));
            }
            if !selected.iter().any(|earlier| earlier == name) {
                selected.push(name.to_owned());
            }
        }
        Ok(selected)
    }

    /// A new connection to the API server of `context`.
    pub fn connect(&self, kubeconfig: &Kubeconfig, context: &str, one_of_several: bool) -> Result<Cluster> {
        let unusable = || format!("cannot use the kubeconfig's context {context:?}");
        let mut config = hibernal_client::config(kubeconfig, Some(context)).with_context(unusable)?;
        let timeout = Some(self.request_timeout).filter(|timeout| !timeout.is_zero());
        config.connect_timeout = timeout.map(|timeout| timeout.min(CONNECT_TIMEOUT));
        (config.read_timeout, config.write_timeout, config.reset_reader_on_write) = (timeout, timeout, true);
        // kube would retry a 503 for many minutes, in silence.
        config.default_retry = false;
        ensure!(self.as_user.is_some() || self.as_groups.is_empty(), "--as-group needs --as");
        if self.as_user.is_some() {
            config.auth_info.impersonate = self.as_user.clone();
            config.auth_info.impersonate_groups = Some(self.as_groups.clone());
        }
        let namespace = self.namespace.as_ref().unwrap_or(&config.default_namespace);
        let namespace = if namespace.is_empty() { "default" } else { namespace };
        let namespace = names::parse(namespace).map_err(|cause| anyhow!("the context's namespace: {cause}"))?;
        let client = hibernal_client::connect(&config).with_context(unusable)?;
        Ok(Cluster { context: context.to_owned(), one_of_several, namespace, client, config })
    }
}

impl Cluster {
    /// The namespace that `scope` means, or `None` for all.
    pub fn namespace_in(&self, scope: Scope) -> Option<&str> {
        (!scope.all_namespaces).then_some(&self.namespace)
    }

    /// The WasmOperators of the namespace.
    pub fn operators(&self) -> Api<WasmOperator> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The WasmOperators of `scope`.
    pub fn operators_in(&self, scope: Scope) -> Api<WasmOperator> {
        if scope.all_namespaces { Api::all(self.client.clone()) } else { self.operators() }
    }

    /// A client for responses that may rightly be silent for hours.
    pub fn patient_client(&self) -> Result<Client> {
        let mut config = self.config.clone();
        config.read_timeout = None;
        hibernal_client::connect(&config)
    }

    /// Where it connects, and as whom.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// A new connection as the same user, with what `change` makes of the settings.
    pub fn redirected(&self, change: impl FnOnce(&mut Config)) -> Result<Self> {
        let mut config = self.config.clone();
        change(&mut config);
        let (client, context, namespace) =
            (hibernal_client::connect(&config)?, self.context.clone(), self.namespace.clone());
        Ok(Self { context, one_of_several: self.one_of_several, namespace, client, config })
    }

    /// `error`, with what it means for this cluster if it is not the API server's own answer to the request.
    pub fn diagnose(&self, error: kube::Error) -> anyhow::Error {
        let cause = match &error {
            kube::Error::Service(_) | kube::Error::HyperError(_) => format!("cannot reach {}", self.config.cluster_url),
            kube::Error::Api(status) if status.code == 401 => "the API server does not accept your credentials".into(),
            kube::Error::Api(status)
                if status.code == 404 && status.details.as_ref().is_none_or(|it| it.name.is_empty()) =>
            {
                return anyhow!(
                    "this cluster has no WasmOperator resource. A new device may still be starting; if not, has hibernald ever run on it?"
                );
            }
            _ => return error.into(),
        };
        anyhow::Error::from(error).context(cause)
    }

    /// `text`, after the context's name if there are several.
    pub fn label(&self, text: &str) -> String {
        if self.one_of_several { format!("{}: {text}", self.context) } else { text.to_owned() }
    }

    /// Reports something that does not fail the command.
    pub fn warn(&self, text: &str) {
        terminal::note(&inert(&format!("warning: {}", self.label(text))));
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        clusters: Clusters,
    }

    fn select(flags: &[&str]) -> Result<String> {
        let yaml = "current-context: b\ncontexts: [{name: a}, {name: b}, {name: 'c,d'}]";
        let clusters = Flags::try_parse_from(["hibernal"].iter().chain(flags))?.clusters;
        Ok(clusters.select(&Kubeconfig::from_yaml(yaml)?)?.join("|"))
    }

    #[test]
    fn contexts_are_chosen_once_each_in_the_order_given() {
        assert_eq!(select(&[]).unwrap(), "b");
        assert_eq!(select(&["--context=b,a", "--context=c,d", "--context=a"]).unwrap(), "b|a|c,d");
        assert_eq!(select(&["--all-contexts"]).unwrap(), "a|b|c,d");
    }

    #[test]
    fn an_unknown_or_empty_context_is_never_the_current_one() {
        assert!(select(&["--context=a,typo"]).unwrap_err().to_string().contains(r#"no context "typo"; it has a, b"#));
        assert!(select(&["--context="]).is_err());
    }
}
