"""The words for a call: its layer or function, with the arguments that matter."""

import inspect
import re
import textwrap
from typing import Any

import torch
from torch import nn

from graphmod import internals, tables
from graphmod.errors import dtype_name
from graphmod.importing.glue import Glue
from graphmod.ir.labels import kind_of, label_of
from graphmod.ir.standard import is_standard_layer
from graphmod.ir.structure import Method, Ref
from graphmod.tables import LITERALS, children, leaves
from graphmod.tracing.calls import words

_LONGEST = 44
REARRANGING = words(
    "contiguous entry expand flatten getattr getitem permute reshape squeeze t to transpose unsqueeze view"
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # It would make each drawing differ.
_OUTER_COMMA = re.compile(r",\s*(?![^()\[\]]*[)\]])")


def caption(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """`Linear 20 -> 5`, `Dropout(p=0.1)` or `chunk(4, dim=1)`."""
    if isinstance(target, Method) and args and isinstance(args[0], nn.Module):
        return _call(f"{kind_of(args[0])}.{target.name}", _arguments(args[1:], kwargs))
    if target is tables.entry:
        return f"entry {args[1]} of {args[2]}"
    if isinstance(target, Glue):
        others = sorted([name for name in target.operations if name != kind_of(target)], key=REARRANGING.__contains__)
        listed = textwrap.shorten(", ".join(others), _LONGEST, placeholder=" ...")
        return f"{kind_of(target)} with {listed}" if others else kind_of(target)
    if not isinstance(target, nn.Module):
        return _call(kind_of(target), _arguments(args, kwargs))
    if (label := label_of(target)) != kind_of(target):
        return ", ".join([label, *_unusual(target)])
    return _call(label, _settings(target))


def _call(name: str, arguments: list[str]) -> str:
    text = ", ".join(arguments)
    return f"{name}({text if len(text) <= _LONGEST else text[: _LONGEST - 3] + '...'})" if text else name


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Those that are no nodes. A node after the first keeps its place among them, as `_`."""
    skipped = len(args) if all(map(_is_all_nodes, args)) else _is_all_nodes(args[0])
    named = [f"{key}={_spell(value)}" for key, value in kwargs.items() if not _is_all_nodes(value)]
    return [*map(_spell, args[skipped:]), *named]


def _is_all_nodes(value: Any) -> bool:
    return bool(found := leaves(value)) and all(isinstance(leaf, Ref) for leaf in found)


def _spell(value: Any) -> str:
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)[: 2 if value.step is None else 3]
        return ":".join("" if end is None else _spell(end) for end in ends)
    if (items := children(value)) is not None:
        return f"[{', '.join(map(_spell, items))}]"
    if isinstance(value, Ref):
        return "_"
    if isinstance(value, torch.Tensor):
        return "weight" if isinstance(value, nn.Parameter) else "constant"
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, float):
        return f"{value:.4g}"
    return "..." if value is ... else repr(value) if isinstance(value, LITERALS) else kind_of(value)


def _unusual(layer: nn.Module) -> list[str]:
    """What `label_of` leaves out, where it is not the default."""
    state, found = vars(layer), []
    if isinstance(layer, internals.Convolution):
        found += [f"{key} {'x'.join(map(str, state[key]))}" for key in ("stride", "dilation") if max(state[key]) > 1]
        found += [f"{state['groups']} groups"] * (state["groups"] > 1)
    if isinstance(layer, nn.RNNBase):
        found += [f"{layer.num_layers} layers"] * (layer.num_layers > 1) + ["bidirectional"] * layer.bidirectional
    return found


def _settings(module: nn.Module) -> list[str]:
    """A module's own account of itself, without the defaults of a standard layer."""
    if isinstance(module, nn.MultiheadAttention):
        return [str(module.embed_dim), f"heads={module.num_heads}"]
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return _settings(module.self_attn)
    if type(module).__module__.startswith("graphmod.graph."):  # Graphs and data-parallel tables are shown otherwise.
        return [name] if (name := vars(module).get("name")) else []
    parts = _OUTER_COMMA.split(_ADDRESS.sub("", " ".join(module.extra_repr().split())))
    if is_standard_layer(module):
        formals = inspect.signature(type(module).__init__).parameters.values()
        defaults = {f"{each.name}={spell(each.default)}" for each in formals for spell in (str, repr)}
        # A rate of dropout, or the one axis of a layer, says something even when it is the default.
        parts = [part for part in parts if part not in defaults or part.startswith(("p=", "dim="))]
    return [re.sub(r"^\((\d+),\)$", r"\1", part) for part in parts if part]
