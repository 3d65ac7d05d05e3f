//! Fixed spins and polarisations, against textbook formulae.

use ridge_amplitude::{Particle, Physics};

use crate::{assert_close, bare, bare_physics, random_points, values, with_physics};

#[test]
fn any_basis_adds_up_to_the_summed_value() {
    let (name, points) = ("kp->kpk", random_points("kp->kpk", 10));
    let total = values(&bare(name, ""), &points);
    for pair in [["x sum", "y sum"], ["+ sum", "- sum"], ["sum up", "sum down"], ["sum +", "sum -"]] {
        for layout in [|two: &str| format!("{two} sum sum sum"), |two: &str| format!("sum sum {two} sum")] {
            let [a, b] = pair.map(|two| values(&bare(name, &layout(two)), &points));
            assert_close(&a.iter().zip(b).map(|(a, b)| a + b).collect::<Vec<_>>(), &total, 1e-11, pair);
        }
    }
}

/// Klein and Nishina: e⁴ (ω′/ω + ω/ω′ − 2 + 4 (ε·ε′)²), for an electron at rest with its spin averaged.
#[test]
fn linear_polarisations_follow_klein_and_nishina() {
    let (omega, cos, sin) = (1.5, 0.6, 0.8);
    let out = omega / (1.0 + omega * (1.0 - cos));
    let point = [
        [omega, 0.0, 0.0, omega],
        [1.0, 0.0, 0.0, 0.0],
        [out, out * sin, 0.0, out * cos],
        [1.0 + omega - out, -out * sin, 0.0, omega - out * cos],
    ];
    for (spins, overlap) in [("x sum x sum", cos), ("y sum y sum", 1.0), ("x sum y sum", 0.0)] {
        let physics = Physics { quantity: Default::default(), ..bare_physics("ke->ke", spins) };
        let expected = out / omega + omega / out - 2.0 + 4.0 * overlap * overlap;
        assert_close(&values(&with_physics("ke->ke", physics), &point.concat()), &[expected], 1e-13, spins);
    }
}

#[test]
fn massless_helicity_amplitudes_have_their_closed_forms() {
    let (s, t, u): (f64, f64, f64) = (4.0, -0.8, -3.2);
    let point =
        [[1.0, 0.0, 0.0, 1.0], [1.0, 0.0, 0.0, -1.0], [1.0, 0.48, 0.64, 0.6], [1.0, -0.48, -0.64, -0.6]];
    let cases = [
        ("ke->ke", "+ + + +", -4.0 * s / u),
        ("kp->kp", "+ + + +", -4.0 * s / u),
        ("ke->ke", "+ - + -", -4.0 * u / s),
        ("ke->ke", "+ + - +", 0.0),
        ("ke->ke", "+ + + -", 0.0),
        ("ep->ep", "+ + + +", 4.0 * (s / t).powi(2)),
        ("ep->ep", "+ - - +", 4.0 * (t / s).powi(2)),
        ("ep->ep", "+ - + -", 4.0 * (u / s + u / t).powi(2)),
        // The beams move along +z and −z.
        ("ep->ep", "up down + +", 4.0 * (s / t).powi(2)),
    ];
    for (name, spins, expected) in cases {
        let physics = Physics { masses: vec![(Particle::Electron, 0.0)], ..bare_physics(name, spins) };
        let actual = values(&with_physics(name, physics), &point.concat())[0];
        assert!((actual - expected).abs() < 1e-12, "{name} {spins}: {actual} is not {expected}");
    }
}
