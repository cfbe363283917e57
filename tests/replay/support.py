"""Watching replays, and graphs for CPU ranks, since gloo cannot send from a simulated device."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graphmod.calls.randomness import RandomStream, Seed
from graphmod.passes import replaying
from graphmod.replay import backward, capture
from graphmod.replay.survey import written_by
from graphmod.tables import leaves, map_type


@contextlib.contextmanager
def counting_replays():
    """The list gains each capture whose forward pass is replayed."""
    seen, replay = [], capture.Capture.replay
    with mock.patch.object(capture.Capture, "replay", lambda self, inputs: seen.append(self) or replay(self, inputs)):
        yield seen


class _Recording(TorchDispatchMode):
    """It keeps each operator with the memory that it used, and what its writes overwrote."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.overwritten += [(each.data, each.clone()) for each in written_by(func, args, kwargs or {})]
        given = map_type(torch.Tensor, lambda each: each.data, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func, *given, [each.data for each in leaves(result, torch.Tensor)]))
        return result


def _captured(device, function):
    with _Recording() as recording:
        result = function()
    for tensor, values in reversed(recording.overwritten):
        tensor.copy_(values)

    def replay():
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, kept in recording.calls:
                for target, source in zip(kept, leaves(func(*args, **kwargs), torch.Tensor), strict=True):
                    if target.data_ptr() != source.data_ptr():
                        target.copy_(source)

    return SimpleNamespace(replay=replay), result


def _aside(device):
    return RandomStream(Seed(lambda: 0), device)


@contextlib.contextmanager
def graphs_on_the_cpu():
    one_stream = contextlib.nullcontext
    with (
        mock.patch.multiple(
            capture, aside=_aside, captured=_captured, free_bytes=lambda _: 1 << 40, Branching=one_stream
        ),
        mock.patch.object(backward, "aside", _aside),
        mock.patch.object(replaying, "graph_class", lambda device: object),
    ):
        yield
