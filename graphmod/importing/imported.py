"""The kind of `Graph` that `from_module` returns: its nodes find their modules and tensors by the model's own paths."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from graphmod import internals
from graphmod.graph.building import flatten
from graphmod.graph.graph import Graph
from graphmod.graph.node import Node
from graphmod.importing.assumptions import Assumptions, Vigil, outdated
from graphmod.ir.lowering import Lowering
from graphmod.ir.standard import is_intercepted
from graphmod.ir.structure import Entry, Held, Structure
from graphmod.runtime.executor import Executed, is_followed
from graphmod.tables import leaves, map_type

ROOT = "_model"  # The key of the model itself, for when it stays one node.


def _member(module: nn.Module, name: str) -> Any:
    """The tables come first, since a child may be named like a method of `Graph`."""
    for table in (internals.children_of(module), *internals.tensor_tables(module)):
        if name in table:
            return table[name]
    return getattr(module, name)


class ImportedGraph(Graph):
    """It has the model's own children, parameters and buffers, and so its `state_dict` keys.

    After an edit it has those that its nodes still use, at the same paths.
    """

    opaque: dict[str, str]
    """For each module that could not be opened, by its path, the reason."""
    _model: nn.Module | None
    _assumptions: Assumptions
    _vigil: Vigil | None = None
    _example: dict[
        str, Any
    ]  # For diagrams: what inputs and modules gave, by node, with a `TensorSpec` for each tensor.
    _template: Structure  # With a `Held` for each module, so that one which is swapped for another is followed.

    def __init__(
        self, structure: Structure, name: str | None, model: nn.Module | None, assumed: Assumptions, opaque: Any
    ) -> None:
        Executed.__init__(self)
        vars(self).update(_template=structure, _model=model, _assumptions=assumed, opaque=opaque, name=name)
        self._example, self._vigil = {}, Vigil(assumed)
        if model is not None:
            internals.share_members(self, model)
            self._note_harmless()

    @property
    def _structure(self) -> Structure:  # type: ignore[override]
        def bind(held: Held) -> Any:
            return value if isinstance(value := self._at(held.key), nn.Module) else held

        entries = []
        for entry in self._template.entries:
            target, args, kwargs = map_type(Held, bind, (entry.target, entry.args, entry.kwargs))
            entries.append(Entry(entry.name, target, args, kwargs, entry.site, entry.marks, entry.named, entry.token))
        return Structure(tuple(entries), self._template.inputs, self._template.outputs)

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("_model")
        plain = model is not None and isinstance(vars(model).get(name), torch.Tensor)
        return self._at(name) if plain or "." in name else super().__getattr__(name)

    def _at(self, path: str) -> Any:
        """A plain tensor attribute of the model itself is the one thing that is not shared."""
        first = path.partition(".")[0]
        found: Any = self._model if self._model is not None and first in vars(self._model) else self
        for name in path.split("."):
            found = _member(found, name)
        return found

    def _inputs(self) -> Sequence[Entry]:
        return [self._template.entries[index] for index in self._template.inputs]

    def _has_pins(self) -> bool:
        return any(entry.marks.device for entry in self._template.entries)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if is_followed() and self._vigil is not None and (change := self._vigil.change):
            raise outdated(change)
        return super().forward(*inputs, **named)

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        self._assumptions.check(lowering.watch)
        for module in self.modules():
            if internals.children_of(module):
                lowering.watch.settings(module, internals.CHILDREN)
        return super()._lower(lowering, *args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if self._model is None:
            return super().train(mode)
        self._model.train(mode)  # It may have a `train` of its own.
        self.training = self._model.training
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return (
            self._model.state_dict(*args, **kwargs) if self._model is not None else super().state_dict(*args, **kwargs)
        )

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._model is None:
            super()._load_from_state_dict(*args, **kwargs)
        else:
            self._model._load_from_state_dict(*args, **kwargs)

    def _is_described_by_nodes(self) -> bool:
        return not is_intercepted(self)

    def _like(self, inputs: Any, outputs: Any, also: Sequence[Node]) -> Graph:
        structure, held = flatten(inputs, outputs, (), also)
        known = {id(self._at(each.key)): each.key for each in _held_in(self._template.entries)}
        names = {each.key: entry.name for entry in reversed(structure.entries) for each in _held_in([entry])}
        names |= {entry.target.key: entry.name for entry in reversed(structure.entries) if type(entry.target) is Held}
        graph = ImportedGraph(structure, self.name, None, self._assumptions, self.opaque)
        graph._example = {each.name: self._example[each.name] for each in self._inputs() if each.name in self._example}
        paths = {}
        for key, value in sorted(held.items(), key=lambda pair: id(pair[1]) not in known):
            paths[key] = graph._hold(known.get(id(value), names[key]), value, self)
        entries = []
        for entry in structure.entries:
            call = map_type(Held, lambda each: Held(paths[each.key]), (entry.target, entry.args, entry.kwargs))
            entries.append(dataclasses.replace(entry, target=call[0], args=call[1], kwargs=call[2]))
        graph._template, graph.training = dataclasses.replace(structure, entries=tuple(entries)), self.training
        graph._note_harmless()
        return graph

    def _hold(self, path: str, value: Any, earlier: "ImportedGraph") -> str:
        """Put a module or tensor at its path, or if something else is in the way, beside it. Returns where it is."""
        if path == ROOT:
            path = "model"
        *folders, name = path.split(".")
        owner: nn.Module = self
        for depth, folder in enumerate(folders):
            owner = internals.children_of(owner).setdefault(folder, _Folder().train(earlier.training))
            if not isinstance(owner, _Folder):  # A module that a node calls, and that holds this too.
                inside = _find(owner, [*folders[depth + 1 :], name]) is value
                return path if inside else self._hold(path.replace(".", "_"), value, earlier)
        members = internals.children_of(owner)
        if isinstance(present := members.get(name), _Folder) and _holds_all(value, present):
            del members[name]
        if any(name in table for table in (members, vars(owner), *internals.tensor_tables(owner))):
            return self._hold(f"{path}_", value, earlier)
        if isinstance(value, nn.Module):
            members[name] = value
        elif isinstance(value, nn.Parameter):
            internals.parameters_of(owner)[name] = value
        else:
            internals.buffers_of(owner)[name] = value
            if _find(earlier, path.split(".")) is value and path not in earlier.state_dict(keep_vars=True):
                internals.transient_buffers_of(owner).add(name)
        return path


class _Folder(nn.Module):
    """Stands where an opened module stood, in an edited graph."""


def _held_in(entries: Sequence[Entry]) -> list[Held]:
    return leaves([(entry.target, entry.args, entry.kwargs) for entry in entries], Held)


def _find(module: nn.Module, names: list[str]) -> Any:
    found: Any = module
    for name in names:
        found = getattr(found, name, None)
    return found


def _holds_all(value: Any, folder: nn.Module) -> bool:
    modules = [(path, each) for path, each in folder.named_modules() if not isinstance(each, _Folder)]
    contents = [*modules, *folder.named_parameters(), *folder.named_buffers()]
    return all(_find(value, path.split(".")) is each for path, each in contents)
