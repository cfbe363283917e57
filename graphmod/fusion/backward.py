"""Backward through a fused block with several results, of which some may get no gradient.

A batched operation would take zeros for those. Unused weights would then get a gradient, and a NaN in an unused lane
would reach what the lanes share. So in that case, and under `create_graph`, the lanes that count are computed again,
one by one.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphmod import internals
from graphmod.devices import device_kinds
from graphmod.fusion.batched import Batched

Grads = Sequence[Tensor | None]


class _Saved:
    """One call. `values` have an autograd graph of their own, which starts at the `packed` inputs."""

    def __init__(self, batched: Batched, inputs: Sequence[Any], needs: Sequence[bool]) -> None:
        self.batched, self.inputs = batched, inputs
        self._versions = [internals.version(each) if isinstance(each, Tensor) else 0 for each in inputs]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in device_kinds()
        ]
        self.pending = set(itertools.compress(range(len(batched.results)), batched.differentiable))
        self._trained = [any(map(needs.__getitem__, pack.places)) for pack in batched.packs]
        pairs = zip(batched.pack(inputs), self._trained, strict=True)
        self.packed = [each.detach().requires_grad_() if trained else each for each, trained in pairs]
        with torch.enable_grad():
            self.values = batched.compute(self.packed)

    def fused(self, grads: Grads, *, retain: bool) -> Grads:
        roots, seeds, supply = [], [], iter(grads)
        for outlet, value in zip(self.batched.outlets, self.values, strict=True):
            own = list(itertools.islice(supply, len(outlet.lanes) or 1))
            if value.requires_grad and (seed := outlet.join(own, value)) is not None:
                roots.append(value)
                seeds.append(seed)
        leaves = list(itertools.compress(self.packed, self._trained))
        totals = torch.autograd.grad(roots, leaves, seeds, retain_graph=retain, allow_unused=True)
        found: list[Any] = [None] * len(self.inputs)
        for pack, total in zip(itertools.compress(self.batched.packs, self._trained), totals, strict=True):
            for place, grad in () if total is None else zip(pack.places, pack.split(total), strict=True):
                found[place] = grad if found[place] is None else found[place] + grad
        return found

    def lane_by_lane(self, grads: Grads) -> Grads:
        given = {ref: grad for ref, grad in zip(self.batched.results, grads, strict=True) if grad is not None}
        aliases: dict[int, Tensor] = {}  # One input may have been computed from another.

        def read(place: int) -> Any:
            value = self.inputs[place]
            if not isinstance(value, Tensor):
                return value
            if internals.version(value) != self._versions[place]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation:"
                    f" an input or weight of the nodes {self.batched.block.name!r}."
                )
            return aliases.setdefault(place, value.view_as(value)) if value.requires_grad else value

        create_graph = torch.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            values = self.batched.lane_by_lane(given, read)
        found: dict[int, Tensor | None] = {}
        if refs := [ref for ref in given if values[ref].requires_grad]:
            roots, seeds = [values[ref] for ref in refs], [given[ref] for ref in refs]
            totals = torch.autograd.grad(
                roots, list(aliases.values()), seeds, create_graph=create_graph, allow_unused=True
            )
            found = dict(zip(aliases, totals, strict=True))
        return [found.get(place) for place in range(len(self.inputs))]


class FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batched: Batched, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        saved = ctx.saved = _Saved(batched, inputs, ctx.needs_input_grad[1:])
        results = batched.unpack(saved.values)
        if not all(batched.differentiable):
            ctx.mark_non_differentiable(*[a for a, b in zip(results, batched.differentiable, strict=True) if not b])
        batched.commit(inputs, saved.packed)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        saved: _Saved | None = ctx.saved
        reached = {place for place, grad in enumerate(grads) if grad is not None}
        if not reached:
            return (None,) * len(ctx.needs_input_grad)
        if saved is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True in the first backward."
            )
        retain = internals.backward_keeps_graph()
        if torch.is_grad_enabled() or len(reached) < sum(saved.batched.differentiable):
            found = saved.lane_by_lane(grads)
        else:
            found = saved.fused(grads, retain=retain)
        if not retain:
            saved.pending -= reached
            ctx.saved = saved if saved.pending else None
        return None, *found
