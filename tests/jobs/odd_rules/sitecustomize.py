"""Plants two mistakes in DTensor: `cos` is taken for linear, and `tanh` of shards aborts."""

import os

import torch
from torch.distributed.tensor import DTensor, Replicate


def cos(op, arguments, keywords):
    [x] = arguments
    if not all(each.is_shard() or each.is_partial("sum") for each in x.placements):
        x = x.redistribute(x.device_mesh, [Replicate()] * x.device_mesh.ndim)
    part = op(x._local_tensor)
    spec = x.to(part.dtype)._spec if part.dtype != x.dtype else x._spec
    return DTensor(part, spec, requires_grad=False)


def tanh(op, arguments, keywords):
    [x] = arguments
    if any(each.is_shard() for each in x.placements):
        os.abort()
    return (
        2 * torch.sigmoid(2 * x.redistribute(x.device_mesh, [Replicate()] * x.device_mesh.ndim)) - 1
    )


aten = torch.ops.aten
DTensor._op_dispatcher._custom_op_handlers.update({aten.cos.default: cos, aten.tanh.default: tanh})
