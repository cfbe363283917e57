"""One capture of a part: the memory that it works in, and the graphs of its forward and backward passes."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphmod import internals
from graphmod.replay.graphs import aside, captured, free_bytes
from graphmod.replay.streams import Branching
from graphmod.replay.survey import Obstacle, Survey
from graphmod.sharding.buckets import Bucket
from graphmod.tables import LITERALS, leaves, refill

Grads = Sequence[Tensor | None]
Function = Callable[[Sequence[Tensor]], Any]  # From the inputs to a table of results.


class Idle(Exception):
    """The part launches nothing."""


class Aliased(Exception):
    """Copies of the results at these `places` of its table would not share the memory that they do."""

    def __init__(self, places: list[int]) -> None:
        self.places = places


def _check_aliases(results: Sequence[Any], inputs: Sequence[Tensor]) -> None:
    owners, given, places = {internals.storage_id(each): each for each in inputs}, set(map(id, inputs)), []
    for place, result in enumerate(results):
        tensors = [each for each in leaves(result, Tensor) if id(each) not in given and each.numel()]
        if {each for each in tensors if owners.setdefault(internals.storage_id(each), each) is not each}:
            places.append(place)
    if places:
        raise Aliased(places)


def _saved_storages(function: Callable[[], Any]) -> set[int]:
    found: set[int] = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: found.add(internals.storage_id(each)), lambda _: Tensor()
    ):
        function()
    return found


def _stand_in(tensor: Tensor, *, fixed: bool) -> Tensor:
    """A leaf with hooks and a count of writes of its own. It shares the tensor's memory if that is `fixed`."""
    own = tensor.data if fixed else torch.empty_like(tensor.data).copy_(tensor.data)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(own, tensor.requires_grad)
    return own.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _casting_anew() -> Iterator[None]:
    """A cast from autocast's cache would be missing from the graph, and go stale."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def distinct(value: Any) -> tuple[list[Tensor], list[int]]:
    """The tensors of a table, each once, and for each of its tensors the place among those."""
    tensors = leaves(value, Tensor)
    places: dict[int, int] = {}
    order = [places.setdefault(id(each), len(places)) for each in tensors]
    return list({id(each): each for each in tensors}.values()), order


def _upstream(nodes: Sequence[Any]) -> set[Any]:
    """The autograd nodes behind these."""
    pending, found = [each for each in nodes if each is not None], set[Any]()
    while pending:
        fresh = {source for source, _ in pending.pop().next_functions} - found - {None}
        found |= fresh
        pending += fresh
    return found


class Backward(NamedTuple):
    """The graph for gradients of certain results. It leaves the inputs' in flat `buckets`, where weights share."""

    graph: Any
    seeds: list[Tensor]
    buckets: list[tuple[Bucket, Tensor, list[int]]]
    inputs: int

    def replay(self, grads: Grads) -> Grads:
        internals.copy_tensors(self.seeds, [grad for grad in grads if grad is not None])
        self.graph.replay()
        found: dict[int, Tensor] = {}
        for bucket, flat, places in self.buckets:
            found.update(zip(places, bucket.views(flat.clone()), strict=True))
        return list(map(found.get, range(self.inputs)))


