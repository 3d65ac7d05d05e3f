//! Fusing products and sums into chains of multiply-adds.

use super::Rewriter;
use crate::graph::{Graph, Node, ONE, Term};

/// Moves the terms of every sum that is only ever added to one other sum into that sum.
pub(crate) fn fuse(graph: &Graph) -> Graph {
    let uses = graph.uses();
    let mut absorbed = vec![false; graph.nodes.len()];
    for term in graph.nodes.iter().flat_map(Node::terms).filter(|term| term.is_plain()) {
        absorbed[term.left as usize] =
            uses[term.left as usize] == 1 && matches!(graph.node(term.left), Node::Sum(_));
    }
    Rewriter::run(graph, |rewriter, id, node| match node {
        // Its one user takes its terms and never asks for its image.
        _ if absorbed[id as usize] => ONE.into(),
        Node::Sum(terms) => {
            let (mut pending, mut flat) = (terms.clone(), Vec::<Term>::with_capacity(terms.len()));
            while let Some(term) = pending.pop() {
                if absorbed[term.left as usize] {
                    pending.extend(
                        graph.node(term.left).terms().iter().map(|inner| inner.negated_if(term.negative)),
                    );
                } else {
                    flat.push(rewriter.translate_term(term));
                }
            }
            rewriter.sum(flat)
        }
        _ => rewriter.copy_folded(node),
    })
}
