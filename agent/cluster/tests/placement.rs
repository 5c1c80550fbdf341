//! Properties of the plan, on random clusters whose nodes act on it in a random order.

use std::path::{Path, PathBuf};

use hibernal_cluster::placement::{Holder, Labels, Node, Operator, Step, eligible, is_lopsided, plan};

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn node(labels: &Labels) -> Node<'_> {
    Node { labels, module_dirs: &[], available: true, visitor: false }
}

fn operator(selector: &Labels, holder: Holder) -> Operator<'_> {
    Operator { selector, file: None, suspended: false, holder, nominee: None }
}

fn loads(nodes: usize, operators: &[Operator]) -> Vec<usize> {
    let load =
        |at| operators.iter().filter(|operator| operator.holder == Holder::Node(at) && !operator.suspended).count();
    (0..nodes).map(load).collect()
}

/// Carries out a random part of each plan until nothing is left to do. Returns the number of restarts.
fn settle(nodes: &[Node], operators: &mut [Operator], rng: &mut fastrand::Rng) -> usize {
    let mut restarts = 0;
    for _ in 0..500 {
        let steps = plan(nodes, operators);
        if steps.iter().all(|step| matches!(step, Step::Stay | Step::Unschedulable)) {
            return restarts;
        }
        for (operator, step) in operators.iter_mut().zip(steps).filter(|_| rng.bool()) {
            if let Step::Take(to) | Step::Ask(to) = step {
                assert!(nodes[to].available && nodes[to].matches(operator.selector), "{step:?} for {operator:?}");
            }
            match (step, operator.holder) {
                (Step::Take(to), Holder::Nobody) => (operator.holder, operator.nominee) = (Holder::Node(to), None),
                (Step::Ask(to), Holder::Node(_)) => operator.nominee = Some(to),
                (Step::Release, Holder::Node(_)) => (operator.holder, restarts) = (Holder::Nobody, restarts + 1),
                (Step::Stay, _) | (Step::Unschedulable, Holder::Nobody) => {}
                wrong => panic!("{wrong:?}"),
            }
        }
    }
    panic!("the plan does not settle");
}

#[test]
fn any_cluster_settles_with_each_operator_on_a_node_that_suits_it() {
    let kinds =
        [labels(&[]), labels(&[("gpu", "yes")]), labels(&[("gpu", "no")]), labels(&[("gpu", "yes"), ("z", "")])];
    let folders = [PathBuf::from("/modules")];
    for seed in 0..1000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let nodes: Vec<_> = (0..rng.usize(1..6))
            .map(|_| Node {
                module_dirs: &folders[..rng.usize(..2)],
                available: rng.u8(..5) > 0,
                ..node(&kinds[rng.usize(..4)])
            })
            .collect();
        let mut operators: Vec<_> = (0..rng.usize(..60))
            .map(|_| Operator {
                selector: &kinds[rng.usize(..8).saturating_sub(4)],
                file: [None, Some(Path::new("/modules/a.wasm")), Some(Path::new("/modules2/a.wasm"))][rng.usize(..3)],
                suspended: rng.u8(..8) == 0,
                holder: [Holder::Nobody, Holder::Stranger, Holder::Node(rng.usize(..nodes.len()))][rng.usize(..3)],
                nominee: (rng.u8(..8) == 0).then(|| rng.usize(..nodes.len())),
            })
            .collect();
        let before = operators.clone();
        settle(&nodes, &mut operators, rng);

        let load = loads(nodes.len(), &operators);
        for ((operator, before), step) in operators.iter().zip(before).zip(plan(&nodes, &operators)) {
            let eligible = eligible(&nodes, operator);
            let mut open = eligible.iter().filter(|at| nodes[**at].available);
            assert_eq!(operator.holder == Holder::Stranger, before.holder == Holder::Stranger, "seed {seed}");
            match operator.holder {
                Holder::Node(at) => {
                    let movable = nodes[at].available && !operator.suspended;
                    assert!(eligible.contains(&at), "seed {seed}");
                    assert!(!movable || open.all(|other| !is_lopsided(load[at], load[*other])), "seed {seed}");
                }
                Holder::Nobody => {
                    assert!(open.next().is_none(), "seed {seed}");
                    assert_eq!(step == Step::Unschedulable, eligible.is_empty(), "seed {seed}");
                }
                Holder::Stranger => {}
            }
        }
    }
}

#[test]
fn new_operators_spread_evenly_and_a_change_of_nodes_moves_few() {
    let none = labels(&[]);
    for seed in 0..200 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (mut nodes, count) = (vec![node(&none); rng.usize(2..6)], rng.usize(..200));
        let mut operators = vec![operator(&none, Holder::Nobody); count];
        assert_eq!(settle(&nodes, &mut operators, rng), 0, "seed {seed}");
        let load = loads(nodes.len(), &operators);
        assert!(load.iter().max().unwrap() - load.iter().min().unwrap() <= 1, "seed {seed}: {load:?}");

        let lost = Holder::Node(nodes.len() - 1);
        nodes.pop();
        operators.iter_mut().filter(|one| one.holder == lost).for_each(|one| one.holder = Holder::Nobody);
        assert_eq!(settle(&nodes, &mut operators, rng), 0, "seed {seed}: the survivors' operators stay");

        nodes.push(node(&none));
        let restarts = settle(&nodes, &mut operators, rng);
        assert_eq!(restarts, loads(nodes.len(), &operators)[nodes.len() - 1], "seed {seed}: all go to the newcomer");
        assert!(restarts <= count.div_ceil(nodes.len()), "seed {seed}");
    }
}

#[test]
fn a_file_draws_its_operator_to_a_node_that_may_read_it() {
    let (none, folders) = (labels(&[]), [PathBuf::from("/modules")]);
    let nodes = [node(&none), Node { module_dirs: &folders, ..node(&none) }];
    let from = |path| Operator { file: Some(Path::new(path)), ..operator(&none, Holder::Nobody) };
    let operators = [from("/modules/a"), from("/modules/b"), from("/modules2/c")];
    assert_eq!(plan(&nodes, &operators), [Step::Take(1), Step::Take(1), Step::Take(0)]);
}

#[test]
fn a_visitor_gets_only_what_names_it() {
    let (none, named) = (labels(&[]), labels(&[("kubernetes.io/hostname", "desk")]));
    let nodes = [Node { visitor: true, ..node(&named) }];
    let operators = [operator(&none, Holder::Nobody), operator(&named, Holder::Nobody)];
    assert_eq!(plan(&nodes, &operators), [Step::Unschedulable, Step::Take(0)]);
}
