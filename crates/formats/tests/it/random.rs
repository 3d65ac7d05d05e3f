use ridge_formats::{Bytes, WeightType};

#[test]
fn random_blocks_are_centred_and_have_the_spread_asked_for() {
    for weight_type in WeightType::ALL {
        let mut weights = vec![0.0; 1 << 15];
        let blocks = weight_type.random_blocks(weights.len() / weight_type.block_weights(), 0.02, 1);
        weight_type.decode(&blocks, &mut weights);
        if weight_type == WeightType::I2_S {
            assert!(weights.iter().all(|weight| [-1.0, 0.0, 1.0].contains(weight)));
            continue;
        }
        let moment = |power| weights.iter().map(|w| w.powi(power)).sum::<f32>() / weights.len() as f32;
        let (mean, spread) = (moment(1), moment(2).sqrt());
        assert!(mean.abs() < 0.003 && (0.013..0.03).contains(&spread), "{weight_type}: {mean}, {spread}");
    }
}

#[test]
fn repeated_bytes_repeat_even_after_release() {
    let pattern: Vec<u8> = (0..1 << 16).map(|i| (i % 251) as u8).collect();
    let bytes = Bytes::repeated(&pattern, 200_000).unwrap();
    bytes.release();
    assert!(bytes[..] == pattern.repeat(4));
}
