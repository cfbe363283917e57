"""From a document and its tensors to a graph. Nothing in the document is trusted."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphmod.graph.data_parallel import DataParallelTable
from graphmod.graph.graph import Graph
from graphmod.storage import catalogue, limits, modules, nodes, rules, tensors
from graphmod.storage.limits import Refusal, expect, expect_index
from graphmod.storage.names import Finder
from graphmod.storage.relocation import Relocation
from graphmod.storage.values import Decoder


def _free_keys(kind: type, state: modules.State) -> tuple[modules.State, dict[str, str]]:
    """Move a graph's members off the names that its class has, as declaring does: a later release may have more."""
    reserved = {*dir(kind), *modules.machinery(kind)}
    keys = {key: key for key in modules.held_keys(state)}
    taken = {*reserved, *keys, *state.attributes}
    for key in sorted(reserved.intersection(keys)):
        while keys[key] in taken:
            keys[key] += "_"
        taken.add(keys[key])
    tables: dict[str, Any] = {
        field: {keys.get(key, key): value for key, value in getattr(state, field).items()}
        for field in ("parameters", "buffers", "children")
    }
    non_persistent = [keys.get(key, key) for key in state.non_persistent]
    return dataclasses.replace(state, non_persistent=non_persistent, **tables), keys


class Reader:
    def __init__(self, finder: Finder, relocation: Relocation) -> None:
        self._finder, self._relocation = finder, relocation
        self._decoder = Decoder(finder, relocation.literal)
        self._tensors: list[torch.Tensor] = []
        self._modules: list[nn.Module] = []
        self._shared: dict[int, Any] = {}
        self._extents = limits.Extents()

    def read(self, document: dict[str, Any], stored: Callable[[str], torch.Tensor]) -> Graph:
        """`stored` gives a block's data by its name."""
        self._finder.require(expect(document["custom"], list, "the list of custom names"))
        blocks = {
            key: tensors.read_block(key, record, stored(key), self._finder, self._relocation.home)
            for key, record in expect(document["blocks"], dict, "the blocks").items()
        }
        for record in expect(document["tensors"], list, "the tensors"):
            self._tensors.append(tensor := tensors.read_tensor(record, blocks))
            for name, data in expect(record.get("attributes", {}), dict, "attributes").items():
                rules.check_attribute(type(tensor), name)
                vars(tensor)[name] = self._decoder.decode(data, {})
        for record in expect(document["modules"], list, "the modules"):
            self._modules.append(self._module(expect(record, dict, "a module")))
        if not self._modules or not isinstance(graph := self._modules[-1], Graph):
            raise Refusal("it is damaged: its last module is not a graph.")
        return graph

    def _tensor(self, number: Any) -> torch.Tensor:
        return self._tensors[expect_index(number, len(self._tensors), "a tensor")]

    def _class(self, name: Any) -> Any:
        if not rules.is_module_class(kind := self._finder.find(name, catalogue.classes())):
            label = name["custom"] if isinstance(name, dict) else name
            raise Refusal(f"it needs {label!r} to be a subclass of nn.Module, and that is {kind!r}.")
        return kind

    def _module(self, record: dict[str, Any]) -> nn.Module:
        kind, held = self._class(record["class"]), list[int]()
        state = self._state(kind, record, held)
        graph, called, size = None, [], len(state.parameters) + len(state.buffers)
        if issubclass(kind, DataParallelTable):
            state.attributes["devices"] = self._relocation.table(state.attributes["devices"])
        if issubclass(kind, Graph) != ("graph" in record):
            raise Refusal(f"{kind.__name__} is {'not ' * ('graph' in record)}a Graph, unlike the class that was saved.")
        if "graph" in record:
            state, keys = _free_keys(kind, state)
            reader = nodes.StructureReader(keys, state.children, self._decoder, self._relocation)
            structure, name = reader.read(record["graph"]), record["graph"]["name"]
            graph = (structure, None if name is None else expect(name, str, "a graph's name"))
            numbers = {keys[key]: number for key, number in record.get("children", {}).items() if number is not None}
            called = [numbers[key] for entry in structure.entries for key in nodes.held_keys(entry) if key in numbers]
            size += len(structure.entries)
        self._extents.add(size, held, called)
        return modules.build(kind, state, graph, parametrized=bool(record.get("parametrized")))

    def _state(self, kind: type, record: dict[str, Any], held: list[int]) -> modules.State:
        """`held` collects the numbers of the modules in it."""

        def module(number: Any) -> nn.Module:
            held.append(expect_index(number, len(self._modules), "a module"))
            return self._modules[number]

        def members(field: str, find: Callable[[Any], Any]) -> dict[str, Any]:
            table = expect(record.get(field, {}), dict, field)
            return {key: None if item is None else find(item) for key, item in table.items()}

        def names(field: str) -> list[str]:
            return [expect(name, str, field) for name in expect(record.get(field, []), list, field)]

        def shared(content: Any) -> Any:
            number, data = content
            return self._shared.setdefault(expect(number, int, "a shared value"), self._decoder.decode(data, special))

        special: dict[str, Any] = {"tensor": self._tensor}
        if not rules.is_standard_class(kind):
            special |= {"module": module, "class": self._class, "shared": shared}
        return modules.State(
            training=expect(record["training"], bool, "training"),
            attributes=members("attributes", lambda data: self._decoder.decode(data, special)),
            parameters=members("parameters", self._tensor),
            buffers=members("buffers", self._tensor),
            non_persistent=names("non_persistent"),
            children=members("children", module),
            marks=names("marks"),
        )
