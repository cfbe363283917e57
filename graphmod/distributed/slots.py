"""The places in a module that hold a tensor, and changing what they hold."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from graphmod import internals


@dataclass(eq=False)
class Slots:
    """One parameter or buffer, and each module and attribute that has it."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    def get(self) -> torch.Tensor:
        module, name = self.places[0]
        return next(table[name] for table in internals.tensor_tables(module) if name in table)

    def put(self, tensor: torch.Tensor) -> None:
        for module, name in self.places:
            next(table for table in internals.tensor_tables(module) if name in table)[name] = tensor
            if isinstance(module, nn.RNNBase):
                internals.forget_rnn_weights(module)

    def dressed(self, data: torch.Tensor) -> torch.Tensor:
        """`data` as a parameter, if the tensor is one."""
        return nn.Parameter(data, self.tensor.requires_grad) if isinstance(self.tensor, nn.Parameter) else data

    def fill(self, data: torch.Tensor) -> torch.Tensor:
        """The user's own tensor object with other data, or where PyTorch cannot do that, a new one."""
        tensor = self.tensor
        tensor.grad = None
        if not tensor.is_meta:
            with contextlib.suppress(RuntimeError):
                if data.shape != tensor.shape:  # Autograd forgets the shape that earlier calls saw only with the dtype.
                    tensor.data = tensor.new_empty(0, dtype=torch.half if data.dtype != torch.half else torch.float)
                tensor.data = data
                return tensor
        fresh = self.dressed(data)
        vars(fresh).update(vars(tensor))
        self.put(fresh)  # An RNN drops its weak references, which would forbid the swap.
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(tensor, fresh)
            return tensor
        return fresh


def find_slots(module: nn.Module) -> list[Slots]:
    """Each distinct parameter, then each distinct buffer."""
    found: dict[int, Slots] = {}
    holders = list(module.named_modules(remove_duplicate=False))
    for kind in (internals.parameters_of, internals.buffers_of):
        for path, holder in holders:
            for name, tensor in kind(holder).items():
                if tensor is not None:
                    slots = found.setdefault(id(tensor), Slots(tensor))
                    slots.names.append(f"{path}.{name}" if path else name)
                    slots.places.append((holder, name))
    return list(found.values())


@contextlib.contextmanager
def replaced(pairs: Iterable[tuple[Slots, torch.Tensor]]) -> Iterator[None]:
    """Within the block, modules hold other tensors."""
    with contextlib.ExitStack() as stack:
        for slots, tensor in pairs:
            stack.callback(slots.put, slots.get())
            slots.put(tensor)
        yield
