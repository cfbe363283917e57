"""Running a step again in backward, in place of keeping its activations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from graphmod import internals
from graphmod.calls.randomness import rewinder
from graphmod.ir.steps import Step
from graphmod.sharding.decision import held_tensors
from graphmod.tables import leaves, map_type, refill
from graphmod.tracing.snapshot import Snapshot

Function = Callable[..., Any]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0, device="cpu"))
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 - Reading them is what starts the recomputation.
        return grads


def gated(result: Any) -> Any:
    """Make a checkpoint around `result` recompute before backward fans out to several devices.

    `torch.utils.checkpoint` recomputes when a saved tensor is first read. If two devices' threads read at once, both
    recompute into one list, and mix the tensors up.
    """
    tensors = list({id(each): each for each in leaves(result, torch.Tensor) if each.requires_grad}.values())
    passed = dict(zip(map(id, tensors), _Gate.apply(*tensors), strict=True)) if tensors else {}
    return map_type(torch.Tensor, lambda tensor: passed.get(id(tensor), tensor), result)


def checkpointed(step: Step, first: Function, again: Function, operands: Sequence[Any]) -> Any:
    """Call `first` now, and `again` whenever backward needs what it would have saved."""
    template, calls = refill(operands, [torch.Tensor] * len(tensors := leaves(operands, torch.Tensor)), torch.Tensor), 0

    def call(*flat: torch.Tensor) -> Any:
        nonlocal calls
        supply, calls = iter(flat), calls + 1
        values = refill(template, [next(supply) if leaf is torch.Tensor else leaf for leaf in leaves(template)])
        if calls == 1:
            return first(*values)
        try:
            return again(*values)
        except torch.OutOfMemoryError as error:
            error.add_note(f"in the backward pass, recomputing {step.title}")
            raise

    return checkpoint(call, *tensors, use_reentrant=False, preserve_rng_state=False)


def recomputed(steps: Sequence[Step], function: Function, devices: Sequence[torch.device] = ()) -> Function:
    """For steps that run whole. The second run starts from the state that the first saw, and leaves no trace."""

    def call(*operands: Any) -> Any:
        if not torch.is_grad_enabled() or internals.in_transform():
            return function(*operands)
        modules = [module for step in steps for module in step.modules]
        roots = [*[step.target for step in steps], *modules]
        before = Snapshot(roots).with_generators()
        held = [*leaves(operands, torch.Tensor), *held_tensors(modules)]
        rewound = rewinder([*devices, *[tensor.device for tensor in held if not tensor.is_meta]])
        tables = [internals.buffers_of(inner) for module in modules for inner in module.modules()]
        buffers = [(table, name, old.clone()) for table in tables for name, old in table.items() if old is not None]

        def again(*values: Any) -> Any:
            now = Snapshot(roots).with_generators()
            try:
                before.restore()
                for table, name, old in buffers:
                    table[name] = old.clone()
                with rewound():
                    return gated(function(*values))
            finally:
                now.restore()

        return checkpointed(steps[-1], lambda *values: gated(function(*values)), again, operands)

    return call
