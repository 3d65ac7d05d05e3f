use ridge_graph::{Backend, Builder, Graph, Kernel, KernelError, KernelSettings, Optimizer};
use ridge_runtime::{Pool, PoolSettings, simd::Isa};

use crate::random::{INPUTS, assert_close, points, program};

fn pool() -> Pool {
    Pool::new(&PoolSettings { threads: 3, ..PoolSettings::default() }).unwrap()
}

fn kernels(graph: &Graph) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    for isa in Isa::ALL {
        for backend in [Backend::Jit, Backend::Interpreter] {
            match Kernel::compile(graph, KernelSettings { isa, backend: Some(backend) }) {
                Ok(kernel) => kernels.push(kernel),
                Err(error @ (KernelError::Isa(_) | KernelError::NoJit(_))) => eprintln!("skipped: {error}"),
                Err(error) => panic!("{error}"),
            }
        }
    }
    kernels
}

fn check(graph: &Graph, points: &[f64]) {
    let expected: Vec<_> = points.chunks(graph.inputs()).flat_map(|point| graph.evaluate(point)).collect();
    let mut pool = pool();
    for kernel in kernels(graph) {
        let actual = kernel.evaluate(&mut pool, points).unwrap();
        let same = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        if actual.len() != expected.len() || !actual.iter().zip(&expected).all(same) {
            assert_eq!(kernel.isa(), Isa::Portable, "{kernel:?} differs from the reference");
            assert_close(&actual, &expected, kernel);
        }
    }
}

#[test]
fn every_backend_gives_the_bits_of_the_reference() {
    for seed in 0..12 {
        let graph = program(seed, 50 + 30 * seed as usize, 3).graph;
        check(&graph, &points(seed, 33));
        check(&Optimizer::Full.apply(&graph), &points(seed, 9));
    }
}

#[test]
fn thousands_of_live_values_spill_and_come_back() {
    check(&program(1, 5000, 1).graph, &points(2, 9));
}

#[test]
fn any_number_of_points_is_evaluated() {
    let graph = program(3, 60, 7).graph;
    [0, 1, 31, 32, 257, 1000].into_iter().for_each(|count| check(&graph, &points(4, count)));
    let kernel = Kernel::compile(&graph, KernelSettings::default()).unwrap();
    assert!(matches!(kernel.evaluate(&mut pool(), &[0.0; INPUTS + 1]), Err(KernelError::Ragged { .. })));
}

#[test]
fn extreme_values_behave_alike_everywhere() {
    let builder = Builder::new();
    let (x, y) = (builder.input(), builder.input());
    let graph = builder.finish([x + y, -x, x * y, -x * y, x / y, x.sqrt(), x.max(y), x.less_than(y), x, x]);
    let extremes = [0.0, -0.0, 1.0, -2.0, f64::MAX, 5e-324, f64::INFINITY, f64::NAN];
    check(&graph, &extremes.iter().flat_map(|&x| extremes.map(|y| [x, y])).flatten().collect::<Vec<_>>());
}

#[test]
fn machine_code_is_the_default_where_it_exists() {
    let kernel = Kernel::compile(&program(0, 50, 1).graph, KernelSettings::default()).unwrap();
    assert_eq!(kernel.backend() == Backend::Jit, Isa::Avx2.check().is_ok());
}
