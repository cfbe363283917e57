"""What is known of a node when it is declared, and the error when it cannot take its input."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from graphmod import internals, tables
from graphmod.errors import GraphError
from graphmod.ir.labels import label_of
from graphmod.ir.lowering import Lowering, Openable
from graphmod.ir.structure import Ref
from graphmod.tables import leaves, map_type
from graphmod.tracing.shapes import ANY, BATCH, Free, Mismatch, Spec, infer

UNKNOWN = Ref(-1)  # Stands for any value. Tables around it are still known.


def know(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As much as can be known of a call's result, from as much of its arguments. Raises `Mismatch`."""
    picks = target is operator.getitem or target is tables.entry
    table = isinstance(args[0], list | tuple | dict) if picks else False
    if not table and not leaves((args, kwargs), Ref) and (specs := infer(target, args, kwargs)) is not None:
        return specs
    if not table and not isinstance(target, Openable | nn.Sequential | nn.Identity):
        return UNKNOWN
    # Lowering shows the nesting of a result, whatever the tensors in it.
    lowering, known = Lowering(constraints=False), {}

    def placeholder(leaf: Any) -> Ref:
        known[ref := lowering.input("")] = leaf
        return ref

    try:
        result = lowering.call(target, *map_type((Ref, Spec, Free), placeholder, (args, kwargs)))
    except (TypeError, ValueError, LookupError) as error:
        size = f" in a table of {len(args[0])} entries" if target is operator.getitem else ""
        raise Mismatch(f"no entry {args[1]!r}{size}" if size else str(error)) from error
    return map_type(Ref, lambda ref: known.get(ref, UNKNOWN), result)


def _expectation(module: Any, spec: Spec) -> tuple[str, str] | None:
    """What a standard layer wants of its first operand, and how to mend it, if that is what is wrong."""
    sizes, kind = spec.sizes, type(module).__name__
    last = sizes[-1] if sizes else None
    if isinstance(module, nn.Linear) and last != module.in_features:
        return f"last dimension {module.in_features}", (
            f"Change in_features to {last}, or use nn.LazyLinear({module.out_features})."
            if isinstance(last, int)
            else "Give its input a last dimension of that size."
        )
    if isinstance(module, internals.Convolution):
        rank, channels = len(vars(module)["kernel_size"]) + 2, module.in_channels
        if len(sizes) != rank:
            return f"{rank} dimensions, with {channels} channels in dimension 1", "Reshape its input."
        if sizes[1] != channels:
            return f"{channels} channels in dimension 1", f"Change in_channels to {sizes[1]}, or use nn.Lazy{kind}."
    if isinstance(module, internals.BatchNorm) and len(sizes) > 1 and sizes[1] != module.num_features:
        return (
            f"{module.num_features} features in dimension 1",
            f"Change num_features to {sizes[1]}, or use nn.Lazy{kind}().",
        )
    if (
        isinstance(module, nn.LayerNorm | nn.RMSNorm)
        and (tail := sizes[-len(module.normalized_shape) :]) != module.normalized_shape
    ):
        return f"last dimensions {list(module.normalized_shape)}", f"Change normalized_shape to {list(tail)}."
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) and last != module.input_size:
        return f"last dimension {module.input_size}", f"Change input_size to {last}."
    if isinstance(module, nn.MultiheadAttention) and last != module.embed_dim:
        return f"last dimension {module.embed_dim}", f"Change embed_dim to {last}."
    return None


def _culprit(target: Any, value: Any) -> tuple[str, Any, Any]:
    """Look inside `Sequential`s for the layer that fails: its path, itself and its input."""
    if type(target) is nn.Sequential:
        for name, layer in internals.children_of(target).items():
            try:
                value = know(layer, (value,), {})
            except Mismatch:
                path, inner, value = _culprit(layer, value)
                return f"{name}.{path}".rstrip("."), inner, value
    return "", target, value


def explain(
    title: str, target: Any, args: tuple[Any, ...], sources: list[tuple[Any, str]], error: Mismatch
) -> GraphError:
    """`args` hold what is known of the arguments. `sources` give that for each operand, with its name and line."""
    path, layer, value = _culprit(target, args[0]) if args else ("", target, None)
    expected, advice = (isinstance(value, Spec) and _expectation(layer, value)) or ("", "")
    if not expected:
        free = {repr(size) for spec in leaves(args, Spec) for size in spec.sizes if isinstance(size, Free)}
        tried = [
            f"{size!r} = {size.values[0]}"
            for size in (BATCH, ANY)
            if repr(size) in free and str(size.values[0]) in str(error)
        ]
        expected = f"an input that {label_of(layer)} accepts. It says: {' '.join(str(error).split())}"
        expected += f" (tried with {', '.join(tried)})" if tried else ""
        advice = "Change this node, or the nodes that it reads."
    if path:
        expected += f", at its layer {path!r} ({label_of(layer)}), which gets {_show(value)}"
    received = "\n            ".join(f"{_show(known)} from {source}" for known, source in sources)
    return GraphError(f"{title} cannot take its input.\n  expected: {expected}\n  received: {received}\n  {advice}")


def _show(known: Any) -> str:
    return repr(known).replace(repr(UNKNOWN), "unknown")
