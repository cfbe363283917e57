"""`torch.utils.checkpoint` in a model: followed as a plain call, whose nodes then become one that is recomputed."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from graphmod import tables
from graphmod.graph.node import Node
from graphmod.importing import glue
from graphmod.importing.blocks import Block, Operation
from graphmod.importing.interception import current
from graphmod.importing.patching import patched, replacing
from graphmod.ir import standard
from graphmod.ir.labels import default_name
from graphmod.ir.structure import Entry, Held, Marks, Ref, Structure
from graphmod.tables import leaves, map_type

_OPTIONS = {name for name, each in inspect.signature(checkpoint).parameters.items() if each.kind is each.KEYWORD_ONLY}
_OPTIONS |= {"preserve_rng_state"}


@contextlib.contextmanager
def plain_checkpoints(modules: list[nn.Module]) -> Iterator[None]:
    """Meanwhile a checkpoint in this thread only calls its function. One that is not found here is refused later."""
    thread = current.__dict__

    def plain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if current.__dict__ is not thread:
            return checkpoint(function, *args, **kwargs)
        reentrant = kwargs.get("use_reentrant") is not False
        kwargs = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
        if current.listener:
            return current.listener.call_checkpointed(functools.partial(function, *args, **kwargs), reentrant)
        severed = reentrant and not any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not severed):
            return function(*args, **kwargs)

    homes = [home for home in list(sys.modules.values()) if home is not sys.modules[__name__]]
    places = [(home, "checkpoint") for home in homes if getattr(home, "__dict__", {}).get("checkpoint") is checkpoint]
    held = [value for module in modules for value in vars(module).values() if type(value) is functools.partial]
    with patched([(home, name, plain) for home, name in places]), replacing(plain, checkpoint):
        partials: list[Any] = list({id(each): each for each in held if each.func is checkpoint}.values())
        try:
            for each in partials:
                each.__setstate__((plain, each.args, each.keywords, vars(each)))
            yield
        finally:
            for each in partials:
                each.__setstate__((checkpoint, each.args, each.keywords, vars(each)))


def _as_glue(members: dict[int, Entry], results: list[int]) -> tuple[glue.Glue, list[Any]]:
    """A function that does what some entries do, and its operands: modules, weights and other entries' values."""
    calls = [(entry.target, entry.args, entry.kwargs) for entry in members.values()]
    outer = [each for each in leaves(calls, (Ref, Held)) if isinstance(each, Held) or each.index not in members]
    operands = list(dict.fromkeys(outer))
    places = {each: Ref(place) for place, each in enumerate([*operands, *map(Ref, members)])}
    lines = []
    for index, call in zip(members, calls, strict=True):
        target, args, kwargs = map_type((Ref, Held), places.__getitem__, call)
        if isinstance(target, Ref):
            target, args = operator.call, (target, *args)
        elif standard.is_standard_function(target) and standard.writes_first_operand(target, args, kwargs):
            target, args = glue.on_copy, (target, *args)
        lines.append(Operation(places[Ref(index)].index, target, args, kwargs))
    values = tuple(places[Ref(index)] for index in results)
    block = Block(tuple(lines), values[0] if len(values) == 1 else values)
    names = [call[0].key.rpartition(".")[2] if isinstance(call[0], Held) else default_name(call[0]) for call in calls]
    return glue.Glue("checkpoint", block, (), tuple(dict.fromkeys(names))), operands


def recomputing(
    structure: Structure, spans: Sequence[tuple[str, Hashable] | None], unique: Callable[[str], str]
) -> Structure:
    """Entries in a row that have one span, which is a scope and a key, become one entry that is recomputed."""
    runs: list[tuple[Any, dict[int, Entry]]] = []
    for index, (entry, span) in enumerate(zip(structure.entries, spans, strict=True)):
        if isinstance(entry.target, glue.Training) and runs and runs[-1][0]:  # It is a constant, and can come earlier.
            runs.insert(-1, (None, {index: entry}))
        elif span and runs and runs[-1][0] == span:
            runs[-1][1][index] = entry
        else:
            runs.append((None if isinstance(entry.target, glue.Training) else span, {index: entry}))
    needed = set(leaves(structure.outputs, Ref))
    for _, members in runs:
        read = leaves([(entry.args, entry.kwargs) for entry in members.values()], Ref)
        needed.update(ref for ref in read if ref.index not in members)
    entries: list[Entry] = []
    moved: dict[Ref, Ref] = {}

    def add(entry: Entry, args: Any, kwargs: Any) -> Ref:
        entries.append(dataclasses.replace(entry, args=args, kwargs=kwargs))
        return Ref(len(entries) - 1)

    for span, members in runs:
        (first, entry), *others = members.items()
        entry = dataclasses.replace(entry, marks=Marks(recompute=span is not None))
        if not others:
            moved[Ref(first)] = add(entry, *map_type(Ref, moved.__getitem__, (entry.args, entry.kwargs)))
            continue
        results = [index for index in members if Ref(index) in needed]
        target, operands = _as_glue(members, results)
        entry = dataclasses.replace(entry, name=unique(f"{span[0]}.checkpoint".lstrip(".")), target=target)
        whole = add(entry, map_type(Ref, moved.__getitem__, tuple(operands)), {})
        for place, index in enumerate(results):
            token = Node(None, (), {}, None, 0)._token
            pick = Entry(members[index].name, tables.entry, site=members[index].site, token=token)
            moved[Ref(index)] = whole if len(results) == 1 else add(pick, (whole, place, len(results)), {})
    return Structure(tuple(entries), structure.inputs, map_type(Ref, moved.__getitem__, structure.outputs))


def without_recomputing(structure: Structure) -> Structure:
    entries = tuple(dataclasses.replace(entry, marks=Marks()) for entry in structure.entries)
    return dataclasses.replace(structure, entries=entries)
