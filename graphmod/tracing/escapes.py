"""Stand-ins that a call has put somewhere that no snapshot reaches, such as a `functools.lru_cache`."""

import functools
import gc
import weakref
from typing import Any

import torch

_CACHE = type(functools.cache(print))


class _Spoilt(torch.Tensor):
    """PyTorch computes garbage from a meta tensor in some operators, and says nothing."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(
            "this tensor holds no data. Your code made it while graphmod was finding shapes, and kept it in a cache."
            " Skip that cache for a tensor that `is_meta`, or make it a module's attribute or an lru_cache."
        )


def _holds(container: Any, wanted: set[int], depth: int) -> bool:
    inner = [each for each in gc.get_referents(container) if type(each) in (dict, list, tuple) or id(each) in wanted]
    return any(id(each) in wanted or (depth and _holds(each, wanted, depth - 1)) for each in inner)


def recall(made: list[weakref.ref[torch.Tensor]]) -> bool:
    """Empty the caches that hold any of these tensors, and make what is left unusable. Returns whether any was kept."""

    def alive() -> list[torch.Tensor]:
        return [tensor for each in made if (tensor := each()) is not None]

    for generation in (1, 2):
        if not alive():
            return False
        gc.collect(generation)
    if not (wanted := set(map(id, alive()))):
        return False
    for cache in gc.get_objects():
        if type(cache) is _CACHE and _holds(cache, wanted, 3):
            cache.cache_clear()
    for tensor in alive():
        tensor.__class__ = _Spoilt
    return True
