use ridge_graph::{Builder, Expr, Graph, Optimizer};

use crate::random::{assert_close, program};

fn graph_of(inputs: usize, body: impl for<'a> Fn(&[Expr<'a>]) -> Expr<'a>) -> Graph {
    let builder = Builder::new();
    let inputs: Vec<_> = (0..inputs).map(|_| builder.input()).collect();
    builder.finish([body(&inputs)])
}

#[test]
fn every_optimizer_keeps_the_value() {
    for seed in 0..30 {
        let program = program(seed, 200, 1 + seed as usize % 9);
        for optimizer in Optimizer::ALL.into_iter().chain([Optimizer::RandomWalk { seed }]) {
            let actual = optimizer.apply(&program.graph).evaluate(&program.point);
            assert_close(&actual, &program.expected, (seed, optimizer));
        }
    }
}

#[test]
fn properties_match_a_count_by_hand() {
    let counted = graph_of(2, |x| (x[0] * x[1] + x[0]).sqrt()).properties();
    assert_eq!((counted.nodes, counted.edges, counted.flops, counted.data_bytes()), (5, 5, 3, 40));
    assert_eq!(counted.intensity(), 3.0 / 40.0);
}

#[test]
fn reduction_reaches_a_fixpoint_and_splitting_undoes_it() {
    let graph = graph_of(2, |x| (x[0] - x[1]).sqrt() / (-(x[1] - x[0])).sqrt());
    let reduced = Optimizer::Reduce.apply(&graph);
    assert_eq!((graph.properties().flops, reduced.properties().flops), (5, 3));
    assert_eq!(Optimizer::Reduce.apply(&reduced).properties(), reduced.properties());
    assert_eq!(Optimizer::Split.apply(&reduced).properties().flops, 5);
}

#[test]
fn splitting_stops_short_of_an_explosion() {
    let graph = graph_of(1, |x| (0..200).fold(x[0], |power, _| power * power));
    assert!((1000..10_000).contains(&Optimizer::Split.apply(&graph).properties().flops));
}

#[test]
fn constants_and_zeros_fold_and_multiply_adds_fuse() {
    let graph = graph_of(3, |x| {
        let two = x[0].builder().constant(4.0).sqrt();
        x[0] * x[1] * (two - 1.0) + x[2] + x[1].sqrt() * (two - 2.0)
    });
    for optimizer in [Optimizer::Full, Optimizer::Greedy] {
        assert_eq!(optimizer.apply(&graph).properties().instructions, 1);
    }
}

/// The sum over all orders of `1 / (x₁ (x₁ + x₂) ⋯)` is `1 / (x₁ x₂ ⋯)`.
#[test]
fn factoring_turns_a_factorial_sum_into_an_exponential_one() {
    fn orders<'a>(x: &[Expr<'a>], taken: u32, product: Expr<'a>) -> Vec<Expr<'a>> {
        let members = |set: u32| (0..x.len()).filter(move |index| set >> index & 1 == 1);
        let step = |next: usize| {
            let total = product.builder().sum(members(taken | 1 << next).map(|index| x[index]));
            orders(x, taken | 1 << next, product * (1.0 / total))
        };
        if members(!taken).count() == 0 { vec![product] } else { members(!taken).flat_map(step).collect() }
    }
    let graph = graph_of(6, |x| x[0].builder().sum(orders(x, 0, x[0].builder().constant(1.0))));
    let (reduced, factored) = (Optimizer::Reduce.apply(&graph), Optimizer::Full.apply(&graph));
    assert_close(&factored.evaluate(&[0.1, 0.2, 0.3, 0.4, 0.5, 0.6]), &[1e6 / 720.0], "factored");
    assert!(reduced.properties().flops > 2000);
    assert!(factored.properties().flops < 8 << 6, "{:?}", factored.properties());
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let graph = graph_of(1, |x| (0..50_000).fold(x[0], |sum, _| sum + x[0]));
    assert_eq!(Optimizer::Full.apply(&graph).evaluate(&[2.0]), [100_002.0]);
}

#[test]
fn a_walk_follows_its_seed_and_names_read_back() {
    let graph = program(5, 300, 2).graph;
    let walk = |seed| Optimizer::RandomWalk { seed }.apply(&graph);
    assert!(walk(1) == walk(1) && walk(1) != walk(2));
    for optimizer in Optimizer::ALL.into_iter().chain([Optimizer::RandomWalk { seed: 7 }]) {
        assert_eq!(optimizer.to_string().parse(), Ok(optimizer));
    }
    assert!("fastest".parse::<Optimizer>().is_err());
}
