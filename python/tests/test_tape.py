"""The tape against autograd, in one process. `tests/jobs/audit` has the whole jobs."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from _shardcheck.job.audit.tape import memory
from _shardcheck.job.audit.tape.mode import Tape
from _shardcheck.job.audit.tape.reverse import Sink


@pytest.fixture
def tape():
    tape = Tape()
    tape.start()
    yield tape
    tape.stop()


def true_gradient(tape, weight, function):
    """The tape's gradient of `function(weight)`, precise and rounded, and autograd's."""
    with tape.observing():
        location = memory.view_of(weight)
        location.buffer.storage.is_parameter = True
    loss, found = function(weight), []
    sinks = {location.buffer.storage: [Sink(location, lambda adjoint, _: found.append(adjoint))]}
    with tape.observing():
        roots = tape.roots([loss], [None], 0)
    if loss.requires_grad:
        loss.backward()
    with tape.observing():
        tape.reverse(roots, sinks, keeps=False)
    assert tape.failure is None and tape.notes.doubt is None
    [adjoint] = found
    return adjoint, weight.grad


def changed_in_place(w):
    x = w.exp()
    y = x.clone()
    y[1:, ::2].mul_(x[:-1, 1::2].clone()).neg_()
    y[0] = 3
    return y.square().sum()


def accumulated(w):
    total = torch.zeros(3, 6)
    for rows in torch.tensor([[0, 2, 2, 1], [1, 1, 0, 2]]):
        total.index_add_(0, rows, w.sin())
    return total.square().mean()


FUNCTIONS = {
    "views": lambda w: (w.T[1:] @ w[:, :3]).softmax(-1)[:, 0].sum(),
    "one operand twice": lambda w: (lambda x: (x * x + torch.cat([x, x])[2:6] @ x.T @ x).sum())(
        w.sin()
    ),
    "expanded": lambda w: (w[:1].expand(4, 6) * w).cos().sum(),
    "windows": lambda w: w.sin().unfold(1, 3, 1).prod(-1).sum(),
    "in place": changed_in_place,
    "accumulated": accumulated,
    "dropout": lambda w: F.dropout(w.sin(), 0.5).square().sum(),
    "choices": lambda w: w.topk(2).values.square().sum() + w.relu().amax(),
    "detached": lambda w: (w * w.norm().detach() + w.exp().data).sum(),
    "complex": lambda w: (torch.view_as_complex(w.sin().view(4, 3, 2)).conj() ** 2).imag.sum(),
    "negated": lambda w: torch.view_as_complex(w.sin().view(4, 3, 2)).conj().imag.exp().sum(),
    "copies": lambda w: F.pad(torch.cat([w, w.double().float()]), (1, 2)).cumsum(1).square().sum(),
    "norm": lambda w: F.batch_norm(w, torch.zeros(6), torch.ones(6), training=True)[0].exp().sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_is_autograds(tape, name):
    torch.manual_seed(0)
    adjoint, expected = true_gradient(tape, torch.randn(4, 6, requires_grad=True), FUNCTIONS[name])
    assert torch.allclose(adjoint.precise, expected, rtol=1e-5, atol=1e-6)
    assert 0 < (adjoint.rounded - adjoint.precise).norm() < 1e-4 * expected.norm()


def test_the_rounded_gradient_is_the_jobs_own_in_bfloat16(tape):
    torch.manual_seed(0)
    weight = torch.randn(8, 8, dtype=torch.bfloat16, requires_grad=True)
    adjoint, job = true_gradient(tape, weight, lambda w: w.tanh().softmax(-1)[:, 0].sum())
    assert torch.equal(adjoint.rounded, job)
    assert 0 < (adjoint.precise - job).norm() < 0.05 * adjoint.precise.norm()


def test_the_gradient_reaches_a_master_weight_through_copies_that_autograd_does_not_see(tape):
    def through_a_model(master):
        model = torch.nn.Parameter(torch.zeros(2, 2))
        model.data.copy_(master.data[1:5].view(2, 2))
        return model.square().sum()

    adjoint, job = true_gradient(tape, torch.arange(6.0).requires_grad_(), through_a_model)
    assert adjoint.precise.tolist() == [0, 2, 4, 6, 8, 0] and job is None


def test_a_value_that_the_job_overwrites_later_is_copied_first(tape):
    def overwrites_its_input(w):
        data = torch.full((3,), 5.0)
        loss = (w + data).square().sum()
        data.zero_()
        return loss

    adjoint, _ = true_gradient(tape, torch.ones(3, requires_grad=True), overwrites_its_input)
    assert adjoint.precise.tolist() == [12, 12, 12]


def test_reversing_changes_neither_statistics_nor_the_random_state(tape):
    mean, states = torch.zeros(6), []

    def normalized(w):
        loss = F.dropout(F.batch_norm(w, mean, torch.ones(6), training=True)).exp().sum()
        states.extend([mean.clone(), torch.get_rng_state()])
        return loss

    true_gradient(tape, torch.randn(4, 6, requires_grad=True), normalized)
    assert torch.equal(states[0], mean) and torch.equal(states[1], torch.get_rng_state())


def test_only_what_crosses_a_segment_is_kept_and_it_is_freed_without_the_collector(tape):
    gc.disable()
    try:
        inner = torch.ones(3, requires_grad=True).neg()
        boundary = inner.neg()
        tape.recorder.end_segment()
        loss = boundary.neg().sum()
        storages = [weakref.ref(each.untyped_storage()) for each in (inner, boundary)]
        del inner, boundary
        assert [each() is None for each in storages] == [True, False]
        del loss
        assert storages[1]() is None
    finally:
        gc.enable()


def test_detached_results_do_not_keep_the_forwards_that_no_backward_reached(tape):
    weight, losses, inputs = torch.ones(3, requires_grad=True), [], []
    for _ in range(20):
        tape.recorder.begin_forward()
        data = torch.ones(3)
        loss = (weight + data).sum()
        tape.recorder.note_results([loss.grad_fn])
        losses.append(loss.detach())
        inputs.append(weakref.ref(data.untyped_storage()))
    assert sum(each() is not None for each in inputs) <= 6
