//! Counting a graph's work, and estimating its cost.

use crate::graph::{Function, Graph, Node};

/// A division or a square root occupies a vector unit for about this many multiply-adds.
const SLOW_FUNCTION: f64 = 12.0;
/// The cost of an edge, in multiply-adds: most operands are in registers, and the rest in the cache.
const EDGE: f64 = 0.25;

/// What a graph asks of the machine for one point.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Properties {
    /// Inputs, constants, sums of products and other functions.
    pub nodes: usize,
    /// Uses of one node by another.
    pub edges: usize,
    /// Compute effort: floating-point operations, of which a fused multiply-add is two.
    pub flops: usize,
    /// Arithmetic instructions, of which a fused multiply-add is one.
    pub instructions: usize,
    /// The estimated time, in multiply-adds. Optimisers rank graphs by it.
    pub cost: f64,
}

impl Properties {
    /// The bytes that pass along the edges.
    pub fn data_bytes(&self) -> usize {
        self.edges * size_of::<f64>()
    }

    /// Operations for each byte moved.
    pub fn intensity(&self) -> f64 {
        self.flops as f64 / self.data_bytes().max(1) as f64
    }
}

impl Graph {
    /// Counts the graph's work.
    pub fn properties(&self) -> Properties {
        let uses = self.uses();
        let mut total = Properties::default();
        for (id, node) in self.numbered() {
            let (flops, instructions, weight) = match node {
                Node::Input(_) | Node::Constant(_) => (0, 0, 0.0),
                Node::Sum(terms) => {
                    let products = terms.iter().filter(|term| !term.is_plain()).count();
                    let free_start = terms[0].is_plain() && !terms[0].negative;
                    (products + terms.len() - 1, terms.len() - usize::from(free_start), 1.0)
                }
                Node::Call(Function::Divide | Function::Sqrt, ..) => (1, 1, SLOW_FUNCTION),
                Node::Call(Function::Max | Function::Less, ..) => (1, 1, 1.0),
            };
            let edges = node.operands().count();
            total.nodes += usize::from(uses[id as usize] > 0);
            total.edges += edges;
            total.flops += flops;
            total.instructions += instructions;
            total.cost += weight * instructions as f64 + EDGE * edges as f64;
        }
        total
    }
}
