//! Tensors through the Rust API.

use shardcheck_core::Placement::{Partial, Replicate, Shard};
use shardcheck_core::ReduceOp::{Max, Sum};
use shardcheck_core::nn::{Linear, Module};
use shardcheck_core::optim::{Optimizer, Sgd};
use shardcheck_core::{
    BackwardOptions, Census, DType, Error, FsdpOptions, Launcher, Limits, fully_shard,
};

use crate::{assert_close, on};

#[test]
fn random_values_do_not_depend_on_the_sharding() {
    let draw = |axes: &[(&str, usize)], at: &[_]| {
        on(axes, |mesh| {
            let floats = mesh.randn(&[5, 3, 7], DType::F32, 9, at)?.values::<f32>()?;
            Ok((floats, mesh.randint(-3, 4, &[5, 3, 7], 9, at)?.values::<i64>()?))
        })
    };
    let whole = draw(&[("a", 1)], &[Replicate]);
    assert_eq!((whole.1.iter().min(), whole.1.iter().max()), (Some(&-3), Some(&3)));
    for at in [
        [Shard(0), Shard(0)],
        [Shard(2), Shard(1)],
        [Partial(Sum), Shard(2)],
        [Partial(Max), Partial(Sum)],
    ] {
        assert_eq!(draw(&[("a", 2), ("b", 4)], &at), whole, "{at:?}");
    }
}

#[test]
fn randn_is_standard_normal() {
    let moments = on(&[("dp", 2)], |mesh| {
        let x = mesh.randn(&[200_000], DType::F32, 3, &[Shard(0)])?;
        [1, 2, 4]
            .iter()
            .map(|&power| x.pow(power)?.mean_all()?.item::<f32>())
            .collect::<Result<Vec<_>, _>>()
    });
    assert_close(&moments, &[0.0, 1.0, 3.0], 0.02);
}

#[test]
fn kernels_hold_beyond_one_block() {
    let (rows, columns) = (37, 1301);
    let values: Vec<f32> = (0..rows * columns).map(|at| (at * 7 % 23) as f32).collect();
    let at = |row: usize, column: usize| values[row * columns + column];
    let got = on(&[("dp", 2)], |mesh| {
        let x = mesh.tensor(&values, &[rows, columns], &[Shard(1)])?;
        let mixed = x.flip(&[1])?.add(&x.to(DType::BF16)?)?.transpose(0, 1)?;
        let gram = x.linear(&x, None)?;
        Ok([
            mixed.values::<f32>()?,
            x.sum(&[0], false)?.values()?,
            x.sum(&[1], false)?.values()?,
            gram.values()?,
        ])
    });
    let mixed =
        (0..columns).flat_map(|c| (0..rows).map(move |r| at(r, columns - 1 - c) + at(r, c)));
    assert_eq!(got[0], mixed.collect::<Vec<_>>());
    assert_eq!(
        got[1],
        (0..columns).map(|c| (0..rows).map(|r| at(r, c)).sum()).collect::<Vec<f32>>()
    );
    assert_eq!(
        got[2],
        (0..rows).map(|r| (0..columns).map(|c| at(r, c)).sum()).collect::<Vec<f32>>()
    );
    let dot = |pair: usize| (0..columns).map(|c| at(pair / rows, c) * at(pair % rows, c)).sum();
    assert_eq!(got[3], (0..rows * rows).map(dot).collect::<Vec<f32>>());
}

#[test]
fn distribute_takes_rank_zeros_values() {
    let values = on(&[("a", 2), ("b", 2)], |mesh| {
        let own = mesh.rank().index() as i64;
        mesh.distribute(
            &mesh.rank().tensor(&[own + 1, own + 2, own + 3], &[3])?,
            &[Shard(0), Shard(0)],
        )?
        .values::<i64>()
    });
    assert_eq!(values, [1, 2, 3]);
}

#[test]
fn gradients_flow_through_work_on_local_parts() {
    let grad = on(&[("dp", 2)], |mesh| {
        let x = mesh.tensor(&[1.0f32, 2.0, 3.0], &[3], &[Shard(0)])?.requiring_grad()?;
        let local = x.to_local()?;
        mesh.from_local(&local.mul(&local)?, &[3], &[Shard(0)])?.sum_all()?.backward()?;
        x.grad().unwrap().values::<f32>()
    });
    assert_eq!(grad, [2.0, 4.0, 6.0]);
}

#[test]
fn an_in_place_op_changes_neither_views_nor_saved_tensors() {
    on(&[("dp", 2)], |mesh| {
        let x = mesh.full(&[3], 2, DType::F32, &[Shard(0)])?;
        let weight = mesh.full(&[3], 1, DType::F32, &[Shard(0)])?.requiring_grad()?;
        let (view, loss) = (x.unsqueeze(0)?, x.mul(&weight)?.sum_all()?);
        x.fill_(5)?;
        loss.backward()?;
        assert_eq!(
            [x.values::<f32>()?, view.values()?, weight.grad().unwrap().values()?],
            [[5.0; 3], [2.0; 3], [2.0; 3]]
        );
        Ok(())
    });
}

