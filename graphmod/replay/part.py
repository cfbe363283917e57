"""A part: steps that a worker runs one after another, and that are captured together.

For each signature, the first call runs as usual. So does the second, which is also captured. The third is replayed, and
compared with an ordinary one.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from graphmod import internals
from graphmod.calls.intermediates import guarded
from graphmod.calls.randomness import rewinder
from graphmod.calls.signatures import call_modes, tensor_facts
from graphmod.fusion.switch import is_unfused, is_watched
from graphmod.ir.steps import Step
from graphmod.replay.backward import Loan, Replayed
from graphmod.replay.capture import Aliased, Capture, Function, Grads, Idle, distinct, put_back
from graphmod.replay.comparison import first_difference
from graphmod.replay.state import Kind, Recent, Replays, reason_of
from graphmod.tables import LITERALS, leaves, outline, refill
from graphmod.tracing.audit import audit
from graphmod.tracing.entry_check import EntryCheck

_HOOKS = operator.attrgetter(internals.GRADIENT_HOOKS[0])
_MOST_CHECKS = 4
_MOST_SIGNATURES = 4  # For one kind of call and one worker.
_MOST_MISSES = 4


class Body(Protocol):
    """What a part needs of its steps."""

    steps: list[Step]
    stored: list[int]  # The places of the operands that are weights.
    makers: list[Step]  # Of each of its results.
    returns: bool  # Some of its results go to the caller.

    def read(self) -> None:
        """Look again at its modules."""

    def functions(self, arguments: Callable[[Sequence[Tensor]], Any]) -> tuple[Function, Function | None]:
        """Plain and compiled. `arguments` gives the weights and the operands, from what those take."""

    def step_of(self, error: BaseException) -> Step | None: ...


class Site(NamedTuple):
    """One call of a part. `usual` and `ordinary` take the operands, and the latter draws what a replay would."""

    worker: int
    device: torch.device
    weights: Callable[[], list[Tensor]]
    usual: Callable[..., Any]
    ordinary: Callable[..., Any]
    random: Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass
class _Entry:
    """What one worker has for one signature."""

    storages: list[weakref.ref[torch.UntypedStorage]] | None = None  # Those of the weights in the last usual call.
    has_effects: bool = False  # A usual call has changed Python state.
    captures: list[Capture] = field(default_factory=list)
    full: bool = False


def _leaf_key(leaf: Any) -> Any:
    if type(leaf) in (Tensor, nn.Parameter) and leaf.layout is torch.strided and not leaf.is_nested:
        return tensor_facts(leaf), leaf.stride(), leaf.is_conj(), leaf.is_neg()
    if isinstance(leaf, LITERALS):
        return type(leaf), leaf
    raise TypeError(leaf)


def _settings() -> Hashable:
    """Those by which kernels are chosen."""
    return *call_modes(), torch.get_default_dtype(), is_unfused(), *internals.kernel_flags()


def _check_of(steps: Sequence[Step]) -> tuple[EntryCheck, dict[Step, str]]:
    """With the reason for each step whose Python code has to run."""
    check, reasons = EntryCheck(), {}
    for step in steps:
        if reason := reason_against(step, check):
            reasons[step] = reason
        for module in step.modules:
            for inner in module.modules():
                check.module(inner)
    return check.seal(), reasons


def reason_against(step: Step, check: EntryCheck) -> str | None:
    """Why a step cannot be replayed, as far as its code tells. `check` gains what that rests on."""
    if step.recompute:
        return "is recomputed"
    if step.is_standard():
        return None
    inner = [each for module in step.modules for each in module.modules()]
    if inner and (any(internals.GLOBAL_HOOKS) or any(any(internals.hooks_of(each)) for each in inner)):
        return "has a hook"
    return audit(step, check, ("tolist", "numpy"))  # On the CPU they read a tensor without an operator.


class Part:
    """What it finds against a step goes into `obstacles`, and the stage is then written anew around that step."""

    def __init__(self, body: Body, replays: Replays, obstacles: dict[Step, str]) -> None:
        self._body, self._replays, self._obstacles = body, replays, obstacles
        names = dict.fromkeys(step.origin.name for step in (body.steps[0], body.steps[-1]))
        self._title = f"node{'s' * (len(names) - 1)} {' to '.join(map(repr, names))}"
        self._checks: list[EntryCheck] = []  # Such as one for `train()` and one for `eval()`, the latest first.
        self._suspects: dict[Step, EntryCheck] = {}
        self._misses = 0

    def __call__(self, site: Site, operands: Sequence[Any]) -> Any:
        kind = self._replays.kind
        if kind is None or is_watched() or internals.in_dispatch_mode() or (check := self._check()) is None:
            return site.usual(*operands)
        template = [site.weights(), [operands[at] for at in self._body.stored], operands]
        inputs, order = distinct(template)
        if (entry := self._entry(kind, site.worker, (check, *order), operands)) is None:
            return site.usual(*operands)
        weights = 1 + max(order[: len(order) - len(leaves(operands, Tensor))], default=-1)
        if not all(capture.holds(inputs) for capture in entry.captures):
            entry.captures, entry.storages, entry.full = [], None, False
        if capture := next((each for each in entry.captures if each.borrower() is None), None):
            with site.random() if capture.draws else contextlib.nullcontext():
                results = self._replay(capture, site, operands, inputs, weights)
            if results is not None:
                return results
        elif entry.storages is not None and not entry.full:
            pairs = zip(entry.storages, inputs, strict=False)
            fixed = [earlier() is each.untyped_storage() for earlier, each in pairs] + [False] * (len(inputs) - weights)
            self._capture(entry, site.device, inputs, weights, fixed, functools.partial(_arguments, template, order))
        if entry.storages is not None:
            return site.usual(*operands)
        # Code that fills a cache once may be replayed after that. Code that keeps a result for the caller may not.
        own = {step: _check_of([step])[0] for step in self._body.steps} if entry.has_effects else {}
        results = site.usual(*operands)
        if check.holds():
            entry.storages = [weakref.ref(each.untyped_storage()) for each in inputs[:weights]]
        else:
            entry.has_effects = True
            self._refuse({step: "changes a list or dict" for step, each in own.items() if not each.holds()})
        return results

    def _entry(self, kind: Kind, worker: int, key: Hashable, operands: Sequence[Any]) -> _Entry | None:
        try:
            signature = (key, _settings(), outline(list(operands), _leaf_key))
        except TypeError as error:
            self._replays.note(f"For {type(error.args[0]).__name__} as an operand, {self._title} run as usual.")
            return None
        workers = kind.parts.setdefault(self, {})
        if worker not in workers:
            workers[worker] = Recent(_MOST_SIGNATURES, _Entry, lambda entry: bool(entry.captures))
        return workers[worker].find(signature)

    def _check(self) -> EntryCheck | None:
        """The one that holds, which stands for the state of the modules."""
        checks = self._checks
        for check in checks:
            if check.holds():
                if check is not checks[0]:
                    self._checks = [check, *[each for each in checks if each is not check]]
                    self._body.read()
                self._misses = 0
                return check
        self._misses += 1
        check, reasons = _check_of(self._body.steps)
        if self._misses > _MOST_MISSES:
            changed = [step for step, own in self._suspects.items() if not own.holds()]
            reasons |= dict.fromkeys(changed, "has state or settings that change from call to call")
        if self._misses >= _MOST_MISSES:
            self._suspects = {step: _check_of([step])[0] for step in self._body.steps}
        self._refuse(reasons)
        self._body.read()
        self._checks = [] if reasons else [check, *checks[: _MOST_CHECKS - 1]]
        return None if reasons else check

    def _refuse(self, reasons: dict[Step, str]) -> None:
        for step, reason in reasons.items():
            self._replays.refuse(step, reason)
        self._obstacles.update(reasons)

    def _capture(
        self,
        entry: _Entry,
        device: torch.device,
        inputs: list[Tensor],
        weights: int,
        fixed: list[bool],
        arguments: Callable[[Sequence[Tensor]], Any],
    ) -> None:
        entry.full = True
        try:
            functions = self._body.functions(arguments)
            entry.captures.append(Capture(device, inputs, weights, fixed, *functions, returned=self._body.returns))
        except Idle:
            return
        except Aliased as error:
            makers = [self._body.makers[place] for place in error.places]
            self._refuse(dict.fromkeys(makers, "gives the caller a view of another result, a weight or an input"))
            return
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or (step := self._body.step_of(error)) is None:
                self._replays.note(f"A call of {self._title} is not replayed, because it {reason_of(error)}.")
            else:
                self._refuse(
                    dict.fromkeys([each for each in self._body.steps if _is_twin(each, step)], reason_of(error))
                )
            return
        entry.full = len(entry.captures) == self._replays.in_flight
        if self._replays.kind:
            self._replays.kind.has_captures = True

    def _replay(self, capture: Capture, site: Site, operands: Sequence[Any], inputs: list[Tensor], weights: int) -> Any:
        """None if it was the first, and has differed."""
        ordinary = None
        if capture.replays:
            results = capture.replay(inputs)
        elif compared := self._first_replay(capture, site, operands, inputs, weights):
            results, ordinary = compared
        else:
            return None
        if capture.trained:
            loan = Loan(capture, self._replays, self._title, capture.saved(inputs), ordinary)
            results = Replayed.apply(loan, results, *[inputs[at] for at in capture.trained])
            if self._body.returns and any(capture.intermediates):
                read = {id(each) for each, flag in zip(results, capture.intermediates, strict=True) if flag}
                guards = guarded([each for each in results if each.requires_grad], read)
                results = [guards.get(id(each), each) for each in results]
        return capture.table(
            [inputs[capture.passed[at]] if at in capture.passed else each for at, each in enumerate(results)]
        )

    def _first_replay(
        self, capture: Capture, site: Site, operands: Sequence[Any], inputs: list[Tensor], weights: int
    ) -> tuple[list[Tensor], Callable[[Grads], Grads] | None] | None:
        """Its results, and the backward of the ordinary step that they agree with."""
        own = [*inputs[:weights], *[each.detach().requires_grad_(each.requires_grad) for each in inputs[weights:]]]
        copies = {id(each): other.clone() for each, other in zip(inputs[weights:], own[weights:], strict=True)}
        given = refill(operands, [copies.get(id(each), each) for each in leaves(operands, Tensor)], Tensor)
        written = [inputs[at] for at in capture.written]
        before = [each.detach().clone() for each in written]
        with rewinder([site.device])() if capture.draws else contextlib.nullcontext():
            table = site.ordinary(*given)
        expected = leaves(table, Tensor)
        values = [each.detach().clone() for each in (*expected, *written)]
        put_back(written, before)
        results = capture.replay(inputs)
        found = leaves(capture.table(results), Tensor)
        if (place := first_difference(values, [*found, *written], capture.precisions)) is not None:
            put_back(written, before)
            self._replays.end(self._title, "a result" if place < len(expected) else "a buffer")
            return None
        twins = {id(result): each for result, each in zip(found, expected, strict=True)}
        roots, sources = [twins[id(each)] for each in results], [own[at] for at in capture.trained]
        if not sources or any(map(_HOOKS, sources)):  # They would be called once too often.
            return results, None
        return results, functools.partial(_ordinary_gradients, roots, sources)


def _ordinary_gradients(roots: list[Tensor], sources: list[Tensor], grads: Grads) -> Grads:
    present = [root for root, grad in zip(roots, grads, strict=True) if grad is not None]
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(present, sources, leaves(grads, Tensor), allow_unused=True)


def _arguments(template: Any, order: list[int], inputs: Sequence[Tensor]) -> Any:
    weights, _, operands = refill(template, map(inputs.__getitem__, order), Tensor)
    return weights, operands


def _is_twin(step: Step, other: Step) -> bool:
    """Whether it makes the same call on other values, as in an unrolled loop."""
    shown = [outline((each.args, each.kwargs), type) for each in (step, other)]
    return step.target is other.target and shown[0] == shown[1]
