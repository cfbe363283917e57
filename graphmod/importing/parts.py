"""Deciding, from the outermost call inwards, which modules are opened."""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.importing.expressions import CannotOpen, Expression, Inner, choose
from graphmod.importing.methods import to_blame
from graphmod.importing.paths import Body, Explorer
from graphmod.importing.reading import Reader
from graphmod.importing.repeats import Finding, Findings, Repeats
from graphmod.importing.source import Source, has_followed_hook, is_hooked
from graphmod.importing.symbols import spelled_out
from graphmod.importing.tracing import Call
from graphmod.ir.lowering import Openable
from graphmod.tables import LITERALS, leaves
from graphmod.tracing.declarations import PER_SHARD, ROWWISE, is_known_experts

_INPUTS = (torch.Tensor, *LITERALS)
_STACKS = (nn.Sequential, nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder)


@dataclass(eq=False)
class Part:
    """One call of a module. It is open if it has a `body`, and then has a part for each call in that."""

    module: nn.Module
    body: Body | None = None
    parts: list["Part"] = field(default_factory=list)
    reason: str | None = None  # Why it is closed, unless it is a layer or lies too deep.
    reader: Reader | None = None
    reads_ranks: bool = False
    inner: list[Inner] = field(default_factory=list)
    repeated: bool = False  # All that is known of it was found in another module.
    guessed: bool = False  # In following it, one block's result stood for another's.

    def close(self, reason: str) -> None:
        self.body, self.parts, self.reason, self.reader, self.reads_ranks = None, [], reason, None, False

    def find(self, inner: Inner, closed: Collection["Part"] = ()) -> "Part | None":
        """The part that has a tensor from deep inside, unless that is hidden."""
        part = self.parts[inner.index]
        for module, number in inner.route:
            calls = [] if part in closed or not part.body else zip(part.parts, part.body.calls, strict=True)
            # A reentrant checkpoint gives no gradient to what it does not return.
            found = [
                None if call.span and call.span.reentrant else each for each, call in calls if each.module is module
            ]
            if len(found) <= number or (deeper := found[number]) is None:
                return None
            part = deeper
        return part

    def blind(self, closed: Collection["Part"] = ()) -> set["Part"]:
        """The parts that need a tensor from inside one that is closed, and so cannot be open."""
        hidden = set(closed)
        for part in reversed(list(self.walk(closed))):
            if part.body and any(part.find(inner, hidden) is None for inner in part.inner):
                hidden.add(part)
        return hidden.difference(closed)

    def close_blind(self) -> None:
        for part in self.blind():
            part.close("collects a tensor from inside a module that stays closed")

    def walk(self, closed: Collection["Part"] = ()) -> Iterator["Part"]:
        yield self
        for part in () if self in closed else self.parts:
            yield from part.walk(closed)


def is_layer(module: nn.Module) -> bool:
    """Whether there is nothing to gain by opening it."""
    kind = nn.utils.parametrize.type_before_parametrizations(module)
    own = [name for name, _ in module.named_children() if name != "parametrizations"]
    if has_followed_hook(module):  # As one node it could not be split.
        return is_hooked(module) or isinstance(module, nn.RNNBase)
    if is_known_experts(module):  # Opened, it could not have its experts on different ranks.
        return True
    return not own or (kind.__module__.startswith("torch.nn.modules.") and kind not in _STACKS)


def _sides(value: Any) -> list[Any]:
    if isinstance(value, Expression) and value.target is choose:
        return _sides(value.args[1]) + _sides(value.args[2])
    return [value]


def _changes_kind(value: Expression) -> bool:
    """Whether it is now a tensor and now None, say, or is a flag. A `forward` can tell those apart unseen."""
    kinds = {
        side.tensor if isinstance(side, Expression) else type(side) not in (int, float) and "constant"
        for side in _sides(value)
    }
    return len(kinds) > 1 or "constant" in kinds


def _obstacle(module: nn.Module, call: Call) -> str | None:
    if is_hooked(module) or any(internals.GLOBAL_HOOKS):
        return "has a hook, or a `forward` set on the instance"
    if internals.is_compiled(module) or internals.has_compiled_call(module):
        return "is compiled or scripted"
    if vars(module).get(ROWWISE) or vars(module).get(PER_SHARD):
        return "was marked by rowwise, dimensions or per_shard_statistics"
    if getattr(module, "use_nested_tensor", False):
        given = inspect.signature(module.forward).bind(*call.sample[0], **call.sample[1]).arguments
        if given.get("src_key_padding_mask") is not None:
            return "zeroes padded positions in inference, which `enable_nested_tensor=False` switches off"
    if len(leaves(spelled_out(call.given))) != len(leaves(spelled_out(call.sample))):
        return "is given a packed sequence, or a table whose nesting varies"
    if call.given is call.sample and (odd := [each for each in leaves(call.sample) if not isinstance(each, _INPUTS)]):
        return f"is given a {type(odd[0]).__name__}, which a graph cannot look into"
    for given, sample in zip(leaves(spelled_out(call.given)), leaves(spelled_out(call.sample)), strict=True):
        if isinstance(given, Expression) and (
            _changes_kind(given) or not (given.tensor or type(sample) in (int, float))
        ):
            return "is given a flag, dtype, device or optional value that varies from call to call"
    return None


class Opener:
    """Follows a model's calls. With `repeats`, blocks that are alike are looked at once."""

    def __init__(self, source: Source, repeats: Repeats | None, tick: Callable[[], Any]) -> None:
        self._source, self._repeats, self._tick = source, repeats, tick
        self._findings = Findings(source)

    def open(self, call: Call, depth: float, *, outermost: bool = False) -> Part:
        part = Part(module := call.module)
        if depth < 1 or isinstance(module, Openable) or is_layer(module):
            return part
        if reason := _obstacle(module, call):
            part.close(reason)
            return part
        finding = self._findings.find(call) if self._repeats else None
        part.repeated = finding is not None
        if finding is None:
            self._findings.add(finding := self._follow(call, outermost), call)
        part.reason, part.guessed = finding.reason, finding.guessed
        if finding.body:
            part.body, part.reader, part.reads_ranks = finding.body, finding.reader, finding.reads_ranks
            part.inner = [each.target for each in finding.body.expressions() if isinstance(each.target, Inner)]
            part.parts = [self.open(inner, depth - 1) for inner in finding.body.calls]
            part.repeated &= all(inner.repeated or not inner.body for inner in part.parts)
        return part

    def _follow(self, call: Call, outermost: bool, methods: tuple[str, ...] = ()) -> Finding:
        self._tick()
        explorer = Explorer(self._source, call, methods, outermost=outermost)
        finding, skipped = Finding(call.module, explorer.reader, None, None), self._repeats and self._repeats.skipped
        finding.portable = not methods and not internals.derived_attributes(call.module)
        try:
            body = explorer.body()
            if outermost and any(path.writes_arguments for path in explorer.paths):
                raise CannotOpen("changes its caller's tensor in place")
            finding.body, finding.reads_ranks = body, any(path.reads_ranks for path in explorer.paths)
        except CannotOpen as refusal:
            finding.reason = str(refusal)
            if (method := to_blame(call.module, refusal)) and method not in methods:
                other = self._follow(call, outermost, (*methods, method))
                finding = other if other.body else finding
        finding.guessed = skipped != (self._repeats and self._repeats.skipped)
        return finding
