//! Label selectors, as kubectl reads them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::core::{Expression, SelectorExt};

/// Requirements that must all hold. With none, it selects everything.
pub struct Selector(Vec<Expression>);

impl Selector {
    /// Reads `a=b`, `a!=b`, `a in (b, c)`, `a notin (b, c)`, `a` and `!a`, between commas.
    pub fn parse(text: &str) -> Result<Self> {
        if text.trim().is_empty() {
            return Ok(Self(Vec::new()));
        }
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        });
        let advice = "write one such as site=north,tier!=test or 'site in (north, south)'";
        let parsed = terms.map(|term| requirement(term.trim())).collect::<Option<_>>();
        parsed.map(Self).with_context(|| format!("{text:?} is not a selector; {advice}"))
    }

    /// Whether `labels` meet it.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

fn requirement(term: &str) -> Option<Expression> {
    let key = |text: &str| Some(text.trim().to_owned()).filter(|key| hibernal_base::name::is_made_of(key, "-_./"));
    let value = |text: &str| (!text.contains(['=', '!', '(', ')'])).then(|| text.trim().to_owned());
    if let Some((head, set)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let (name, operator) = head.trim().rsplit_once(char::is_whitespace)?;
        let (name, values) = (key(name)?, set.split(',').map(value).collect::<Option<_>>()?);
        return match operator {
            "in" => Some(Expression::In(name, values)),
            "notin" => Some(Expression::NotIn(name, values)),
            _ => None,
        };
    }
    match (term.split_once("!="), term.split_once("==").or(term.split_once('=')), term.strip_prefix('!')) {
        (Some((name, text)), ..) => Some(Expression::NotEqual(key(name)?, value(text)?)),
        (_, Some((name, text)), _) => Some(Expression::Equal(key(name)?, value(text)?)),
        (.., Some(name)) => key(name).map(Expression::DoesNotExist),
        _ => key(term).map(Expression::Exists),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_selects_as_in_kubectl() {
        let labels = [("site", "north east"), ("a.io/tier", "1")].map(|(key, value)| (key.into(), value.into())).into();
        let matches = |text| Selector::parse(text).unwrap().matches(&labels);
        for text in ["", "site=north east", "a.io/tier == 1,site", "x!=1", "!x", "site in (a, north east),x notin(1)"] {
            assert!(matches(text), "{text}");
        }
        for text in ["site=", "site=north", "site,x", "!site", "a.io/tier!=1", "x in (1)", "a.io/tier notin (1,2)"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_mistake_selects_nothing_rather_than_something_else() {
        for text in [",", "a=b,", "=b", "a b", "a=b=c", "a in (b", "a in b", "a is (b)", "in (a)", "!a=b", "a>1"] {
            assert!(Selector::parse(text).is_err(), "{text}");
        }
    }
}
