"""The places in a module that hold a tensor, and changing what they hold."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from graphmod import internals
from graphmod.distributed.sharded_tensor import attributes_of
from graphmod.tracing.specs import has_values


@dataclass(eq=False)
class Slots:
    """One parameter or buffer, and each module and attribute that has it."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    def get(self) -> torch.Tensor | None:
        module, name = self.places[0]
        return next((table[name] for table in internals.tensor_tables(module) if name in table), None)

    def put(self, tensor: torch.Tensor | None) -> None:
        for module, name in self.places:
            for table in internals.tensor_tables(module):
                if name in table:
                    table[name] = tensor
            if isinstance(module, nn.RNNBase):
                internals.forget_rnn_weights(module)

    def dressed(self, data: torch.Tensor) -> torch.Tensor:
        """`data` as a parameter, if the tensor is one."""
        return nn.Parameter(data, self.tensor.requires_grad) if isinstance(self.tensor, nn.Parameter) else data

    def fill(self, data: torch.Tensor) -> None:
        """Give the user's own tensor object other data, so that optimizers and hooks which have it go on working."""
        tensor = self.tensor
        tensor.grad = None
        self.put(tensor)  # An RNN drops its list of weights.
        if has_values(tensor) and has_values(data) and tensor.layout is data.layout is torch.strided:
            tensor.data = data
            return
        is_parameter = isinstance(tensor, nn.Parameter)
        fresh = self.dressed(data) if has_values(data) else data.requires_grad_(tensor.requires_grad)
        vars(fresh).update(attributes_of(tensor))
        internals.as_parameter(fresh, is_parameter)
        internals.become(tensor, fresh)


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
def replaced(pairs: Iterable[tuple[Slots, torch.Tensor | None]]) -> Iterator[None]:
    """Within the block, modules hold other tensors."""
    with contextlib.ExitStack() as stack:
        for slots, tensor in pairs:
            stack.callback(slots.put, slots.get())
            slots.put(tensor)
        yield
