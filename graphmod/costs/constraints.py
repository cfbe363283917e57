"""Pins and data-parallel tables, as the workers that they ask for."""

import contextlib

from graphmod.devices import find_device
from graphmod.errors import PlanError
from graphmod.ir.steps import Step
from graphmod.planner.job import Workers


def _places(name: str, devices: tuple[str, ...], title: str) -> list[int]:
    if name not in devices:
        with contextlib.suppress(PlanError):  # The plan may be for devices that are not here.
            name = str(find_device(name, title))
    places = [place for place, device in enumerate(devices) if name in (device, device.removesuffix(":0"))]
    if not places:
        listed = ", ".join([*devices[:8], *["..."] * (len(devices) > 8)])
        raise PlanError(
            f"{title} asks for {name}, which is not among the plan's devices ({listed})."
            " Add it to `devices`, or change the node."
        )
    return places


def demanded_seat(step: Step, devices: tuple[str, ...]) -> Workers | None:
    """A device that a table names twice stands for two workers, if the plan has as many on it."""
    if step.pin:
        return (_places(step.pin, devices, step.title)[0],)
    if step.table is None:
        return None
    if step.table.devices == "auto":
        return tuple(range(len(devices)))
    mesh: set[int] = set()
    for name in step.table.devices:
        mesh.update([place for place in _places(name, devices, step.table.title) if place not in mesh][:1])
    return tuple(sorted(mesh))
