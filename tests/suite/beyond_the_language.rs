//! What the oracles rely on, and what users meet, that no program can say.

use std::collections::HashSet;

use shardcheck_core::Placement::{Partial, Replicate, Shard};
use shardcheck_core::nn::{Linear, Module, Parameter, Recomputed, Sequential};
use shardcheck_core::optim::{AdamW, Implementation, Optimizer, Sgd, clip_grad_norm};
use shardcheck_core::{
    BackwardOptions, CollectiveKind, CrossEntropy, DType, FsdpOptions, Mesh, ReduceOp, Result,
    Tensor, fully_shard, launch,
};

fn on_two_ranks(body: impl Fn(&Mesh) -> Result<()> + Sync) {
    launch(2, |rank| body(&rank.mesh([("dp", 2)])?)).unwrap();
}

fn batch(mesh: &Mesh, rows: usize) -> Result<Tensor> {
    mesh.randn(&[rows, 3], DType::F32, 1, &[Shard(0)])
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, reason: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(reason), "{message}");
}

#[test]
fn a_refusal_gives_its_reason_and_the_operands() {
    on_two_ranks(|mesh| {
        let (x, rank) = (batch(mesh, 4)?, mesh.rank());
        let pending = mesh.randn(&[2], DType::F32, 1, &[Partial(ReduceOp::Max)])?;
        assert_refused(
            x.add(&pending),
            r#"float32[4, 3] at [Shard(0)] and float32[2] at [Partial("max")]"#,
        );
        assert_refused(x.add(&rank.tensor(&[1f32, 2.0, 3.0], &[3])?), "only a 0-d plain tensor");
        let other =
            rank.mesh([("dp", 1), ("tp", 2)])?.full(&[3], 1, DType::F32, &[Replicate; 2])?;
        assert_refused(x.add(&other), "different meshes");
        assert_refused(mesh.full(&[1; 6], 0, DType::F32, &[Replicate]), "at most 5 dimensions");
        assert_refused(mesh.full(&[1 << 30; 2], 0, DType::F32, &[Replicate]), "too large");
        assert_refused(mesh.full(&[2], 1, DType::Bool, &[Partial(ReduceOp::Sum)]), "cannot be");
        assert_refused(mesh.full(&[2], 1, DType::I64, &[Partial(ReduceOp::Avg)]), "cannot be");
        let plain = BackwardOptions::default().gradient(&rank.scalar(1, DType::F32)?);
        assert_refused(x.sum_all()?.requiring_grad()?.backward_with(plain), "its gradient");
        let target = mesh.randint(0, 3, &[4], 0, &[Shard(0)])?;
        let mut options = CrossEntropy::default();
        let floats = target.to(DType::F32)?;
        assert_refused(x.cross_entropy(&floats, options.clone()), "cannot be its classes");
        let (one, class) = (x.sum_all()?, target.sum_all()?);
        assert_refused(one.cross_entropy(&class, options.clone()), "cannot be its classes");
        options.weight = Some(x.clone());
        assert_refused(x.cross_entropy(&target, options), "it needs 3 weights");
        assert_refused(Tensor::cat(&[&x, &batch(mesh, 2)?], 1), "only in dimension 1");
        assert_refused(Tensor::cat(&[&x, &floats], 0), "only in dimension 0");
        assert_refused(Sgd::new([], -1.0).step(), "lr must be in");
        Ok(())
    });
}

/// A program gives each rank an operand of its own, and leaves the layout of a gradient open.
#[test]
fn a_pending_sum_is_created_with_its_value_and_its_gradient_is_resolved() {
    on_two_ranks(|mesh| {
        let pending = mesh.full(&[2], 3, DType::F32, &[Partial(ReduceOp::Sum)])?;
        assert_eq!(pending.values::<f32>()?, [3.0; 2]);
        let leaf = pending.requiring_grad()?;
        leaf.sum_all()?.backward()?;
        assert_eq!(leaf.grad().unwrap().placements(), Some(&[Replicate][..]));
        Ok(())
    });
}

#[test]
fn a_layer_is_not_recomputed_with_other_weights() {
    on_two_ranks(|mesh| {
        let net = Recomputed::new(Linear::new(3, 3));
        let loss = || net.forward(&batch(mesh, 4)?)?.sum_all();
        let (first, stale) = (loss()?, loss()?);
        first.backward()?;
        Sgd::new(net.parameters(), 0.1).step()?;
        assert_refused(stale.backward(), "changed since its forward");
        Ok(())
    });
}

#[test]
fn gradients_that_await_their_reduction_are_not_applied() {
    on_two_ranks(|mesh| {
        let net = fully_shard(Linear::new(3, 3), mesh, FsdpOptions::default())?;
        let loss = net.forward(&batch(mesh, 4)?)?.sum_all()?;
        loss.backward_with(BackwardOptions::default().sync(false))?;
        assert_refused(Sgd::new(net.parameters(), 0.1).step(), "without sync");
        assert_refused(clip_grad_norm(&net.parameters(), 1.0), "without sync");
        Ok(())
    });
}

