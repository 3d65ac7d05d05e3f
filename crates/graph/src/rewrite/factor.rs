//! Taking common factors out of sums.

use std::cmp::Reverse;

use super::Rewriter;
use crate::graph::{Graph, Id, Node, ONE, Signed, Term};

/// Rewrites `a·x + a·y` as `a·(x + y)`, the commonest factor first.
///
/// The inner sums are often shared, and have common factors of their own. Repeated, this turns a sum over
/// all orders of some factors into a recursion over their subsets.
pub(crate) fn factor(graph: &Graph) -> Graph {
    Rewriter::run(graph, |rewriter, _, node| match node {
        Node::Sum(terms) if terms.len() > 1 => {
            let terms = terms.iter().map(|&term| rewriter.translate_term(term)).collect();
            let terms = rewriter.factor(terms);
            rewriter.sum(terms)
        }
        _ => rewriter.copy_folded(node),
    })
}

impl Rewriter {
    fn factor(&mut self, terms: Vec<Term>) -> Vec<Term> {
        // Each way to see a term as a factor times the rest, with the term's position.
        let mut views: Vec<(Id, Signed, usize)> = Vec::with_capacity(2 * terms.len());
        for (position, &term) in terms.iter().enumerate() {
            let Term { left, right, negative } = self.as_product(term);
            views.push((left, Signed { id: right, negative }, position));
            if right != left && right != ONE {
                views.push((right, Signed { id: left, negative }, position));
            }
        }
        views.sort_unstable_by_key(|&(factor, _, position)| (factor, position));
        let mut groups: Vec<_> = views.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1).collect();
        groups.sort_by_key(|group| Reverse(group.len()));

        let mut left: Vec<_> = terms.into_iter().map(Some).collect();
        let mut factored = Vec::new();
        for group in groups {
            let free: Vec<_> = group.iter().filter(|view| left[view.2].is_some()).collect();
            if free.len() > 1 {
                free.iter().for_each(|view| left[view.2] = None);
                let rest = self.sum(free.iter().map(|view| Term::plain(view.1)).collect());
                factored.push(Term::product(group[0].0, rest));
            }
        }
        factored.extend(left.into_iter().flatten());
        factored
    }

    /// Looks through a plain term whose node is a single product.
    fn as_product(&self, term: Term) -> Term {
        match self.new.node(term.left).terms() {
            [product] if term.is_plain() => product.negated_if(term.negative),
            _ => term,
        }
    }
}
