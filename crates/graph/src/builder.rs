//! Recording a computation with ordinary arithmetic.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::graph::{Function, Graph, Node, ONE, Signed, Term};

/// Records expressions exactly as they are written; an [`Optimizer`](crate::Optimizer) improves them later.
///
/// Kernels compute nodes in about the order of recording, so record related values together.
#[derive(Debug)]
pub struct Builder(RefCell<Graph>);

/// A value in a [`Builder`]. Combining values of two builders panics.
#[derive(Clone, Copy)]
pub struct Expr<'a> {
    builder: &'a Builder,
    value: Signed,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self(RefCell::new(Graph::new(0)))
    }

    /// The next number of a point.
    pub fn input(&self) -> Expr<'_> {
        let index = self.0.borrow().inputs;
        self.0.borrow_mut().inputs += 1;
        self.push(Node::Input(index as u32))
    }

    /// A number that is the same at every point.
    pub fn constant(&self, value: f64) -> Expr<'_> {
        if value == 1.0 {
            Expr { builder: self, value: ONE.into() }
        } else {
            self.push(Node::constant(value))
        }
    }

    /// The sum of any number of values.
    pub fn sum<'a>(&'a self, values: impl IntoIterator<Item = Expr<'a>>) -> Expr<'a> {
        self.dot(values.into_iter().map(|value| (value, self.constant(1.0))))
    }

    /// The sum of the products of any number of pairs.
    pub fn dot<'a>(&'a self, pairs: impl IntoIterator<Item = (Expr<'a>, Expr<'a>)>) -> Expr<'a> {
        let terms: Vec<_> = pairs.into_iter().map(|(a, b)| Term::product(self.own(a), self.own(b))).collect();
        if terms.is_empty() { self.constant(0.0) } else { self.push(Node::Sum(terms)) }
    }

    /// The graph of all that `outputs` depend on.
    pub fn finish<'a>(&'a self, outputs: impl IntoIterator<Item = Expr<'a>>) -> Graph {
        let outputs: Vec<_> = outputs.into_iter().map(|output| self.own(output)).collect();
        let mut graph = self.0.borrow().clone();
        graph.outputs = outputs.into_iter().map(|output| graph.unsigned(output)).collect();
        graph.pruned()
    }

    fn own(&self, expr: Expr<'_>) -> Signed {
        assert!(std::ptr::eq(self, expr.builder), "the value belongs to another builder");
        expr.value
    }

    fn push(&self, node: Node) -> Expr<'_> {
        Expr { builder: self, value: self.0.borrow_mut().push(node).into() }
    }
}

impl<'a> Expr<'a> {
    /// The builder that holds this value.
    pub fn builder(self) -> &'a Builder {
        self.builder
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.call(Function::Sqrt, self.builder.constant(1.0))
    }

    /// The larger value, or `other` if either is NaN.
    pub fn max(self, other: Self) -> Self {
        self.call(Function::Max, other)
    }

    /// The smaller value, or `other` if either is NaN.
    pub fn min(self, other: Self) -> Self {
        -(-self).max(-other)
    }

    /// The magnitude.
    pub fn abs(self) -> Self {
        self.max(-self)
    }

    /// 1 where `self < other` and 0 elsewhere, to multiply by in place of a branch.
    pub fn less_than(self, other: Self) -> Self {
        self.call(Function::Less, other)
    }

    fn call(self, function: Function, other: Self) -> Self {
        let builder = self.builder;
        let [a, b] = [self, other].map(|operand| builder.0.borrow_mut().unsigned(builder.own(operand)));
        builder.push(Node::Call(function, a, b))
    }
}

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        Self { value: self.value.negated_if(true), ..self }
    }
}

/// Implements an operator between two values, and between a value and a number on either side.
macro_rules! operator {
    ($trait:ident, $method:ident, |$a:ident, $b:ident| $body:expr) => {
        impl $trait for Expr<'_> {
            type Output = Self;

            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $body
            }
        }

        impl $trait<f64> for Expr<'_> {
            type Output = Self;

            fn $method(self, number: f64) -> Self {
                self.$method(self.builder.constant(number))
            }
        }

        impl<'a> $trait<Expr<'a>> for f64 {
            type Output = Expr<'a>;

            fn $method(self, value: Expr<'a>) -> Expr<'a> {
                value.builder.constant(self).$method(value)
            }
        }
    };
}

operator!(Add, add, |a, b| a.builder.sum([a, b]));
operator!(Sub, sub, |a, b| a.builder.sum([a, -b]));
operator!(Mul, mul, |a, b| a.builder.dot([(a, b)]));
operator!(Div, div, |a, b| a.call(Function::Divide, b));
