"""Reading and checking the devices that users name."""

from collections.abc import Sequence

import torch

from graphmod.errors import PlanError, count

Device = str | int | torch.device
Devices = Device | Sequence[Device]
CPU = torch.device("cpu")


def accelerators() -> tuple[torch.device, ...]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return tuple(torch.device(kind.type, index) for index in range(torch.accelerator.device_count())) if kind else ()


def device_kinds() -> tuple[str, ...]:
    """The accelerator's, if PyTorch was built for one, and then the CPU's."""
    kind = torch.accelerator.current_accelerator()
    return (kind.type, "cpu") if kind else ("cpu",)


def device_name(device: Device, user: str) -> str:
    """The spelling to store for a device, which need not exist here. A number means that accelerator."""
    if isinstance(device, int) and not isinstance(device, bool) and device >= 0:
        kind = torch.accelerator.current_accelerator()
        return f"{kind.type if kind else 'cuda'}:{device}"
    if not isinstance(device, str | torch.device):
        raise PlanError(f"{user} names {device!r}, which is not a device. Write it as 'cuda:0' or 'cpu'.")
    return str(device)


def device_names(devices: Devices, user: str) -> str | tuple[str, ...]:
    """The spellings to store for a device list: `"auto"`, or a name for each worker."""
    if devices == "auto":
        return "auto"
    listed = list(devices) if isinstance(devices, Sequence) and not isinstance(devices, str) else [devices]
    if not listed:
        raise PlanError(f"{user} has an empty list of devices. Name at least one, or pass 'auto'.")
    return tuple(device_name(device, user) for device in listed)


def find_device(name: str, user: str) -> torch.device:
    """The device of that name on this machine, with its index. `user` says who asks, for the error."""
    present = accelerators()
    try:
        device = torch.device(name)
    except RuntimeError:
        pass
    else:
        if device.type == "cpu":
            return CPU
        if present and device.type == present[0].type and device.index is None:
            return present[torch.accelerator.current_device_index()]
        if device in present:
            return device
    have = f"{count(len(present), 'accelerator')} ({', '.join(map(str, present))})" if present else "no accelerator"
    raise PlanError(f"{user} names the device {name!r}, which does not exist: this machine has the CPU and {have}.")


def find_devices(devices: Devices, user: str) -> tuple[torch.device, ...]:
    """One device for each worker. `"auto"` is every accelerator, or else the CPU."""
    names = device_names(devices, user)
    return (accelerators() or (CPU,)) if names == "auto" else tuple(find_device(name, user) for name in names)
