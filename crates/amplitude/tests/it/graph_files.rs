use std::path::Path;

use ridge_amplitude::{Diagrams, Error};

use crate::reference::Case;
use crate::{assert_refused, bare, bare_physics, compile, process};

/// A file of AB->AB, with one diagram for each inner vertex and the two leaves that close it.
fn file(diagrams: &[(&str, &str, &str)]) -> String {
    let (mut names, mut edges) = (["A1", "B1", "A2", "B2"].map(String::from).to_vec(), Vec::new());
    for &(inner, b, c) in diagrams {
        let last = format!("M({inner},{b},{c})");
        let pairs = [
            (&inner[2..4], inner),
            (&inner[5..7], inner),
            (inner, &last),
            (b, &last),
            (c, &last),
            (&last, "+"),
        ];
        edges.extend(pairs.map(|(from, to)| format!("('{from}', '{to}')")));
        names.extend([inner.to_owned(), last]);
    }
    format!("['{}', '+']\n[{}]\n", names.join("', '"), edges.join(", "))
}

const S_CHANNEL: (&str, &str, &str) = ("C(B2,A2)", "A1", "B1");
const U_CHANNEL: (&str, &str, &str) = ("C(A2,B1)", "B2", "A1");

fn read(text: &str, name: &str) -> Result<Diagrams, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Diagrams::read(file.path(), &process(name))
}

#[test]
fn a_complete_file_gives_the_reference_values() {
    let text = file(&[S_CHANNEL, U_CHANNEL]);
    for text in [text.clone(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")), text.trim().to_owned()]
    {
        Case::named("AB->AB").check(&compile(read(&text, "AB->AB").unwrap(), bare_physics("AB->AB", "")));
    }
}

#[test]
fn bad_files_are_named() {
    let good = file(&[S_CHANNEL, U_CHANNEL]);
    let cases = [
        (file(&[S_CHANNEL]), "the file has 1 of the 2 tree diagrams"),
        (file(&[S_CHANNEL, ("C(A1,B1)", "A2", "B2")]), "repeats an earlier diagram"),
        (file(&[S_CHANNEL, ("A(A2,B1)", "B2", "A1")]), "does not join one each"),
        (file(&[S_CHANNEL, ("C(A2,B1)", "B1", "A1")]), "does not use every particle once"),
        (file(&[S_CHANNEL, ("C(A2,B7)", "B2", "A1")]), "node 7, 'C(A2,B7)', uses a node that is not listed"),
        (good.replace("('A1', 'M(C(B2,A2),A1,B1)'), ", ""), "disagree about 'A1'"),
        (file(&[]), "no diagram"),
        ("<html>".to_owned(), "damaged"),
    ];
    cases.iter().for_each(|(text, words)| assert_refused(read(text, "AB->AB"), words));
    (0..good.len() - 1).for_each(|cut| assert_refused(read(&good[..cut], "AB->AB"), "damaged"));
    assert_refused(read(&good, "AB->ABBB"), "belongs to another process");
    assert_refused(read(&good, "ke->ke"), "belongs to another process");
}

#[test]
#[ignore = "needs QEDFeynman.jl's graph files in ../shared"]
fn the_published_files_agree_or_are_reported_incomplete() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/conformance/amplitudes/dags");
    let read = |name: &str| Diagrams::read(&folder.join(name.replace('>', "") + ".txt"), &process(name));
    for name in ["AB->AB", "AB->ABBB", "AB->ABBBBB"] {
        let amplitude = compile(read(name).unwrap(), bare_physics(name, ""));
        Case::named(name).check(&amplitude);
        // Factoring recovers the recursion from the list of diagrams.
        assert!(
            amplitude.properties().flops < 2 * bare(name, "").properties().flops,
            "{:?}",
            amplitude.properties()
        );
    }
    assert_refused(read("ABAB->ABC"), "72 of the 180");
    assert_refused(read("ABAB->ABAB"), "288 of the 1152");
}
