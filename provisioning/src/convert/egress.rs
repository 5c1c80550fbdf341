//! A Pod may connect anywhere, and an operator nowhere. Only the user knows where it needs to.

use std::collections::BTreeSet;

use url::Url;

use super::operator::Operator;
use super::{items, text};

/// Says so, with a rule for each URL in the operator's arguments and environment.
pub fn advise(operator: &mut Operator) {
    let values = items(&operator.spec["args"]).chain(items(&operator.spec["env"]).map(|variable| &variable["value"]));
    let words = values.flat_map(|value| text(value).split([' ', ',', '=']));
    let rule = |url: Url| {
        let host = url.host_str().filter(|host| !matches!(*host, "localhost" | "127.0.0.1" | "0.0.0.0" | "[::1]"))?;
        Some(format!("{{host: {host:?}, ports: [{}]}}", url.port_or_known_default()?))
    };
    let rules: BTreeSet<_> = words.filter_map(|word| rule(Url::parse(word).ok()?)).collect();
    let found = match Vec::from_iter(rules).join(", ") {
        rules if rules.is_empty() => rules,
        rules => format!(". Its settings suggest {rules}"),
    };
    operator.notes.push(format!(
        "egress is yours to decide: it reaches only the API server until spec.network.egress allows more{found}"
    ));
}
