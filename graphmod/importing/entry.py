"""`from_module`."""

import bisect
import contextlib
import inspect
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError, count
from graphmod.graph.checks import UNKNOWN
from graphmod.graph.graph import Graph
from graphmod.importing.assembly import assemble
from graphmod.importing.assumptions import Assumptions, Local
from graphmod.importing.imported import ImportedGraph
from graphmod.importing.interception import intercepting
from graphmod.importing.parts import Part, open_call
from graphmod.importing.resizing import Arguments
from graphmod.importing.source import Source, is_hugging_face, on_cpu, without_cache
from graphmod.importing.tracing import Call
from graphmod.importing.trials import Trials
from graphmod.ir.labels import kind_of
from graphmod.tables import LITERALS, map_leaves, map_type
from graphmod.tracing.specs import TensorSpec

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _signature(module: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(module.forward)
    except (TypeError, ValueError):  # A scripted module has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _takes(module: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        _signature(module).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _are_keywords(module: nn.Module, example: Mapping[Any, Any], others: Mapping[str, Any]) -> bool:
    """A dict is one argument where only that fits, as for a `forward(self, batch)`."""
    if not all(isinstance(key, str) for key in example):
        return False
    return _takes(module, **{**example, **others}) or not _takes(module, example, **others)


def _arguments(module: nn.Module, example: Any, keywords: Mapping[str, Any] | None) -> Arguments:
    """Keywords are put in the order of the model's `forward`, so that a call by position means the same to both."""
    if isinstance(example, Mapping) and (not example or _are_keywords(module, example, keywords or {})):
        example, keywords = (), {**example, **(keywords or {})}
    if type(example) is list and not _takes(module, example, **(keywords or {})):
        example = tuple(example)
    args = () if example is None else example if type(example) is tuple else (example,)
    if not args and not keywords:
        raise GraphError("from_module needs an example: a tuple of the model's arguments, or a dict of its keywords.")
    places = {name: place for place, name in enumerate(_signature(module).parameters)}
    return args, dict(sorted((keywords or {}).items(), key=lambda pair: places.get(pair[0], len(places))))


def _input_names(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Positional inputs are named after the parameters of `forward`."""
    formals = _signature(module).parameters.values()
    named = [each.name for each in formals if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*[named[place] if place < len(named) else f"input_{place}" for place in range(len(args))], *kwargs]


def _form(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
        return TensorSpec(tuple(leaf.shape), leaf.dtype, leaf.device)
    return leaf if isinstance(leaf, LITERALS) else UNKNOWN


def _call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        with torch.no_grad():
            args, kwargs = map_type(torch.Tensor, torch.clone, (args, kwargs))
            module(*args, **kwargs)
    except Exception as error:
        error.add_note(f"in calling {kind_of(module)} on the example that from_module was given")
        raise


def _working_source(module: nn.Module, example: Arguments, stack: contextlib.ExitStack) -> tuple[Source, Arguments]:
    """The model and its example, on the CPU until `stack` closes, unless the model does not run there.

    A branch that is forced the other way may use a wrong index, which would cripple an accelerator.
    """
    with contextlib.suppress(Exception):
        stack.enter_context(on_cpu(module))
        source, moved = Source(module), map_type(torch.Tensor, torch.Tensor.cpu, example)
        with source.preserved():
            _call(module, *moved)
        return source, moved
    stack.close()
    with (source := Source(module)).preserved():
        _call(module, *example)
    return source, example


def _first_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The one call that leaves its trace, for models that set themselves up in it."""
    modes = [(inner, inner.training) for inner in module.modules()]
    try:
        _call(module.eval(), args, kwargs)
    finally:
        for inner, mode in modes:
            inner.training = mode


def _assumptions(source: Source, root: Part, closed: Collection[Part]) -> Assumptions:
    def path(module: nn.Module) -> str:
        return source.keys.get(id(module), kind_of(module))

    parts = list(root.walk(closed))
    readers = [(part.module, part.reader) for part in parts if part.reader and part not in closed]
    opened = dict.fromkeys(module for module, _ in readers)
    facts: list[Any] = [(path(module), module, reader.root) for module, reader in readers]
    facts += [("", None, reader.outside) for _, reader in readers if reader.outside.reads]
    local = Local(fact for _, reader in readers for fact in reader.local)
    settings, containers, pending = [], [], list(opened)
    for module in pending:
        members = internals.children_of(module)
        for name, child in members.items():
            if child in opened or isinstance(child, _CONTAINERS):
                settings.append((path(module), module, name, child))
                pending += [child] * (child not in pending and not any(part.module is child for part in parts))
        if isinstance(module, _CONTAINERS):
            containers.append((path(module), module, tuple(members)))
    named = tuple((path(module), module) for module in opened)
    return Assumptions(named, tuple(settings), tuple(containers), tuple(facts), local)


def _settle(source: Source, root: Part, names: list[str], example: Call, arguments: Arguments) -> ImportedGraph:
    """Close parts until the graph passes every trial. With all of them closed it is the model itself."""

    def build(closed: Collection[Part] = ()) -> ImportedGraph:
        structure = assemble(source, root, names, example, closed)
        return ImportedGraph(structure, kind_of(source.root), source.root, _assumptions(source, root, closed), {})

    graph = build()
    if root.body is None:
        return graph
    trials = Trials(source, arguments)
    pending = list(trials.trials)
    while pending and root.body:
        if not (fault := trials.fault(graph, trial := pending.pop(0))):
            continue
        # Outer parts come first, so any beginning of this list can be open on its own. Find the shortest that fails.
        opened = [part for part in root.walk() if part.body]

        def fault_at(last: int, opened: list[Part] = opened, trial: Any = trial) -> str | None:
            return trials.fault(build(set(opened[last + 1 :])), trial)

        last = bisect.bisect_left(range(len(opened) - 1), True, key=lambda last: fault_at(last) is not None)
        reason = fault_at(last) or fault
        kind = type(opened[last].module)
        for part in opened[last:]:  # Others of its class would most likely be found at fault one by one.
            if part is opened[last] or (type(part.module) is kind and kind not in _CONTAINERS):
                part.close(reason)
        graph, pending = build(), list(trials.trials)
    return graph


def _forms(source: Source, graph: ImportedGraph, names: list[str], example: Arguments) -> dict[str, Any]:
    """Of the inputs, and of the modules' results: those that hang on the data could not be inferred later."""
    values = map_type(torch.Tensor, lambda each: each.detach().clone(), [*example[0], *example[1].values()])
    found = dict(zip(names, map_leaves(_form, values), strict=True))
    with source.preserved(), contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        run = graph.run(*values)
        found |= {name: map_leaves(_form, run.value(name)) for name in graph.find_nodes(nn.Module)}
    return found


def _tell(source: Source, opaque: dict[str, str]) -> None:
    alike: dict[tuple[str, str], list[str]] = {}
    for path, reason in opaque.items():
        alike.setdefault((kind_of(source.root.get_submodule(path)), reason), []).append(path)
    lines = []
    for (kind, reason), (first, *others) in alike.items():
        more = f", and {len(others)} more like it" if others else ""
        lines.append(f"\n  {repr(first) if first else 'the model itself'} ({kind}{more}), because it {reason}.")
    warnings.warn(f"from_module keeps {count(len(opaque), 'module')} as one node each:{''.join(lines)}", stacklevel=3)


def from_module(
    module: nn.Module, example: Any = None, *, example_kwargs: Mapping[str, Any] | None = None, depth: int | None = None
) -> Graph:
    """Open a PyTorch model as a graph that shares its modules, parameters, ties and `state_dict` keys.

    `example` is a tuple of the model's arguments, or a dict of its keywords. The graph is called with the same ones, at
    any size. Each call of a sub-module becomes a node named by its path, down to `depth` levels of calls or else to the
    layers. A module that cannot be opened stays one node: a warning names it, and so does the graph's `opaque`.
    """
    if not isinstance(module, nn.Module):
        raise GraphError(f"from_module takes an nn.Module, not {type(module).__name__}.")
    if depth is not None and (type(depth) is not int or depth < 0):
        raise GraphError(f"depth is a number of levels, or None for all of them, not {depth!r}.")
    if isinstance(module, internals.Facade):
        module = module.module
    args, kwargs = _arguments(module, example, example_kwargs)
    if isinstance(module, Graph):
        return module
    if any(tensor.is_meta for tensor in module.parameters()):
        raise GraphError("from_module runs the model on the example, so its weights cannot be on the meta device.")
    with torch.inference_mode(False), contextlib.ExitStack() as stack:
        if is_hugging_face(module) or any(map(internals.is_lazy, module.modules())):
            _first_call(module, args, kwargs)
        source, arguments = _working_source(module, (args, kwargs), stack)
        called = (arguments[0], without_cache(module, *arguments))
        call = Call(module, called, called, None)
        with source.preserved(), intercepting(module.modules()), warnings.catch_warnings(action="ignore"):
            root = open_call(source, call, math.inf if depth is None else depth, outermost=True)
        names = _input_names(module, args, kwargs)
        settled = _settle(source, root, names, call, arguments)
        specs = _forms(source, settled, names, arguments)
    parts = list(root.walk())
    if opaque := {source.keys[id(part.module)]: part.reason for part in parts if part.reason}:
        _tell(source, opaque)
    graph = ImportedGraph(settled._template, kind_of(module), module, settled._assumptions, opaque)
    graph._example = specs
    return graph
