"""Replicas: a lasting mirror of each module for each worker, which holds that worker's weights while it runs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.ir.steps import Invocation, Step
from graphmod.sharding.decision import ShardingDecision, holder, tensor_places
from graphmod.tracing.mirror import Mirrors, mirror

Weights = Mapping[int, torch.Tensor]  # One worker's copies of weights and buffers, by the id of the original.
_Place = tuple[dict[str, Any], str]


class State:
    """The tensors that some steps' modules hold. `read` them again whenever they may have been replaced."""

    def __init__(self, modules: Iterable[nn.Module], updated: Sequence[_Place] = ()) -> None:
        self.modules = list(dict.fromkeys(modules))
        self.places = tensor_places(self.modules)
        self.rnns = list(dict.fromkeys(module for module, _, _ in self.places if isinstance(module, nn.RNNBase)))
        self._updated = updated
        self.read()

    @staticmethod
    def of(decisions: Sequence[ShardingDecision]) -> "State":
        modules = [module for decision in decisions for module in decision.step.modules]
        return State(modules, [place for decision in decisions for place in decision.buffers])

    def read(self) -> None:
        self.tensors: list[torch.Tensor] = [holder(module, table)[name] for module, table, name in self.places]
        self.keys = list(map(id, self.tensors))
        self.updated = {id(held[name]): held[name] for held, name in self._updated}  # The buffers that they write.

    def copies(self, weights: Weights) -> list[torch.Tensor]:
        return list(map(weights.__getitem__, self.keys))


def _take_shortcuts(own: nn.Module) -> None:
    """Let a mirror find its members without `__getattr__`, and call `forward` without looking for hooks."""
    kind, state = type(own), vars(own)
    if kind.__getattr__ is nn.Module.__getattr__:
        for table in (*internals.tensor_tables(own), internals.children_of(own)):
            state.update(
                {name: value for name, value in table.items() if name not in state and not hasattr(kind, name)}
            )
    hooked = any(internals.hooks_of(own)) or any(internals.GLOBAL_HOOKS)
    if not hooked and getattr(kind, internals.MODULE_CALL) is getattr(nn.Module, internals.MODULE_CALL):
        state[internals.MODULE_CALL] = own.forward


class Replica:
    """One worker's mirrors of some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._mirrors: Mirrors = {}
        self._functions: dict[Step, Invocation] = {}
        self._tables: dict[State, tuple[list[_Place], list[tuple[dict[str, Any], str, int]]]] = {}
        self._bound: dict[State, Weights] = {}
        self.sync(())

    def sync(self, trusted: Collection[nn.Module]) -> None:
        """Bring the mirrors up to date. Those of `trusted` modules skip most of what `nn.Module` does for each call."""
        for module in self._modules:
            mirror(module, self._mirrors)
        for module, own in self._mirrors.values():
            if module in trusted:
                _take_shortcuts(own)
        self._tables.clear()
        self._bound.clear()

    def of(self, module: nn.Module) -> nn.Module:
        return self._mirrors[id(module)][1]

    def function(self, step: Step) -> Callable[..., Any]:
        """A step's call on these mirrors, as a function of its operands."""
        if step not in self._functions:
            self._functions[step] = Invocation(step, self.of)
        return self._functions[step]

    def bind(self, state: State, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Put tensors in the places of a state. Returns those that were there."""
        if state not in self._tables:
            self._tables[state] = self._find_tables(state)
        tables, shortcuts = self._tables[state]
        earlier = [table[name] for table, name in tables]
        for (table, name), tensor in zip(tables, tensors, strict=True):
            table[name] = tensor
        for table, name, place in shortcuts:
            table[name] = tensors[place]
        for rnn in state.rnns:
            self._flatten(rnn)
        return earlier

    def keep_bound(self, state: State, weights: Weights) -> None:
        """Bind weights that last from call to call, and leave them there."""
        if self._bound.get(state) is not weights:
            if any(other is not weights for other in self._bound.values()):
                self._bound.clear()  # Stages may share a module.
            self.bind(state, state.copies(weights))
            self._bound[state] = weights

    def _find_tables(self, state: State) -> tuple[list[_Place], list[tuple[dict[str, Any], str, int]]]:
        tables = [(holder(self.of(module), table), name) for module, table, name in state.places]
        places = [(vars(self.of(module)), table, name) for module, table, name in state.places]
        return tables, [(own, name, at) for at, (own, table, name) in enumerate(places) if table and name in own]

    def _flatten(self, rnn: nn.RNNBase) -> None:
        """cuDNN wants one block. This moves the copies in place, so it must not happen again once one is in use."""
        own: Any = self.of(rnn)
        internals.forget_rnn_weights(own)
        originals = [weight for weight in internals.parameters_of(rnn).values() if weight is not None]
        copies = [weight for weight in internals.parameters_of(own).values() if weight is not None]
        if not copies or originals[0].is_meta or copies[0].device == originals[0].device:
            return
        if len(set(map(internals.storage_id, copies))) > 1:
            nn.RNNBase.flatten_parameters(own)
