//! Undoing the sharing of nodes.

use std::collections::BTreeMap;

use super::Rewriter;
use crate::graph::{Graph, Id, Node, Signed, Term};

/// Gives each `chosen` further use of a node its own copy of that node and of all below it.
///
/// Without sharing a graph can be exponentially larger, so copying stops once it has added `growth` terms.
pub(crate) fn split(graph: &Graph, growth: usize, mut chosen: impl FnMut() -> bool) -> Graph {
    let mut used = vec![false; graph.nodes.len()];
    let mut added = 0;
    Rewriter::run(graph, |rewriter, _, node| {
        let mut operand = |old: Id| {
            let id = rewriter.images[old as usize].id;
            let shared = std::mem::replace(&mut used[old as usize], true) && !graph.node(old).is_leaf();
            if shared && added < growth && chosen() { copy(&mut rewriter.new, id, &mut added) } else { id }
        };
        let node = match *node {
            Node::Sum(ref terms) => {
                let term = |term: &Term| {
                    Term::product(operand(term.left), operand(term.right)).negated_if(term.negative)
                };
                Node::Sum(terms.iter().map(term).collect())
            }
            Node::Call(function, a, b) => Node::Call(function, operand(a), operand(b)),
            Node::Input(_) | Node::Constant(_) => node.clone(),
        };
        Signed::from(rewriter.new.push(node))
    })
}

/// Repeats the computation of `root` from the leaves up.
fn copy(graph: &mut Graph, root: Id, added: &mut usize) -> Id {
    let (mut copies, mut pending) = (BTreeMap::new(), vec![root]);
    while let Some(id) = pending.pop() {
        if !graph.node(id).is_leaf() && copies.insert(id, id).is_none() {
            pending.extend(graph.node(id).operands());
        }
    }
    for id in copies.keys().copied().collect::<Vec<_>>() {
        let mut node = graph.node(id).clone();
        node.renumber(|operand| copies.get(&operand).copied().unwrap_or(operand));
        *added += node.size();
        copies.insert(id, graph.push(node));
    }
    copies[&root]
}
