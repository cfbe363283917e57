"""Spreading the modules that a trainer's step calls, each at its first call, with no change to the step or the model.

Only a call shows which modules a step uses and what it gives them. So within a step every module that has weights is
intercepted, and the outermost that is called gets a plan of its own. Meanwhile nothing is intercepted, so analysis and
the engine see the model as it is.
"""

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.costs.clusters import reported_memory
from graphmod.distributed import traffic
from graphmod.distributed.accumulation import summed
from graphmod.distributed.slots import find_slots, replaced
from graphmod.distributed.world import current_world
from graphmod.errors import PlanError
from graphmod.parallel import planning
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.parallelizing import parallelize
from graphmod.parallel.ranked import RankedModel
from graphmod.planner.plan import Plan
from graphmod.tables import map_type
from graphmod.tracing.specs import has_values, is_dense
from graphmod.trainers.states import beside, follow_weights

# The step supplies the example and computes the loss.
OPTIONS = {*inspect.signature(planning.plan).parameters, "compile", "replay", "weights"} - {
    "graph",
    "example",
    "example_kwargs",
    "example_target",
    "loss",
}
_ABSENT = object()


def _size(weights: Any) -> int:
    return sum(each.numel() * each.element_size() for each in weights if not nn.parameter.is_lazy(each))


def _placed_by(model: ParallelModel) -> set[int]:
    """A plan leaves alone the weights that `forward` does not use, such as a GAN's discriminator."""
    used = model._holders.shardings if isinstance(model, RankedModel) else None
    return {id(each.tensor) for each in find_slots(model.module) if used is None or each.names[0] in used}


