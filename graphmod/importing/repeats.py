"""Blocks that are alike. One of a kind is followed and run, and stands for the others."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.importing.expressions import Expression, Inner
from graphmod.importing.facts import Comparison, is_data
from graphmod.importing.glue import Training
from graphmod.importing.interception import current
from graphmod.importing.patching import patched_calls
from graphmod.importing.paths import Body
from graphmod.importing.reading import Reader
from graphmod.importing.source import Source
from graphmod.importing.terms import Terms
from graphmod.importing.tracing import Call
from graphmod.ir.structure import Held
from graphmod.sharding.decision import held_tensors, tensor_places
from graphmod.tables import leaves, map_leaves, map_type, outline
from graphmod.tracing.mirror import settings_of


def _members(module: nn.Module) -> list[Any]:
    return [*(inner for _, inner in module.named_modules(remove_duplicate=False)), *held_tensors([module])]


def _setting(value: Any) -> Any:
    """Numbers may differ, as a layer's index does. Whether that matters shows in what its `forward` reads."""
    return repr(value) if is_data(value) and type(value) not in (int, float) else type(value)


def _form(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
        return leaf.shape, leaf.dtype, leaf.layout
    return (type(leaf), repr(leaf)) if is_data(leaf) else object()


def _likeness(module: nn.Module) -> tuple[Any, ...]:
    first: dict[int, int] = {}
    ties = tuple(first.setdefault(id(each), len(first)) for each in _members(module))
    modules = [
        (path, type(inner), *[(name, _setting(value)) for name, value in settings_of(inner).items()])
        for path, inner in module.named_modules(remove_duplicate=False)
    ]
    names = [name for _, _, name in tensor_places([module])]
    return ties, *modules, *names, *map(_form, held_tensors([module]))


@dataclasses.dataclass
class Finding:
    """What following a module's `forward` has shown: its `body`, or else a `reason`."""

    module: nn.Module
    reader: Reader
    body: Body | None
    reason: str | None
    reads_ranks: bool = False
    guessed: bool = False  # Some block's result was taken from another.
    portable: bool = True  # None of its nodes has hold of the module itself.


class Findings:
    """Hands a finding on to the modules that are built alike, are called alike and would read the same."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._likeness = functools.cache(_likeness)
        self._known: dict[Hashable, list[Finding]] = {}

    def _key(self, call: Call) -> Hashable:
        return self._likeness(call.module), outline(call.sample, _form), call.constants()

    def add(self, finding: Finding, call: Call) -> None:
        if finding.portable:
            self._known.setdefault(self._key(call), []).append(finding)

    def find(self, call: Call) -> Finding | None:
        module = call.module
        for finding in self._known.get(self._key(call), []):
            ours = dict(zip(map(id, _members(finding.module)), _members(module), strict=True))
            comparison = Comparison()
            if comparison.change(finding.reader.root, module, "") is None and all(
                ours.get(id(fact.value), fact.value) is value
                for fact, value in comparison.pairs
                if isinstance(value, nn.Module) and not self._source.keys.keys().isdisjoint((id(fact.value), id(value)))
            ):
                body = finding.body and self._moved(finding.body, ours)
                return dataclasses.replace(finding, module=module, body=body)
        return None

    def _moved(self, body: Body, ours: dict[int, Any]) -> Body:
        keys = {self._source.keys[theirs]: self._source.keys[id(member)] for theirs, member in ours.items()}
        done: dict[Expression, Expression] = {}

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Expression):
                return done[leaf]
            if isinstance(leaf, Inner):
                return dataclasses.replace(leaf, route=tuple((ours.get(id(m), m), n) for m, n in leaf.route))
            if isinstance(leaf, Training):
                return self._source.mode_of(ours.get(id(leaf.owner), leaf.owner))
            return Held(keys.get(leaf.key, leaf.key)) if isinstance(leaf, Held) else leaf

        for old in body.expressions():
            args, kwargs = map_leaves(move, (old.args, old.kwargs))
            done[old] = dataclasses.replace(old, target=move(old.target), args=args, kwargs=kwargs)
        calls = [
            dataclasses.replace(call, module=ours.get(id(call.module), call.module), given=map_leaves(move, call.given))
            for call in body.calls
        ]
        return Body(calls, map_leaves(move, body.effects), map_leaves(move, body.output))


class Repeats:
    """Of the `blocks` that are built alike, only one is run on arguments of a shape. The others give what it gave."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        bare = [block for block in blocks if not any(any(internals.hooks_of(inner)) for inner in block.modules())]
        numbers: dict[Hashable, int] = {}
        kinds = {block: numbers.setdefault(_likeness(block), len(numbers)) for block in bare}
        counts = Counter(kinds.values())
        self.kinds = {block: kind for block, kind in kinds.items() if counts[kind] > 1}
        self.skipped = 0
        self._results: dict[Hashable, tuple[Any, list[int | None]] | None] = {}

    def skipping(self, terms: Terms | None = None) -> contextlib.AbstractContextManager[None]:
        def call(module: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if module not in self.kinds or current.listener is not None or module in running:
                return plain(module, *args, **kwargs)
            running.add(module)
            try:
                return self._call(module, functools.partial(plain, module, *args, **kwargs), (args, kwargs), terms)
            finally:
                running.remove(module)

        running: set[nn.Module] = set()
        return patched_calls(self.kinds, call)

    def _call(self, module: nn.Module, run: Callable[[], Any], arguments: Any, terms: Terms | None) -> Any:
        given = leaves(arguments, torch.Tensor)
        key = (self.kinds[module], module.training, torch.is_grad_enabled(), outline(arguments, _form))
        if key in self._results:
            self.skipped += 1
        elif all(is_data(leaf) or isinstance(leaf, torch.Tensor) for leaf in leaves(arguments)):
            with terms.paused() if terms else contextlib.nullcontext():
                self._results[key] = self._sample(run, given)
        if (known := self._results.get(key)) is None:
            return run()
        sample, passed = known
        places, made = iter(passed), []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if (place := next(places)) is not None:
                return given[place]
            made.append(tensor.detach().requires_grad_(tensor.requires_grad).clone())
            return made[-1]

        with terms.paused() if terms else contextlib.nullcontext():
            result = map_type(torch.Tensor, copy, sample)
        if terms:
            terms.derive(made, (id(module), key), given)
        return result

    @staticmethod
    def _sample(run: Callable[[], Any], given: list[torch.Tensor]) -> tuple[Any, list[int | None]] | None:
        """A block's result, and for each tensor in it the argument that it is, if it is one."""
        versions = list(map(internals.version, given))
        with torch.random.fork_rng([]):
            result = run()
        simple = all(is_data(leaf) or isinstance(leaf, torch.Tensor) for leaf in leaves(result))
        if versions != list(map(internals.version, given)) or not simple:
            raise Unrepeatable
        places = {id(tensor): place for place, tensor in enumerate(given)}
        sample = map_type(torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), result)
        return sample, [places.get(id(tensor)) for tensor in leaves(result, torch.Tensor)]


class Unrepeatable(BaseException):
    """A block has changed its arguments or returned an object, so each must be run."""
