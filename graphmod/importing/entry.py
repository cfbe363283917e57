"""`from_module`."""

import bisect
import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from graphmod import internals
from graphmod.devices import CPU
from graphmod.errors import GraphError, count
from graphmod.graph.checks import UNKNOWN
from graphmod.graph.graph import Graph
from graphmod.graph.sites import calling_site
from graphmod.importing import hollow
from graphmod.importing.arguments import as_arguments, input_names
from graphmod.importing.assembly import assemble
from graphmod.importing.assumptions import Assumptions, Local
from graphmod.importing.checkpoints import plain_checkpoints, without_recomputing
from graphmod.importing.frames import reraise_if_ours
from graphmod.importing.hugging_face import is_hugging_face, without_cache, without_short_cuts
from graphmod.importing.imported import ImportedGraph
from graphmod.importing.interception import intercepting
from graphmod.importing.parts import Opener, Part
from graphmod.importing.repeats import Repeats, Unrepeatable
from graphmod.importing.resizing import Arguments
from graphmod.importing.source import Source
from graphmod.importing.tracing import Call
from graphmod.importing.trials import Trials
from graphmod.ir.labels import kind_of
from graphmod.tables import LITERALS, map_leaves, map_type
from graphmod.tracing.specs import TensorSpec

_BAR_DELAY = 2.0  # Seconds.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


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
    """The model and its example as stand-ins until `stack` closes: hollow and on the CPU, if the model runs so.

    A branch that is forced the other way may use a wrong index, which would cripple an accelerator.
    """
    attempts = [(hollow.SMALL, CPU), (math.inf, CPU), (math.inf, None)]
    if _is_on_meta(module):
        del attempts[1:]
    while True:
        source = Source(module, *attempts.pop(0))
        stack.callback(source.recall)
        try:
            stack.enter_context(source.standing_in())
            with source.preserved():
                _call(module, *(moved := source.stand_ins(example)))
            return source, moved
        except Exception as error:
            reraise_if_ours(error)
            if not attempts:
                raise
        stack.close()


def _is_on_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in module.parameters())


def _set_up(module: nn.Module, example: Arguments) -> None:
    """One call leaves its trace, for models that set themselves up in it. Unless that is to tensors, it is hollow."""
    if not any(map(internals.is_lazy, module.modules())):
        if not is_hugging_face(module):
            return
        source = Source(module, hollow.SMALL, CPU)
        try:
            with source.standing_in(), source.preserved(lasting=True) as undone:
                _first_call(module, *source.stand_ins(example))
        except Exception as error:
            reraise_if_ours(error)
            undone = ["the call"]
        source.recall()
        if not undone or _is_on_meta(module):
            return
    _first_call(module, *example)


def _first_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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


