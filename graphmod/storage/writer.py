"""From a graph to the document that describes it, and the tensors that go with it."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.graph import captures
from graphmod.graph.graph import Graph
from graphmod.importing.imported import ImportedGraph
from graphmod.ir.labels import Origin
from graphmod.ir.structure import Entry, Held
from graphmod.storage import catalogue, limits, modules, nodes, rules, torch_private
from graphmod.storage.limits import Refusal
from graphmod.storage.names import Custom, Namer
from graphmod.storage.tensors import TensorWriter
from graphmod.storage.values import Encoder, Shared


@dataclass(frozen=True)
class _Place:
    """Where something is: its `state_dict` path, and the innermost node that uses it, with that node's target."""

    path: str = ""
    node: tuple[Origin, Any] | None = None

    def inside(self, key: str) -> "_Place":
        return _Place(f"{self.path}.{key}" if self.path else key, self.node)

    def at_node(self, entry: Entry, graph: Graph) -> "_Place":
        target = entry.target
        called = internals.children_of(graph).get(target.key) if isinstance(target, Held) else target
        return _Place(self.path, (Origin(self.inside(entry.name).path, entry.site), called))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            origin, target = self.node or (None, None)
            detail = f"at {self.path!r}, " if self.path and not (origin and origin.name.startswith(self.path)) else ""
            title = origin.title(target) if origin else "the graph"
            raise GraphError(f"{title} cannot be saved: {detail}{refusal}") from None


def check_module(module: nn.Module) -> None:
    if internals.is_lazy(module):
        raise Refusal("it is a lazy module that has not seen an input.\n  Call the graph once before saving it.")
    if internals.is_compiled(module) or isinstance(module, internals.Facade):
        raise Refusal("it is a compiled, scripted or parallelized module.\n  Put the plain module in the graph.")
    if isinstance(module, ImportedGraph):
        raise Refusal(
            "it comes from from_module.\n  Save its state_dict, and import the model again after loading that."
        )
    if torch_private.has_hook(module):
        raise Refusal(
            "it has a hook, which is code.\n  Remove the hook, and register it again after loading. For weight_norm"
            " and spectral_norm, use those of torch.nn.utils.parametrizations, which are saved."
        )
    if any(vars(base).get("__slots__") for base in type(module).__mro__) or isinstance(module, dict | list | set):
        raise Refusal(f"{type(module).__name__} keeps state outside its attributes, in slots or as a container.")


class Writer:
    """Lists each module once, after those that it holds."""

    def __init__(self, custom: Custom, shared: Collection[int] = ()) -> None:
        self._custom, self._encoder = custom, Encoder(Namer(custom), shared)
        self._weights: set[nn.Parameter] = set()
        self._tensors = TensorWriter(self._tensor_attributes)
        self._records: list[dict[str, Any]] = []
        self._numbers: dict[int, int] = {}
        self._open: set[int] = set()
        self._extents = limits.Extents()

    def write(self, graph: Graph) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        self._weights = set(graph.parameters())
        self._module(graph, _Place())
        if self._encoder.repeated and not self._encoder.shared:  # Only now is it known which tables need a number.
            return Writer(self._custom, self._encoder.repeated).write(graph)
        with _Place().blamed():
            blocks, data = self._tensors.finish()
        custom = sorted(self._encoder.namer.used)
        return {"custom": custom, "modules": self._records, "tensors": self._tensors.records, "blocks": blocks}, data

    def _module(self, module: nn.Module, place: _Place) -> int:
        if id(module) not in self._numbers:
            with place.blamed():
                if id(module) in self._open:
                    raise Refusal("a module refers to one that holds it, and a file cannot keep such a cycle.")
                self._open.add(id(module))
                limits.check_module_depth(len(self._open))
                record = self._record(module, place)
                self._open.remove(id(module))
            self._numbers[id(module)] = len(self._records)
            self._records.append(record)
        return self._numbers[id(module)]

    def _record(self, module: nn.Module, place: _Place) -> dict[str, Any]:
        check_module(module)
        kind, state = rules.class_of(module), modules.state_of(module)
        modules.check_names(kind, state)
        torch_private.check_looked_up_names(module)
        record = {"class": self._encoder.namer.name(kind, catalogue.classes()), "training": state.training}
        graph, users, used = self._graph(module, place) if isinstance(module, Graph) else (None, {}, [])

        def members(table: dict[str, Any], add: Any) -> dict[str, int | None]:
            return {
                key: None if value is None else add(value, users.get(key, place).inside(key))
                for key, value in table.items()
            }

        parameters, buffers = members(state.parameters, self._tensor), members(state.buffers, self._tensor)
        children = members(state.children, self._module)
        held = [number for number in children.values() if number is not None]
        attributes = {
            name: self._attribute(value, kind, place.inside(name), held) for name, value in state.attributes.items()
        }
        called = [number for key in used if (number := children.get(key)) is not None]
        self._extents.add(len(parameters) + len(buffers) + len(graph["nodes"] if graph else ()), held, called)
        optional = {
            "attributes": attributes,
            "parameters": parameters,
            "buffers": buffers,
            "non_persistent": state.non_persistent,
            "children": children,
            "marks": state.marks,
            "parametrized": kind is not type(module),
            "graph": graph,
        }
        return record | {key: value for key, value in optional.items() if value}

    def _graph(self, graph: Graph, place: _Place) -> tuple[dict[str, Any], dict[str, _Place], list[str]]:
        """Its record, the first node to use each key, and every use of a key."""
        children, records, used = internals.children_of(graph), [], []
        keys = modules.held_keys(modules.state_of(graph))
        users: dict[str, _Place] = {}
        for entry in graph._structure.entries:
            with (here := place.at_node(entry, graph)).blamed():
                records.append(nodes.write_entry(entry, children, self._encoder))
                for weight, (path, _) in captures.weights_of(entry).items():
                    if weight in self._weights:
                        raise Refusal(
                            f"its function closes over the graph's weight `{path}`, and would not use the loaded one.\n"
                            "  Pass that as an argument: gm.apply(function, node, weight)."
                        )
                for key in nodes.held_keys(entry):
                    if key not in keys:
                        raise Refusal(f"it needs {key!r}, which was deleted from its graph.")
                    users.setdefault(key, here)
                    used.append(key)
        if graph.name is not None and not isinstance(graph.name, str):
            raise Refusal(f"a graph's name is a string, not {graph.name!r}.")
        return {"name": graph.name, "nodes": records, **nodes.write_ends(graph._structure, self._encoder)}, users, used

    def _tensor(self, tensor: torch.Tensor, place: _Place) -> int:
        with place.blamed():
            return self._tensors.add(tensor, place.path)

    def _tensor_attributes(self, tensor: torch.Tensor) -> dict[str, Any]:
        for name in vars(tensor):
            rules.check_attribute(type(tensor), name)
        return {name: self._encoder.encode(value, {}) for name, value in vars(tensor).items()}

    def _attribute(self, value: Any, owner: type, place: _Place, held: list[int]) -> Any:
        def module(inner: nn.Module) -> dict[str, int]:
            held.append(self._module(inner, place))
            return {"module": held[-1]}

        special: dict[type, Any] = {torch.Tensor: lambda tensor: {"tensor": self._tensor(tensor, place)}}
        if not rules.is_standard_class(owner):
            special[Shared] = None
            special[nn.Module] = module
            special[type] = lambda kind: {"class": self._encoder.namer.name(kind, catalogue.classes())}
        with place.blamed():
            return self._encoder.encode(value, special)
