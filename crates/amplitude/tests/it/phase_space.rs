use std::f64::consts::PI;

use ridge_amplitude::{Amplitude, Diagrams, Particle, PhaseSpace, Physics, Sampling};
use ridge_graph::{KernelSettings, Optimizer};
use ridge_runtime::simd::Isa;

use crate::{assert_close, pool, process, values, with_physics};

#[test]
fn points_are_physical_from_threshold_to_high_energy() {
    let heavy = Physics { masses: vec![(Particle::A, 7.0), (Particle::C, 0.5)], ..Physics::default() };
    let cases = [
        ("ke->kke", 1.000_001),
        ("ke->kke", 1e5),
        ("ke->eep", 3.000_001),
        ("ep->kkk", 3.0),
        ("kke->ke", 2.0),
        ("ep->epk", 2.001),
    ];
    let cases = cases.map(|(name, sqrt_s)| (name, Physics::default(), sqrt_s));
    for (name, physics, sqrt_s) in
        cases.into_iter().chain([("A->BC", heavy.clone(), 7.0), ("A->BBBC", heavy, 7.0)])
    {
        let (points, weights) = PhaseSpace::new(&process(name), &physics, sqrt_s, 1).unwrap().points(1000);
        assert!(weights.iter().all(|&weight| weight > 0.0 && weight.is_finite()), "{name}");
        let strict = with_physics(name, physics).with_tolerance(1e-11).unwrap();
        assert_eq!(values(&strict, &points).len(), 1000);
    }
}

/// Three-body phase space as a chain of two-body ones, by quadrature.
#[test]
fn weights_add_up_to_the_volume() {
    let two_body =
        |s: f64, a: f64, b: f64| ((s - (a + b).powi(2)) * (s - (a - b).powi(2))).sqrt() / (8.0 * PI * s);
    for (name, [a, b, c]) in [("ep->kkk", [0.0_f64; 3]), ("ep->epk", [1.0, 1.0, 0.0]), ("ke->eep", [1.0; 3])]
    {
        let (low, high) = ((a + b).powi(2), (4.0 - c).powi(2));
        let step = (high - low) / 10_000.0;
        let slice = |index: i32| {
            let pair = low + (f64::from(index) + 0.5) * step;
            two_body(16.0, pair.sqrt(), c) * two_body(pair, a, b) * step / (2.0 * PI)
        };
        let weights = PhaseSpace::new(&process(name), &Physics::default(), 4.0, 2).unwrap().points(20_000).1;
        assert_close(&[weights.iter().sum::<f64>() / 20_000.0], &[(0..10_000).map(slice).sum()], 0.006, name);
    }
}

#[test]
fn points_depend_on_the_seed_but_not_on_threads_or_instructions() {
    let (name, sampling) = ("ke->kke", Sampling { sqrt_s: 3.0, points: 5001, seed: 5 });
    let amplitude = Amplitude::new(name).unwrap();
    let mean = |amplitude: &Amplitude, threads, seed| {
        amplitude.time(&mut pool(threads), &Sampling { seed, ..sampling }, || false).unwrap().mean
    };
    let expected = mean(&amplitude, 1, 5);
    assert_eq!(mean(&amplitude, 3, 5), expected);
    assert_ne!(mean(&amplitude, 1, 6), expected);

    let points = PhaseSpace::new(&process(name), &Physics::default(), 3.0, 5).unwrap().points(5001).0;
    assert_close(&[values(&amplitude, &points).iter().sum::<f64>() / 5001.0], &[expected], 1e-12, "listed");
    for isa in Isa::supported().filter(|&isa| isa != Isa::Portable) {
        let (diagrams, settings) =
            (Diagrams::of(&process(name)).unwrap(), KernelSettings { isa, backend: None });
        assert_eq!(
            mean(&Amplitude::compile(diagrams, Physics::default(), Optimizer::Full, settings).unwrap(), 2, 5),
            expected
        );
    }
}

#[test]
fn a_timing_can_be_stopped() {
    let sampling = Sampling { sqrt_s: 3.0, points: 1 << 40, seed: 0 };
    let timing = Amplitude::new("ke->ke").unwrap().time(&mut pool(1), &sampling, || true).unwrap();
    assert!((1..10_000).contains(&timing.points) && timing.input_bytes == 128 * timing.points, "{timing:?}");
}
