"""The call that a plan is made for: the user's example, or one made up from declared shapes."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphmod.importing.imported import ImportedGraph
from graphmod.runtime.executor import Executor
from graphmod.tables import leaves
from graphmod.tracing.shapes import concrete, spec_of_input
from graphmod.tracing.specs import TensorSpec

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
ROWS_PER_WORKER = 4  # In the example that is made up.


def _takes_dict(executor: Executor) -> bool:
    """Whether the one input may be a dict itself, with an entry of its own name."""
    if len(declared := executor.declared or ()) != 1:
        return False
    if isinstance(executor.module, ImportedGraph):
        return isinstance(executor.module._example.get(declared[0].name), Mapping)
    return spec_of_input(declared[0].target) is None  # type: ignore[arg-type]


def bind_example(executor: Executor, example: Any, keywords: dict[str, Any], workers: int) -> Arguments | None:
    """None if there is no example, and some input declares no shape. A dict of the inputs' names is keywords."""
    if example is None and not keywords:
        specs = [spec_of_input(entry.target) for entry in executor.declared or ()]  # type: ignore[arg-type]
        if not specs or None in specs:
            return None
        floats = [weight.dtype for weight in executor.module.parameters() if weight.is_floating_point()]
        dtypes = [floats[0] if spec.assumed and floats else spec.dtype for spec in specs if spec]
        shapes = [concrete(spec, ROWS_PER_WORKER * workers) for spec in specs if spec]
        return tuple(
            torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(shapes, dtypes, strict=True)
        ), {}
    names = {entry.name for entry in executor.declared or ()}
    if isinstance(example, Mapping) and example and {*example, *keywords} == names and not _takes_dict(executor):
        example, keywords = None, {**example, **keywords}
    several = isinstance(example, tuple) or (isinstance(example, list) and len(executor.declared or ()) > 1)
    return executor.bind(tuple(example) if several else () if example is None else (example,), keywords)


def likely_targets(output: Any, loss: Any) -> Iterator[torch.Tensor]:
    """Stand-ins for a target that the user has not shown: classes along either axis, or the like of the output."""
    for spec in leaves(output, TensorSpec)[:1]:
        shape = spec.shape
        classes = [(shape[:1] + shape[2:], torch.int64), (shape[:-1], torch.int64)] * (len(shape) > 1)
        alike = [(shape, spec.dtype), (shape[:1], spec.dtype), (shape, torch.int64)]
        name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
        by_class = name.startswith(("crossentropy", "nll", "multimargin"))
        for each, dtype in dict.fromkeys([*classes, *alike] if by_class else [*alike[:1], *classes, *alike[1:]]):
            yield torch.empty(each, dtype=dtype, device="meta")
