"""Comparing a rank's share of a model with a plain one."""

from graphmod.distributed.accumulation import summed
from graphmod.distributed.sharded_tensor import ShardedTensor
from tests.support import assert_close


def assert_same_piece(name, ours, theirs, tolerance):
    """With no communication, so that it checks the pieces and not the gather."""
    if isinstance(ours, ShardedTensor):
        assert theirs is not None and ours.shape == theirs.shape, name
        ours, theirs = ours.piece, ours.own_part(theirs.to_dense())
    assert_close({name: ours}, {name: theirs}, tolerance)


def assert_same_share(model, reference, tolerance=1e-9, within=None):
    """Every weight, gradient and buffer, of the whole model or of a module `within` it."""
    module = model.module if within is None else within
    ours = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, theirs in (dict(reference.named_parameters()) | dict(reference.named_buffers())).items():
        assert_same_piece(name, ours[name], theirs, tolerance)
        assert_same_piece(f"{name}.grad", summed(ours[name].grad), theirs.grad, tolerance)