@contextlib.contextmanager
def _keeping_gradients(module: nn.Module) -> Iterator[None]:
    """The step may have used a weight before it is placed, as in a penalty, or accumulated gradients for it."""
    trained = [each for each in module.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
    before = [(summed(each.grad), torch.autograd.graph.get_gradient_edge(each).node) for each in trained]
    yield
    for weight, (grad, node) in zip(trained, before, strict=True):
        if grad is not None:
            weight.grad = beside(weight, grad)
        if torch.autograd.graph.get_gradient_edge(weight).node is not node:
            node.register_prehook(functools.partial(_pass_on, weight))


def _pass_on(weight: torch.Tensor, grads: Sequence[torch.Tensor | None]) -> None:
    if grads[0] is not None:
        torch.autograd.backward(weight, grads[0].to(weight.device))


class Spreader:
    """`optimizers` gives those whose state is to follow the weights. `wrap` decorates each call of `root`."""

    def __init__(
        self,
        root: nn.Module,
        options: Mapping[str, Any],
        optimizers: Callable[[], Sequence[torch.optim.Optimizer]],
        wrap: Callable[[Any], Any] = lambda call: call,
    ) -> None:
        self.root, self.options, self._optimizers, self._wrap = root, dict(options), optimizers, wrap
        self.models: dict[nn.Module, ParallelModel] = {}
        self.after_placing: list[Callable[[], Any]] = []
        self._training = False
        self._placed: set[int] = set()
        self._warned: set[nn.Module] = set()
        self._traps: list[tuple[dict[str, Any], str, Any]] = []
        self._hidden: list[Any] | None = None  # What the traps hide, while they are set.

    @property
    def plans(self) -> dict[str, Plan]:
        return {path: self.models[each].plan for path, each in self.root.named_modules() if each in self.models}

    def prepare(self, device: torch.device) -> None:
        """Give all ranks rank 0's values. Weights past half of the device's memory wait on the host for their plan."""
        world, room = current_world(), (self.options.get("memory") or reported_memory(device) or float("inf")) / 2
        self._survey()
        tensors = [each for each in find_slots(self.root) if not nn.parameter.is_lazy(each.tensor)]
        free = [each for each in tensors if has_values(each.tensor) and id(each.tensor) not in self._placed]
        free.sort(key=lambda each: _size([each.tensor]))
        for each in free if world else ():
            if is_dense(each.tensor):
                traffic.broadcast(each.tensor.data, world)  # type: ignore[arg-type]
        totals = itertools.accumulate(_size([each.tensor]) for each in free)
        waiting = [each for each, total in zip(free, totals, strict=True) if total > room]
        with replaced((each, None) for each in [*waiting, *(each for each in tensors if each.tensor.is_meta)]):
            self.root.to(device)

    def begin_training(self) -> None:
        """Plans that were made for evaluation leave no room for gradients."""
        if not self._training:
            self._training, self.models = True, {}
        self._survey()

    @contextlib.contextmanager
    def intercepting(self, on: bool = True) -> Iterator[None]:
        before = self._hidden is not None
        self._set(on)
        try:
            yield
        finally:
            self._set(before)

    @contextlib.contextmanager
    def accumulating(self, on: bool = True) -> Iterator[None]:
        """Skip the all-reduces. Sharded gradients are still summed, as no plan has room for them whole."""
        with contextlib.ExitStack() as stack:
            for model in self.models.values() if on else ():
                stack.enter_context(model.no_sync(sharded=False))
            yield

    def _set(self, on: bool) -> None:
        if on and self._hidden is None:
            self._hidden = [table.get(name, _ABSENT) for table, name, _ in self._traps]
            for table, name, trap in self._traps:
                table[name] = trap
        elif not on and self._hidden is not None:
            for (table, name, _), hidden in zip(self._traps, self._hidden, strict=True):
                del table[name]
                if hidden is not _ABSENT:
                    table[name] = hidden
            self._hidden = None

    def _survey(self) -> None:
        """A module that holds one with a plan is called as it is, and so reaches that one."""
        modules = list(self.root.modules())
        self.models |= {each: each for each in modules if isinstance(each, ParallelModel)}
        self._placed = set().union(*map(_placed_by, self.models.values()))
        self._traps = []
        for module in modules:
            if module not in self.models:
                if next(module.parameters(), None) is None:
                    continue
                if any(each in self.models for each in module.modules()) and module is not self.root:
                    continue
            call = functools.partial(self._call, module)
            self._traps.append((vars(module), internals.CALL_OVERRIDE, self._wrapped(module, call)))
            if inspect.isfunction(getattr(type(module), "generate", None)) and "generation_config" in vars(module):
                self._traps.append((vars(module), "generate", self._wrap(functools.partial(self._generate, module))))

    def _wrapped(self, module: nn.Module, call: Any) -> Any:
        return self._wrap(call) if module is self.root else call

    def _generate(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its calls change a cache, so they are not for a plan of their own."""
        with self.intercepting(False):
            return getattr(self.models.get(module), "generate", module.generate)(*args, **kwargs)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module not in self.models and any(each in self.models for each in module.modules()):
            return getattr(module, internals.MODULE_CALL)(*args, **kwargs)
        world = current_world()
        with self.intercepting(False):
            if world and world.apart:  # The engine is recomputing a node.
                return module(*args, **kwargs)
            if module not in self.models:
                if not self._placed.isdisjoint(map(id, module.parameters())):
                    self._warn(module)
                    return module(*args, **kwargs)
                self._spread(module, args, kwargs)
            return self.models[module](*args, **kwargs)

    def _warn(self, module: nn.Module) -> None:
        if module not in self._warned and (world := current_world()) and world.size > 1:
            self._warned.add(module)
            warnings.warn(
                f"{self._name(module)} shares weights with a module that has a plan, so every rank runs this call "
                "whole. To spread it, make both calls within one module's forward.",
                stacklevel=5,
            )

    def _name(self, module: nn.Module) -> str:
        return next(repr(path) if path else "the model" for path, each in self.root.named_modules() if each is module)

    def _spread(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is not self.root and self.options.get("weights") is not None:
            raise PlanError(
                f"`weights` are for the whole model, and the step calls {self._name(module)} first.\n"
                "  Load the model before it is given to the trainer."
            )
        options = self.options if self._training else self.options | {"optimizer": None}
        with torch.inference_mode(False), torch.enable_grad():
            args, kwargs = map_type(torch.Tensor, lambda each: each.detach().clone(), (args, kwargs))
            with _keeping_gradients(module):
                self.models[module] = self._within_memory(module, args, options | {"example_kwargs": kwargs})
            torch.clear_autocast_cache()  # It may have casts of weights that have since moved.
            self.options.pop("weights", None)
            for model in self.models.values():
                if isinstance(model, RankedModel):
                    model._register.follow()
            for optimizer in self._optimizers():
                follow_weights(optimizer)
            while self.after_placing:
                self.after_placing.pop()()
        self._survey()

    def _within_memory(self, module: nn.Module, example: tuple[Any, ...], options: dict[str, Any]) -> ParallelModel:
        """Plans divide `memory` as they do the weights, unless that is too little for this one's activations."""

        def within(memory: Any) -> ParallelModel:
            return parallelize(module, example, **options | {"memory": memory})

        if options.get("memory") is None:
            return within(None)
        taken = sum(
            max((each.peak_bytes for each in model.plan.forecasts), default=0) for model in self.models.values()
        )
        left = max(1, options["memory"] - taken)
        unplaced = _size(each for each in self.root.parameters() if id(each) not in self._placed)
        if (own := _size(module.parameters())) < unplaced:
            with contextlib.suppress(PlanError):
                return within(max(1, left * own // unplaced))
        return within(left)
