"""The model that is being imported: where its parts are, and keeping it as it was."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from graphmod import internals
from graphmod.importing.glue import Training
from graphmod.importing.hollow import Hollowing, Values, is_plain
from graphmod.importing.hugging_face import ASKING_FOR_GRADIENTS, CAPTURING
from graphmod.sharding.decision import held_tensors, holder, tensor_places
from graphmod.tables import map_type
from graphmod.tracing.escapes import recall
from graphmod.tracing.snapshot import Snapshot


def _hooks_of(module: nn.Module) -> list[Any]:
    """Once asked for hidden states, Hugging Face leaves hooks behind for good, which do not count.

    They only serve a caller that asks again, which is either followed with them or stays closed.
    """
    hooks = [hook for table in internals.hooks_of(module) for hook in table.values()]
    return [hook for hook in hooks if getattr(hook, "__module__", None) != CAPTURING]


def _is_followed(hook: Any) -> bool:
    return type(hook) is WeightNorm or getattr(hook, "__qualname__", "").endswith(ASKING_FOR_GRADIENTS)


def has_followed_hook(module: nn.Module) -> bool:
    return any(map(_is_followed, _hooks_of(module)))


def is_hooked(module: nn.Module) -> bool:
    """Whether a call does more than the class's `forward` and the hooks that are followed with it."""
    return "forward" in vars(module) or not all(map(_is_followed, _hooks_of(module)))


class _Saved(NamedTuple):
    data: torch.Tensor
    values: torch.Tensor | None
    requires_grad: bool
    grad: torch.Tensor | None
    attributes: dict[str, Any]
    hooks: list[dict[Any, Any]]


def _hooks(tensor: torch.Tensor) -> list[dict[Any, Any]]:
    return [getattr(tensor, name) or {} for name in internals.GRADIENT_HOOKS]


class Source:
    """`keys` gives the dotted path of each module and tensor in the model, by its id."""

    def __init__(self, root: nn.Module, limit: float, device: torch.device | None) -> None:
        self.root, self.hollowing, self._device = root, Hollowing(limit), device
        self.keys = {id(module): path for path, module in root.named_modules()}
        self.tensors: list[torch.Tensor] = []
        for module, table, name in tensor_places([root]):
            if id(tensor := holder(module, table)[name]) not in self.keys:
                self.keys[id(tensor)] = f"{self.keys[id(module)]}.{name}".lstrip(".")
                self.tensors.append(tensor)
        self._saved: list[_Saved] = []
        self._snapshot, self._generators = Snapshot([root]), Snapshot([])
        self.watch_generators(self._generators)
        self._modes: dict[nn.Module, Training] = {}
        self._setters: dict[tuple[nn.Module, str], Callable[[Any], None]] = {}

    def setter_of(self, module: nn.Module, name: str) -> Callable[[Any], None]:
        return self._setters.setdefault((module, name), functools.partial(setattr, module, name))

    def mode_of(self, module: nn.Module) -> Training:
        if module not in self._modes:
            self._modes[module] = Training(module)
        return self._modes[module]

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Meanwhile each of the model's tensors is its own stand-in, and nothing can reach what it was."""
        with contextlib.ExitStack() as undo:
            for tensor in filter(is_plain, self.tensors):
                other = self.hollowing.stand_in(tensor, self._device, weight=True).requires_grad_(tensor.requires_grad)
                other.__class__ = type(tensor)
                vars(other).update(vars(tensor))
                internals.become(tensor, other)
                undo.callback(internals.become, tensor, other)
            self._saved = list(map(self._save, self.tensors))
            undo.callback(self._saved.clear)
            with self.hollowing, internals.never_compiling():
                yield

    def stand_ins(self, example: Any) -> Any:
        def visit(tensor: torch.Tensor) -> torch.Tensor:
            return self.hollowing.stand_in(tensor, self._device, weight=False) if is_plain(tensor) else tensor.detach()

        with internals.no_dispatch_modes():
            return map_type(torch.Tensor, visit, example)

    def recall(self) -> None:
        """Once the import is over, take made-up tensors out of any cache that has kept them."""
        recall([each for each in self.hollowing.unreal if id(each()) not in self.keys])

    @staticmethod
    def watch_generators(snapshot: Snapshot) -> None:
        for generator in (random, numpy.random):
            snapshot.generator(generator, "a generator of random numbers that is not PyTorch's")

    def _save(self, tensor: torch.Tensor) -> _Saved:
        with self.hollowing:
            data = tensor.data
        values = None if self.hollowing.level(tensor) is Values.NONE else data.clone()
        grad, hooks = tensor.grad if tensor.is_leaf else None, list(map(dict, _hooks(tensor)))
        return _Saved(data, values, tensor.requires_grad, grad, dict(vars(tensor)), hooks)

    def _restore_tensors(self) -> bool:
        """Returns whether any had changed."""
        changed = self.hollowing.undo_writes(self.tensors)
        with internals.no_function_modes(), internals.no_dispatch_modes():
            for tensor, saved in zip(self.tensors, self._saved, strict=True):
                moved = (tensor.shape, tensor.dtype) != (saved.data.shape, saved.data.dtype)
                if moved or (is_plain(tensor) and internals.storage_id(tensor) != internals.storage_id(saved.data)):
                    tensor.data, changed = saved.data, True
                if saved.values is not None and tensor.layout is torch.strided and not _same(tensor, saved.values):
                    tensor.data, changed = saved.data.resize_as_(saved.values).copy_(saved.values), True
                if tensor.is_leaf and (tensor.requires_grad != saved.requires_grad or tensor.grad is not saved.grad):
                    tensor.requires_grad, tensor.grad, changed = saved.requires_grad, saved.grad, True
                for table, old in zip([vars(tensor), *_hooks(tensor)], [saved.attributes, *saved.hooks], strict=True):
                    if list(map(id, table.values())) != list(map(id, old.values())):
                        table.clear()
                        table.update(old)
                        changed = True
        return changed

    @contextlib.contextmanager
    def preserved(self, *, lasting: bool = False) -> Iterator[list[str]]:
        """Afterwards the model and every random generator are as they were. The list then names what was undone.

        If it is `lasting`, the changes are kept instead, unless one of them is to a tensor.
        """
        undone: list[str] = []
        others = list({tensor.device for tensor in self.tensors if tensor.device.type not in ("cpu", "meta")})
        held, keep = lasting and list(map(id, held_tensors([self.root]))), False
        try:
            with torch.random.fork_rng(others, device_type=others[0].type if others else "cpu"):
                yield undone
            keep = lasting and held == list(map(id, held_tensors([self.root])))
        finally:
            self._generators.restore()
            if self._restore_tensors() or not keep:
                self._snapshot.restore()
                undone.append("the call")


def _same(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    if tensor.shape != saved.shape:
        return False
    return torch.equal(tensor, saved) or bool(((tensor == saved) | (tensor.isnan() & saved.isnan())).all())