#[test]
fn optimizer_state_follows_a_parameter_that_is_sharded_later() {
    type Make = fn(Vec<Parameter>) -> Box<dyn Optimizer>;
    let optimizers: [Make; 4] = [
        |all| Box::new(AdamW::new(all, 0.1)),
        |all| Box::new(AdamW::new(all, 0.1).implementation(Implementation::Foreach)),
        |all| Box::new(AdamW::new(all, 0.1).implementation(Implementation::PerParameter)),
        |all| Box::new(Sgd::new(all, 0.1).momentum(0.9)),
    ];
    let trained = |mesh: &Mesh, make: Make, sharded_before: usize| {
        let mut net: Box<dyn Module> = Box::new(Linear::new(3, 3));
        net.seed(1);
        let mut optimizer = make(net.parameters());
        for step in 0..4 {
            if step == sharded_before {
                net = Box::new(fully_shard(net, mesh, FsdpOptions::default())?);
            }
            let output = net.forward(&batch(mesh, 4)?)?;
            output.mul(&output)?.sum_all()?.backward()?;
            optimizer.step()?;
            optimizer.zero_grad();
        }
        let weight = &net.parameters()[0];
        let mut values = weight.value()?.values::<f32>()?;
        for (_, state) in optimizer.state(weight) {
            assert!(state.shape().is_empty() || state.placements() == weight.value()?.placements());
            values.extend(state.values::<f32>()?);
        }
        Result::Ok(values)
    };
    on_two_ranks(|mesh| {
        for (index, make) in optimizers.into_iter().enumerate() {
            let (early, late) = (trained(mesh, make, 0)?, trained(mesh, make, 1)?);
            let agree = early.iter().zip(&late).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(agree, "optimizer {index}: {early:?} and {late:?}");
        }
        Ok(())
    });
}

#[test]
fn a_fused_step_leaves_earlier_views_of_weights_and_state_alone() {
    on_two_ranks(|mesh| {
        let net = Linear::new(3, 3);
        let (mut optimizer, weight) = (AdamW::new(net.parameters(), 0.1), &net.parameters()[0]);
        net.forward(&batch(mesh, 4)?)?.sum_all()?.backward()?;
        optimizer.step()?;
        let mut views = vec![weight.value()?.detach()];
        views.extend(optimizer.state(weight).iter().map(|(_, state)| state.detach()));
        let values = || views.iter().map(Tensor::values::<f32>).collect::<Result<Vec<_>>>();
        let before = values()?;
        optimizer.step()?;
        assert_eq!(values()?, before);
        assert_ne!(weight.value()?.values::<f32>()?, before[0]);
        Ok(())
    });
}

#[test]
fn a_backward_after_its_weights_changed_names_the_group() {
    on_two_ranks(|mesh| {
        let options = FsdpOptions::default().reshard_after_forward(true).name("head");
        let net = fully_shard(Linear::new(3, 3), mesh, options)?;
        let loss = || net.forward(&batch(mesh, 4)?)?.sum_all();
        let stale = loss()?;
        loss()?.backward()?;
        Sgd::new(net.parameters(), 0.1).step()?;
        assert_refused(stale.backward(), r#"group "head" changed"#);
        Ok(())
    });
}

/// A layer that asserts how many groups have been gathered when it runs.
struct Witness(Linear, u64);

impl Module for Witness {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        // Its 12 parameters are padded to 16 on two ranks.
        assert_eq!(input.rank().collective_bytes(), self.1 * 16 * 4);
        self.0.forward(input)
    }

    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        self.0.named_parameters()
    }
}

#[test]
fn fsdp_gathers_the_next_group_ahead_in_both_passes() {
    on_two_ranks(|mesh| {
        let layer = |(name, gathered)| {
            fully_shard(
                Witness(Linear::new(3, 3), gathered),
                mesh,
                FsdpOptions::default().name(name),
            )
        };
        let layers = [("a", 2), ("b", 3), ("c", 3)].into_iter().map(layer);
        let net =
            fully_shard(layers.collect::<Result<Sequential>>()?, mesh, FsdpOptions::default())?;
        let loss = net.forward(&batch(mesh, 3)?)?.sum_all()?;
        let (done, traffic) = mesh.rank().trace(|| loss.backward());
        let steps = traffic.iter().map(|each| {
            let verb = if each.kind == CollectiveKind::AllGather { "gather" } else { "reduce" };
            format!("{verb} {}", each.group.as_deref().unwrap())
        });
        let order = steps.collect::<Vec<_>>().join(", ");
        assert_eq!(order, "gather c, gather b, reduce c, gather a, reduce b, reduce a");
        done
    });
}

#[test]
fn the_fingerprint_recurs_when_specs_are_made_anew() {
    on_two_ranks(|mesh| {
        let fingerprint = || {
            mesh.rank().clear_caches();
            batch(mesh, 2)?.neg().map(|_| mesh.rank().fingerprint())
        };
        assert_eq!(fingerprint()?, fingerprint()?);
        Ok(())
    });
}

/// "It recurs for ever" is only as good as the fingerprint.
#[test]
fn the_fingerprint_sees_what_the_census_cannot() {
    on_two_ranks(|mesh| {
        let rank = mesh.rank();
        let state = || (rank.census(), rank.fingerprint());
        let tensors = (1..=16).map(|rows| batch(mesh, rows)).collect::<Result<Vec<_>>>()?;
        for count in 1..=4 {
            let with_more_references = |tensor: &Tensor| {
                let _references: Vec<_> = (0..count).map(|_| tensor.detach()).collect();
                state()
            };
            let (censuses, fingerprints): (HashSet<_>, HashSet<_>) =
                tensors.iter().map(with_more_references).unzip();
            assert_eq!((censuses.len(), fingerprints.len()), (1, tensors.len()));
        }

        let after = |ops: [fn(&Tensor) -> Result<Tensor>; 2]| {
            ops.iter().try_for_each(|op| op(&tensors[0]).map(drop)).map(|()| state())
        };
        let (one_order, another) =
            (after([Tensor::neg, Tensor::abs])?, after([Tensor::abs, Tensor::neg])?);
        assert!(one_order.0 == another.0 && one_order.1 != another.1);
        assert_eq!(after([Tensor::neg, Tensor::abs])?, one_order);
        Ok(())
    });
}
