"""The measurements of `audit`: layouts, sketches, perturbations and predicted updates."""

import collections
import dataclasses
import math

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from _shardcheck.job import journal
from _shardcheck.job.audit import (
    copies,
    layout,
    nested,
    precision,
    sketch,
    update,
    wrappers,
)
from _shardcheck.job.audit.layout import Region
from _shardcheck.job.audit.parameters import Parameter


@pytest.mark.parametrize("shape", [(5, 7), (1, 4)])
@pytest.mark.parametrize(
    "placements", [[Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(1)]]
)
def test_regions_match_dtensors_shards_and_their_sketches_add_up(as_rank, shape, placements):
    whole, pieces = torch.randn(shape), {}
    for rank in range(6):
        with as_rank(rank, 2, 3) as mesh:
            x = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            region, local = layout.region_of(x), layout.local_of(x)
        assert region.select(whole).flatten().tolist() == local.flatten().tolist()
        pieces[region.part] = sketch.sketch(local, region)
    assert len(pieces) == region.parts
    assert list(map(sum, zip(*pieces.values()))) == pytest.approx(sketch.sketch(whole))


@pytest.mark.parametrize(("rank", "rows"), [(0, [0, 1]), (1, [4, 5]), (2, [2, 3]), (3, [6, 7])])
def test_fsdp_shards_what_tensor_parallelism_left(as_rank, rank, rows):
    linear = torch.nn.Linear(2, 8)
    whole = linear.weight.detach().clone()
    with as_rank(rank, 2, 2) as mesh:
        dp, tp = (mesh[name] for name in mesh.mesh_dim_names)
        parallelize_module(linear, tp, ColwiseParallel(), src_data_rank=None)
        fully_shard(linear, mesh=dp)
        assert layout.region_of(linear.weight).indices[0].tolist() == rows
        assert torch.equal(layout.local_of(linear.weight), whole[rows])
        assert wrappers.original_class(linear) is torch.nn.Linear


def test_a_slice_selects_and_embeds_its_columns():
    region = Region.slice_of((2, 3), 1, [1, 2], 1)
    local = region.select(torch.arange(6).view(2, 3))
    assert local.tolist() == [[1, 2], [4, 5]]
    assert region.embed(local).tolist() == [[0, 1, 2], [0, 4, 5]]
    assert region.positions(0, 2).tolist() == [1, 2, 4, 5]


def test_chunks_and_cut_dimensions():
    assert layout.chunk_sizes(5, 4) == [2, 2, 1, 0]
    shapes = (4, 3), (4, 6), (2, 3), (4, 7), (4,)
    assert [layout.cut_dimension(shape, (4, 6)) for shape in shapes] == [1, None, None, None, None]


def test_a_sketch_estimates_the_norm_and_sees_a_permutation():
    x = torch.randn(300, 500)
    values, squares = sketch.measure(x)
    assert squares == pytest.approx(x.double().square().sum().item())
    assert sketch.norm(values) == pytest.approx(math.sqrt(squares), rel=0.35)
    moved = sketch.distance(values, sketch.sketch(x.roll(1, 0)))
    assert moved == pytest.approx(math.sqrt(2 * squares), rel=0.35)


def test_sketches_of_a_long_axis_add_up():
    x, sizes = torch.randn(10_000), [4_000, 6_000]
    regions = [Region.slice_of(x.shape, 0, sizes, index) for index in range(2)]
    total = sketch.add(*map(sketch.sketch, x.split(sizes), regions))
    assert total == pytest.approx(sketch.sketch(x))


def test_the_signs_are_fixed_because_stored_runs_are_compared():
    assert sketch.sketch(torch.tensor([[1.0, 2.0], [4.0, 8.0]]))[:6] == [
        -15.0,
        -9.0,
        -9.0,
        15.0,
        15.0,
        15.0,
    ]


def test_sketches_of_unusual_tensors():
    x = torch.tensor([1.0, 0.0, 3.0, 0.0])
    assert sketch.sketch(x.to_sparse()) == sketch.sketch(x)
    assert sketch.finite_sketch(torch.tensor([1, -math.inf, 3, math.nan])) == sketch.sketch(x)
    assert sketch.measure(torch.tensor([3 + 4j]))[1] == 25
    assert sketch.measure(torch.empty(0, 3)) == ([0.0] * 32, 0.0)


def test_perturbations_are_bounded_and_opposite_in_pairs():
    def change(run):
        return precision.perturb(torch.ones(40_000, dtype=torch.float64), 0.01, run, 5) - 1

    assert not change(0).any() and 0.0099 < change(1).abs().max() <= 0.01
    assert torch.allclose(change(1), -change(2)) and not torch.allclose(change(1), change(3))
    assert precision.amplitude([torch.float32, torch.bfloat16, torch.int64]) == 2**-7


def test_nested_tensors_are_found_and_mapped_with_their_aliases():
    output = dataclasses.make_dataclass("Output", ["logits"])
    pair, x = collections.namedtuple("Pair", "a b"), torch.ones(1)
    value = {"out": output(x), "more": [pair(x, "text")]}
    assert [path for path, _ in nested.tensors(value)] == [".out.logits", ".more[0][0]"]
    doubled = nested.mapped(value, lambda tensor: 2 * tensor)
    assert doubled["out"].logits is doubled["more"][0].a
    assert (doubled["out"].logits.item(), value["out"].logits.item()) == (2, 1)


def test_the_fragments_of_a_flat_buffer_have_the_sketch_of_the_whole():
    x, whole = torch.randn(7, 9), Region.whole((7, 9))
    bounds = [0, 4, 18, 19, 63]
    parts = [
        sketch.sketch(x.flatten()[a:b], dataclasses.replace(whole, first=a))
        for a, b in zip(bounds, bounds[1:])
    ]
    assert list(map(sum, zip(*parts))) == pytest.approx(sketch.sketch(x))


def test_the_ranks_of_a_pipeline_get_their_stages():
    assert copies.stages_of([[2], [3], [0, 4], [1, 5], [2], [3], []]) == [0, 0, 1, 1, 2, 2, 0]


def test_an_update_is_predicted_without_changing_the_job():
    weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    weight.grad = torch.tensor([4.0, -2.0])
    optimizer, parameter = torch.optim.SGD([weight], lr=0.5, momentum=0.9), Parameter("w", weight)
    (copy,) = update.copies_of(optimizer, [parameter])
    predicted = copy.predict()[parameter]
    assert predicted["weight"]["sketch"] == sketch.sketch(torch.tensor([-1.0, 3.0]))
    assert predicted["momentum_buffer"]["sketch"] == sketch.sketch(weight.grad)
    assert weight.tolist() == [1, 2] and not optimizer.state


def test_the_numbers_of_a_parameter_group():
    group = {"params": [torch.ones(1)], "lr": torch.tensor(0.5), "betas": (0.9, 0), "fused": True}
    assert update.settings(group) == {"lr": 0.5, "betas[0]": 0.9, "betas[1]": 0}


def test_records_have_null_for_what_json_cannot_hold():
    assert journal.finite({"a": (1.5, math.nan, [math.inf])}) == {"a": [1.5, None, [None]]}
