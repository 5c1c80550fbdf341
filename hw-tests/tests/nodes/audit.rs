//! The API server's record of who wrote what, and when by its one clock.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Each operator writes once a second, so the writes of two copies would come closer than this.
const APART: Duration = Duration::from_secs(1);

pub struct Audit(TempDir);

/// A request to change something, whether or not it succeeded.
#[derive(Clone, Debug)]
pub struct Write {
    /// The address that it came from.
    pub source: String,
    pub user: String,
    pub namespace: String,
    pub resource: String,
    began: Timestamp,
    ended: Timestamp,
}

/// An operator's last write from one node, and its first from the next.
#[derive(Debug)]
pub struct Move {
    pub from: String,
    pub pause: Duration,
}

impl Audit {
    pub fn new() -> Result<Self> {
        let writes = json!({"level": "Metadata", "verbs": ["create", "update", "patch", "delete"]});
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [writes],
        });
        let folder = TempDir::with_prefix("hibernal-audit-")?;
        fs::write(folder.path().join("policy.json"), policy.to_string())?;
        Ok(Self(folder))
    }

    pub fn flags(&self) -> Vec<String> {
        let folder = self.0.path().display();
        vec![format!("--audit-policy-file={folder}/policy.json"), format!("--audit-log-path={folder}/audit.log")]
    }

    /// Every write so far, in the order of their arrival.
    pub fn writes(&self) -> Result<Vec<Write>> {
        let log = fs::read_to_string(self.0.path().join("audit.log"))?;
        let mut writes = Vec::new();
        for line in log.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let event: Value = serde_json::from_str(line)?;
            let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
            writes.push(Write {
                source: text("/sourceIPs/0"),
                user: text("/user/username"),
                namespace: text("/objectRef/namespace"),
                resource: text("/objectRef/resource"),
                began: text("/requestReceivedTimestamp").parse()?,
                ended: text("/stageTimestamp").parse()?,
            });
        }
        writes.sort_by_key(|write| write.began);
        Ok(writes)
    }

    /// The writes of each ring operator, by the namespace that only it writes to.
    pub fn by_operator(&self) -> Result<BTreeMap<String, Vec<Write>>> {
        let mut operators = BTreeMap::<_, Vec<_>>::new();
        for write in self.writes()?.into_iter().filter(|write| write.user.starts_with("system:serviceaccount:")) {
            operators.entry(write.namespace.clone()).or_default().push(write);
        }
        Ok(operators)
    }

    /// Each time that an operator's writes changed their source. Fails if one wrote from two nodes at once.
    pub fn moves(&self) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for writes in self.by_operator()?.values() {
            let stays: Vec<_> = writes.chunk_by(|a, b| a.source == b.source).collect();
            for pair in stays.windows(2) {
                let (last, first) = (pair[0].iter().max_by_key(|write| write.ended).context("a stay")?, &pair[1][0]);
                let pause = Duration::try_from(first.began.duration_since(last.ended)).unwrap_or_default();
                ensure!(pause >= APART, "an operator wrote from two nodes at once:\n{last:#?}\n{first:#?}");
                moves.push(Move { from: last.source.clone(), pause });
            }
        }
        Ok(moves)
    }
}
