"""A graph's `Structure` as JSON."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from graphmod.errors import GraphError
from graphmod.graph.node import Input, Node
from graphmod.ir import formulas
from graphmod.ir.structure import Assumption, Declared, Entry, Formula, Held, Marks, Method, Ref, Site, Structure
from graphmod.storage import catalogue, rules
from graphmod.storage.limits import Refusal, expect, expect_index
from graphmod.storage.relocation import Relocation
from graphmod.storage.values import Decoder, Encoder, Readers, Writers
from graphmod.tables import leaves

_REFERENCES: Writers = {Ref: lambda ref: {"node": ref.index}, Held: lambda held: {"held": held.key}}


def _write_value(value: Any, encoder: Encoder) -> Any:
    def formula(each: Formula) -> Any:
        return {"formula": [each.name, _write_value(list(each.operands), encoder), encoder.encode(each.value, {})]}

    return encoder.encode(value, {**_REFERENCES, Formula: formula})


def _write_site(site: Site | None) -> Any:
    return site and [re.split(r"[/\\]", site.file)[-1], site.line]


def _read_site(data: Any) -> Site:
    file, line = data
    return Site(expect(file, str, "a site's file"), expect(line, int, "a site's line"))


def held_keys(entry: Entry) -> list[str]:
    """What a node uses of its graph's modules and tensors, as often as it does."""
    return [held.key for held in leaves((entry.target, entry.args, entry.kwargs), Held)]