#[test]
fn mistakes_are_errors_that_leave_the_rank_usable_and_empty() {
    on(&[("dp", 2)], |mesh| {
        {
            let x = mesh.full(&[2, 3], 1, DType::F32, &[Shard(1)])?.requiring_grad()?;
            let message = x.matmul(&x).unwrap_err().to_string();
            assert!(
                message.starts_with("matmul:") && message.contains("float32[2, 3] at [Shard(1)]"),
                "{message}"
            );
            let loss = x.sum_all()?;
            loss.backward()?;
            let other_mesh = mesh.rank().mesh([("a", 1), ("b", 2)])?;
            let mistakes = [
                loss.backward().err(),
                x.backward().err(),
                x.add_(1).err(),
                x.values::<i64>().err(),
                x.sum(&[0, -2], false).err(),
                x.reshape(&[1, 1, 1, 1, 1, 1, 1, 6]).err(),
                x.expand(&[isize::MAX, isize::MAX, 3]).err(),
                x.narrow(1, isize::MIN, usize::MAX).err(),
                x.redistribute(&[Shard(2)]).err(),
                x.add(&mesh.rank().tensor(&[1.0f32; 3], &[3])?).err(),
                x.add(&other_mesh.full(&[], 1, DType::F32, &other_mesh.replicated())?).err(),
                mesh.tensor(&[1i64], &[2], &[Replicate]).err(),
                mesh.rank().mesh([("dp", 3)]).err(),
                fully_shard(Linear::new(2, 2), mesh, FsdpOptions::default().replicate("dp")).err(),
            ];
            for (at, mistake) in mistakes.iter().enumerate() {
                assert!(
                    matches!(mistake, Some(Error::Invalid { .. })),
                    "mistake {at}: {mistake:?}"
                );
            }
            assert_eq!(x.sum_all()?.item::<f32>()?, 6.0);
        }
        mesh.rank().clear_caches();
        let mut census = mesh.rank().census();
        census.peak_bytes_in_use = 0;
        assert_eq!(census, Census::default());
        Ok(())
    });
}

#[test]
fn a_step_needs_synchronized_gradients_and_ends_earlier_graphs() {
    on(&[("dp", 2)], |mesh| {
        let net = fully_shard(
            Linear::new(2, 2),
            mesh,
            FsdpOptions::default().reshard_after_forward(true),
        )?;
        let mut optimizer = Sgd::new(net.parameters(), 0.1);
        let loss = || net.forward(&mesh.full(&[2, 2], 1, DType::F32, &[Shard(0)])?)?.sum_all();
        loss()?.backward_with(BackwardOptions::default().sync(false))?;
        assert!(optimizer.step().unwrap_err().to_string().contains("without sync"));
        loss()?.backward()?;
        let stale = loss()?;
        optimizer.step()?;
        assert!(stale.backward().unwrap_err().to_string().contains("changed since its forward"));
        Ok(())
    });
}

#[test]
fn an_index_out_of_range_is_reported_once_at_the_next_read() {
    on(&[("dp", 2)], |mesh| {
        let table = mesh.full(&[3, 2], 1, DType::F32, &[Shard(0)])?;
        let rows = mesh.tensor(&[3i64], &[1], &[Replicate])?.embedding(&table)?;
        assert_eq!(rows.local_values::<f32>(), Err(Error::IndexOutOfRange));
        mesh.rank().synchronize()
    });
}

#[test]
fn a_very_long_graph_is_freed_without_recursion() {
    on(&[("dp", 1)], |mesh| {
        let leaf = mesh.full(&[], 1, DType::F32, &[Replicate])?.requiring_grad()?;
        let end = (0..100_000).try_fold(leaf, |x, _| x.neg())?;
        assert_eq!(mesh.rank().census().autograd_nodes, 100_000);
        drop(end);
        assert_eq!(mesh.rank().census().autograd_nodes, 0);
        Ok(())
    });
}

#[test]
fn a_memory_limit_frees_the_pool_before_it_refuses() {
    let mut limits = Limits::default();
    limits.memory_bytes = Some(6000);
    let outcome = Launcher::new(1).limits(limits).run(|rank| {
        let make = |len| rank.mesh([("dp", 1)])?.full(&[len], 0, DType::F32, &[Replicate]);
        drop(make(1024)?);
        let held = make(1280)?;
        assert_eq!(rank.census().buffers_pooled, 0);
        held.copy().map(drop)
    });
    assert_eq!(outcome, Err(Error::OutOfMemory { bytes: 5120 }));
}

#[test]
fn a_part_of_another_shape_or_dtype_is_refused() {
    on(&[("dp", 2)], |mesh| {
        let whole = mesh.full(&[4], 1.0, DType::F32, &[Shard(0)])?;
        let part = whole.to_local()?;
        assert!(whole.with_local(&part).is_ok());
        assert!(whole.with_local(&part.narrow(0, 0, 1)?).is_err());
        assert!(whole.with_local(&part.to(DType::BF16)?).is_err());
        Ok(())
    });
}
