//! Which node should run which operator. Pure: no I/O and no clock.
//!
//! Every node makes the same [`plan`] from what it knows, and acts only on its own part of it. Nodes whose knowledge
//! differs for a moment may both reach for an operator; the API server lets one of them have it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Label names and their values.
pub type Labels = BTreeMap<String, String>;

/// A node, as far as placement cares.
#[derive(Clone, Copy, Debug)]
pub struct Node<'a> {
    /// What a selector is matched against.
    pub labels: &'a Labels,
    /// The folders that its `file://` URLs may point into.
    pub module_dirs: &'a [PathBuf],
    /// False while it is silent or shutting down. It then keeps what it has, and is given nothing.
    pub available: bool,
    /// A visitor runs only the operators that select it by name.
    pub visitor: bool,
}

/// Who has an operator now. Nodes are given by their index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// No node can be running it.
    Nobody,
    /// A member.
    Node(usize),
    /// A node that is no member, and may still be running it.
    Stranger,
}

/// An operator, as far as placement cares.
#[derive(Clone, Copy, Debug)]
pub struct Operator<'a> {
    /// Its `spec.nodeSelector`.
    pub selector: &'a Labels,
    /// The path of its module, if that is a `file://` URL.
    pub file: Option<&'a Path>,
    /// A suspended operator is no load.
    pub suspended: bool,
    /// Who has it.
    pub holder: Holder,
    /// The node that has asked to be the next to run it.
    pub nominee: Option<usize>,
}

/// What should happen to one operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing, for now.
    Stay,
    /// This node should claim it.
    Take(usize),
    /// This node has too little to do, and should ask for it.
    Ask(usize),
    /// Its holder should stop it and give it up.
    Release,
    /// No node matches its selector.
    Unschedulable,
}

impl Node<'_> {
    /// Whether it may run an operator with this selector.
    pub fn matches(&self, selector: &Labels) -> bool {
        let invited = !self.visitor || selector.contains_key("kubernetes.io/hostname");
        invited && selector.iter().all(|(name, value)| self.labels.get(name) == Some(value))
    }
}

/// The nodes that may run `operator`. Those that cannot read its file count only if none can, so that one of them
/// reports why.
pub fn eligible(nodes: &[Node], operator: &Operator) -> Vec<usize> {
    let mut found: Vec<_> = (0..nodes.len()).filter(|at| nodes[*at].matches(operator.selector)).collect();
    let reads =
        |at: &usize| operator.file.is_some_and(|file| nodes[*at].module_dirs.iter().any(|dir| file.starts_with(dir)));
    if found.iter().any(reads) {
        found.retain(reads);
    }
    found
}

/// Whether moving one operator between nodes with these loads is worth its restart.
pub fn is_lopsided(from: usize, to: usize) -> bool {
    from > to + 1 + to / 8
}

/// The next step for each of `operators`. Every node must give both lists in the same order.
pub fn plan(nodes: &[Node], operators: &[Operator]) -> Vec<Step> {
    let mut steps = vec![Step::Stay; operators.len()];
    let mut load = vec![0; nodes.len()];
    let (mut homeless, mut movable) = (Vec::new(), vec![Vec::new(); nodes.len()]);
    for (at, operator) in operators.iter().enumerate() {
        let eligible = eligible(nodes, operator);
        let open: Vec<_> = eligible.iter().copied().filter(|node| nodes[*node].available).collect();
        let nominee = operator.nominee.filter(|node| open.contains(node) && operator.holder != Holder::Node(*node));
        let weight = usize::from(!operator.suspended);
        match (operator.holder, nominee) {
            (Holder::Stranger, _) => {}
            (holder, Some(next)) => {
                steps[at] = if holder == Holder::Nobody { Step::Take(next) } else { Step::Release };
                load[next] += weight;
            }
            (Holder::Node(node), None) if !eligible.contains(&node) => steps[at] = Step::Release,
            (Holder::Node(node), None) => {
                load[node] += weight;
                if !operator.suspended && nodes[node].available {
                    movable[node].push((at, open));
                }
            }
            (Holder::Nobody, None) if eligible.is_empty() => steps[at] = Step::Unschedulable,
            (Holder::Nobody, None) => homeless.push((at, weight, open)),
        }
    }

    let lightest = |open: &[usize], load: &[usize]| open.iter().copied().min_by_key(|node| load[*node]);
    // Those with the least choice go first, so that the others fill what is left.
    homeless.sort_by_key(|(_, _, open)| open.len());
    for (at, weight, open) in homeless {
        if let Some(node) = lightest(&open, &load) {
            steps[at] = Step::Take(node);
            load[node] += weight;
        }
    }
    // Always from the heaviest, or a node might give up so many that it has to take others.
    while let Some(from) = (0..nodes.len()).filter(|node| !movable[*node].is_empty()).max_by_key(|node| load[*node]) {
        let (at, open) = movable[from].pop().expect("it has one");
        if let Some(to) = lightest(&open, &load).filter(|to| is_lopsided(load[from], load[*to])) {
            steps[at] = Step::Ask(to);
            load[from] -= 1;
            load[to] += 1;
        }
    }
    steps
}
