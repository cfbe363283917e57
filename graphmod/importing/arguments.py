"""From an example, as users give it, to the arguments of a model's `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from graphmod.importing.resizing import Arguments


def _signature(module: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(module.forward)
    except (TypeError, ValueError):  # A scripted module has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _takes(module: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        _signature(module).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _are_keywords(module: nn.Module, example: Mapping[Any, Any], others: Mapping[str, Any]) -> bool:
    """A dict is one argument where only that fits, as for a `forward(self, batch)`."""
    if not all(isinstance(key, str) for key in example):
        return False
    return _takes(module, **{**example, **others}) or not _takes(module, example, **others)


def as_arguments(module: nn.Module, example: Any, keywords: Mapping[str, Any] | None) -> Arguments:
    """Keywords are put in the order of the model's `forward`, so that a call by position means the same to both."""
    if isinstance(example, Mapping) and (not example or _are_keywords(module, example, keywords or {})):
        example, keywords = (), {**example, **(keywords or {})}
    if type(example) is list and not _takes(module, example, **(keywords or {})):
        example = tuple(example)
    args = () if example is None else example if type(example) is tuple else (example,)
    places = {name: place for place, name in enumerate(_signature(module).parameters)}
    return args, dict(sorted((keywords or {}).items(), key=lambda pair: places.get(pair[0], len(places))))


def input_names(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Positional inputs are named after the parameters of `forward`."""
    formals = _signature(module).parameters.values()
    named = [each.name for each in formals if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*[named[place] if place < len(named) else f"input_{place}" for place in range(len(args))], *kwargs]
