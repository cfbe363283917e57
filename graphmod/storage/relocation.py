"""Fitting the devices that a file names to the machine that loads it."""

from typing import Any

import torch

from graphmod.devices import device_names, find_device
from graphmod.errors import PlanError
from graphmod.storage.limits import Refusal, expect


class Relocation:
    """`home` is where the weights go. `absent` collects the devices that were named and do not exist."""

    def __init__(self, home: torch.device) -> None:
        self.home = home
        self.absent: dict[str, None] = {}

    def exists(self, name: str) -> bool:
        try:
            find_device(expect(name, str, "a device"), "the file")
        except PlanError:
            self.absent[name] = None
        return name not in self.absent

    def pin(self, name: str | None) -> str | None:
        return name if name is not None and self.exists(name) else None

    def table(self, devices: Any) -> str | tuple[str, ...]:
        if type(devices) not in (list, tuple, str, int, torch.device):
            raise Refusal("it is damaged: a DataParallelTable has no list of devices.")
        names = device_names(devices, "a DataParallelTable")
        return "auto" if names == "auto" else tuple(filter(self.exists, names)) or "auto"

    def literal(self, name: str) -> torch.device:
        """For a device that is an argument or an attribute."""
        return torch.device(name) if name == "meta" or self.exists(name) else self.home

    def warning(self) -> str:
        names = ", ".join(repr(name[:40]) for name in list(self.absent)[:16])
        return (
            f"names devices that this machine does not have: {names}. Pins to them are dropped, data-parallel tables"
            f" use their other devices or else 'auto', and any other mention now means {self.home}."
        )
