"""Lowering: from a module to a flat list of steps.

Only known containers are opened. Nothing is traced, so every other module is later called as it is.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from graphmod import internals, tables
from graphmod.errors import GraphError
from graphmod.ir import formulas
from graphmod.ir.inputs import check_inputs
from graphmod.ir.labels import Origin, default_name
from graphmod.ir.standard import is_intercepted
from graphmod.ir.steps import Kind, Lowered, Step, Stored, Table
from graphmod.ir.structure import Declared, Entry, Formula, Held, Ref, Structure
from graphmod.ir.watch import Watch
from graphmod.tables import leaves, map_leaves, map_type


class Openable(nn.Module):
    """A module that can give its own steps, where others become one step."""

    def _lower(self, lowering: "Lowering", /, *args: Any, **kwargs: Any) -> Any:
        """Make steps from arguments that hold `Ref`s, and return the result. `NotImplemented` keeps it closed."""
        return NotImplemented

    def _has_pins(self) -> bool:
        return False

    def _inputs(self) -> Sequence[Entry] | None:
        """The inputs that it declares, if it does."""
        return None


def opens(module: nn.Module) -> bool:
    """Whether `_lower` describes `forward`: it does not once a subclass has overridden only the latter."""
    for kind in type(module).__mro__:
        if "_lower" in vars(kind) or "forward" in vars(kind):
            return "_lower" in vars(kind)
    return False


def unchanged(value: Any) -> Any:
    """The target of steps that only say where a value is."""
    return value


@dataclass(frozen=True)
class _Scope:
    origin: Origin
    table: Table | None = None
    pin: str | None = None
    recompute: bool = False


class Lowering:
    """Collects steps.

    With `tapped`, the value of every node and of every layer in a container is kept apart for a `Run` to look at.
    Without `constraints`, pins and data-parallel tables are ignored.
    """

    def __init__(self, *, tapped: bool = False, constraints: bool = True) -> None:
        self.lowered = Lowered()
        self.watch = Watch()
        self._tapped, self._constraints = tapped, constraints
        self._scope = _Scope(Origin(""))

    def input(self, name: str) -> Ref:
        self.lowered.inputs.append(ref := self._new_ref(name))
        return ref

    def root(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, called: bool) -> Any:
        """Lower the outermost module. If it is being `called` already, its hooks have been seen to."""
        if called:
            assert isinstance(module, Openable)
            result = module._lower(self, *args, **kwargs)
        else:
            result = self.call(module, args, kwargs)
        self._tapped = False  # A loss that follows is no part of the module.
        return result

    def call(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lower one call, and return a table of `Ref`s or a single one."""
        if isinstance(target, nn.Module):
            self.watch.module(target)
        result = NotImplemented if self._scope.recompute else self._open(target, args, kwargs)
        return self._emit(Kind.CALL, target, args, kwargs) if result is NotImplemented else result

    def child(self, name: str, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Lower a call that a container makes."""
        with self._within(origin=Origin(path := self._path(name), self._scope.origin.site)):
            value = self.call(module, args, kwargs)
        return self.tap(value, path) if self._tapped else value

    def entries(self, table: Any, length: int) -> list[Any]:
        """The entries of a table of known length, even if only a run will show the table."""
        if isinstance(table, Ref):
            return [self._emit(Kind.CALL, tables.entry, (table, index, length), {}) for index in range(length)]
        return tables.entries(table, length)

    def data_parallel(
        self, table: nn.Module, devices: str | tuple[str, ...], dim: int, operands: Any, body: Callable[[], Any]
    ) -> Any:
        """Lower `body` under the constraint that its steps are split over `devices`."""
        if not self._constraints:
            start, result = len(self.lowered.steps), body()
            for step in self.lowered.steps[start:]:
                self.lowered.table_dims.setdefault(step.ref, (start, dim))
            return result
        first = Ref(len(self.lowered.names))
        title = Origin(self._scope.origin.name or default_name(table), self._scope.origin.site).title(table)
        with self._within(table=Table(devices, dim, first, title), pin=None):
            self._emit(Kind.ENTER, unchanged, (operands,), {})
            return map_type(Ref, lambda ref: self._emit(Kind.LEAVE, unchanged, (ref,), {}), body())

    def structure(self, graph: nn.Module, structure: Structure, inputs: tuple[Any, ...]) -> Any:
        """Lower the nodes of a graph."""
        self.watch.settings(graph, internals.CHILDREN)
        declared = [structure.entries[index] for index in structure.inputs]
        if self._scope.origin.name and any(entry.target != Declared() for entry in declared):
            self._emit(Kind.CHECK, functools.partial(check_inputs, declared), (list(inputs),), {})
        given = dict(zip(structure.inputs, inputs, strict=True))
        values: list[Any] = []
        held = functools.cache(lambda key: self._held(graph, key))

        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Formula):
                return self._formula(leaf, graph, resolve, sizes_hold=structure.digest is not None)
            return values[leaf.index] if isinstance(leaf, Ref) else held(leaf.key) if isinstance(leaf, Held) else leaf

        for index, entry in enumerate(structure.entries):
            values.append(self._node(entry, given.get(index), resolve))
        return map_leaves(resolve, structure.outputs)

    def tap(self, value: Any, name: str) -> Any:
        with self._within(origin=Origin(name, self._scope.origin.site), table=None, pin=None, recompute=False):
            value = map_type(Ref, lambda ref: self._emit(Kind.TAP, unchanged, (ref,), {}), value)
        self.lowered.taps[name] = value
        return value

    def _node(self, entry: Entry, given: Any, resolve: Callable[[Any], Any]) -> Any:
        origin, marks, first = Origin(self._path(entry.name), entry.site), entry.marks, len(self.lowered.names)
        pin = marks.device if self._constraints else None
        with self._within(origin=origin, pin=pin or self._scope.pin, recompute=marks.recompute):
            if isinstance(entry.target, Declared):
                value = given
            else:
                target = resolve(entry.target)
                try:
                    value = self.call(target, *map_leaves(resolve, (entry.args, entry.kwargs)))
                except (TypeError, ValueError, LookupError) as error:
                    if not hasattr(error, "__notes__"):
                        error.add_note(f"in {origin.title(target)}")
                    raise
            if pin:  # What merely passed through has yet to be moved.
                value = map_type(
                    Ref, lambda r: r if r.index >= first else self._emit(Kind.CALL, unchanged, (r,), {}), value
                )
            if not self._tapped:
                return value
            if entry.token is not None:
                self.lowered.tokens.setdefault(entry.token, []).append(origin.name)
            return self.tap(value, origin.name)

    def _formula(self, formula: Formula, graph: nn.Module, resolve: Callable[[Any], Any], *, sizes_hold: bool) -> Any:
        """A size is a constant while the graph has the modules that it was declared with. A dtype is never one."""
        if formula.name == "mode":
            self.watch.settings(graph, "training")
        elif sizes_hold and formula.name != "dtype":
            return formula.value

        def call(function: Callable[..., Any], *operands: Any) -> Ref:
            return self._emit(Kind.CALL, function, operands, {})

        with self._within(origin=Origin(self._path(formula.name), self._scope.origin.site), pin=None, recompute=False):
            return formulas.evaluate(formula, resolve, call, graph.training)

    def _held(self, graph: nn.Module, key: str) -> Any:
        if key in internals.children_of(graph):
            return internals.children_of(graph)[key]
        if not hasattr(graph, key):
            raise GraphError(f"node {self._scope.origin.name!r} needs {key!r}, which was deleted from its graph.")
        self.lowered.stored.append(Stored(ref := self._new_ref(self._path(key)), graph, key))
        return ref

    def _open(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(target, nn.Module):
            picks = target is operator.getitem or target is tables.entry
            known = picks and isinstance(args[0], list | tuple | dict) and not leaves(args[1:], Ref)
            return target(*args) if known else NotImplemented
        if is_intercepted(target):
            return NotImplemented
        if isinstance(target, Openable) and opens(target):
            return target._lower(self, *args, **kwargs)
        if type(target) is nn.Identity and len(args) == 1 and not kwargs:
            return args[0]
        if type(target) is nn.Sequential and len(args) == 1 and not kwargs:
            self.watch.settings(target, internals.CHILDREN)
            value = args[0]
            for name, module in internals.children_of(target).items():
                value = self.child(name, module, value)
            return value
        return NotImplemented

    def _emit(self, kind: Kind, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ref:
        scope = self._scope
        origin = scope.origin if scope.origin.name else Origin(default_name(target) if kind is Kind.CALL else "table")
        ref = self._new_ref(origin.name)
        recompute = scope.recompute and kind is Kind.CALL
        self.lowered.steps.append(Step(ref, kind, target, args, kwargs, origin, scope.table, scope.pin, recompute))
        return ref

    def _new_ref(self, name: str) -> Ref:
        self.lowered.names[ref := Ref(len(self.lowered.names))] = name
        return ref

    def _path(self, name: str) -> str:
        return f"{self._scope.origin.name}.{name}" if self._scope.origin.name else name

    @contextlib.contextmanager
    def _within(self, **changes: Any) -> Iterator[None]:
        outer, self._scope = self._scope, dataclasses.replace(self._scope, **changes)
        try:
            yield
        finally:
            self._scope = outer
