//! Which destinations an operator's egress rules allow. Nothing here resolves a name or connects.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::destination::{refusal, unwrapped};

/// What follows `.svc` in a Service's full name.
pub const CLUSTER_DOMAIN: &str = ".cluster.local";

#[derive(Clone, Debug, PartialEq)]
enum Target {
    Name(Box<str>),
    /// Every name that ends in this, which starts with a dot.
    Below(Box<str>),
    Range(IpNet),
}

/// TCP ports of a named host or of a range of addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    target: Target,
    ports: Box<[u16]>,
}

impl Rule {
    /// A rule for a name, for `*.` and a domain, or for one address.
    pub fn host(text: &str, ports: &[u16]) -> Option<Self> {
        let target = match (literal(text), text.strip_prefix("*.")) {
            (Some(address), _) => Target::Range(unwrapped(address).into()),
            (None, Some(domain)) => Target::Below(format!(".{}", normalised(domain)?).into()),
            (None, None) => Target::Name(normalised(text)?.into()),
        };
        Some(Self { target, ports: ports.into() })
    }

    /// A rule for a range such as `10.0.0.0/8`, or for one address.
    pub fn range(text: &str, ports: &[u16]) -> Option<Self> {
        let range = text.parse().ok().or_else(|| Some(unwrapped(literal(text)?).into()))?;
        Some(Self { target: Target::Range(range), ports: ports.into() })
    }

    /// A Service's name is the same with and without the cluster's domain.
    fn names(&self, name: &str) -> bool {
        match name.strip_suffix(CLUSTER_DOMAIN).unwrap_or(name) {
            short if short.ends_with(".svc") => self.spells(short) || self.spells(&format!("{short}{CLUSTER_DOMAIN}")),
            _ => self.spells(name),
        }
    }

    fn spells(&self, name: &str) -> bool {
        match &self.target {
            Target::Name(own) => **own == *name,
            Target::Below(suffix) => name.ends_with(&**suffix),
            Target::Range(_) => false,
        }
    }

    fn covers(&self, name: Option<&str>, address: IpAddr) -> bool {
        match &self.target {
            Target::Range(range) => range.contains(&unwrapped(address)),
            _ => name.is_some_and(|name| self.names(name)),
        }
    }
}

/// The address that `text` spells, with or without brackets.
pub(crate) fn literal(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text).parse().ok()
}

/// A host name in lower case and with no final dot, if `text` is one.
pub(crate) fn normalised(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| label.len() <= 63 && hibernal_base::name::is_made_of(label, "-_");
    (name.len() <= 253 && name.split('.').all(is_label)).then(|| name.to_ascii_lowercase())
}

/// Why a destination is denied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    /// The spec does not allow it.
    #[error("no rule in spec.network.egress allows it")]
    Unlisted,
    /// The spec allows it, and the host does not.
    #[error("{0} is {1}, which only hibernald's --allow-destination can allow")]
    Protected(IpAddr, &'static str),
}

/// An operator's rules, under the host's.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// `spec.network.egress`.
    pub rules: Box<[Rule]>,
    /// `--allow-destination`.
    pub exceptions: Arc<[IpNet]>,
}

impl Policy {
    /// Whether a rule could allow `name`. No other name is looked up, since a query can itself carry data out.
    pub(crate) fn may_resolve(&self, name: &str, port: Option<u16>) -> bool {
        let mut rules = self.rules.iter().filter(|rule| port.is_none_or(|port| rule.ports.contains(&port)));
        rules.any(|rule| rule.names(name) || matches!(rule.target, Target::Range(_)))
    }

    /// The ports that may be used at `address`, which `name` led to. `own` gives the node's addresses.
    pub(crate) fn ports(
        &self,
        name: Option<&str>,
        address: IpAddr,
        own: impl FnOnce() -> Option<Vec<IpAddr>>,
    ) -> Result<Vec<u16>, Denial> {
        let rules = self.rules.iter().filter(|rule| rule.covers(name, address));
        let mut ports: Vec<u16> = rules.flat_map(|rule| rule.ports.iter().copied()).collect();
        if ports.is_empty() {
            return Err(Denial::Unlisted);
        }
        let refused = match own() {
            Some(own) => refusal(address, &own, &self.exceptions),
            None => Some("perhaps one of this node's addresses (they cannot be listed)"),
        };
        ports.sort_unstable();
        ports.dedup();
        refused.map_or(Ok(ports), |kind| Err(Denial::Protected(address, kind)))
    }

