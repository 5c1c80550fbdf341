//! Takes out of an operator's resource whatever might be a secret.
//!
//! It works from a list of what is safe to keep, so a field that is added later is left out until it is listed.

use serde_json::Value;

/// What stands in place of a secret.
pub const MASK: &str = "[redacted]";
/// In the daemon's messages, what follows this is a guest's output.
const QUOTATION: &str = "Its last output:";
/// Shorter values are not looked for in free text, where they would match by chance.
const SHORTEST_SOUGHT: usize = 4;

/// The paths, without list positions, under which text names things and holds no values of the user's.
const SAFE: [&str; 22] = [
    "/apiVersion",
    "/kind",
    "/metadata/name",
    "/metadata/namespace",
    "/metadata/uid",
    "/metadata/resourceVersion",
    "/metadata/creationTimestamp",
    "/metadata/deletionTimestamp",
    "/metadata/finalizers",
    "/metadata/labels",
    "/spec/module/digest",
    "/spec/module/pullSecrets",
    "/spec/serviceAccountName",
    "/spec/env/name",
    "/spec/env/valueFrom",
    "/spec/volumes",
    "/spec/volumeMounts",
    "/spec/resources",
    "/spec/priority",
    "/spec/idle",
    "/status/node",
    "/status/moduleDigest",
];

/// Remembers what it has taken out, to mask it in messages and logs too.
#[derive(Default)]
pub struct Redactor {
    /// Longest first, so that a secret which contains another is masked whole.
    secrets: Vec<String>,
}

impl Redactor {
    /// Redacts `operators` in place.
    pub fn new(operators: &mut [Value]) -> Self {
        let mut redactor = Self::default();
        for operator in operators.iter_mut() {
            if let Some(metadata) = operator["metadata"].as_object_mut() {
                metadata.remove("managedFields");
            }
            visit(operator, "", &mut |path, text| redactor.take_out(path, text));
        }
        redactor.secrets.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        redactor.secrets.dedup();
        for operator in operators {
            visit(operator, "", &mut |path, text| {
                if path.starts_with("/status/") && !is_safe(path) {
                    *text = redactor.message(text);
                }
            });
        }
        redactor
    }

    /// A message of the daemon's, masked, and without the guest's output that it may end with.
    pub fn message(&self, text: &str) -> String {
        match text.split_once(QUOTATION) {
            Some((own, _)) => format!("{}{QUOTATION} {MASK}", self.mask(own)),
            None => self.mask(text),
        }
    }

    /// `text` without the secrets found so far.
    pub fn mask(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
    }

    fn take_out(&mut self, path: &str, text: &mut String) {
        if is_safe(path) || path.starts_with("/status/") {
            return;
        }
        let mut kept = MASK.to_owned();
        match (path, url::Url::parse(text)) {
            // A URL's user, password, query and even its path may be what grants access.
            ("/spec/module/url", Ok(url)) if url.scheme() == "file" => return,
            ("/spec/module/url", Ok(url)) => {
                kept = format!("{}://{}/{MASK}", url.scheme(), url.host_str().unwrap_or_default());
                let parts = [Some(url.username()), url.password(), Some(url.path()), url.query(), url.fragment()];
                parts.into_iter().flatten().for_each(|part| self.seek(part));
            }
            ("/spec/args", _) => self.seek(text.split_once('=').map_or("", |(_, value)| value)),
            _ => {}
        }
        // A log holds a value of several lines one line at a time.
        text.lines().for_each(|line| self.seek(line.trim()));
        *text = kept;
    }

    fn seek(&mut self, secret: &str) {
        if secret.len() >= SHORTEST_SOUGHT {
            let quoted = Value::from(secret).to_string();
            self.secrets.extend([secret, &quoted[1..quoted.len() - 1]].map(str::to_owned));
        }
    }
}

fn is_safe(path: &str) -> bool {
    SAFE.iter().any(|safe| path.strip_prefix(safe).is_some_and(|rest| rest.is_empty() || rest.starts_with('/')))
}

/// Calls `change` with each string in `value`, and its path.
fn visit(value: &mut Value, path: &str, change: &mut impl FnMut(&str, &mut String)) {
    match value {
        Value::String(text) => change(path, text),
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, path, change)),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(key, item)| visit(item, &format!("{path}/{key}"), change))
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_go_and_names_stay() {
        let mut operators = [json!({
            "metadata": {"name": "ring", "annotations": {"last-applied": "{\"value\":\"SECRET-1\"}"}},
            "spec": {
                "module": {"url": "https://me:SECRET-2@modules.example/SECRET-3/a.wasm?token=SECRET-4", "digest": "sha256:ab"},
                "args": ["--token=SECRET-5"],
                "env": [{"name": "KEY", "value": "SECRET-1\nSECRET-\"6"}, {"name": "B", "valueFrom": {"secretKeyRef": {"name": "db"}}}],
                "addedLater": {"password": "SECRET-7"},
            },
            "status": {"conditions": [{"reason": "Exited", "message": "bad token SECRET-5 for /SECRET-3/a.wasm?token=SECRET-4"}]},
        })];
        let redactor = Redactor::new(&mut operators);
        let kept = operators[0].to_string();
        assert!(!kept.contains("SECRET"), "{kept}");
        for name in ["ring", "https://modules.example/", "sha256:ab", "KEY", "\"db\"", "Exited", "bad token [redacted]"]
        {
            assert!(kept.contains(name), "{name} is not in {kept}");
        }
        assert_eq!(redactor.mask(r#"key SECRET-1, "SECRET-\"6""#), r#"key [redacted], "[redacted]""#);
    }
}