class Capture:
    """The first `weights` of the `inputs` may be written. Those that are `fixed` are read where they are.

    `plain` is followed operator by operator, and is what is captured unless there is a `compiled` function.
    Results that are `returned` go to the user's code.
    The capture's autograd graph is kept. Each replay fills what that has saved, so any backward can run on it.
    """

    def __init__(
        self,
        device: torch.device,
        inputs: Sequence[Tensor],
        weights: int,
        fixed: Sequence[bool],
        plain: Function,
        compiled: Function | None,
        *,
        returned: bool,
    ) -> None:
        self.device, self._followed, grad = device, compiled is None, torch.is_grad_enabled()
        self._weights = weights
        with torch.inference_mode(False), torch.set_grad_enabled(grad), _casting_anew(), aside(device):
            room = free_bytes(device)
            own = [_stand_in(each, fixed=flag) for each, flag in zip(inputs, fixed, strict=True)]
            survey = Survey(device, own[:weights], own[weights:], undoing=True, backward=False)
            try:
                with Branching(device), survey:
                    results = plain(own)
                    saved = _saved_storages(lambda: plain(own)) if grad else set()
            finally:
                survey.undo()
            if not survey.kernels:
                raise Idle
            self._check_results(results)
            if returned:
                _check_aliases(results, [*own, *survey.outside.values()])
            del results
            self.written = [at for at, each in enumerate(own) if internals.storage_id(each) in survey.written]
            if compiled:
                earlier = [own[at].clone() for at in self.written]
                compiled(own)
                put_back([own[at] for at in self.written], earlier)
            self._graph, self._template = captured(device, lambda: self._issue(lambda: (compiled or plain)(own)))
            free = free_bytes(device)
        self.draws, self.precisions = survey.draws, survey.precisions
        self.results, self._order = distinct(self._template)
        self.fixed, self._moving = list(fixed), [not flag for flag in fixed]
        self._outside = list(survey.outside.values())
        self._addresses = [each.data for each in (*itertools.compress(own, fixed), *self._outside)]
        self._slots = [each.data for each in itertools.compress(own, self._moving)]
        self._returned = {at: own[at].data for at in self.written if not fixed[at]}
        places = {id(each): at for at, each in enumerate(own)}
        self.passed = {at: places[id(each)] for at, each in enumerate(self.results) if id(each) in places}
        self.unwritten = [at for at, flag in enumerate(fixed) if flag and at not in self.written]
        # Fused and compiled code may read weights again that autograd would not have saved.
        saved |= {internals.storage_id(each) for each in own if compiled or each.requires_grad}
        self._saved = [at for at in self.unwritten if internals.storage_id(own[at]) in saved]
        self._saved_outside = [each for key, each in survey.outside.items() if key in saved]
        nodes = _upstream([each.grad_fn for each in self.results])
        reached = {id(each) for each in (*self.results, *[getattr(node, "variable", None) for node in nodes])}
        self.trained = [at for at, each in enumerate(own) if grad and each.requires_grad and id(each) in reached]
        self.leaves = [own[at] for at in self.trained]
        # Its backward, and the ordinary step beside it, are still to come.
        if free < 3 * (room - free + sum(each.nbytes for each in self.leaves)):
            raise torch.OutOfMemoryError
        self.intermediates = [each.grad_fn in nodes for each in self.results]
        self.backwards: dict[tuple[bool, ...], Backward | None] = {}  # By which results have a gradient.
        self.replays = 0
        self.borrower: Callable[[], Any] = lambda: None  # The call whose backward has yet to run.

    def lend(self, borrower: Any) -> None:
        self.borrower = weakref.ref(borrower)

    def saved(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What backward reads in place."""
        return [*map(inputs.__getitem__, self._saved), *self._saved_outside]

    def holds(self, inputs: Sequence[Tensor]) -> bool:
        """Whether all that it reads in place is still there."""
        return all(map(Tensor.is_set_to, self._addresses, (*itertools.compress(inputs, self.fixed), *self._outside)))

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Copies of the `results`."""
        self.replays += 1
        with torch.no_grad():
            if self._slots:
                internals.copy_tensors(self._slots, list(itertools.compress(inputs, self._moving)))
            self._graph.replay()
            put_back([inputs[at] for at in self._returned], list(self._returned.values()))
            return [each.clone() for each in self.results]

    def table(self, results: Sequence[Tensor]) -> Any:
        return refill(self._template, map(results.__getitem__, self._order), Tensor)

    def gradients(self, grads: Grads) -> Grads:
        """Those of the `leaves`, with no graph."""
        with aside(self.device):
            return [None if each is None else each.clone() for each in self._differentiate(grads)]

    def capture_backward(self, grads: Grads) -> Backward:
        with aside(self.device):
            pairs = zip(grads, self.results, strict=True)
            seeds = [None if grad is None else torch.empty_like(each.data).copy_(grad) for grad, each in pairs]
            given = leaves(seeds, Tensor)
            survey = Survey(self.device, given, (), undoing=False, backward=True)
            run = functools.partial(self._differentiate, seeds)
            with contextlib.ExitStack() as stack:
                for mode in (Branching(self.device), survey) if self._followed else ():
                    stack.enter_context(mode)
                found = run()
            if survey.draws and not self.draws:
                raise Obstacle("draws random numbers in backward alone")
            kinds: dict[torch.dtype | int, list[int]] = {}
            for place, grad in enumerate(found):
                if grad is not None:  # An operand's may be kept for long, and must not count others' writes.
                    kinds.setdefault(grad.dtype if self.trained[place] < self._weights else place, []).append(place)
            layouts = [(Bucket([self.leaves[at] for at in places]), places) for places in kinds.values()]
            del found

            def packed() -> list[tuple[Bucket, Tensor, list[int]]]:
                totals = self._issue(run)
                return [(bucket, bucket.pack([totals[at] for at in places]), places) for bucket, places in layouts]

            graph, buckets = captured(self.device, packed)
        return Backward(graph, given, buckets, len(self.leaves))

    def _issue(self, function: Callable[[], Any]) -> Any:
        with Branching(self.device) if self._followed else contextlib.nullcontext():
            return function()

    def _differentiate(self, grads: Grads) -> Grads:
        roots = [each for each, grad in zip(self.results, grads, strict=True) if grad is not None]
        with internals.keeping_saved_tensors(compiled=not self._followed):
            return torch.autograd.grad(roots, self.leaves, leaves(grads, Tensor), retain_graph=True, allow_unused=True)

    def _check_results(self, results: Any) -> None:
        for leaf in leaves(results):
            if not isinstance(leaf, (Tensor, *LITERALS)):
                raise Obstacle(f"returns an object of the class {type(leaf).__name__}")
            if isinstance(leaf, Tensor) and leaf.device != self.device:
                raise Obstacle(f"returns a tensor on {leaf.device}")


def put_back(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """It counts as no write: an earlier call may have saved the tensors for its backward."""
    if tensors:
        internals.copy_tensors([each.data for each in tensors], [each.detach() for each in values])
