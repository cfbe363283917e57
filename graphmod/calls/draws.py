"""Random numbers for whole steps that run side by side, and would otherwise race for one generator."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.calls.randomness import MAY_DRAW, RandomStream, Seed
from graphmod.errors import GraphError
from graphmod.ir.lowering import Openable
from graphmod.ir.steps import Step
from graphmod.tables import leaves
from graphmod.tracing import calls
from graphmod.tracing.snapshot import Snapshot

_STATEFUL = ("checkpoint", "rng", "random", "seed")


def needs_generators(step: Step) -> bool:
    """Whether it may save and restore a generator's state, as a checkpoint does, or draw from Python's or NumPy's."""
    if step.is_standard():
        return False
    inner = [each for module in step.modules for each in module.modules()]
    names = [type(each).__name__ for each in inner]
    names += [name for each in inner for name, value in vars(each).items() if value is True or callable(value)]
    names += Snapshot(leaves((step.target, step.args, step.kwargs))).names_read
    own_executor = any(isinstance(each, Openable) and each._inputs() is not None for each in inner)
    return own_executor or any(word in name.lower() for name in names for word in _STATEFUL)


def _draws(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """A draw keeps other workers' draws waiting, so long operations with no dropout must not count."""
    if not MAY_DRAW.search(name) or kwargs.get("training") is False:
        return False
    if "attention" in name or name in calls.RECURRENT:
        return any(value for value in (*args, kwargs.get("dropout_p")) if isinstance(value, float))
    return True


class Seeded(TorchFunctionMode):
    """Gives one step a random stream of its own. `give_up` has the region run on one thread from then on."""

    def __init__(self, seed: Seed, device: torch.device, step: Step, give_up: Callable[[], None]) -> None:
        super().__init__()
        self._random, self._step, self._give_up = RandomStream(seed, device, step.ref.index), step, give_up
        self._outer = _checkpoints()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = internals.all_keywords(func, kwargs)
        if not _draws(calls.name_of(func), args, kwargs):
            return func(*args, **kwargs)
        if _checkpoints() > self._outer:
            self._give_up()
            raise GraphError(
                f"{self._step.title} draws random numbers under torch.utils.checkpoint, which cannot repeat them while"
                " other branches run. Repeat the call: from now on the branches take turns."
            )
        with self._random:
            return func(*args, **kwargs)


def _checkpoints() -> int:
    """How many frames of `torch.utils.checkpoint` this thread is in."""
    frame: FrameType | None = sys._getframe()
    found = 0
    while frame is not None:
        found += frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        frame = frame.f_back
    return found
