"""Making a call on stand-ins so that it leaves no trace."""

import contextlib
import contextvars
import functools
import random
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from graphmod import internals
from graphmod.analysis.declarations import following
from graphmod.analysis.mirror import Mirrors, mirror
from graphmod.analysis.snapshot import Snapshot
from graphmod.analysis.standins import StandIns
from graphmod.tables import leaves, map_type

_THREAD = "graphmod-analysis"
_one_at_a_time = threading.Lock()


class NeedsInput(BaseException):
    """The call reached a lazy module that has no weights yet."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self.call = module, (args, kwargs)


@dataclass
class Outcome:
    result: Any = None
    error: BaseException | None = None
    wrote: str | None = None  # Python state that the call changed, and that was put back.
    surroundings_hold: Callable[[], bool] = lambda: True


def _stop_at_lazy(module: nn.Module, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise NeedsInput(module, args, kwargs)


def _in_fresh_thread(function: Callable[[], None]) -> None:
    """A new thread has none of the caller's autocast, modes, transforms or saved-tensor hooks.

    Warnings are dropped: a trial may cut its operands in a way that is then refused, and the real call warns anyway.
    """
    thread = threading.Thread(target=contextvars.copy_context().run, args=(function,), name=_THREAD)
    nested = threading.current_thread().name == _THREAD  # A `forward` that declares a graph.
    with contextlib.nullcontext() if nested else _one_at_a_time, warnings.catch_warnings(action="ignore"):
        thread.start()
        try:
            thread.join()
        except KeyboardInterrupt:
            thread.join()  # It has state to put back.
            raise


def try_call(
    target: Callable[..., Any], arguments: Callable[[], Any], mode: StandIns, *, grad: bool, standard: bool
) -> Outcome:
    """Call mirrors of the modules in `target` and in `arguments()`, which gives `(args, kwargs)`, under `mode`."""
    outcome = Outcome()

    def attempt() -> None:
        call = (target, *arguments())
        if any(internals.is_compiled(inner) for module in leaves(call, nn.Module) for inner in module.modules()):
            raise NotImplementedError("it is compiled or scripted")
        mirrors: Mirrors = {}
        function, args, kwargs = map_type(nn.Module, lambda module: mirror(module, mirrors), call)
        for original, copy in mirrors.values():
            if internals.is_lazy(original):
                internals.replace_lazy_hook(copy, functools.partial(_stop_at_lazy, original))
        snapshot = None if standard else Snapshot([function, target, *leaves((args, kwargs))])
        if snapshot:
            for source in (random, numpy.random, torch.default_generator):
                snapshot.generator(source, "a generator of random numbers")
        following.mode = mode
        try:
            with torch.set_grad_enabled(grad), mode.kernels, mode:
                outcome.result = function(*args, **kwargs)
        finally:
            if snapshot:
                outcome.wrote, outcome.surroundings_hold = snapshot.restore(), snapshot.surroundings()

    def guarded() -> None:
        try:
            attempt()
        except BaseException as error:
            outcome.error = error

    _in_fresh_thread(guarded)
    return outcome
