"""Load the compiled backend and introduce it to torch under the name "sim"."""

import ctypes
import types

import torch

from .build import built_library
from .kernels import register_kernels

DEVICES = [f"sim:{index}" for index in range(4)]

_native = None
_kernels = None  # Held because torch drops a library's kernels when it is collected.


def register():
    """Make the devices usable. Call it before the process's first backward pass; later calls do nothing.

    Raises `Unavailable` if there is no C++ compiler.
    """
    global _native, _kernels
    if _native is not None:
        return
    library = _load()
    torch.utils.rename_privateuse1_backend("sim")
    library.sim_register()
    torch._register_device_module("sim", _device_module(library))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _native, _kernels = library, register_kernels()


def native():
    """The functions that csrc/backend.cpp exports."""
    if _native is None:
        raise RuntimeError("the simulated devices are not registered: call simdev.register() first")
    return _native


def device_index(device):
    """The index of a simulated device that is given as an index, a string or a torch.device."""
    name = f"sim:{device}" if isinstance(device, int) else str(device)
    if name not in DEVICES:
        raise ValueError(f"expected one of {DEVICES} or its index, received {device!r}")
    return DEVICES.index(name)


def _load():
    library = ctypes.CDLL(str(built_library(len(DEVICES))))
    index, nbytes, flag = ctypes.c_int, ctypes.c_int64, ctypes.c_bool
    for function, arguments, result in [
        (library.sim_register, [], None),
        (library.sim_current_device, [], index),
        (library.sim_exchange_capacity, [index, nbytes], nbytes),
        (library.sim_exchange_broken, [index, index, flag], flag),
        (library.sim_moved, [index, index], nbytes),
        (library.sim_copies, [index, index], ctypes.c_int64),
        (library.sim_side_stream_copies, [index, index], ctypes.c_int64),
        (library.sim_host_waits, [], ctypes.c_char_p),
        (library.sim_reset_counts, [], None),
        (library.sim_write_off, [], None),
    ]:
        function.argtypes, function.restype = arguments, result
    return library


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
    module.manual_seed_all = lambda seed: None
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    return module