    /// Whether `to` may be connected to.
    pub(crate) fn check(
        &self,
        name: Option<&str>,
        to: SocketAddr,
        own: impl FnOnce() -> Option<Vec<IpAddr>>,
    ) -> Result<(), Denial> {
        if !self.rules.iter().any(|rule| rule.covers(name, to.ip()) && rule.ports.contains(&to.port())) {
            return Err(Denial::Unlisted);
        }
        self.ports(name, to.ip(), own).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(targets: &[&str], exceptions: &[&str]) -> Policy {
        let rule = |text: &&str| Rule::host(text, &[443]).or_else(|| Rule::range(text, &[443])).unwrap();
        let exceptions = exceptions.iter().map(|text| text.parse().unwrap()).collect();
        Policy { rules: targets.iter().map(rule).collect(), exceptions }
    }

    fn check(policy: &Policy, name: Option<&str>, to: &str) -> Result<(), Denial> {
        policy.check(name, to.parse().unwrap(), || Some(vec!["192.168.1.20".parse().unwrap()]))
    }

    #[test]
    fn no_rule_allows_nothing_and_looks_nothing_up() {
        let closed = policy(&[], &["0.0.0.0/0"]);
        assert_eq!(check(&closed, Some("example.com"), "203.0.113.7:443"), Err(Denial::Unlisted));
        assert!(!closed.may_resolve("example.com", None));
    }

    #[test]
    fn a_named_host_allows_its_own_ports_under_its_own_name() {
        let named = policy(&["API.example.com.", "*.example.org"], &[]);
        for (name, to, allowed) in [
            (Some("api.example.com"), "203.0.113.7:443", true),
            (Some("api.example.com"), "203.0.113.7:80", false),
            (None, "203.0.113.7:443", false),
            (Some("x.api.example.com"), "203.0.113.7:443", false),
            (Some("a.b.example.org"), "[2001:db8::1]:443", true),
            (Some("example.org"), "203.0.113.7:443", false),
            (Some("badexample.org"), "203.0.113.7:443", false),
        ] {
            assert_eq!(check(&named, name, to).is_ok(), allowed, "{name:?} {to}");
        }
        assert!(named.may_resolve("a.example.org", Some(443)));
        assert!(!named.may_resolve("a.example.org", Some(80)) && !named.may_resolve("example.net", None));
    }

    #[test]
    fn a_range_is_checked_against_the_address_whatever_name_led_there() {
        let range = policy(&["10.0.0.0/8"], &[]);
        assert!(range.may_resolve("db.example.com", Some(443)));
        assert_eq!(check(&range, Some("db.example.com"), "10.1.2.3:443"), Ok(()));
        assert_eq!(check(&range, None, "[::ffff:10.1.2.3]:443"), Ok(()));
        assert_eq!(check(&range, Some("db.example.com"), "11.1.2.3:443"), Err(Denial::Unlisted));
    }

    #[test]
    fn no_spec_opens_this_machine_or_its_link() {
        let protected = ["127.0.0.1", "[::1]", "169.254.169.254", "[::ffff:169.254.0.1]", "[fe80::1]", "192.168.1.20"];
        for address in protected.into_iter().chain(["0.0.0.0"]) {
            for targets in [&["0.0.0.0/0", "::/0"][..], &["example.com"], &[address]] {
                let outcome = check(&policy(targets, &[]), Some("example.com"), &format!("{address}:443"));
                assert!(matches!(outcome, Err(Denial::Protected(..))), "{address} under {targets:?}");
            }
        }
        let blind = policy(&["0.0.0.0/0"], &[]).check(None, "203.0.113.7:443".parse().unwrap(), || None);
        assert!(matches!(blind, Err(Denial::Protected(..))));
    }

    #[test]
    fn the_hosts_exception_needs_a_rule_too() {
        let excepted = policy(&["169.254.0.0/16"], &["169.254.1.1/32", "127.0.0.1/32"]);
        assert_eq!(check(&excepted, None, "169.254.1.1:443"), Ok(()));
        assert!(check(&excepted, None, "169.254.1.2:443").is_err());
        assert_eq!(check(&excepted, None, "127.0.0.1:443"), Err(Denial::Unlisted));
    }

    #[test]
    fn what_is_not_a_host_or_a_range_makes_no_rule() {
        for text in ["", "*", "*.", "a.*.com", "https://a.com", "a.com:443", "a..com", "a b", "10.0.0.0/8"] {
            assert_eq!(Rule::host(text, &[1]), None, "{text}");
        }
        for text in ["", "example.com", "10.0.0.0/33", "10.0.0/8"] {
            assert_eq!(Rule::range(text, &[1]), None, "{text}");
        }
    }

    #[test]
    fn a_rule_for_a_service_allows_both_of_its_full_names() {
        for rule in ["db.shop.svc", "db.shop.svc.cluster.local", "*.shop.svc", "*.cluster.local"] {
            let allows = |name| policy(&[rule], &[]).may_resolve(name, Some(443));
            assert!(allows("db.shop.svc") && allows("db.shop.svc.cluster.local"), "{rule}");
            assert!(!allows("db.shop.svc.example.com"), "{rule}");
        }
    }
}
