"""The model that is being imported: where its parts are, and keeping it as it was."""

import contextlib
import inspect
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn

from graphmod import internals
from graphmod.importing.glue import Training
from graphmod.sharding.decision import holder, tensor_places
from graphmod.tracing.snapshot import Snapshot

_CAPTURING = "transformers.utils.output_capturing"


def is_hugging_face(module: nn.Module) -> bool:
    """Whether it is a whole model of `transformers`, as opposed to a part of one."""
    return hasattr(type(module), "base_model_prefix")


def is_hooked(module: nn.Module) -> bool:
    """Whether a call does more than the class's `forward`.

    Once asked for hidden states, Hugging Face leaves hooks behind for good. They only serve a caller that asks again,
    which is either followed with them or stays closed.
    """
    hooks = [hook for table in internals.hooks_of(module) for hook in table.values()]
    return "forward" in vars(module) or any(getattr(hook, "__module__", None) != _CAPTURING for hook in hooks)


def without_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords with `use_cache=False`, if a Hugging Face model would fill a cache that nobody has asked for."""
    if not getattr(getattr(module, "config", None), "use_cache", False) or kwargs.get("use_cache") is not None:
        return kwargs
    names = list(inspect.signature(module.forward).parameters)
    return kwargs | {"use_cache": False} if is_hugging_face(module) and "use_cache" in names[len(args) :] else kwargs


@contextlib.contextmanager
def on_cpu(root: nn.Module) -> Iterator[None]:
    """Lend the model's tensors copies of their data on the CPU. Afterwards they have the very memory that they had."""
    tensors = {holder(module, table)[name] for module, table, name in tensor_places([root])}
    away = [(tensor, tensor.data) for tensor in tensors if tensor.device.type != "cpu"]
    try:
        for tensor, data in away:
            tensor.data = data.cpu()
        yield
    finally:
        for tensor, data in away:
            tensor.data = data


class Source:
    """`keys` gives the dotted path of each module and tensor in the model, by its id."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.keys = {id(module): path for path, module in root.named_modules()}
        self.tensors: list[torch.Tensor] = []
        for module, table, name in tensor_places([root]):
            if id(tensor := holder(module, table)[name]) not in self.keys:
                self.keys[id(tensor)] = f"{self.keys[id(module)]}.{name}".lstrip(".")
                self.tensors.append(tensor)
        self._saved = [tensor.detach().clone() for tensor in self.tensors]
        self._modes: dict[nn.Module, Training] = {}

    def mode_of(self, module: nn.Module) -> Training:
        if module not in self._modes:
            self._modes[module] = Training(module)
        return self._modes[module]

    @staticmethod
    def watch_generators(snapshot: Snapshot) -> None:
        for generator in (random, numpy.random):
            snapshot.generator(generator, "a generator of random numbers that is not PyTorch's")

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards the model's modes, attributes and tensors are as they were, and so is every random generator."""
        snapshot = Snapshot([self.root])
        self.watch_generators(snapshot)
        others = list({tensor.device for tensor in self.tensors if tensor.device.type != "cpu"})
        try:
            with torch.random.fork_rng(others, device_type=others[0].type if others else "cpu"):
                yield
        finally:
            snapshot.restore()
            with internals.no_function_modes():
                for tensor, saved in zip(self.tensors, self._saved, strict=True):
                    if tensor.shape != saved.shape:
                        tensor.data = saved.clone()
                    elif tensor.layout is torch.strided and not torch.equal(tensor, saved):
                        tensor.data.copy_(saved)
