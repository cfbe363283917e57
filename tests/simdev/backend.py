"""Load the compiled backend and introduce it to torch under the name "sim"."""

import types

import torch

from .kernels import register_kernels
from .library import load
from .replay import SIMGraph, graph_pool_handle, is_current_stream_capturing

DEVICES = [f"sim:{index}" for index in range(4)]

_kernels = None  # Held because torch drops a library's kernels when it is collected.


def register():
    """Make the devices usable. Call it before the process's first backward pass; later calls do nothing.

    Raises `Unavailable` if there is no C++ compiler.
    """
    global _kernels
    if _kernels is not None:
        return
    library = load(len(DEVICES))
    torch.utils.rename_privateuse1_backend("sim")
    library.sim_register()
    torch._register_device_module("sim", _device_module(library))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _kernels = register_kernels()


def device_index(device):
    """The index of a simulated device that is given as an index, a string or a torch.device."""
    name = f"sim:{device}" if isinstance(device, int) else str(device)
    if name not in DEVICES:
        raise ValueError(f"expected one of {DEVICES} or its index, received {device!r}")
    return DEVICES.index(name)


def _device_module(library):
    """`torch.sim`: the part of `torch.cuda` that torch's device-neutral code looks up."""

    def on_device(device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return torch.accelerator.device_index(index)

    module = types.ModuleType("torch.sim")
    module.is_available = module.is_initialized = lambda: True
    module._lazy_init = lambda: None  # Without it, torch 2.11 takes the devices for unused, and never waits for them.
    module.device_count = lambda: len(DEVICES)
    module.current_device = library.sim_current_device
    module.device = on_device
    module.set_device = torch.accelerator.set_device_index
    module.current_stream = torch.accelerator.current_stream
    module.synchronize = torch.accelerator.synchronize
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    # Every device draws from the CPU's generator, which torch.manual_seed seeds anyway.
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = _outside_capture(lambda seed: None)
    module.get_rng_state = _outside_capture(lambda device=None: torch.get_rng_state())
    module.set_rng_state = _outside_capture(lambda state, device=None: torch.set_rng_state(state))
    module.SIMGraph, module.graph_pool_handle = SIMGraph, graph_pool_handle
    module.is_current_stream_capturing = is_current_stream_capturing
    return module


def _outside_capture(function):
    def checked(*args, **kwargs):
        if is_current_stream_capturing():
            raise RuntimeError("reading or setting the generator's state is not permitted when a stream is capturing")
        return function(*args, **kwargs)

    return checked
