//! Names on the command line. They are checked here, so that they can go into a URL as they are.

use std::fmt;

/// A Kubernetes object's name.
pub fn parse(text: &str) -> Result<String, String> {
    if text.len() <= 253 && hibernal_base::name::is_lower_case(text, "-.") {
        return Ok(text.to_owned());
    }
    Err(format!(
        "{text:?} is not a name: use lower-case letters, digits, '-' and '.', with a letter or digit at each end"
    ))
}

/// An operator's name, alone or as kubectl prints it.
pub fn operator(text: &str) -> Result<String, String> {
    match target(text)? {
        Target::Operator(name) => Ok(name),
        Target::Bundle(_) => Err("this command takes an operator, not a bundle".into()),
    }
}

/// What `rm` and `rollback` act on.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// A WasmOperator.
    Operator(String),
    /// An installed bundle.
    Bundle(String),
}

/// `NAME` or `operator/NAME` for an operator, `bundle/NAME` for a bundle.
pub fn target(text: &str) -> Result<Target, String> {
    let (kind, name) = text.split_once('/').unwrap_or(("operator", text));
    match kind.strip_suffix(".hibernal.dev").unwrap_or(kind) {
        "operator" | "operators" | "wasmoperator" | "wasmoperators" | "wop" => parse(name).map(Target::Operator),
        "bundle" | "bundles" => match hibernal_bundle::check_name(name) {
            Ok(()) => Ok(Target::Bundle(name.to_owned())),
            Err(error) => Err(error.to_string()),
        },
        _ => Err(format!("{kind:?} is not a kind here; write NAME for an operator or bundle/NAME for a bundle")),
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator(name) => write!(f, "operator/{name}"),
            Self::Bundle(name) => write!(f, "bundle/{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectl_spellings_are_understood() {
        for text in ["ring-0", "wop/ring-0", "wasmoperator.hibernal.dev/ring-0"] {
            assert_eq!(target(text), Ok(Target::Operator("ring-0".into())));
        }
        assert_eq!(target("bundle/ring"), Ok(Target::Bundle("ring".into())));
    }

    #[test]
    fn nothing_that_could_change_a_url_is_a_name() {
        for text in ["", "..", "a/b", "wop/a/b", "wop/", "a?dryRun=All", "a#", "a b", "Ring", "bundle/../x", "bundle/"]
        {
            assert!(target(text).is_err(), "{text}");
        }
    }
}
