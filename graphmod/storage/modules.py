"""What a module's stored state is, and how a module is made again from it, without its constructor.

A constructor would need its arguments guessed, would draw random numbers, and would allocate what a file asks for.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from graphmod import internals
from graphmod.graph.graph import Graph
from graphmod.graph.node import Input
from graphmod.ir.structure import Structure
from graphmod.runtime.executor import Executed
from graphmod.storage import rules, torch_private
from graphmod.storage.limits import Refusal
from graphmod.tracing.declarations import PER_SHARD, ROWWISE

MARKS = {"rowwise": ROWWISE, "per_shard_statistics": PER_SHARD}


@dataclass(frozen=True)
class State:
    training: bool
    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    non_persistent: list[str]
    children: dict[str, Any]
    marks: list[str]


@functools.cache
def machinery(kind: type) -> frozenset[str]:
    """The names in a module's `__dict__` that are not stored as attributes."""
    names = {*internals.BOOKKEEPING, *MARKS.values(), "training"}
    if issubclass(kind, Graph):
        return frozenset(names.union(vars(Graph(node := Input(), node))))
    return frozenset(names.union(vars(Executed())) if issubclass(kind, Executed) else names)


def state_of(module: nn.Module) -> State:
    own, skipped = vars(module), machinery(rules.class_of(module))
    buffers = internals.buffers_of(module)
    return State(
        training=bool(module.training),
        attributes={name: value for name, value in own.items() if name not in skipped},
        parameters=internals.parameters_of(module),
        buffers=buffers,
        non_persistent=[name for name in buffers if name in torch_private.non_persistent_of(module)],
        children=internals.children_of(module),
        marks=[mark for mark, name in MARKS.items() if own.get(name)],
    )


def held_keys(state: State) -> set[str]:
    """What a graph's nodes may refer to."""
    holder = state.children.get("parametrizations")
    computed = internals.children_of(holder) if type(holder) is nn.ModuleDict else {}
    tables = (state.parameters, state.buffers, state.children, computed)
    return {key for table in tables for key, value in table.items() if value is not None}


def check_names(kind: type, state: State) -> None:
    members = [*state.parameters.items(), *state.buffers.items(), *state.children.items()]
    for name, value in members:
        rules.check_member(kind, name, value)
    for name in state.attributes:
        rules.check_attribute(kind, name)
    names = [*state.attributes, *[name for name, _ in members]]
    if len(set(names)) != len(names):
        raise Refusal("two of a module's attributes, children, parameters and buffers have the same name.")
    if taken := machinery(kind).intersection(state.attributes):
        raise Refusal(f"an attribute may not be named {min(taken)!r}.")


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    """The settings that a standard layer keeps under the names of its arguments, with their defaults.

    A file from before PyTorch had one of them gets the default, which is how the layer then behaved.
    """
    declared = {name for base in kind.__mro__ for name in vars(base).get("__constants__", ())}
    formals = inspect.signature(kind.__init__).parameters
    return {name: each.default for name, each in formals.items() if name in declared and each.default is not each.empty}


def _upgrade(module: nn.Module) -> None:
    """Let the standard class that a module has, or derives from, bring state from an earlier PyTorch up to date."""
    base: Any = next(kind for kind in type(module).__mro__ if rules.is_standard_class(kind))
    torch_private.check_looked_up_names(module)
    if isinstance(module, nn.RNNBase):
        torch_private.prepare_rnn(module)
    base.__setstate__(module, dict(vars(module)))
    if isinstance(module, nn.RNNBase):
        internals.forget_rnn_weights(module)
    if rules.is_standard_class(type(module)):
        defaults = _defaults(base)
        vars(module).update({name: value for name, value in defaults.items() if not hasattr(module, name)})


def _parametrize(module: nn.Module) -> None:
    holder = internals.children_of(module).get("parametrizations")
    chains = internals.children_of(holder) if type(holder) is nn.ModuleDict else {}
    for name, chain in chains.items():
        if type(chain) is not parametrize.ParametrizationList or name.startswith("__") or hasattr(module, name):
            raise Refusal(f"it is damaged: {name[:100]!r} is not a parametrized tensor.")
        if not all(key.isdigit() for key in internals.children_of(chain)):
            raise Refusal(f"it is damaged: the parametrization of {name[:100]!r} has children that are not its steps.")
    if chains:
        torch_private.restore_parametrizations(module, chains)


def build(kind: Any, state: State, graph: tuple[Structure, str | None] | None, *, parametrized: bool) -> nn.Module:
    """`graph` is the structure and the name, if `kind` is a `Graph`."""
    check_names(kind, state)
    module = object.__new__(kind)
    (Executed if issubclass(kind, Executed) else nn.Module).__init__(module)
    vars(module).update(state.attributes, training=state.training, **{MARKS[mark]: True for mark in state.marks})
    internals.parameters_of(module).update(state.parameters)
    internals.buffers_of(module).update(state.buffers)
    internals.children_of(module).update(state.children)
    torch_private.non_persistent_of(module).update(state.non_persistent)
    if graph is not None:
        module._fill(graph[0], {}, graph[1])
    _upgrade(module)
    if parametrized:
        _parametrize(module)
    return module
