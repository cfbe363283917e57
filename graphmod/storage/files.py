"""`save` and `load`."""

import os
import warnings

import torch
from torch import nn

from graphmod.calls.spread import Spreading
from graphmod.devices import Device, device_name, find_device
from graphmod.distributed.sharded_tensor import ShardedTensor
from graphmod.errors import GraphError
from graphmod.graph.graph import Graph
from graphmod.parallel.model import ParallelModel
from graphmod.storage import container, torch_private
from graphmod.storage.limits import Refusal
from graphmod.storage.names import Custom, Finder
from graphmod.storage.reader import Reader
from graphmod.storage.relocation import Relocation
from graphmod.storage.writer import Writer

# What a record with a missing field, or one of the wrong form, runs into.
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def save(graph: nn.Module, path: str | os.PathLike[str], *, custom: Custom = ()) -> None:
    """Write a `Graph`, or the graph of a parallelized model, to one safetensors file: its structure and its weights.

    Your own classes and functions are stored by name, and `load` must be given them. `custom` is a dict that names
    those which have no name or share one, such as lambdas. What a file cannot keep, such as a hook, is a `GraphError`.
    If anything fails, a file that was at `path` stays as it was.
    """
    if isinstance(graph, ParallelModel):
        if torch_private.has_hook(graph):
            raise GraphError("the model cannot be saved: it has a hook, which is code.\n  Save model.module instead.")
        graph = graph.module
    if not isinstance(graph, Graph):
        raise GraphError(
            f"save takes a Graph or a parallelized one, and then a path, not {type(graph).__name__}.\n"
            "  To make a graph of a module: x = gm.Input(); gm.Graph(x, x >> module)."
        )
    if any(isinstance(each, ShardedTensor) for each in [*graph.parameters(), *graph.buffers()]):
        raise GraphError(
            "the graph cannot be saved: its weights are spread over ranks.\n"
            "  Use save_checkpoint, or load gather_state_dict(model) into a graph that is not parallelized."
        )
    try:
        with Spreading(graph, spread=False):
            container.write(os.fsdecode(path), *Writer(custom).write(graph))
    except Refusal as refusal:
        raise GraphError(f"the graph cannot be saved: {refusal}") from None
    except RecursionError:
        raise GraphError("the graph cannot be saved: its modules and their attributes are nested too deeply.") from None


def load(path: str | os.PathLike[str], *, custom: Custom = (), device: Device = "cpu") -> Graph:
    """Read a graph that `save` wrote, with its weights on `device`.

    Standard layers and functions load as they are. Nothing is unpickled or imported, so `custom` must hold your own
    classes and functions: a list of them, or a dict by the names that the file uses. No constructor is called.
    Devices that the file names and this machine lacks are given up, with a warning. A file that is damaged, foreign or
    of a newer format is a `GraphError`.
    """
    name, finder = os.fsdecode(path), Finder(custom)
    relocation = Relocation(find_device(device_name(device, "load"), "load"))
    try:
        with container.opened(name) as (document, stored), torch.inference_mode(False):
            graph = Reader(finder, relocation).read(document, stored)
    except Refusal as refusal:
        raise GraphError(f"cannot load {name!r}: {refusal}") from None
    except torch.OutOfMemoryError:
        raise
    except _MALFORMED as error:
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise GraphError(f"cannot load {name!r}: it is damaged, with a record that is not valid ({reason}).") from error
    if relocation.absent:
        warnings.warn(f"{name!r} {relocation.warning()}", stacklevel=2)
    return graph
