//! Values from an independent evaluator that lists every diagram, in extended precision.

use ridge_amplitude::{Amplitude, Diagrams};
use ridge_graph::{Backend, KernelSettings, Optimizer};
use ridge_runtime::simd::Isa;
use serde::Deserialize;

use crate::{assert_close, bare, bare_physics, process, values};

#[derive(Deserialize)]
pub struct Case {
    pub process: String,
    diagrams: u64,
    points: Vec<Point>,
}

#[derive(Deserialize)]
struct Point {
    momenta: Vec<[f64; 4]>,
    value: f64,
    sum_of_absolute_terms: Option<f64>,
}

pub fn cases() -> Vec<Case> {
    #[derive(Deserialize)]
    struct File {
        processes: Vec<Case>,
    }
    let text = include_str!("../../../../tests/fixtures/amplitudes/reference.json");
    serde_json::from_str::<File>(text).unwrap().processes
}

impl Case {
    pub fn named(process: &str) -> Self {
        cases().into_iter().find(|case| case.process == process).unwrap()
    }

    fn numbers(&self) -> Vec<f64> {
        self.points.iter().flat_map(|point| point.momenta.concat()).collect()
    }

    pub fn check(&self, amplitude: &Amplitude) {
        let actual = values(amplitude, &self.numbers());
        assert_eq!(actual.len(), self.points.len());
        for (actual, point) in actual.into_iter().zip(&self.points) {
            let error = (actual - point.value).abs() / point.sum_of_absolute_terms.unwrap_or(point.value);
            assert!(
                error < 1e-10,
                "{}: {actual} is not {} with {:?}",
                self.process,
                point.value,
                amplitude.kernel()
            );
        }
    }
}

#[test]
fn all_twenty_processes_agree() {
    assert_eq!(cases().len(), 20);
    for case in cases() {
        assert_eq!(Diagrams::of(&process(&case.process)).unwrap().count(), case.diagrams, "{}", case.process);
        case.check(&bare(&case.process, ""));
    }
}

#[test]
fn every_instruction_set_and_backend_agrees() {
    for case in ["ke->kke", "ee->eek", "AB->ABBB"].map(Case::named) {
        for isa in Isa::supported() {
            for backend in [None, Some(Backend::Interpreter)] {
                let (diagrams, physics) =
                    (Diagrams::of(&process(&case.process)).unwrap(), bare_physics(&case.process, ""));
                case.check(
                    &Amplitude::compile(diagrams, physics, Optimizer::Full, KernelSettings { isa, backend })
                        .unwrap(),
                );
            }
        }
    }
}

#[test]
fn the_default_is_squared_and_averaged_with_the_physical_coupling() {
    let charge_squared = 4.0 * std::f64::consts::PI / 137.035_999_177;
    let qed = |value: f64| value * f64::powi(charge_squared, 3) / 4.0;
    let abc = |value: f64| (value / f64::powi(137.0, 4)).powi(2);
    for (name, convert) in [("ke->kke", &qed as &dyn Fn(f64) -> f64), ("AB->ABBB", &abc)] {
        let case = Case::named(name);
        let expected: Vec<_> = case.points.iter().map(|point| convert(point.value)).collect();
        assert_close(&values(&Amplitude::new(name).unwrap(), &case.numbers()), &expected, 1e-10, name);
    }
}

#[test]
fn large_processes_have_factorially_many_diagrams_but_are_not_listed() {
    assert_eq!(Diagrams::of(&process("ke->kkkkkke")).unwrap().count(), 5040);
    assert_eq!(Diagrams::of(&process("AB->ABBBBBBBBB")).unwrap().count(), 3_628_800);
    assert_eq!(Diagrams::of(&process("ep->epep")).unwrap().count(), 36);
}
