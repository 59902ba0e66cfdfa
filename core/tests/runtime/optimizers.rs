//! Optimizers on more parameters than random programs have.

use shardcheck_core::nn::{Init, Parameter};
use shardcheck_core::optim::{AdamW, Implementation, Optimizer};
use shardcheck_core::{Placement, launch};

/// The fused update takes the parameters in batches, so these counts lie around a batch's size.
#[test]
fn every_parameter_with_a_gradient_takes_exactly_one_step() {
    use Implementation::{Foreach, Fused, PerParameter};
    for (count, implementation) in
        [(128, Fused), (129, Fused), (300, Fused), (300, Foreach), (300, PerParameter)]
    {
        launch(1, |rank| {
            let x = rank.mesh([("dp", 1)])?.tensor(&[3.0f32], &[1], &[Placement::Replicate])?;
            let parameters: Vec<_> =
                (0..=count).map(|_| Parameter::new(&[1], Init::constant(1.0))).collect();
            for parameter in &parameters[1..] {
                parameter.tensor(&x)?.mul(&x)?.backward()?;
            }
            parameters[0].tensor(&x)?;
            let adamw = AdamW::new(parameters.clone(), 0.25).weight_decay(0.0);
            adamw.implementation(implementation).step()?;
            // The first step of Adam moves by the learning rate, whatever the gradient's size.
            for (index, parameter) in parameters.iter().enumerate() {
                let (value, expected) =
                    (parameter.value()?.item::<f32>()?, if index == 0 { 1.0 } else { 0.75 });
                assert!((value - expected).abs() < 1e-6, "{implementation:?} {index}: {value}");
            }
            Ok(())
        })
        .unwrap();
    }
}
