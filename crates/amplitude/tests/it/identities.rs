//! Properties that must hold at any point, checked at seeded random ones.

use ridge_amplitude::{Amplitude, Diagrams, Particle, Physics};
use ridge_graph::{KernelSettings, Optimizer};

use crate::{assert_close, bare, bare_physics, compile, process, random_points, values, with_physics};

#[test]
fn ward_identity_holds_for_every_photon() {
    for name in ["ke->ke", "ke->kkke", "kk->epk", "ke->eep", "ep->epkk", "kp->kppe", "ke->eepep"] {
        let (points, legs) = (random_points(name, 20), process(name).legs().to_vec());
        let ordinary = values(&bare(name, ""), &points);
        for photon in (0..legs.len()).filter(|&leg| legs[leg].particle == Particle::Photon) {
            let spins: String =
                (0..legs.len()).map(|leg| if leg == photon { "gauge " } else { "sum " }).collect();
            for (gauge, ordinary) in values(&bare(name, &spins), &points).into_iter().zip(&ordinary) {
                assert!(gauge < 1e-22 * ordinary, "{name}, photon {photon}: {gauge} against {ordinary}");
            }
        }
    }
}

#[test]
fn values_are_lorentz_invariant() {
    for name in ["ke->kkke", "kke->ke", "ep->kkk", "ee->eek", "ep->epep", "AB->ABBB", "AC->ABBC"] {
        let (amplitude, points) = (bare(name, ""), random_points(name, 20));
        let mut moved = points.clone();
        // Boosts along different axes make up a rotation as well.
        for (axis, rapidity) in [(1, 0.7_f64), (2, -1.1), (3, 0.4)] {
            for p in moved.chunks_mut(4) {
                let (cosh, sinh) = (rapidity.cosh(), rapidity.sinh());
                (p[0], p[axis]) = (cosh * p[0] + sinh * p[axis], sinh * p[0] + cosh * p[axis]);
            }
        }
        assert_close(&values(&amplitude, &moved), &values(&amplitude, &points), 1e-9, name);
    }
}

#[test]
fn every_optimizer_keeps_the_value() {
    for (name, spins) in [("ke->ke", ""), ("ep->epk", "+ down sum - x"), ("AB->ABBB", "")] {
        let (points, diagrams) = (random_points(name, 10), Diagrams::of(&process(name)).unwrap());
        let plain = diagrams.graph(&bare_physics(name, spins)).unwrap();
        let expected: Vec<_> =
            points.chunks(plain.inputs()).flat_map(|point| plain.evaluate(point)).collect();
        for optimizer in Optimizer::ALL {
            let (physics, settings) = (bare_physics(name, spins), KernelSettings::default());
            let amplitude = Amplitude::compile(diagrams.clone(), physics, optimizer, settings).unwrap();
            assert_close(&values(&amplitude, &points), &expected, 1e-11, (name, optimizer));
        }
    }
}

#[test]
fn listing_the_diagrams_one_by_one_keeps_the_value() {
    for name in ["ke->kkke", "ep->epkk", "ABAB->ABC"] {
        let (points, listed) =
            (random_points(name, 10), Diagrams::of(&process(name)).unwrap().one_by_one().unwrap());
        assert_close(
            &values(&compile(listed, bare_physics(name, "")), &points),
            &values(&bare(name, ""), &points),
            1e-10,
            name,
        );
    }
}

/// With three fermion lines, only the right exchange signs make every such pair cancel.
#[test]
fn two_fermions_cannot_share_a_state() {
    // Two alike recoil against two others, which move off the axis.
    let (twin, [left, right]) =
        ([1.25, 0.75, 0.0, 0.0], [1.0, -1.0].map(|side| [1.5, -0.75, side * 0.6875_f64.sqrt(), 0.0]));
    let beam = |side: f64| {
        [
            2.75,
            0.36 * side * 6.5625_f64.sqrt(),
            0.48 * side * 6.5625_f64.sqrt(),
            0.8 * side * 6.5625_f64.sqrt(),
        ]
    };
    let point = [beam(1.0), beam(-1.0), twin, twin, left, right].concat();
    for name in ["ep->eepp", "ep->ppee", "ee->eeep", "pp->ppep"] {
        let value = |spins: &str| values(&bare(name, &format!("sum sum {spins} sum sum")), &point)[0];
        assert!(value("up up") < 1e-24 * value("up down"), "{name}");
    }
}

/// |M|² of n particles has the dimension of mass to the power 8 − 2n.
#[test]
fn values_scale_with_the_mass() {
    let (name, mass) = ("ke->kke", 0.000_511);
    let points = random_points(name, 10);
    let light =
        with_physics(name, Physics { masses: vec![(Particle::Electron, mass)], ..bare_physics(name, "") });
    let expected: Vec<_> =
        values(&bare(name, ""), &points).iter().map(|value| value / (mass * mass)).collect();
    assert_close(
        &values(&light, &points.iter().map(|x| x * mass).collect::<Vec<_>>()),
        &expected,
        1e-10,
        name,
    );
}

#[test]
fn the_optimizer_finds_what_spins_share() {
    let instructions = |spins| bare("ke->kkke", spins).properties().instructions;
    // Twice the spin states for almost no more work: the conjugate ones come free.
    assert!(instructions("") < instructions("sum up sum sum sum sum") + 100);
    assert!(instructions("") < 8000, "{}", instructions(""));
}
