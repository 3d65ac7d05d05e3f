use std::time::Duration;

use ridge_lab::hotspot::{Component, Kind, Limits, Peak, Profile};
use ridge_lab::{Report, render};

use crate::assert_near;

fn taking(name: &str, milliseconds: u64) -> Component {
    Component::new(name, Duration::from_millis(milliseconds))
}

fn verdicts(profile: &Profile) -> Vec<(&str, Option<bool>)> {
    profile
        .hotspots
        .iter()
        .map(|hotspot| (hotspot.component.name.as_str(), hotspot.judgement.as_ref().map(|j| j.expected)))
        .collect()
}

#[test]
fn measured_rates_decide_what_is_expected() {
    let peak = |name: &str, operations_per_s| Peak { name: name.to_owned(), operations_per_s };
    let limits = Limits { bytes_per_s: Some(50e9), peaks: vec![peak("int8", 2000e9), peak("f32", 500e9)] };
    let components = vec![
        Component { bytes: Some(18e9), operations: Some(60e9), calls: 100, ..taking("ffn.up", 400) },
        Component {
            bytes: Some(1e9),
            operations: Some(120e9),
            arithmetic: Some("f32".to_owned()),
            ..taking("attention", 300)
        },
        Component { bytes: Some(1e9), operations: Some(2e9), ..taking("ffn.down", 150) },
        Component { waiting_s: Some(0.05), ..taking("head", 100) },
        taking("rope", 10),
    ];
    let profile = Profile::new("generation", 1.0, components, limits);
    let expected = [
        ("ffn.up", Some(true)),
        ("attention", Some(true)),
        ("ffn.down", Some(false)),
        ("head", Some(false)),
        ("rope", None),
    ];
    assert_eq!(verdicts(&profile), expected);
    assert_near(profile.unaccounted(), 0.04, 1e-9);
    assert_near(profile.hotspots[0].seconds_per_call, 0.004, 1e-9);

    let table = render::profile(&profile, render::Colour::Never);
    for evidence in [
        "90% of memory bandwidth",
        "80% of the arithmetic peak",
        "only 13% of memory bandwidth",
        "wait for 50%",
    ] {
        assert!(table.contains(evidence), "{table}");
    }
    assert!(
        render::html(&Report { profiles: vec![profile], ..Report::default() })
            .unwrap()
            .contains("Roofline at 50.0")
    );
}

#[test]
fn without_rates_the_usual_share_of_the_kind_decides() {
    let components =
        [("q_proj", 400), ("mystery", 250), ("softmax", 120), ("attn_norm", 110), ("memcpy_h2d", 60)];
    let profile =
        Profile::new("", 1.0, components.map(|(name, time)| taking(name, time)).to_vec(), Limits::default());
    let expected = [
        ("q_proj", true),
        ("mystery", false),
        ("softmax", false),
        ("attn_norm", true),
        ("memcpy_h2d", false),
    ];
    assert_eq!(verdicts(&profile), expected.map(|(name, verdict)| (name, Some(verdict))));
    assert_eq!(
        ["KV cache", "kernel_launch", "Sampler"].map(Kind::of),
        [Kind::Cache, Kind::Launch, Kind::Sampling]
    );
}

#[test]
fn traffic_faster_than_memory_is_put_down_to_the_caches() {
    let limits = Limits { bytes_per_s: Some(50e9), ..Limits::default() };
    let profile = Profile::new("", 1.0, vec![Component { bytes: Some(20e9), ..taking("norm", 100) }], limits);
    let table = render::profile(&profile, render::Colour::Never);
    assert!(table.contains("200.0") && table.contains("CPU's caches") && !table.contains("400%"), "{table}");
}

#[test]
fn the_engines_operations_are_known_by_name() {
    let names = [
        ("matmul attention output", Kind::MatrixProduct),
        ("matmul router", Kind::MatrixProduct),
        ("attention", Kind::Attention),
        ("cache write", Kind::Cache),
        ("norm and quantise", Kind::Norm),
        ("quantise activations", Kind::Elementwise),
        ("expert routing", Kind::Elementwise),
        ("rope angles", Kind::Elementwise),
        ("embedding", Kind::Elementwise),
    ];
    assert_eq!(names.map(|(name, _)| (name, Kind::of(name))), names);
}
