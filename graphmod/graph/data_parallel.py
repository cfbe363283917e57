"""`DataParallelTable`: a constraint that says where a module's batch is split."""

from typing import Any

from torch import nn

from graphmod import internals
from graphmod.devices import Devices, device_names
from graphmod.errors import GraphError
from graphmod.graph.layer import Layer
from graphmod.ir.lowering import Lowering
from graphmod.runtime.executor import Executed, is_followed


class DataParallelTable(Layer, Executed):
    """Runs `module` with the batch of its input, a value or a table, split along `dim` over `devices`.

    It works as a node, inside any container or module, and alone in place of `nn.DataParallel`. Results are those of
    one device, and return to the input's device. The weights stay where they are, and are copied at each call.
    """

    def __init__(self, module: nn.Module, devices: Devices = "auto", dim: int = 0) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise GraphError(f"DataParallelTable takes a module, not {module!r}.")
        if type(dim) is not int:
            raise GraphError(f"DataParallelTable's dim is an axis, not {dim!r}.")
        self.module = module
        self.devices = device_names(devices, "DataParallelTable")
        self.dim = dim

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs) if is_followed() else self._own_executor()(args, kwargs)

    def extra_repr(self) -> str:
        return f"devices={self.devices if self.devices == 'auto' else list(self.devices)!r}, dim={self.dim}"

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        lowering.watch.settings(self, "devices", "dim", internals.CHILDREN)
        devices = device_names(self.devices, "DataParallelTable")
        return lowering.data_parallel(
            self, devices, self.dim, (args, kwargs), lambda: lowering.child("module", self.module, *args, **kwargs)
        )
