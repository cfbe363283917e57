"""Counting a model's arithmetic must not change how it runs."""

import contextlib
from collections.abc import Iterator

from torch.utils.module_tracker import ModuleTracker

from graphmod import internals


@contextlib.contextmanager
def without_module_trackers() -> Iterator[None]:
    """`FlopCounterMode` hooks every module to learn its name, which would keep all of them closed and whole.

    Without those hooks its totals are the same.
    """
    found = [
        (table, key, hook)
        for table in internals.GLOBAL_HOOKS
        for key, hook in table.items()
        if type(getattr(hook, "__self__", None)) is ModuleTracker
    ]
    for table, key, _ in found:
        del table[key]
    try:
        yield
    finally:
        for table, key, hook in found:
            table[key] = hook
