"""Spreading the owners of weights, so that no device holds more than its share of gradients and optimizer state."""

from collections.abc import Sequence


def balance(sizes: Sequence[int], choices: Sequence[Sequence[int]]) -> list[int]:
    """For each item, one of the devices in its `choices`: the least free first, then the largest to the emptiest."""
    loads: dict[int, int] = {}
    owners = [0] * len(sizes)
    for item in sorted(range(len(sizes)), key=lambda item: (len(choices[item]), -sizes[item])):
        # A tie goes to the last device, since the first also gets the outputs.
        owners[item] = min(reversed(choices[item]), key=lambda device: loads.get(device, 0))
        loads[owners[item]] = loads.get(owners[item], 0) + sizes[item]
    return owners