class _Import:
    """One attempt. A `quick` one looks at blocks that are alike once, and gives up if that may have misled it."""

    def __init__(self, source: Source, example: Arguments, names: list[str], tick: Callable[[], Any]) -> None:
        self._source, self._example, self._names, self._tick = source, example, names, tick
        called = (example[0], without_cache(source.root, *example))
        self._call = Call(source.root, called, called, calling_site())

    def run(self, depth: float, *, quick: bool) -> tuple[ImportedGraph, dict[str, str]]:
        source, modules = self._source, list(self._source.root.modules())
        blocks = [block for module in modules if isinstance(module, _CONTAINERS) for block in module.children()]
        repeats = Repeats([block for block in blocks if quick and internals.children_of(block)])
        with source.preserved(), repeats.skipping(), intercepting(modules), warnings.catch_warnings(action="ignore"):
            root = Opener(source, repeats if quick else None, self._tick).open(self._call, depth, outermost=True)
        root.close_blind()
        followed = [
            repeats.kinds[part.module] for part in root.walk() if part.module in repeats.kinds and not part.repeated
        ]
        doubtful = len(set(followed)) < len(followed)  # Blocks that looked alike have read different things.
        repeats = Repeats([part.module for part in root.walk() if part.repeated and part.module in repeats.kinds])
        taken = {part for part in root.walk() if part.module in repeats.kinds}
        graph = self._settle(root, trials := Trials(source, self._example, repeats, self._tick), taken)
        if any(part.reason and (part.guessed or doubtful) for part in root.walk()) or (
            taken and not trials.runs_example()
        ):
            raise Unrepeatable
        if taken and root.body:
            graph, trials = self._build(root, ()), Trials(source, self._example, Repeats([]), self._tick)
            if any(trials.fault(graph, trial) for trial in trials.trials if trial.training == trial.grad):
                raise Unrepeatable
        return graph, {source.keys[id(part.module)]: part.reason for part in root.walk() if part.reason}

    def _build(self, root: Part, closed: Collection[Part]) -> ImportedGraph:
        """For trials, which have no backward pass. `structure` is then the same with its recomputation."""
        source, closed = self._source, {*closed, *root.blind(closed)}
        self.structure = assemble(source, root, self._names, self._call, closed)
        return ImportedGraph(
            without_recomputing(self.structure),
            kind_of(source.root),
            source.root,
            _assumptions(source, root, closed),
            {},
        )

    def _settle(self, root: Part, trials: Trials, taken: set[Part]) -> ImportedGraph:
        """Close parts until the graph passes every trial. With all of them closed it is the model itself."""
        graph = self._build(root, taken)
        # A graph is lowered anew for each change of mode.
        every = sorted([*trials.trials, *trials.resized()], key=lambda each: each.training) if root.body else []
        pending = list(every)
        while pending and root.body:
            if fault := trials.fault(graph, trial := pending.pop(0)):
                self._close(root, taken, fault, functools.partial(trials.fault, trial=trial))
                graph, pending = self._build(root, taken), list(every)
        return graph

    def _close(self, root: Part, taken: set[Part], fault: str, test: Callable[[ImportedGraph], str | None]) -> None:
        # Outer parts come first, so any beginning of this list can be open on its own. Find the shortest that fails.
        opened = [part for part in root.walk(taken) if part.body and part not in taken]

        def fault_at(last: int) -> str | None:
            return test(self._build(root, {*taken, *opened[last + 1 :]}))

        last = bisect.bisect_left(range(len(opened) - 1), True, key=lambda last: fault_at(last) is not None)
        reason, kind, parts = fault_at(last) or fault, type(opened[last].module), list(root.walk())
        for part in parts[parts.index(opened[last]) :]:  # Others of its class would most likely follow one by one.
            alike = type(part.module) is kind and (kind not in _CONTAINERS or part.repeated)
            if part.body and (part is opened[last] or alike):
                part.close(reason)
        root.close_blind()


def _forms(source: Source, graph: ImportedGraph, names: list[str], example: Arguments) -> dict[str, Any]:
    """Of the inputs, and of the modules' results: those that hang on the data could not be inferred later."""
    values = map_type(torch.Tensor, lambda each: each.detach().clone(), [*example[0], *example[1].values()])
    found = dict(zip(names, map_leaves(_form, values), strict=True))
    with source.preserved(), contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        run = graph.run(*values)
        found |= {name: map_leaves(_form, run.value(name)) for name in graph.find_nodes(nn.Module)}
    return found


def _imported(
    source: Source, example: Arguments, names: list[str], depth: float, tick: Callable[[], Any]
) -> ImportedGraph:
    attempt = _Import(source, example, names, tick)
    with without_short_cuts(), plain_checkpoints(list(source.root.modules())):
        try:
            tried, opaque = attempt.run(depth, quick=True)
        except Unrepeatable:
            tried, opaque = attempt.run(depth, quick=False)
    graph = ImportedGraph(attempt.structure, kind_of(source.root), source.root, tried._assumptions, opaque)
    graph._example = _forms(source, tried, names, example)
    return graph


def _tell(module: nn.Module, opaque: dict[str, str]) -> None:
    alike: dict[tuple[str, str], list[str]] = {}
    for path, reason in opaque.items():
        alike.setdefault((kind_of(module.get_submodule(path)), reason), []).append(path)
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
    args, kwargs = as_arguments(module, example, example_kwargs)
    if not args and not kwargs:
        raise GraphError("from_module needs an example: a tuple of the model's arguments, or a dict of its keywords.")
    if isinstance(module, Graph):
        return module
    names, levels = input_names(module, args, kwargs), math.inf if depth is None else depth
    with torch.inference_mode(False), contextlib.ExitStack() as stack:
        leads = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        title = f"graphmod: importing {kind_of(module)}"
        with tqdm(desc=title, unit=" runs", leave=False, delay=_BAR_DELAY, disable=not leads) as bar:
            _set_up(module, (args, kwargs))
            graph = _imported(*_working_source(module, (args, kwargs), stack), names, levels, bar.update)
    if graph.opaque:
        _tell(module, graph.opaque)
    return graph