def _write_target(entry: Entry, modules: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
    target = entry.target
    if isinstance(target, Declared):
        shape = None if target.shape is None else list(target.shape)
        return {"input": {"shape": shape, "dtype": encoder.encode(target.dtype, {}), "batch_dim": target.batch_dim}}
    if isinstance(target, Held):
        return {"module": target.key}
    if isinstance(target, Method):
        owner = rules.method_owner(entry, modules)
        if owner is None or rules.is_open_method(rules.class_of(owner), target.name):
            return {"method": target.name}
        if not callable(function := getattr(rules.class_of(owner), target.name, None)):
            raise Refusal(f"{target.name!r} is not a method of {type(owner).__name__}.")
        return {"method": target.name, "defined_by": encoder.namer.name(function)}
    return {"function": "getattr" if target is getattr else encoder.encode(target, {})}


def write_entry(entry: Entry, modules: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
    """`modules` are the children of the node's graph. Fields that have their defaults are left out."""
    marks = entry.marks
    optional = {
        "args": [_write_value(arg, encoder) for arg in entry.args],
        "kwargs": {key: _write_value(arg, encoder) for key, arg in entry.kwargs.items()},
        "named": bool(entry.named),
        "site": _write_site(entry.site),
        "graphviz": dict(marks.attributes),
        "pin": marks.device,
        "recompute": bool(marks.recompute),
    }
    rules.check_call(entry, modules)
    record = {"name": entry.name, **_write_target(entry, modules, encoder)}
    record |= {key: value for key, value in optional.items() if value}
    return record if marks.description is None else record | {"description": marks.description}


def write_ends(structure: Structure, encoder: Encoder) -> dict[str, Any]:
    record = {"inputs": list(structure.inputs), "outputs": encoder.encode(structure.outputs, _REFERENCES)}
    if structure.digest is None:
        return record
    assumptions = [
        [_write_value(each.formula, encoder), _write_site(each.site), each.first, each.alone]
        for each in structure.assumptions
    ]
    return record | {"digest": structure.digest, "assumptions": assumptions}


class StructureReader:
    """`keys` gives the key that each of the graph's modules and tensors now has, by the one that it has in the file."""

    def __init__(
        self, keys: Mapping[str, str], modules: Mapping[str, Any], decoder: Decoder, relocation: Relocation
    ) -> None:
        self._keys, self._modules, self._decoder, self._relocation = keys, modules, decoder, relocation
        self._entries: list[Entry] = []
        self._references: Readers = {"node": self._ref, "held": self._held, "formula": self._formula}

    def read(self, record: Any) -> Structure:
        for node in expect(record["nodes"], list, "a graph's nodes"):
            name = expect(expect(node, dict, "a node")["name"], str, "a node's name")
            try:
                self._entries.append(self._entry(name, node))
            except Refusal as refusal:
                raise Refusal(f"at node {name[:100]!r}, {refusal}") from None
        entries = tuple(self._entries)
        inputs = tuple(self._ref(index).index for index in expect(record["inputs"], list, "a graph's inputs"))
        outputs = self._decoder.decode(record["outputs"], {"node": self._ref})
        declared = [index for index, entry in enumerate(entries) if isinstance(entry.target, Declared)]
        if not inputs or sorted(inputs) != declared:
            raise Refusal("it is damaged: a graph's inputs are not its Input nodes.")
        if not (ends := leaves(outputs)) or not all(isinstance(end, Ref) for end in ends):
            raise Refusal("it is damaged: a graph's outputs are not nodes.")
        if len({entry.name for entry in entries} - {""}) != len(entries):
            raise Refusal("it is damaged: a graph's nodes do not each have a name of their own.")
        assumptions = tuple(map(self._assumption, expect(record.get("assumptions", []), list, "assumptions")))
        digest = expect(record["digest"], int, "a digest") if "digest" in record else None
        return Structure(entries, inputs, outputs, assumptions, digest)

    def _formula(self, data: Any) -> Formula:
        name, operands, value = data
        operands = self._decoder.decode(operands, {"node": self._ref, "formula": self._formula})
        value, numbers = self._decoder.decode(value, {}), (bool, int, float)
        kinds = numbers if name == "mode" else (*numbers, Ref, Formula)
        valid = len(operands) == formulas.ARITY.get(name) and all(type(each) in kinds for each in operands)
        if not valid or type(value) not in (*numbers, torch.dtype):
            raise Refusal("it is damaged: a formula is not valid.")
        return Formula(name, tuple(operands), value)

    def _assumption(self, data: Any) -> Assumption:
        formula, site, first, alone = data
        formula, first = self._formula(formula["formula"]), self._ref(first).index
        if not (refs := leaves(formulas.terms(formula), Ref)) or any(ref.index >= first for ref in refs):
            raise Refusal("it is damaged: an assumption is not about earlier nodes.")
        return Assumption(formula, site and _read_site(site), first, expect(alone, bool, "an assumption's extent"))

    def _ref(self, index: Any) -> Ref:
        return Ref(expect_index(index, len(self._entries), "an operand"))

    def _held(self, key: Any) -> Held:
        if expect(key, str, "a key") not in self._keys:
            raise Refusal(f"it is damaged: the graph holds nothing under {key[:100]!r}.")
        return Held(self._keys[key])

    def _entry(self, name: str, node: dict[str, Any]) -> Entry:
        decode = self._decoder.decode
        args = tuple(decode(arg, self._references) for arg in expect(node.get("args", []), list, "args"))
        keywords = expect(node.get("kwargs", {}), dict, "kwargs")
        kwargs = {key: decode(arg, self._references) for key, arg in keywords.items()}
        site = _read_site(node["site"]) if "site" in node else None
        graphviz = expect(node.get("graphviz", {}), dict, "graphviz")
        marks = Marks(
            description=expect(node["description"], str, "a description") if "description" in node else None,
            attributes=tuple((key, expect(value, str, "a Graphviz attribute")) for key, value in graphviz.items()),
            device=self._relocation.pin(node.get("pin")),
            recompute=expect(node.get("recompute", False), bool, "recompute"),
        )
        named, token = expect(node.get("named", False), bool, "named"), Node(None, (), {}, None, 0)._token
        entry = Entry(name, self._target(node), args, kwargs, site, marks, named, token)
        rules.check_call(entry, self._modules)
        if isinstance(entry.target, Method):
            self._check_method(entry.target.name, rules.method_owner(entry, self._modules), node)
        return self._relocated(entry)

    def _target(self, node: dict[str, Any]) -> Declared | Held | Callable[..., Any]:
        match node:
            case {"input": {"shape": None | list() as shape, "dtype": dtype, "batch_dim": batch_dim}}:
                try:
                    return Input(shape, dtype=self._decoder.decode(dtype, {}), batch_dim=batch_dim)._target
                except GraphError as error:
                    raise Refusal(f"it is damaged: {str(error)[:200]}") from None
            case {"module": key}:
                return self._held(key)
            case {"method": str(name)}:
                return Method(name)
            case {"function": "getattr"}:
                return getattr
            case {"function": data} if callable(function := self._decoder.decode(data, {})):
                return function
        raise Refusal("it calls nothing that can be called.")

    def _check_method(self, name: str, owner: nn.Module | None, node: dict[str, Any]) -> None:
        finder = self._decoder.finder
        if owner is None:
            if name not in catalogue.methods():
                finder.require_method(name)
        elif not rules.is_open_method(kind := rules.class_of(owner), name):
            given = finder.find(node["defined_by"]) if "defined_by" in node else None
            if given is None or given != getattr(kind, name, None):
                raise Refusal(f"it calls {kind.__name__}.{name[:100]}, which was not passed to load.")

    def _relocated(self, entry: Entry) -> Entry:
        """See to the devices that standard calls take as text: `x.to("cuda:1")` and `device="cuda:1"`."""
        target, args, kwargs = entry.target, entry.args, entry.kwargs
        if not (isinstance(target, Method) or catalogue.functions().name_of(target)):
            return entry
        if rules.method_owner(entry, self._modules) is not None:
            return entry

        def fitted(value: Any) -> Any:
            absent = type(value) is str and value != "meta" and not self._relocation.exists(value)
            return self._relocation.home if absent else value

        if target == Method("to") or target is torch.Tensor.to:
            args = tuple(map(fitted, args))
        if "device" in kwargs:
            kwargs = kwargs | {"device": fitted(kwargs["device"])}
        return dataclasses.replace(entry, args=args, kwargs=kwargs)
