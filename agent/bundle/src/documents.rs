//! YAML and JSON, read as kubectl reads them.

use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::{Error, limits, read_text};

const NO_BREAK_SPACE: char = '\u{a0}';

/// The documents in a file of at most `limit` bytes, without the empty ones.
pub fn read_documents(path: &Path, limit: u64) -> Result<Vec<Value>, Error> {
    let text = read_text(path, limit)?;
    parse(&text).map_err(|problem| Error::bad_file(path, explain(&text, problem)))
}

pub(crate) fn parse(text: &str) -> Result<Vec<Value>, String> {
    let as_json = || serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Node>, _>>().ok();
    let nodes = match text.trim_start().starts_with('{').then(as_json).flatten() {
        Some(nodes) => nodes,
        None => parse_yaml(text)?,
    };
    if nodes.iter().any(|Node(document)| depth(document) > limits::DEPTH) {
        return Err(format!("it is nested more than {} deep", limits::DEPTH));
    }
    Ok(nodes.into_iter().map(|Node(document)| document).filter(|document| !document.is_null()).collect())
}

/// The line at which a document has a second object. kubectl would apply only that, and a device would delete the first.
fn second_object(text: &str) -> Option<usize> {
    let (mut seen, mut start) = (Vec::new(), None);
    for (line, number) in text.lines().zip(1..) {
        match line.trim_start_matches('\u{feff}').split_once(':').map(|(key, _)| key) {
            _ if line.starts_with("---") || line.starts_with("...") => (seen, start) = (Vec::new(), None),
            Some("metadata") if seen.contains(&"metadata") && start.is_some() => return start,
            Some(key @ ("apiVersion" | "kind")) if seen.contains(&key) => start = start.or(Some(number)),
            Some(key @ ("apiVersion" | "kind" | "metadata")) => seen.push(key),
            _ => {}
        }
    }
    None
}

fn parse_yaml(text: &str) -> Result<Vec<Node>, String> {
    if let Some(line) = second_object(text) {
        return Err(format!("a second object begins at line {line}; put --- before it"));
    }
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = limits::DEPTH;
    budget.max_documents = 4 * limits::OBJECTS;
    // The file's size is the limit that users meet. These only stop aliases that multiply.
    (budget.max_nodes, budget.max_events, budget.enforce_alias_anchor_ratio) = (1 << 20, 4 << 20, false);
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.legacy_octal_numbers = true;
    options.duplicate_keys = serde_saphyr::DuplicateKeyPolicy::PassThrough;
    // A snippet could show a Secret's value.
    options.with_snippet = false;
    // Files that were saved with a byte order mark and then joined have one after each separator.
    serde_saphyr::from_multiple_with_options(&text.replace("\n\u{feff}", "\n"), options)
        .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
}

/// The `problem` with `text`, or its likely cause if that cannot be seen in an editor.
pub(crate) fn explain(text: &str, problem: String) -> String {
    let is_pasted = |line: &str| {
        let after_key = line.split_once(':').filter(|(key, _)| !key.contains(['"', '\'', '#'])).map_or("", |it| it.1);
        [line.trim_start_matches([' ', '-']), after_key].iter().any(|rest| rest.starts_with(NO_BREAK_SPACE))
    };
    match text.lines().position(is_pasted) {
        Some(at) => format!("line {} has a no-break space (U+00A0) where YAML needs a plain space: {problem}", at + 1),
        None => problem,
    }
}

fn depth(value: &Value) -> usize {
    let inner = value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values));
    inner.map(|inner| depth(inner) + 1).max().unwrap_or(0)
}

/// A value in which a key may be any scalar, the last of two equal keys wins, and `1.0` is `1`.
struct Node(Value);

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor).map(Self)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(if value.fract() == 0.0 && value.abs() < i64::MAX as f64 { (value as i64).into() } else { value.into() })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).map(|item| item.map(|Node(value)| value)).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(Node(key)) = entries.next_key()? {
            let key = match key {
                Value::String(key) => key,
                Value::Bool(_) | Value::Number(_) => key.to_string(),
                _ => return Err(A::Error::custom("a key is not text; is this a template that has not been rendered?")),
            };
            if key.starts_with(NO_BREAK_SPACE) {
                return Err(A::Error::custom("a key begins with it"));
            }
            fields.insert(key, entries.next_value::<Node>()?.0);
        }
        Ok(fields.into())
    }
}
