"""Making a call on stand-ins so that it leaves no trace."""

import contextlib
import contextvars
import functools
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.tables import leaves, map_type
from graphmod.tracing.declarations import following
from graphmod.tracing.escapes import recall
from graphmod.tracing.kernels import empty
from graphmod.tracing.mirror import Mirrors, adapt, attributes_of, mirror, put_back
from graphmod.tracing.snapshot import Snapshot
from graphmod.tracing.standins import StandIns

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
    raised_in: str = ""  # The file in which the error arose.
    wrote: str | None = None  # Python state that the call changed, and that was put back.
    surroundings_hold: Callable[[], bool] = lambda: True
    seeds: bool = False  # Its code may set the seed of PyTorch's generators.

    def close(self, code: Snapshot, arguments: Snapshot) -> None:
        own, passed = code.restore(), arguments.restore()
        self.wrote, self.surroundings_hold = own or passed, code.surroundings()


def _stop_at_lazy(module: nn.Module, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with internals.no_function_modes():
        args, kwargs = map_type(torch.Tensor, lambda each: empty(tuple(each.shape), each.dtype), (args, kwargs))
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


def _prepare(call: Any, undo: contextlib.ExitStack, *, mirrored: bool) -> Any:
    """The call to make: on mirrors, or on the originals, adapted until `undo` closes."""
    modules = list(dict.fromkeys(inner for module in leaves(call, nn.Module) for inner in module.modules()))
    if any(map(internals.is_compiled, modules)):
        raise NotImplementedError("it is compiled or scripted")
    if any(map(internals.is_fully_sharded, modules)):  # Its hooks would take the stand-ins for its weights.
        raise NotImplementedError("it is sharded by FSDP")
    mirrors: Mirrors = {}
    if mirrored:
        call = map_type(nn.Module, lambda module: mirror(module, mirrors), call)
    else:
        undo.callback(put_back, attributes_of(modules))
    for module in modules:
        copy = mirrors[id(module)][1] if mirrored else adapt(module)
        if internals.is_lazy(module):
            internals.replace_lazy_hook(copy, functools.partial(_stop_at_lazy, module))
    return call


def try_call(
    target: Callable[..., Any],
    arguments: Callable[[], Any],
    mode: StandIns,
    digest: Callable[[Any], Any],
    *,
    grad: bool,
    standard: bool,
    mirrored: bool = True,
) -> Outcome:
    """Call `target` on `arguments()`, which gives `(args, kwargs)`, under `mode`.

    The outcome holds `digest(result)`, which must keep no stand-in. A `standard` call is known to change nothing.
    """
    outcome = Outcome()

    def attempt() -> None:
        with contextlib.ExitStack() as undo:
            function, args, kwargs = _prepare((target, *arguments()), undo, mirrored=mirrored)
            modules = leaves((function, args, kwargs), nn.Module)
            mode.buffers = {id(buffer) for module in modules for buffer in module.buffers()}
            mode.made += map(
                weakref.ref, [each for each in leaves((args, kwargs), torch.Tensor) if mode.is_stand_in(each)]
            )
            if not standard:
                given = [*args, *kwargs.values()]
                snapshot, passed = Snapshot([function, target, *leaves(given, nn.Module)]), Snapshot(given)
                if iterator := snapshot.iterator or passed.iterator:
                    raise NotImplementedError(f"a trial would use up the iterator in {iterator}")
                snapshot.with_generators().generator(torch.default_generator, "a generator of random numbers")
                outcome.seeds = snapshot.seeds
                undo.callback(outcome.close, snapshot, passed)
            following.mode = mode
            with torch.set_grad_enabled(grad), mode.kernels, mode:
                result = function(*args, **kwargs)
            outcome.result = digest(result)

    def guarded() -> None:
        try:
            attempt()
        except BaseException as error:
            outcome.error, outcome.raised_in = error, traceback.extract_tb(error.__traceback__)[-1].filename
            error.__traceback__ = error.__context__ = error.__cause__ = None  # Their frames hold stand-ins.

    _in_fresh_thread(guarded)
    mode.release()
    if not standard and recall(mode.made):
        outcome.wrote, outcome.surroundings_hold = (
            outcome.wrote or "a cache, or keeps a tensor for later",
            lambda: False,
        )
    return outcome
