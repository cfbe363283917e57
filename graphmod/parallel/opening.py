"""Opening a plain module by itself: a graph for each kind of call, and another whenever the module has changed."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from graphmod import internals
from graphmod.calls.spread import plain
from graphmod.devices import device_kinds
from graphmod.distributed.sharded_tensor import ShardedTensor
from graphmod.errors import Outdated
from graphmod.importing.arguments import input_names
from graphmod.importing.entry import from_module
from graphmod.importing.imported import ImportedGraph
from graphmod.importing.parts import is_layer
from graphmod.ir.labels import default_name, kind_of, label_of
from graphmod.ir.lowering import Openable
from graphmod.ir.watch import Watch
from graphmod.planner.plan import Plan
from graphmod.runtime.executor import Executor
from graphmod.sharding.shards import Shards
from graphmod.tables import LITERALS, leaves, map_type, outline
from graphmod.tracing.snapshot import Snapshot

Result = TypeVar("Result")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_TENSORS = (torch.Tensor, Shards)
_MOST_IMPORTS = 4  # For one kind of call.
_MOST_SHAPES = 4096


def can_open(module: nn.Module) -> bool:
    """Graphs and containers give their own nodes."""
    lazy = any(map(internals.is_lazy, module.modules()))
    return not (isinstance(module, Openable) or type(module) is nn.Sequential or is_layer(module) or lazy)


def is_for_opened(plan: Plan, module: nn.Module) -> bool:
    closed = not plan.nodes or (plan.nodes[0].name, plan.nodes[0].layer) == (default_name(module), label_of(module))
    return not closed and can_open(module)


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    """A graph serves with and without it."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, device_kinds()):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def _as_plain(module: nn.Module) -> Iterator[None]:
    """Weights that have been placed are ordinary tensors meanwhile. Those that other ranks share have no values."""
    tensors = [*module.parameters(), *module.buffers()]
    with contextlib.ExitStack() as undo, torch.inference_mode(False):
        undo.enter_context(plain(tensors))
        for tensor in leaves(tensors, ShardedTensor):
            other = torch.empty_like(tensor, device="meta")
            other = nn.Parameter(other, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else other
            internals.become(tensor, other)
            undo.callback(internals.become, tensor, other)
        yield


def opened(module: nn.Module, args: Args, kwargs: Kwargs) -> ImportedGraph | None:
    """None if it stays one node. An error that the call raises is left to the real call."""
    if not all(isinstance(leaf, (*_TENSORS, *LITERALS)) for leaf in leaves((args, kwargs))):
        return None
    args, kwargs = map_type(Shards, lambda batch: batch.whole(), (args, kwargs))
    with warnings.catch_warnings(), _without_autocast(), _as_plain(module):
        warnings.filterwarnings("ignore", "from_module keeps")
        try:
            graph = from_module(module, tuple(args), example_kwargs=kwargs)
        except Exception as error:
            if not any("on the example" in note for note in getattr(error, "__notes__", ())):
                raise
            return None
    return graph if isinstance(graph, ImportedGraph) and "" not in graph.opaque else None


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, _TENSORS):
        return torch.Tensor, leaf.ndim  # type: ignore[union-attr]
    return leaf if isinstance(leaf, LITERALS) and type(leaf) not in (int, float) else type(leaf)


class _Opening:
    """One graph, with its executor."""

    def __init__(self, graph: ImportedGraph, executor: Executor) -> None:
        self.executor, self._assumptions = executor, graph._assumptions
        self._watch: Watch | None = None
        self.covers: dict[Hashable, bool] = {}  # By the shapes of a call.
        self.change: str | None = None

    def holds(self) -> bool:
        if self._watch is None or not self._watch.holds():
            if change := self._assumptions.change(watch := Watch()):
                self.change = change
                return False
            self._watch = watch
        return True


@contextlib.contextmanager
def _undone_if_outdated(module: nn.Module) -> Iterator[None]:
    """A graph may find only half-way that it does not cover a size."""
    snapshot, buffers = Snapshot([module]), [(each, each.detach().clone()) for each in module.buffers()]
    try:
        yield
    except Outdated:
        snapshot.restore()
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
        raise


class Openings:
    """Those of one module under one plan. `make` gives the executor for a graph, or for the module as one node."""

    def __init__(self, module: nn.Module, make: Callable[[nn.Module], Executor], closed: Executor) -> None:
        self._module, self._make, self._closed = module, make, closed
        self._kinds: dict[Hashable, list[_Opening | None]] = {}  # None for a try that left it one node.
        self._names: dict[int, list[str]] = {}
        self._warned = False
        self.latest = closed

    def add(self, graph: ImportedGraph, args: Args, kwargs: Kwargs) -> None:
        self.latest = self._make(graph)
        self._kinds.setdefault(self._key(args, kwargs), []).append(_Opening(graph, self.latest))

    def call(self, args: Args, kwargs: Kwargs, action: Callable[[Executor], Result]) -> Result:
        shapes = tuple(each.shape for each in leaves((args, kwargs), _TENSORS))
        while (opening := self._find(args, kwargs, shapes)) is not None:
            self.latest, known = opening.executor, shapes in opening.covers
            try:
                with contextlib.nullcontext() if known else _undone_if_outdated(self._module):
                    result = action(opening.executor)
            except Outdated:
                if known:  # The data has led it astray, and nothing was saved.
                    raise
                opening.covers[shapes] = False
                continue
            if len(opening.covers) < _MOST_SHAPES:
                opening.covers[shapes] = True
            return result
        self.latest = self._closed
        return action(self._closed)

    def _key(self, args: Args, kwargs: Kwargs) -> Hashable:
        if len(args) not in self._names:
            self._names[len(args)] = input_names(self._module, args, {})
        named = [*zip(self._names[len(args)], args, strict=True), *kwargs.items()]
        return frozenset((name, outline(value, _kind)) for name, value in named)

    def _find(self, args: Args, kwargs: Kwargs, shapes: Hashable) -> _Opening | None:
        tried = self._kinds.setdefault(self._key(args, kwargs), [])
        for opening in filter(None, reversed(tried)):
            if opening.covers.get(shapes, True) and opening.holds():
                return opening
        if None in tried:
            return None
        if len(tried) == _MOST_IMPORTS:
            self._give_up(tried[-1])
            return None
        if (graph := opened(self._module, args, kwargs)) is None:
            tried.append(None)
        else:
            self.add(graph, args, kwargs)
        return tried[-1]

    def _give_up(self, latest: _Opening | None) -> None:
        if not self._warned and latest:
            self._warned = True
            warnings.warn(
                f"{kind_of(self._module)} now runs as one node, which may be slower, because it needs another graph"
                f" in call after call: {latest.change or 'it uses a size as a plain number'}.\n"
                "  Make what varies a buffer or an argument.",
                stacklevel=2,
            )
