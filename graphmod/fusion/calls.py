"""A block's call in generated code: fused where that is right and gains, and otherwise step by step."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, Self

import torch
from torch import Tensor, fx, nn

from graphmod import internals, observers
from graphmod.calls.inline import inline
from graphmod.calls.signatures import call_modes, tensor_facts
from graphmod.fusion import forms
from graphmod.fusion.backward import run_apart
from graphmod.fusion.batched import Batched
from graphmod.fusion.blocks import Block
from graphmod.fusion.decision import decide, weight_slots
from graphmod.fusion.switch import is_unfused, is_watched
from graphmod.ir.codegen import Builder, Code, Swappable, Trail
from graphmod.ir.labels import Origin
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.tables import LITERALS

UNTRAILED = SimpleNamespace(trail=None)  # The context of code that keeps no trail.
_PLAIN = {Tensor, nn.Parameter}
_MOST_SIGNATURES = 256


class Trailed(Protocol):
    @property
    def trail(self) -> Trail | None: ...


class BlockCall(Swappable):
    """`plain` runs the steps one by one. It does so too if a fused call fails, so that the error names the node."""

    def __init__(self, block: Block, plain: Code) -> None:
        self.block, self._plain = block, plain
        self._step = dataclasses.replace(block.steps[0], origin=Origin(block.name, block.steps[0].origin.site))

    def swapping(self, swap: Callable[[Any], Any]) -> Self:
        other = copy.copy(self)
        other._plain = self._plain.swapping(swap)
        return other

    def __call__(self, context: Trailed, *operands: Any) -> Sequence[Any]:
        try:
            results = None if is_unfused() or is_watched() else self._observed(operands)
        except Exception:
            results = None
        if results is None:
            return self._plain(context, *operands)
        if context.trail is not None:
            context.trail.append((self._step, [results[0].grad_fn, results[-1].grad_fn]))
        return results

    def _observed(self, operands: Sequence[Any]) -> Sequence[Any] | None:
        if (run := self._prepare(operands)) is None:
            return None
        if not observers.active():
            return run()
        with observers.Observation(f"fused {self.block.name}", self._step.title, operands):
            return run()

    def _prepare(self, operands: Sequence[Any]) -> Callable[[], Sequence[Any]] | None:
        """The fused call, if there is to be one."""
        raise NotImplementedError


class SlicesCall(BlockCall):
    def _prepare(self, operands: Sequence[Any]) -> Callable[[], Sequence[Any]] | None:
        whole, count = operands[0], len(self.block.results)
        if type(whole) not in _PLAIN or whole.layout is not torch.strided or whole.is_nested:
            return None
        dim, start = forms.slice_of(self.block.groups[0].steps[0]) or (0, 0)
        if start == 0 and whole.shape[dim] == count:
            return lambda: whole.unbind(dim)
        return lambda: whole.narrow(dim, start, count).unbind(dim)


class FusedCall(BlockCall):
    """It decides once for each signature: all that its operands, weights and settings are, but for their numbers."""

    def __init__(self, block: Block, plain: Code) -> None:
        super().__init__(block, plain)
        self._bind({step: step.target for step in block.steps})

    def swapping(self, swap: Callable[[Any], Any]) -> Self:
        other = super().swapping(swap)
        other._bind({step: swap(target) for step, target in self._targets.items()})
        return other

    def _bind(self, targets: dict[Step, Any]) -> None:
        self._targets = targets
        self._decisions: dict[Hashable, tuple[Batched, list[int]] | None] = {}
        weights = [(vars(targets[step]), table, name) for step, table, name in weight_slots(self.block)[0]]
        absent: list[tuple[dict[str, Any], str, str]] = []  # Such as a bias, which may yet be given.
        settings: list[tuple[dict[str, Any], str]] = []
        modules = {step.target: vars(own) for step, own in targets.items() if isinstance(step.target, nn.Module)}
        for module, state in modules.items():
            settings += [(state, name) for name in forms.setting_names(module)]
            for table in (internals.PARAMETERS, internals.BUFFERS):
                absent += [(state, table, name) for name, each in vars(module)[table].items() if each is None]
        self._weights, self._absent, self._settings = (
            list(zip(*each, strict=True)) for each in (weights, absent, settings)
        )

    def _prepare(self, operands: Sequence[Any]) -> Callable[[], Sequence[Any]] | None:
        inputs = [*operands, *_read(self._weights)]
        if (signature := self._signature(operands, inputs)) is None:
            return None
        if signature not in self._decisions:
            if len(self._decisions) == _MOST_SIGNATURES:
                self._decisions.clear()
            self._decisions[signature] = self._decide(inputs)
        if (decision := self._decisions[signature]) is None:
            return None
        batched, order = decision
        if batched.has_tied_statistics(inputs):
            return None
        return lambda: list(map(_run(batched, inputs).__getitem__, order))

    def _signature(self, operands: Sequence[Any], inputs: list[Any]) -> Any:
        tensors, literals = inputs, []
        if not set(map(type, inputs)) <= _PLAIN:
            tensors = [each for each in inputs if type(each) in _PLAIN]
            literals = [(place, type(each), each) for place, each in enumerate(operands) if isinstance(each, LITERALS)]
            if len(tensors) + len(literals) < len(inputs):
                return None
        if any(each is not None for each in _read(self._absent)):
            return None
        strides = map(Tensor.stride, tensors[: len(operands) - len(literals)])
        settings = map(operator.getitem, *self._settings) if self._settings else ()
        return *call_modes(), *literals, *strides, *map(tensor_facts, tensors), *settings

    def _decide(self, inputs: list[Any]) -> tuple[Batched, list[int]] | None:
        """With the place of each of the block's results among its own."""
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        if len({each.device for each in tensors}) != 1:
            return None
        grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if (batched := decide(self.block, self._targets, inputs, tensors[0].device, grad=grad)) is None:
            return None
        places = {ref: place for place, ref in enumerate(batched.results)}
        return batched, [places[ref] for ref in self.block.results]


