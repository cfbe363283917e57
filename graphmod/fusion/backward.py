"""Backward through a fused block of whose results some may get no gradient.

Autograd must see what it would see without fusion, or hooks would fire and graphs be freed in branches that are not
used. So each result has a node of its own, which leads to that result's inputs alone. Its copy, which is newer and so
has its backward sooner, notes the gradient. If all have come, the first node computes the whole block's at once.
Otherwise, and under `create_graph`, each computes its own branch again.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphmod import internals
from graphmod.devices import device_kinds
from graphmod.fusion.batched import Batched
from graphmod.tables import map_type

Grads = Sequence[Tensor | None]


def _version(value: Any) -> int:
    return internals.version(value) if isinstance(value, Tensor) and not value.is_inference() else 0


class _Call:
    """`values` have an autograd graph of their own, which starts at the `packed` inputs."""

    def __init__(self, batched: Batched, inputs: Sequence[Any]) -> None:
        self._batched, self._inputs, self._versions = batched, inputs, list(map(_version, inputs))
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in device_kinds()
        ]
        with torch.no_grad():
            packed = batched.pack(inputs)
            for at, pack in enumerate(batched.packs):
                if len(pack.places) == 1 and pack.places[0] < len(batched.block.operands):
                    packed[at] = map_type(Tensor, torch.clone, packed[at])
        pairs = zip(packed, batched.trained_packs, strict=True)
        self.packed = [each.detach().requires_grad_() if trained else each for each, trained in pairs]
        self.values = batched.compute(self.packed)
        # For each backward pass: the results' gradients, and then those of the inputs, by their places.
        self.arrived: dict[int, dict[int, Tensor]] = {}
        self._totals: dict[int, dict[int, Tensor]] = {}

    def gradients(self, at: int, grad: Tensor) -> Grads:
        """For the sources of one result. An input that several share gets all of its gradient from the first."""
        task, batched = internals.backward_id(), self._batched
        if len(self.arrived.get(task, ())) == batched.trained_results and not torch.is_grad_enabled():
            self._totals[task] = self._together(self.arrived.pop(task))
        if task in self._totals:
            return [self._totals[task].pop(place, None) for place in batched.sources[at]]
        self.arrived.get(task, {}).pop(at, None)
        return self._alone(at, grad)

    def _together(self, grads: dict[int, Tensor]) -> dict[int, Tensor]:
        batched, roots, seeds = self._batched, [], []
        supply = map(grads.get, itertools.count())
        for outlet, value in zip(batched.outlets, self.values, strict=True):
            own = list(itertools.islice(supply, len(outlet.lanes) or 1))
            if any(grad is not None for grad in own):
                roots.append(value)
                seeds.append(outlet.join(own, value))
        leaves, retain = list(itertools.compress(self.packed, batched.trained_packs)), internals.backward_keeps_graph()
        totals = torch.autograd.grad(roots, leaves, seeds, retain_graph=retain, allow_unused=True)
        found: dict[int, Tensor] = {}
        for pack, total in zip(itertools.compress(batched.packs, batched.trained_packs), totals, strict=True):
            for place, grad in () if total is None else zip(pack.places, pack.split(total), strict=True):
                found[place] = found[place] + grad if place in found else grad
        return found

    @functools.cached_property
    def _copies(self) -> dict[int, Tensor]:
        """The inputs as forward had them, by their places. Only weights that all lanes share have not been copied."""
        found: dict[int, Tensor] = {}
        for pack, value in zip(self._batched.packs, self.packed, strict=True):
            if len(pack.places) > 1:
                found.update(zip(pack.places, pack.lanes(value.detach()), strict=True))
            elif pack.places[0] < len(self._batched.block.operands) and isinstance(value, Tensor):
                found[pack.places[0]] = value
        return found

    def _alone(self, at: int, grad: Tensor) -> Grads:
        batched, aliases = self._batched, dict[int, Tensor]()  # One input may have been computed from another.
        create_graph = torch.is_grad_enabled()

        def read(place: int) -> Any:
            value, is_source = self._inputs[place], place in batched.sources[at]
            if place in self._copies and not (create_graph and is_source):
                value = self._copies[place].detach().requires_grad_(is_source)
            elif _version(value) != self._versions[place]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation:"
                    f" an input or weight of the nodes {batched.block.name!r}."
                )
            return aliases.setdefault(place, value.view_as(value)) if is_source else value

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            value = batched.one_lane(batched.results[at], read)
        sources = [aliases[place] for place in batched.sources[at]]
        if not value.requires_grad:
            return [None] * len(sources)
        return torch.autograd.grad(value, sources, grad, create_graph=create_graph, allow_unused=True)


class FusedBranch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: tuple[_Call, int, Tensor], *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.at, value = result
        return value.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if (call := ctx.call) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True in the first backward."
            )
        if not internals.backward_keeps_graph():
            ctx.call = None
        return None, *call.gradients(ctx.at, grad)


def _note(call: weakref.ref[_Call], at: int, _: Grads, grads: Grads) -> None:
    if grads[0] is not None and (alive := call()) is not None:
        alive.arrived.setdefault(internals.backward_id(), {})[at] = grads[0]


def run_apart(batched: Batched, inputs: Sequence[Any]) -> list[Tensor]:
    """The block's results, each with a history of its own."""
    call, results = _Call(batched, inputs), list[Tensor]()
    parts = batched.parts([value.detach() for value in call.values])
    for at, (part, sources) in enumerate(zip(parts, batched.sources, strict=True)):
        results.append(FusedBranch.apply((call, at, part), *map(inputs.__getitem__, sources)) if sources else part)
    results, weak = batched.copies(results), weakref.ref(call)
    for at, result in enumerate(results):
        if result.grad_fn:
            result.grad_fn.register_hook(functools.partial(_note, weak, at))
    batched.commit(inputs, call.packed)
    return results
