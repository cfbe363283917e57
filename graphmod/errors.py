"""graphmod's exceptions, and the words that its messages share."""

from typing import Any

import torch

from graphmod.tables import children


class GraphError(ValueError):
    """A mistake in declaring, calling, editing or loading a graph."""


class Outdated(GraphError):
    """An imported graph does not cover this call, or the model as it now is. Importing it again would."""


class PlanError(ValueError):
    """A graph cannot be placed as asked."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(value: Any, *, devices: bool = False) -> str:
    """A short account of a value, such as `[float32[4, 20], 2]`."""
    if isinstance(value, torch.Tensor):
        sizes = "ragged" if value.is_nested else ", ".join(map(str, value.shape))
        return f"{dtype_name(value.dtype)}[{sizes}]" + (f" on {value.device}" if devices else "")
    if (items := children(value)) is None:
        text = repr(value)
        return text if len(text) <= 80 and "\n" not in text else type(value).__name__
    parts = [describe(item, devices=devices) for item in items[:8]] + ["..."] * (len(items) > 8)
    if isinstance(value, dict):
        keys = [f"{key!r}: " for key in list(value)[:8]] + [""]
        return "{" + ", ".join(key + part for key, part in zip(keys, parts, strict=False)) + "}"
    return "[" + ", ".join(parts) + "]"


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