def _read(columns: Sequence[Sequence[Any]]) -> Any:
    """The tensors at some places, which are given as a column each of modules' states, tables and names."""
    return map(operator.getitem, map(operator.getitem, *columns[:2]), columns[2]) if columns else ()


def _run(batched: Batched, inputs: list[Any]) -> Sequence[Tensor]:
    inputs = batched.with_masks(inputs)
    if not batched.block.together and torch.is_grad_enabled() and batched.trained_results:
        return run_apart(batched, inputs)
    packed = batched.pack(inputs)
    results = batched.unpack(batched.compute(packed))
    batched.commit(inputs, packed)
    return results


def _call_of(block: Block, names: dict[Ref, str]) -> BlockCall:
    builder = Builder(names)
    builder.parameters("context", block.operands)
    for step in block.steps:
        builder.values[step.ref] = builder.attribute_to(step, inline(builder, step))
    return (SlicesCall if block.slices else FusedCall)(block, builder.finish(block.results))


def write_block(
    builder: Builder,
    block: Block,
    context: fx.Node,
    operands: Sequence[fx.Node],
    within: Callable[..., Any] | None = None,
) -> None:
    """The `context` has a `trail`. `within`, if given, is to make the call, and gets it as its first argument."""
    call, name = _call_of(block, builder.names), f"fused {block.name}"
    if within:
        node = builder.function(within, builder.attribute(call, name), context, *operands, name=name)
    else:
        node = builder.call(call, name, context, *operands)
    builder.unpack(node, block.results)
    for group in block.groups:
        builder.remark(f"{node.name}: {block.kind(group).value}, where that gains: {_listed(group.steps)}")


def _listed(steps: Sequence[Step]) -> str:
    names = [repr(step.origin.name) for step in steps]
    return ", ".join(names if len(names) < 5 else [*names[:2], f"{len(names) - 3} more", names[-1]])
